"""New contents for a QTensor whose values were written to, with as little loss as its format allows.

Each function takes the whole tensor, and fp32 tensors of its shape. It returns None where it does not apply.
"""

import math
import traceback
import warnings
from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from qruntime._ops.convert import dequantize_packed, quantize_packed
from qruntime._quant.editing import per_group, scaled, spliced
from qruntime._quant.joining import Weight
from qruntime._quant.low_rank import MAX_RANK, add_factors, find_factors, find_row_gains, stack_factors
from qruntime._quant.packed import Packed
from qruntime._quant.rotation import rotation_blocks
from qruntime._quant.transform import Transform
from qruntime._tensor.qtensor import QTensor, canonical

# Factors may miss an update by this share of it, which is the most that rounding it to bf16 can have added.
_LOW_RANK_SLACK = 2**-8
# Relative to a weight, the noise that fp32 arithmetic leaves in the difference of two.
_FP32_NOISE = 2**-21
# A write that is no adapter's merge is seldom a rescaling, so it is searched for one only up to this rank.
_QUICK_RANK = 32
# The share of an adapter's update that rounding may miss.
_MERGE_SLACK = 0.1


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


def is_adapter_merge() -> bool:
    """Whether peft is merging or unmerging an adapter. Its writes are plain ones, so only the call stack can tell."""
    frames = (frame for frame, _ in traceback.walk_stack(None))
    return any(f.f_code.co_name in ("merge", "unmerge") and f.f_globals["__name__"].startswith("peft.") for f in frames)


def _tolerances(matrix: Tensor, update: Tensor, precision: torch.dtype) -> tuple[float, float]:
    """How much of an update factors may miss, and how much of it may be rounding noise."""
    weight_size = _norm(matrix.norm(dim=1)[update.any(1)])
    # Even for a huge update, the factors' error must be small beside the weight.
    return _LOW_RANK_SLACK * min(_norm(update), 2 * weight_size), _noise(precision) * weight_size


def _with_factors(
    q: QTensor, weight: Weight, old: Tensor, change: Tensor, precision: torch.dtype, is_merge: bool, any_rank: bool
) -> Weight | None:
    """An update of low rank joins the factors of `weight`, whose values are `old`."""
    (packed, transform), shape = weight, _factored(q, old).shape
    matrices, changes = (_factored(q, each).reshape(-1, *shape[-2:]) for each in (old, change))
    found = []
    for index, (matrix, update) in enumerate(zip(matrices, changes, strict=True)):
        tolerance, noise = _tolerances(matrix, update, precision)
        if not is_merge and tolerance + noise > _norm(update) / 2 > 0:
            return None
        if (factors := find_factors(update, tolerance, noise, any_rank)) is None:
            return None
        if transform.up is not None and transform.down is not None:
            own = tuple(each.reshape(-1, *each.shape[-2:])[index] for each in (transform.up, transform.down))
            factors = add_factors((own[0], own[1]), factors, 2 * (tolerance + noise))
        found.append(factors)
    up, down = (each.view(*shape[:-2], *each.shape[1:]) for each in stack_factors(found))
    return packed, replace(transform, up=up, down=down) if up.numel() else _without_factors(transform)


def _rescalings(
    q: QTensor, old: Tensor, change: Tensor, precision: torch.dtype, is_merge: bool
) -> Iterator[tuple[Weight, Tensor]]:
    """q with its outputs or inputs scaled so that the rest of the change has a low rank; and those factors."""
    matrix, update = _factored(q, old), _factored(q, change)
    if matrix.dim() != 2:
        return
    tolerance = sum(_tolerances(matrix, update, precision))
    gains = find_row_gains(matrix, update, tolerance, MAX_RANK if is_merge else _QUICK_RANK)
    if gains is not None:
        factors = q._arrangement.show_factored((1 + gains).expand_as(matrix), q.shape)
        if (weight := with_scaling(q, factors)) is not None:
            yield weight, factors
    # IA3 scales a feed-forward layer's inputs, and DoRA an embedding's columns.
    if is_merge and not q._arrangement.is_convolution:
        gains = find_row_gains(matrix.T, update.T, tolerance)
        if gains is not None and (columns := 1 + gains[:, 0]).all():
            own = q._contents.transform
            channel_scale = columns if own.channel_scale is None else own.channel_scale * columns
            transform = replace(own, channel_scale=channel_scale, down=None if own.down is None else own.down * columns)
            yield (q._contents.packed, transform), q._arrangement.show(columns.expand_as(matrix), q.shape)


def with_same_codes(q: QTensor, old: Tensor, change: Tensor, precision: torch.dtype, is_merge: bool) -> Weight | None:
    """Keep an update in the scales and in low-rank factors. The new values were rounded to `precision`."""
    if q.dim() < 2 or not math.isfinite(_norm(change)):
        return None
    own = q._contents.packed, q._contents.transform
    if weight := _with_factors(q, own, old, change, precision, is_merge, any_rank=False):
        return weight
    for rescaled, factors in _rescalings(q, old, change, precision, is_merge):
        rest = torch.addcmul(change, old, 1 - factors)
        # Treat it as a merge, so that the rescaling is kept even if the rest is only rounding noise.
        if weight := _with_factors(q, rescaled, old * factors, rest, precision, is_merge=True, any_rank=False):
            return weight
    return _with_factors(q, own, old, change, precision, is_merge, any_rank=True) if is_merge else None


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


def with_rounding(q: QTensor, new: Tensor, change: Tensor, changed: Tensor, is_merge: bool) -> Weight:
    """The groups that hold a changed value are quantized again. Warns if the change is lost; a merge raises."""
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
    miss = _norm(after.sub_(before).sub_(wanted).masked_fill_(~touched, 0))
    if is_merge and not miss <= _MERGE_SLACK * size:
        raise RuntimeError(
            f"merging this adapter into a {q.format} weight would miss its update by {miss / size:.0%}, since the "
            "update is not of low rank; call qruntime.dequantize_model first, then merge, and quantize again"
        )
    if size / 2 < miss < math.inf and size > _noise(q.dtype) / 2 * _norm(before.masked_fill_(~touched, 0)):
        warnings.warn(
            f"most of a change to a {q.format} QTensor was rounded away, since it is small beside the steps of that "
            "format and not of low rank; to keep it, call qruntime.dequantize_model first",
            stacklevel=2,
        )
    return packed, transform
