"""Scales in two levels, as GGUF's K types have them: a small integer for each group, times an fp16 super-scale.

    value = code * (sub_scale * super_scale) + sub_offset * super_offset

Both products are exact in fp32, so `Quantized` holds them flat and only `Packed` knows of the two levels.
"""

import torch
from torch import Tensor

from qruntime._quant.bits import pack_bits, unpack_bits
from qruntime._quant.format import Format

SUPER_COLUMNS = 256


def can_have_sub_scales(format: Format) -> bool:
    is_plain = 2 <= format.bits < 8 and format.scale_dtype.itemsize > 1
    return is_plain and format.granularity == "group" and format.group_size in (16, 32)


def sub_scale_parts(format: Format, shape: tuple[int, ...]) -> dict[str, tuple[tuple[int, ...], torch.dtype]]:
    """Sub-scales are signed bytes, or for a 2-bit element a bit stream of unsigned nibbles. Each super-scale is
    followed by its super-offset, if the element is asymmetric."""
    if shape[-1] % SUPER_COLUMNS:
        raise ValueError(f"sub-scales need rows of a multiple of {SUPER_COLUMNS} values, got {shape[-1]}")
    names = ("sub_scale", "sub_offset") if format.kind == "uint" else ("sub_scale",)
    subs = (*shape[:-1], format.scale_shape(shape)[-1] // (2 if format.bits == 2 else 1))
    supers = (*shape[:-1], shape[-1] // SUPER_COLUMNS * len(names))
    return dict.fromkeys(names, (subs, torch.int8)) | {"super_scale": (supers, torch.float16)}


def pack_levels(format: Format, levels: list[tuple[Tensor, Tensor]]) -> list[Tensor]:
    """The parts, from a pair of int8 `[..., groups]` and fp16 `[..., K / 256]` for the scales, then for any offsets."""
    subs, supers = zip(*levels, strict=True)
    if format.bits == 2:
        if any(((sub < 0) | (sub > 15)).any() for sub in subs):
            raise ValueError(f"the sub-scales of {format} must be from 0 to 15")
        subs = tuple(pack_bits(sub.view(torch.uint8), 4).view(torch.int8) for sub in subs)
    return [*(sub.contiguous() for sub in subs), torch.stack(supers, -1).flatten(-2)]


def flat_scales(format: Format, *parts: Tensor) -> list[Tensor]:
    """From those parts, the fp32 scales and then any offsets."""
    *subs, supers = parts
    assert format.group_size is not None
    flat = []
    for index, sub in enumerate(subs):
        if format.bits == 2:
            sub = unpack_bits(sub.view(torch.uint8), 4, 2 * sub.shape[-1])
        factors = supers[..., index :: len(subs), None].float()
        flat.append((sub.unflatten(-1, (factors.shape[-2], SUPER_COLUMNS // format.group_size)) * factors).flatten(-2))
    return flat
