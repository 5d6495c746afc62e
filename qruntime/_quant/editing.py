"""Change some of a quantized tensor's groups, and leave every bit of the others."""

from collections.abc import Callable
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from qruntime._quant.format import Format
from qruntime._quant.packed import Shape
from qruntime._quant.values import Quantized, nearest_codes, spread, widen


def _sides(format: Format, shape: Shape) -> list[int]:
    """Along each axis, how many values share a scale."""
    block = (*[1] * len(shape), *(format.block or (1, 1)))[-len(shape) :]
    counts = format.scale_shape(shape)
    return [size if count == 1 else side for size, count, side in zip(shape, counts, block, strict=True)]


def per_group(x: Tensor, format: Format, reduce: Callable[[Tensor, int], Tensor]) -> Tensor:
    """Reduce the values that share a scale. A partial group is padded with zeros."""
    for axis, side in enumerate(_sides(format, tuple(x.shape))):
        if side > 1:
            if short := -x.shape[axis] % side:
                x = F.pad(x, (*[0, 0] * (x.dim() - 1 - axis), 0, short))
            x = reduce(x.unflatten(axis, (-1, side)), axis + 1)
    return x


def _where(condition: Tensor, chosen: Tensor, other: Tensor) -> Tensor:
    if chosen.element_size() > 1:
        return torch.where(condition, chosen, other)
    return torch.where(condition, chosen.view(torch.uint8), other.view(torch.uint8)).view(chosen.dtype)


def _with_scales(old: Quantized, scale: Tensor, offset: Tensor | None, is_exact: bool) -> Quantized:
    """Given in fp32, they take the old dtypes where those hold them: exactly, or else to their usual precision."""

    def narrowed(grid: Tensor, like: Tensor) -> Tensor | None:
        cast = grid.cpu().to(like.dtype).to(grid.device) if like.element_size() == 1 else grid.to(like.dtype)
        precision = 0 if is_exact else torch.finfo(like.dtype).eps
        return cast if torch.isclose(widen(cast), grid, precision, 0, equal_nan=True).all() else None

    narrow_scale = narrowed(scale, old.scale)
    narrow_offset = None if offset is None or old.offset is None else narrowed(offset, old.offset)
    if narrow_scale is None or (offset is not None and narrow_offset is None):
        return replace(old, scale=scale, offset=offset)
    return replace(old, scale=narrow_scale, offset=narrow_offset)


def scaled(old: Quantized, factors: Tensor) -> Quantized | None:
    """The same codes, times a factor for each value. None unless all that share a scale have the same."""
    shape = tuple(factors.shape)
    grid = factors[tuple(slice(None, None, side) for side in _sides(old.format, shape))]
    if not (spread(grid, old.format, shape) == factors).all():
        return None
    if old.global_scale is not None and (grid == (first := grid.flatten()[0])).all() and first > 0:
        return replace(old, global_scale=old.global_scale * first)
    offset = None if old.offset is None else old.offset.float() * grid
    return _with_scales(old, widen(old.scale) * grid, offset, is_exact=True)


def _rounded(target: Tensor, scales: Quantized) -> Quantized:
    """The nearest codes, against these scales."""
    format, shape = scales.format, target.shape
    step = widen(scales.scale) if scales.global_scale is None else widen(scales.scale) * _overall(scales)
    if scales.offset is not None:
        target = target - spread(scales.offset.float(), format, shape)
    steps = target / spread(torch.where(step == 0, 1, step), format, shape)
    if scales.zero_point is not None:
        steps += spread(scales.zero_point.float(), format, shape)
    return replace(scales, codes=nearest_codes(steps, format))


def _overall(values: Quantized) -> Tensor | float:
    return 1.0 if values.global_scale is None else values.global_scale


def _taking_scales(old: Quantized, fresh: Quantized, groups: Tensor) -> Quantized:
    """`old` with the ranges of `fresh` for some of its groups, expressed in its own parts."""
    scale, offset = widen(fresh.scale) * _overall(fresh) / _overall(old), None
    if old.zero_point is not None and fresh.offset is not None:  # Such a range has to include zero.
        top = old.format.code_range[1]
        low, high = fresh.offset.float().clamp(max=0), (fresh.offset.float() + top * scale).clamp(min=0)
        scale = (high - low) / top
        zero_point = (-low / scale).nan_to_num(0).round().clamp(0, top).to(torch.uint8)
        old = replace(old, zero_point=torch.where(groups, zero_point, old.zero_point))
    elif old.offset is not None and fresh.offset is not None:
        offset = torch.where(groups, fresh.offset.float(), old.offset.float())
    return _with_scales(old, torch.where(groups, scale, widen(old.scale)), offset, is_exact=False)


def spliced(old: Quantized, fresh: Quantized, target: Tensor, touched: Tensor) -> Quantized:
    """`old`, with its `touched` values as near to `target` as they can be. `fresh` is `target`, quantized.

    A touched group keeps its scale, and so its other values, unless the fresh one brings it nearer: as a whole, or in
    its worst value, which the old range may have clipped.
    """
    format = old.format
    if old.global_scale is not None and not old.global_scale.all():  # It was all zeros, and could hold nothing else.
        is_zero = old.global_scale == 0
        scale = _where(is_zero, torch.zeros_like(old.scale.view(torch.uint8)).view(old.scale.dtype), old.scale)
        old = replace(old, scale=scale, global_scale=old.global_scale + is_zero)

    def errors(scales: Quantized) -> Tensor:
        squares = (_rounded(target, scales).values() - target).square_()
        return torch.stack([per_group(squares, format, torch.sum), per_group(squares, format, torch.amax)])

    groups = per_group(touched, format, torch.any)
    groups = groups & ~(errors(old) <= errors(_taking_scales(old, fresh, groups))).all(0)  # NaN counts against the old.
    new = _rounded(target, _taking_scales(old, fresh, groups))
    return replace(new, codes=_where(touched | spread(groups, format, target.shape), new.codes, old.codes))
