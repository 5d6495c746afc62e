"""ATen operators on QTensors. A few stay quantized; every other read sees dequantized values."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from qruntime._tensor import copies, views
from qruntime._tensor.qtensor import QTensor, float_values
from qruntime._torch_internals import is_composite, tree_map_only, without_view_tracking, written_arguments

HANDLERS: dict[Any, Callable[..., Any]] = copies.HANDLERS | views.HANDLERS
"""Each returns NotImplemented where the result cannot stay quantized."""


def _run(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    if func in HANDLERS and (result := HANDLERS[func](*args, **kwargs)) is not NotImplemented:
        return result
    # In inference mode, composite operators such as `matmul` and `to` arrive whole.
    if (result := func.decompose(*args, **kwargs) if is_composite(func) else NotImplemented) is not NotImplemented:
        return result
    if any(isinstance(target, QTensor) for target in written_arguments(func, args, kwargs)):
        # Not a TypeError: Python would swallow that in `+=`, and quietly compute a float copy instead.
        raise RuntimeError(f"{func} cannot change a QTensor in place; only copy_ and add_ can, by requantizing")
    args, kwargs = tree_map_only(QTensor, float_values, (args, kwargs))
    return func(*args, **kwargs)


def dispatch(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    source = args[0] if args else None
    if func.is_view and isinstance(source, Tensor) and source.is_inference() != torch.is_inference_mode_enabled():
        if is_composite(func):  # It may turn out to copy; the views inside it come back here.
            return _run(func, args, kwargs)
        # A view shares its source's version counter, which only inference tensors lack.
        with torch.inference_mode(source.is_inference()), without_view_tracking():
            return _run(func, args, kwargs)
    return _run(func, args, kwargs)
