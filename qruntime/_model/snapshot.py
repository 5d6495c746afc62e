"""Put a model back as it was."""

from typing import Any

from torch import nn

from qruntime._model.interrupts import uninterrupted


def configs_of(model: nn.Module) -> list[dict[str, Any]]:
    """The attributes of each module's `config`, which transformers shares between modules."""
    found = (getattr(vars(module).get("config"), "__dict__", None) for module in model.modules())
    return [attributes for attributes in found if isinstance(attributes, dict)]


def _identities(container: dict[Any, Any] | set[Any]) -> object:
    return container if isinstance(container, set) else [(key, id(value)) for key, value in container.items()]


class Snapshot:
    """Every module's class, parameters, buffers, hooks, mode and config. No tensor's values are copied."""

    def __init__(self, model: nn.Module) -> None:
        modules = [vars(module) for module in model.modules()]
        self._classes = [(module, type(module)) for module in model.modules()]
        configs = configs_of(model)
        # Hook handles point at these containers, so they are refilled and never replaced.
        registers = [value for found in modules for value in found.values() if isinstance(value, dict | set)]
        containers: dict[int, Any] = {id(container): container for container in (*modules, *configs, *registers)}
        self._saved = [(c, set(c) if isinstance(c, set) else dict(c)) for c in containers.values()]

    def restore(self) -> None:
        with uninterrupted():
            for module, cls in self._classes:
                module.__class__ = cls
            for container, contents in self._saved:
                if _identities(container) != _identities(contents):  # diffusers' frozen config refuses to be refilled.
                    container.clear()
                    container.update(contents)
