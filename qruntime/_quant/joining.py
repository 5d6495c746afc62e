"""Join weights along an axis. No value changes, and nothing is requantized.

Axes count from the end: -1 for columns, -2 for rows. What cannot be joined raises ValueError.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from qruntime._quant.bits import pack_bits, unpack_bits
from qruntime._quant.packed import Packed, Shape
from qruntime._quant.slicing import by_row, scale_span
from qruntime._quant.transform import NO_TRANSFORM, Transform
from qruntime._quant.values import widen

Weight = tuple[Packed, Transform]
"""Canonical codes, and what goes with them."""

# Along how many of the last axes the scales of a granularity have one entry for all.
_SHARED_AXES = {"channel": 1, "expert": 2}


def join(weights: Sequence[Weight], axis: int) -> Weight:
    """The codes share no memory with those of the pieces."""
    packs, transforms = zip(*weights, strict=True)
    packed = _join_codes(packs, axis)
    return packed, _join_transforms(transforms, [pack.shape for pack in packs], axis, packed.device)


def stack(weights: Sequence[Weight]) -> Weight:
    """`[E, N, K]` from matrices."""

    def as_stack(packed: Packed, transform: Transform) -> Weight:
        parts = tuple(part[None] if part.dim() else part for part in packed.parts)
        return Packed(packed.encoding, (1, *packed.shape), parts), transform.map(lambda tensor: tensor[None])

    return join([as_stack(*weight) for weight in weights], -3)


def _are_same(tensors: Sequence[Tensor]) -> bool:
    """False where finding out would wait for a device, or there are no numbers to read."""
    first, *others = tensors
    is_readable = type(first) is Tensor and first.is_cpu
    return all(other is first or (is_readable and torch.equal(widen(other), widen(first))) for other in others)


def _cat(tensors: Sequence[Tensor], axis: int) -> Tensor:
    if len({tensor.dtype for tensor in tensors}) > 1:
        return torch.cat([widen(tensor) for tensor in tensors], axis)
    if tensors[0].element_size() > 1:
        return torch.cat(list(tensors), axis)
    return torch.cat([tensor.view(torch.uint8) for tensor in tensors], axis).view(tensors[0].dtype)


def _shares_scales(packed: Packed, axis: int) -> bool:
    granularity = packed.format.granularity
    return granularity == "tensor" or -axis <= _SHARED_AXES.get(granularity, 0)


def _scales_fit(packs: Sequence[Packed], axis: int) -> bool:
    """Whether the result can have the pieces' format."""
    format = packs[0].format
    if any(p.format != format for p in packs) or any(p.shape[axis] % scale_span(format, axis) for p in packs[:-1]):
        return False
    named = [pack.named_parts() for pack in packs]
    grids = (name for name in named[0] if name not in ("data", "global_scale"))
    return not _shares_scales(packs[0], axis) or all(_are_same([each[name] for each in named]) for name in grids)


def _join_codes(packs: Sequence[Packed], axis: int) -> Packed:
    """Scales that would straddle a seam between rows are repeated for each row."""
    if len({(*p.shape[:axis], *p.shape[axis:][1:]) for p in packs}) > 1:
        raise ValueError(f"weights of the shapes {' and '.join(str(p.shape) for p in packs)} cannot be joined")
    if len({pack.encoding for pack in packs}) > 1:
        packs = [pack.flattened() for pack in packs]
    has_same_parts = len({tuple(pack.named_parts()) for pack in packs}) == 1
    if axis < -1 and has_same_parts and not _scales_fit(packs, axis):
        packs = [by_row(pack) for pack in packs]
    if not (has_same_parts and _scales_fit(packs, axis)):
        kinds = {f"{p.format}{' with zero points' * p.encoding.has_zero_point}" for p in packs}
        raise ValueError(f"weights that the model holds as one are stored differently: {' and '.join(sorted(kinds))}")
    first, named, parts = packs[0], [pack.named_parts() for pack in packs], {}
    for name in named[0]:
        pieces = [each[name] for each in named]
        if name == "data" and axis == -1 and any(p.shape[-1] * p.format.bits % 8 for p in packs[:-1]):
            codes = [unpack_bits(p.parts[0], p.format.bits, p.shape[-1]) for p in packs]
            parts[name] = pack_bits(torch.cat(codes, -1), first.format.bits)
        elif name == "global_scale":
            parts[name] = _join_global_scales(pieces, packs, axis)
        else:
            parts[name] = pieces[0].clone() if name != "data" and _shares_scales(first, axis) else _cat(pieces, axis)
    encoding = replace(
        first.encoding,
        scale_dtype=parts["scale"].dtype if "scale" in parts else first.encoding.scale_dtype,
        offset_dtype=parts["offset"].dtype if "offset" in parts else first.encoding.offset_dtype,
        row_global_scale="global_scale" in parts and parts["global_scale"].dim() > 0,
    )
    shape = list(first.shape)
    shape[axis] = sum(pack.shape[axis] for pack in packs)
    return Packed(encoding, tuple(shape), tuple(parts.values()))


def _join_global_scales(scales: Sequence[Tensor], packs: Sequence[Packed], axis: int) -> Tensor:
    if (axis == -1 or scales[0].dim() == 0) and _are_same(scales):
        return scales[0].clone()
    if axis == -1:
        raise ValueError("weights with different global scales cannot be joined along their inputs")
    return torch.cat([scale.expand(*pack.shape[:-1], 1) for scale, pack in zip(scales, packs, strict=True)], axis)


def _join_transforms(
    transforms: Sequence[Transform], shapes: Sequence[Shape], axis: int, device: torch.device
) -> Transform:
    if not any(transforms):
        return NO_TRANSFORM
    rotation = transforms[0].rotation
    is_cut = axis == -1 and rotation and any(shape[-1] % rotation for shape in shapes[:-1])
    if is_cut or any(transform.rotation != rotation for transform in transforms):
        raise ValueError("the pieces each have their own rotation, which is not supported")

    def vectors(name: str, what: str, neutral: Callable[[int], Tensor]) -> Tensor | None:
        given = [getattr(transform, name) for transform in transforms]
        if all(vector is None for vector in given):
            return None
        pieces = [neutral(s[-1]).expand(*s[:-2], -1) if v is None else v for v, s in zip(given, shapes, strict=True)]
        if axis == -2:  # All rows read the one input.
            if not _are_same(pieces):
                raise ValueError(f"the pieces each have their own {what}, which is not supported")
            return pieces[0].clone()
        if axis == -1 and name == "permutation":
            pieces = [piece + sum(shape[-1] for shape in shapes[:index]) for index, piece in enumerate(pieces)]
        return _cat(pieces, min(axis + 1, -1))

    return Transform(
        vectors("channel_scale", "scales for the inputs", lambda size: torch.ones(size, device=device).float()),
        vectors("permutation", "activation order", lambda size: torch.arange(size, device=device)),
        rotation,
        *_join_factors(transforms, shapes, axis),
    )


def _join_factors(
    transforms: Sequence[Transform], shapes: Sequence[Shape], axis: int
) -> tuple[Tensor | None, Tensor | None]:
    """`down` and `up`. Side by side or one below the other, ranks add up; in a stack, all get the highest."""
    some = next((transform.up for transform in transforms if transform.up is not None), None)
    if some is None:
        return None, None
    pairs = list(zip(transforms, shapes, strict=True))
    downs = [some.new_zeros(*s[:-2], 0, s[-1]) if t.down is None else t.down for t, s in pairs]
    ups = [some.new_zeros(*s[:-1], 0) if t.up is None else t.up for t, s in pairs]
    if axis == -2 and _are_same(downs):
        return downs[0].clone(), _cat(ups, -2)
    if axis == -1 and _are_same(ups):
        return _cat(downs, -1), ups[0].clone()
    ranks = [up.shape[-1] for up in ups]
    margins = [
        (0, max(ranks) - rank) if axis < -2 else (sum(ranks[:index]), sum(ranks[index + 1 :]))
        for index, rank in enumerate(ranks)
    ]
    wide_downs = [F.pad(down, (0, 0, *margin)) for down, margin in zip(downs, margins, strict=True)]
    wide_ups = [F.pad(up, margin) for up, margin in zip(ups, margins, strict=True)]
    return (
        _cat(downs, -2) if axis == -2 else _cat(wide_downs, axis),
        _cat(ups, -1) if axis == -1 else _cat(wide_ups, axis),
    )
