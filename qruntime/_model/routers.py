"""Tell which weights choose among experts. They are small, and an error in one sends a token to another expert."""

import functools
import inspect
import re
from collections.abc import Iterator

from torch import Tensor, nn

from qruntime.nn import Experts

_LISTS = (nn.ModuleList, nn.ModuleDict, nn.ParameterList)
_GATE_NAMES = ("gate", "gating", "gate_network", "gating_network", "wg")
_ROUTING_WORDS = re.compile(r"gat(e|ing)|rout|switch|expert|moe", re.IGNORECASE)
_CHOOSING = {"topk", "argmax", "argsort", "sort", "max", "multinomial", "softmax", "gumbel_softmax", "sigmoid"}
_IN_SEQUENCE = re.compile(r"h|\w*(layer|block|stage)s?")
# A router's last layer may be this far below the module that also holds the experts.
_DEPTH = 3


def _parts(module: nn.Module) -> dict[str, nn.Module | Tensor]:
    return {**dict(module.named_children()), **dict(module.named_parameters(recurse=False))}


def _counts(name: str, part: nn.Module | Tensor) -> Iterator[int]:
    """How many experts this could be: the length of a stack, or of a list of layers."""
    if isinstance(part, Tensor):
        if part.dim() == 3:
            yield len(part)
    elif isinstance(part, _LISTS):
        if next(part.parameters(), None) is not None and not _IN_SEQUENCE.fullmatch(name):
            yield len(part)
    elif isinstance(count := vars(part).get("num_experts"), int):
        yield count
    elif not hasattr(part, "kernel_size"):
        is_wrapper = "expert" in f"{name} {type(part).__name__}".lower()
        for inner in _parts(part).values():
            if is_wrapper or isinstance(inner, Tensor):
                yield from _counts(name, inner)


def _chooses(module: nn.Module) -> bool:
    """Whether its forward, or a method that this calls, ranks or weighs something."""

    def names_in(method: str) -> tuple[str, ...]:
        code = getattr(inspect.unwrap(getattr(type(module), method, len)), "__code__", None)
        return code.co_names if code else ()

    called = names_in("forward")
    return any(not _CHOOSING.isdisjoint(names) for names in (called, *map(names_in, called)))


def _possible_experts(module: nn.Module) -> dict[str, set[int]]:
    parts = _parts(module)
    found = {key: set(_counts(key, part)) for key, part in parts.items()}
    found["experts, one by one"] = {sum(bool(re.fullmatch(r"experts?_?\d+", key)) for key in parts)}
    return {key: counts - {0, 1} for key, counts in found.items()}


class Routers:
    """Those of one model."""

    def __init__(self, model: nn.Module) -> None:
        self._module = functools.cache(model.get_submodule)
        self._beside = functools.cache(lambda name: _possible_experts(model.get_submodule(name)))

    def holds(self, module_name: str, attribute: str, weight: Tensor) -> bool:
        if attribute != "weight":  # A bare matrix, which may be applied from either side.
            return weight.dim() == 2 and self._scores_experts(f"{module_name}.{attribute}".lstrip("."), {*weight.shape})
        if (
            not module_name
            or any(size > 1 for size in weight.shape[2:])
            or getattr(self._module(module_name), "transposed", False)
        ):
            return False
        if weight.dim() == 2 and self._is_named_so(module_name):
            return True
        outputs = {getattr(self._module(module_name), "nf", len(weight))}  # GPT-2's layers are transposed.
        return self._scores_experts(module_name, outputs) and not self._is_in_mlp(module_name)

    def _is_named_so(self, name: str) -> bool:
        parent_name, _, leaf = name.rpartition(".")
        layer, parent = self._module(name), self._module(parent_name)
        if "router" in f"{leaf} {parent_name.rpartition('.')[2]}".lower() or leaf.endswith("expert_gate"):
            return True
        if any(type(module).__name__.endswith(("Router", "Gating", "MoEGate")) for module in (layer, parent)):
            return True
        if leaf not in _GATE_NAMES or self._is_in_mlp(name):
            return False
        beside = _parts(parent).items()
        return any("expert" in key.lower() or isinstance(part, Experts | nn.ModuleList) for key, part in beside)

    def _is_in_mlp(self, name: str) -> bool:
        """Whether a layer beside it takes its outputs back to the size of its inputs."""
        layer, parent = self._module(name), self._module(name.rpartition(".")[0])
        others = (other for other in parent.children() if other is not layer and isinstance(other, nn.Linear))
        return isinstance(layer, nn.Linear) and any(
            (other.in_features, other.out_features) == (layer.out_features, layer.in_features) for other in others
        )

    def _scores_experts(self, name: str, outputs: set[int]) -> bool:
        """Whether it has one output for each of some experts nearby, and more than chance speaks for that."""
        path = name.split(".")
        for depth in range(len(path) - 1, max(len(path) - 1 - _DEPTH, -1), -1):
            block = self._module(block_name := ".".join(path[:depth]))
            if isinstance(block, nn.ModuleList | nn.Sequential):
                continue
            for key, counts in self._beside(block_name).items():
                if key != path[depth] and counts & outputs:
                    own = _parts(block)[path[depth]]
                    if isinstance(own, nn.ModuleList) or _is_wide(own, outputs):
                        continue
                    words = [*_parts(block), *path[depth:], type(block).__name__, type(_parts(block).get(key)).__name__]
                    modules = [block, *(own.modules() if isinstance(own, nn.Module) else ())]
                    if any(map(_ROUTING_WORDS.search, words)) or any(map(_chooses, modules)):
                        return True
        return False


def _is_wide(part: nn.Module | Tensor, outputs: set[int]) -> bool:
    """Whether its layers go on to another size, as in an MLP whose hidden size happens to be the count of experts."""
    layers = [] if isinstance(part, Tensor) else [m for m in part.modules() if isinstance(m, nn.Linear)]
    return bool(layers) and layers[-1].out_features not in outputs
