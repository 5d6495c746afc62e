"""New contents for a QTensor whose values were written to, with as little loss as its format allows.

Each function takes the whole tensor, and fp32 tensors of its shape. It returns None where it does not apply.
"""

import math
import warnings
from dataclasses import replace

import torch
from torch import Tensor

from qruntime._ops.convert import dequantize_packed, quantize_packed
from qruntime._quant.editing import per_group, scaled, spliced
from qruntime._quant.joining import Weight
from qruntime._quant.low_rank import add_factors, find_factors, stack_factors
from qruntime._quant.packed import Packed
from qruntime._quant.rotation import rotation_blocks
from qruntime._quant.transform import Transform
from qruntime._tensor.qtensor import QTensor, canonical

# Factors may miss an update by this share of it, which is the most that rounding it to bf16 can have added.
_LOW_RANK_SLACK = 2**-8
# Relative to a weight, the noise that fp32 arithmetic leaves in the difference of two.
_FP32_NOISE = 2**-21


def _norm(x: Tensor) -> float:
    return float(torch.linalg.vector_norm(x))


def _noise(dtype: torch.dtype) -> float:
    return max(torch.finfo(dtype).eps / 2, _FP32_NOISE)


def _factored(q: QTensor, shown: Tensor) -> Tensor:
    """As the matrices that q's low-rank factors multiply to."""
    return shown.flatten(1) if q._arrangement.is_convolution else q._arrangement.store(shown)


def with_scaling(q: QTensor, factors: Tensor) -> Weight | None:
    """Exact, where the scales can take the factors: one for all, for each row, or for each group."""
    transform, stored = q._contents.transform, q._arrangement.store(factors)
    if not (factors.isfinite() & (factors != 0)).all():
        return None
    if transform:
        by_row = _factored(q, factors)
        if not ((stored == stored[..., :1]).all() and (by_row == by_row[..., :1]).all()):
            return None
        transform = transform.map_rows(lambda up: up.float() * by_row[..., :1])
    values = scaled(canonical(q).to_quantized(), stored)
    return None if values is None else (Packed.from_quantized(values), transform)


def with_factors(q: QTensor, old: Tensor, change: Tensor, precision: torch.dtype) -> Weight | None:
    """An update of low rank joins the factors, and the codes stay. The new values were rounded to `precision`."""
    if q.dim() < 2 or not math.isfinite(_norm(change)):
        return None
    transform, shape = q._contents.transform, _factored(q, old).shape
    matrices, changes = (_factored(q, each).reshape(-1, *shape[-2:]) for each in (old, change))
    found = []
    for index, (matrix, update) in enumerate(zip(matrices, changes, strict=True)):
        size, weight_size = _norm(update), _norm(matrix.norm(dim=1)[update.any(1)])
        # Next to a huge update, what they miss must still be small for the weight.
        tolerance = _LOW_RANK_SLACK * min(size, 2 * weight_size) + _noise(precision) * weight_size
        if (factors := find_factors(update, tolerance)) is None or tolerance > size / 2 > 0:
            return None
        if transform.up is not None and transform.down is not None:
            own = tuple(each.reshape(-1, *each.shape[-2:])[index] for each in (transform.up, transform.down))
            factors = add_factors((own[0], own[1]), factors, 2 * tolerance)
        found.append(factors)
    up, down = (each.view(*shape[:-2], *each.shape[1:]) for each in stack_factors(found))
    return q._contents.packed, replace(transform, up=up, down=down) if up.numel() else _without_factors(transform)


def _without_factors(transform: Transform) -> Transform:
    return replace(transform, up=None, down=None)


def _touched_codes(q: QTensor, changed: Tensor) -> Tensor:
    transform = q._contents.transform
    touched = Transform(permutation=transform.permutation).moved(q._arrangement.store(changed)).clone()
    for columns, size in rotation_blocks(touched.shape[-1], transform.rotation) if transform.rotation else ():
        blocks = touched[..., columns].unflatten(-1, (-1, size))
        blocks |= blocks.any(-1, keepdim=True)
    return touched


def _freed_of_replaced_rows(q: QTensor, new: Tensor, change: Tensor, changed: Tensor) -> tuple[Transform, Tensor]:
    """A row that was wholly replaced has no use for its factors, which would only have to be cancelled.

    Returns the transform, and `changed` with all of those rows.
    """
    transform = q._contents.transform
    if transform.up is None:
        return transform, changed
    sizes, moves = (torch.linalg.vector_norm(_factored(q, each), dim=-1, keepdim=True) for each in (new, change))
    by_row = _factored(q, changed)
    is_replaced = (by_row | _factored(q, new == 0)).all(-1, keepdim=True) & ~(moves <= sizes / 2)
    up = transform.up.masked_fill(is_replaced, 0)
    transform = replace(transform, up=up) if up.any() else _without_factors(transform)
    return transform, q._arrangement.show_factored(by_row | is_replaced, q.shape)


def with_rounding(q: QTensor, new: Tensor, change: Tensor, changed: Tensor) -> Weight:
    """The groups that hold a changed value are quantized again. Warns if little of the change is left."""
    old, (transform, changed) = canonical(q), _freed_of_replaced_rows(q, new, change, changed)
    if (low_rank := transform.low_rank()) is not None:
        new = new - q._arrangement.show_factored(low_rank, q.shape)
    target, touched = transform.to_stored(q._arrangement.store(new)), _touched_codes(q, changed)
    before = dequantize_packed(old, torch.float32)
    wanted, packed = (target - before).masked_fill_(~touched, 0), quantize_packed(target, q.format)
    size, after = _norm(wanted), dequantize_packed(packed, torch.float32)
    count = touched.count_nonzero()
    is_rewritten = count == touched.numel() or (
        2 * count > touched.numel() and per_group(touched, q.format, torch.any).all()
    )
    if not is_rewritten or _norm(after - target) >= size:
        packed = Packed.from_quantized(spliced(old.to_quantized(), packed.to_quantized(), target, touched))
        after = dequantize_packed(packed, torch.float32)
    kept = after.sub_(before).mul_(wanted).sum()
    if kept < size**2 / 2 < math.inf and size > _noise(q.dtype) / 2 * _norm(before.masked_fill_(~touched, 0)):
        warnings.warn(
            f"most of a change to a {q.format} QTensor was rounded away, since it is small beside the steps of that "
            "format and not of low rank; to keep it, call qruntime.dequantize_model first",
            stacklevel=2,
        )
    return packed, transform
