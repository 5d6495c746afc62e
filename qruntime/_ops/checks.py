"""Argument checks that several ops share. They read shapes, dtypes and devices, never values."""

from collections.abc import Collection, Sequence

import torch
from torch import Tensor

from qruntime._quant.values import FLOAT_DTYPES

INDEX_DTYPES = (torch.int32, torch.int64)


def check_dtype(name: str, dtype: torch.dtype, allowed: Collection[torch.dtype] = FLOAT_DTYPES) -> None:
    if dtype not in allowed:
        raise TypeError(f"{name} must be {' or '.join(map(str, allowed))}, got {dtype}")


def check_is_tensor(name: str, value: object) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(value).__name__}")
    if value.layout != torch.strided or value.is_nested:
        raise TypeError(f"{name} must be a dense tensor, got a {'nested' if value.is_nested else value.layout} one")


def check_rank(name: str, shape: Sequence[int], axes: str) -> None:
    """`axes` names them, as in "M, K"."""
    if len(shape) != axes.count(",") + 1:
        raise ValueError(f"{name} must have the shape [{axes}], got {tuple(shape)}")


def check_device(name: str, found: torch.device, device: torch.device) -> None:
    if found != device:
        raise ValueError(f"{name} is on {found}, but x is on {device}")


def check_operand(
    name: str,
    tensor: Tensor | None,
    shape: Sequence[int],
    device: torch.device,
    dtypes: Collection[torch.dtype] = FLOAT_DTYPES,
) -> None:
    """Check an optional argument whose shape the others settle."""
    if tensor is None:
        return
    check_is_tensor(name, tensor)
    check_dtype(name, tensor.dtype, dtypes)
    if tuple(tensor.shape) != tuple(shape):
        raise ValueError(f"{name} must have the shape {tuple(shape)}, got {tuple(tensor.shape)}")
    check_device(name, tensor.device, device)


def check_inner_size(x_shape: Sequence[int], w_shape: Sequence[int], axis: int = -1) -> None:
    if not x_shape or x_shape[-1] != w_shape[axis]:
        raise ValueError(
            f"x of shape {tuple(x_shape)} does not fit the weight of shape {tuple(w_shape)}: "
            f"x's last size must be {w_shape[axis]}"
        )
