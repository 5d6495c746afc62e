"""Notice any change to a model that would make its program stale."""

import copy
import gc
import sys
from collections.abc import Callable, Iterable, Sequence
from operator import attrgetter
from typing import Any, NamedTuple

from torch import Tensor, nn

from qruntime._ops.registration import PLAIN_TYPES
from qruntime._tensor.contents import last_change
from qruntime._tensor.qtensor import QTensor
from qruntime._torch_internals import (
    count_of_hooks,
    count_of_writes,
    dict_version,
    forward_hooks,
    global_forward_hooks,
    registers,
    submodules,
)

_FIELDS = attrgetter("packed", "transform", "input_format")
PLAIN_VALUES = (bool, int, float, str, type(None))
_MODULE_INTERNALS = frozenset(vars(nn.Module()))
# They compute nothing of their own, so only what they hold is guarded. peft gives each layer seven.
CONTAINERS = (nn.ModuleDict, nn.ModuleList, nn.ParameterDict, nn.Identity)


class Reliance(NamedTuple):
    """Where a fast path needs less of a model to stay the same than is usual, and where more."""

    unguarded: Sequence[nn.Module] = ()
    """It reads their attributes and tensors anew at each call."""
    copied: Sequence[Tensor] = ()
    """It would miss a write to these."""


class _Checks:
    """Functions of some objects, with the results that they had at first."""

    def __init__(self, *checks: tuple[Callable[[Any], Any], list[Any]]) -> None:
        self.checks = checks
        self.expected = self.results()

    def results(self) -> list[list[Any]]:
        # The last step evicted these objects from the CPU cache. Copying the list prefetches them.
        return [list(map(function, objects.copy())) for function, objects in self.checks]


class Guards:
    """Values may be written in place, since a program shares the model's memory. Everything else is a change: a hook,
    an attribute, a list, a class, a layer, a tensor, or where a tensor's memory is.

    Looking at all that takes a third as long as a small model's token. So hooks and QTensors are looked at only when
    the process has gained a hook or altered a QTensor. The model itself is not held, so that it can be freed.
    """

    def __init__(self, model: nn.Module, reliance: Reliance = Reliance()) -> None:  # noqa: B008
        modules, skipped = list(model.modules()), set(reliance.unguarded)
        guarded = [module for module in modules if module not in skipped]
        layers = [module for module in guarded[1:] if type(module) not in CONTAINERS]
        owners = [*layers, *_configs(modules)]
        dicts = [*map(vars, owners), *_code_dicts(modules)]
        dicts += filter(None, (d for module in guarded for d in (submodules(module), *registers(module))))
        hooks = [*global_forward_hooks(), *(d for module in modules for d in forward_hooks(module))]
        tensors = [tensor for module in guarded for d in registers(module) for tensor in d.values()]
        quantized = [tensor for tensor in tensors if isinstance(tensor, QTensor)]
        plain = list(filter(_has_memory, tensors))
        parts = [part for q in quantized for part in q._contents.tensors if _has_memory(part)]
        exposed = [part for q in quantized for part in _exposed_parts(q) if _has_memory(part)]
        factors = [tensor for q in quantized for tensor in q._contents.transform.tensors.values()]

        self._memory = [tensor.detach() for tensor in plain + exposed]  # No new tensor may get an old one's address.
        self._own, self._counts = (type(model), dict_version(vars(model))), _counts()
        self._collections = [v for owner in (model, *owners) for _, v in _settings(owner) if isinstance(v, list | dict)]
        self._contents = copy.deepcopy(self._collections)
        self._always = _Checks(
            (dict_version, dicts + list(filter(None, hooks))),  # Removing a hook is not counted.
            (type, [*layers, *skipped]),
            (Tensor.data_ptr, plain + exposed),
            (count_of_writes, [tensor for tensor in reliance.copied if not tensor.is_inference()]),
            (_geometry, [tensor for tensor in plain + factors if tensor.dim() > 1]),
        )
        self._after_counts = _Checks((dict_version, hooks), (_state_of_qtensor, quantized), (Tensor.data_ptr, parts))

    def hold(self, model: nn.Module) -> bool:
        try:
            if (counts := _counts()) != self._counts:
                if self._after_counts.results() != self._after_counts.expected:
                    return False
                self._counts = counts
            is_same = (type(model), dict_version(vars(model))) == self._own and self._collections == self._contents
            return is_same and self._always.results() == self._always.expected
        except (AttributeError, RuntimeError):  # A tensor has become another kind of tensor.
            return False


def fingerprint(model: nn.Module) -> int:
    """Equal for two states of a model that run the same code on the same shapes, whatever their tensors hold."""
    modules = list(model.modules())
    owners = [(type(owner), *_settings(owner)) for owner in (*modules, *_configs(modules))]
    tensors = [(type(t), t.shape, t.dtype, t.device) for t in (*model.parameters(), *model.buffers())]
    return hash(repr((owners, tensors, list(map(dict_version, _code_dicts(modules))))))


def _is_plain(value: Any) -> bool:
    items = value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else None
    return isinstance(value, PLAIN_VALUES) if items is None else all(map(_is_plain, items))


def _settings(owner: Any) -> list[tuple[str, Any]]:
    """Its attributes that are numbers, strings, or lists and dicts of those."""
    return [(name, value) for name, value in vars(owner).items() if name not in _MODULE_INTERNALS and _is_plain(value)]


def _configs(modules: list[nn.Module]) -> Iterable[Any]:
    return {id(c): c for module in modules if hasattr(c := vars(module).get("config"), "__dict__")}.values()


def _code_dicts(modules: list[nn.Module]) -> list[dict[str, Any]]:
    """The namespaces in which a patch would change what these modules do: their classes', and their files'."""
    classes = dict.fromkeys(base for cls in dict.fromkeys(map(type, modules)) for base in cls.__mro__)
    own = [cls for cls in classes if "forward" in vars(cls) and cls is not nn.Module]
    own += dict.fromkeys(type(vars(module)["processor"]) for module in modules if "processor" in vars(module))
    files = dict.fromkeys(sys.modules[cls.__module__] for cls in own if ".models." in cls.__module__)
    return [
        *(gc.get_referents(vars(cls))[0] for cls in own),
        *map(vars, files),
    ]  # A class shows only a proxy of its dict.


def _counts() -> tuple[int, object]:
    return count_of_hooks(), last_change[0]


def _geometry(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.shape, tensor.stride()


def _state_of_qtensor(q: QTensor) -> tuple[Any, ...]:
    return dict_version(vars(q)), _FIELDS(q._contents)


def _has_memory(tensor: Any) -> bool:
    return type(tensor) in PLAIN_TYPES and not (tensor.is_meta or tensor.is_sparse)


def _exposed_parts(q: QTensor) -> list[Tensor]:
    """The transform's, and those that the layout may share with the canonical form. Others can move their memory."""
    packed = q._contents.packed
    canonical = list(packed.encoding.canonical_parts(packed.shape).values())
    shared = [part for part in packed.parts if (part.shape, part.dtype) in canonical]
    return [*shared, *q._contents.transform.tensors.values()]
