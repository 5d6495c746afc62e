"""A weight that is being trained becomes a float one, since an optimizer's steps are far finer than a format's.

It stays quantized for as long as it is only read, so gradients can be taken of a quantized model.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from qruntime._tensor.wrapper import become_plain
from qruntime._torch_internals import is_held_elsewhere, never_compiled, tree_leaves

_IN_PLACE_OPERATORS = {f"__i{name}__" for name in ("add", "sub", "mul", "div", "truediv", "floordiv", "mod", "pow")}
_KEEP_VALUES = {"requires_grad_", "share_memory_", "detach_"}
_GET_DATA, _SET_DATA = Tensor.data.__get__, Tensor.data.__set__  # type: ignore[attr-defined]
_UNFREEZE = (Tensor.requires_grad_, Tensor.requires_grad.__set__)  # type: ignore[attr-defined]


def _is_write(func: Callable[..., Any]) -> bool:
    """Whether a torch function changes the values of its first argument."""
    name = getattr(func, "__name__", "").partition(".")[0]
    is_in_place = name.endswith("_") and not name.endswith("__") and name not in _KEEP_VALUES
    return is_in_place or name in _IN_PLACE_OPERATORS or name == "__setitem__"


@functools.lru_cache(maxsize=4096)
def _bears_on_training(func: Callable[..., Any]) -> bool:
    return _is_write(func) or func in (_GET_DATA, _SET_DATA, Tensor.detach, *_UNFREEZE)


@never_compiled
def follow_training(cls: type, func: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Tensor | None:
    """Call before `func` runs on tensors of `cls`. Returns its result, if that has to be a special one."""
    if not (_bears_on_training(func) or "out" in kwargs):
        return None
    first = kwargs["out"] if kwargs.get("out") is not None else args[0] if args else kwargs.get("tensor")
    for q in tree_leaves(first):
        if not (isinstance(q, cls) and q.is_leaf and q._contents.has_data):  # type: ignore[attr-defined]
            continue
        weight: Any = q
        is_parameter = isinstance(weight, nn.Parameter)
        was_unfrozen = is_parameter and weight._contents.was_unfrozen
        if func in _UNFREEZE:
            wanted = args[1] if len(args) > 1 else kwargs.get("requires_grad", True)
            weight._contents.was_unfrozen |= bool(is_parameter and wanted and not weight.requires_grad)
        elif func is Tensor.detach:  # As `state_dict` and data parallelism do, which then need floats.
            if was_unfrozen and weight.requires_grad:
                _become_float(weight)
                return nn.Parameter(weight.detach(), requires_grad=False)  # `nn.Parameter(weight)` insists on one type.
        elif weight.requires_grad:
            if was_unfrozen or weight.grad is not None:
                _become_float(weight)
        elif was_unfrozen and func is Tensor.copy_ and not any(isinstance(t, cls) for t in args[1:]):
            _become_float(weight)  # peft freezes a head again before it loads what that has learned.
    return None


def _become_float(q: Any) -> None:
    if q.grad is not None and is_held_elsewhere(q):
        raise RuntimeError(
            "this QTensor has to become a float tensor to be trained, but a view, a graph or a parallel wrapper still "
            "holds it; call qruntime.dequantize_model on its layer before training"
        )
    with torch.no_grad():
        values = q.dequantize()
    become_plain(q, values, isinstance(q, nn.Parameter))
