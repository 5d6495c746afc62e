"""ATen operators on QTensors and their views. A few stay quantized; every other read sees dequantized values."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from qruntime._tensor import copies, views
from qruntime._tensor.float_view import WRAPPERS, FloatView, plain_values
from qruntime._tensor.links import linked_view
from qruntime._tensor.wrapper import Wrapper
from qruntime._tensor.writes import write
from qruntime._torch_internals import (
    OpOverload,
    is_composite,
    is_exporting_to_onnx,
    tree_map_only,
    without_view_tracking,
    written_arguments,
)

HANDLERS: dict[OpOverload, Callable[..., Any]] = copies.HANDLERS | views.HANDLERS | views.CUTS_AND_JOINS
"""Each returns NotImplemented where the result cannot stay quantized."""


def _run(func: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    is_handled = func in HANDLERS and not (args and isinstance(args[0], FloatView))
    if func in views.CUTS_AND_JOINS and is_exporting_to_onnx():  # ONNX takes only whole weights as quantized.
        is_handled = False
    result = HANDLERS[func](*args, **kwargs) if is_handled else NotImplemented
    # In inference mode, composite operators such as `matmul` and `to` arrive whole.
    if result is NotImplemented and is_composite(func):
        if (result := func.decompose(*args, **kwargs)) is not NotImplemented:
            return result
    elif func.is_view and isinstance(args[0], WRAPPERS):
        return linked_view(func, args, kwargs, result)
    if result is not NotImplemented:
        return result
    if targets := [target for target in written_arguments(func, args, kwargs) if isinstance(target, WRAPPERS)]:
        return write(func, args, kwargs, targets)
    if torch.Tag.inplace_view in func.tags:
        raise RuntimeError(f"{func} cannot give another tensor the storage of a QTensor, which has none")
    args, kwargs = tree_map_only(WRAPPERS, plain_values, (args, kwargs))
    return func(*args, **kwargs)


def _dispatch(func: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    source = args[0] if args else None
    if func.is_view and isinstance(source, Tensor) and source.is_inference() != torch.is_inference_mode_enabled():
        if is_composite(func):  # It may turn out to copy; the views inside it come back here.
            return _run(func, args, kwargs)
        # A view shares its source's version counter, which only inference tensors lack.
        with torch.inference_mode(source.is_inference()), without_view_tracking():
            return _run(func, args, kwargs)
    return _run(func, args, kwargs)


Wrapper._dispatch = staticmethod(_dispatch)
