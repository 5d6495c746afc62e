"""The torch ops that kernels and the reference use and torchair cannot convert, restated in ones that it can."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

aten = torch.ops.aten


def _amax(x: Tensor, dim: Sequence[int] = (), keepdim: bool = False) -> Tensor:
    for axis in sorted((axis % x.dim() for axis in dim or range(x.dim())), reverse=True):
        x = x.max(axis, keepdim).values
    return x


def _nan_to_num(x: Tensor, nan: float) -> Tensor:
    """The converter has no defaults."""
    return x.nan_to_num(nan, torch.finfo(x.dtype).max, torch.finfo(x.dtype).min)


def _pad(x: Tensor, widths: Sequence[int], *options: Any) -> Tensor:
    """The converter takes no symbolic widths. These follow from a weight's shape, so fixing them costs nothing."""
    return F.pad(x, [int(width) for width in widths], *options)


def _and(x: Tensor, mask: int) -> Tensor:
    return x & x.new_full((), mask)


def _xor(x: Tensor, mask: int) -> Tensor:
    return (x | x.new_full((), mask)) - _and(x, mask)


def _shift_left(x: Tensor, bits: int) -> Tensor:
    return x * (1 << bits)


def _shift_right(x: Tensor, bits: int) -> Tensor:
    return x // (1 << bits)


_REWRITES: dict[Any, Callable[..., Any]] = {
    aten.amax.default: _amax,
    aten.amin.default: lambda x, *rest: -_amax(-x, *rest),
    aten.pad.default: _pad,
    aten.nan_to_num.default: _nan_to_num,
    aten.__and__.Scalar: _and,
    aten.bitwise_and.Scalar: _and,
    aten.__xor__.Scalar: _xor,
    aten.bitwise_xor.Scalar: _xor,
    aten.__lshift__.Scalar: _shift_left,
    aten.__rshift__.Scalar: _shift_right,
}


class OnlyConvertibleOps(TorchDispatchMode):
    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        return _REWRITES.get(func, func)(*args, **(kwargs or {}))
