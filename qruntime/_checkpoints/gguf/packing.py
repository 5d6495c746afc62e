"""From our canonical parts to a tensor's blocks. Codes are carried over, never rounded again."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from qruntime._checkpoints.gguf.blocks import LAYOUTS, BlockFields
from qruntime._checkpoints.gguf.container import block_size
from qruntime._checkpoints.gguf.unpacking import CHUNK_VALUES
from qruntime._quant.bits import unpack_bits
from qruntime._quant.format import Format
from qruntime._quant.packed import Packed
from qruntime._quant.values import widen

_GROUP = 32
# What rounding to fp16 may cost a scale, as a share of the tensor's largest. It costs normal numbers half of this.
_MAX_ROUNDING = 2**-10


def plain_type(format: Format, has_zero_point: bool = False) -> str:
    """The narrowest type with a scale for each block that holds a format. Raises ValueError if there is none."""
    # A zero point is taken off the codes, for one more bit: as an offset it would be rounded.
    kind, bits = ("int", format.bits + 1) if has_zero_point else (format.kind, format.bits)
    widths = {"int": {4: "Q4_0", 5: "Q5_0", 8: "Q8_0"}, "uint": {4: "Q4_1", 5: "Q5_1"}}.get(kind, {})
    tables = {"iq4": "IQ4_NL", "mxfp4": "MXFP4"}
    type = tables.get(format.element) or next((name for width, name in widths.items() if bits <= width), None)
    if type is None or (format.group_size or _GROUP) % _GROUP:
        raise ValueError(
            f"no type is written for {format}, only for int2 to int8, uint1 to uint5, iq4 and mxfp4, "
            f"in groups of a multiple of {_GROUP}"
        )
    return type


def _levels(packed: Packed) -> list[Tensor]:
    """d and s, and then any m and t, of a matrix with sub-scales."""
    _, *subs, supers = packed.parts
    if packed.format.bits == 2:
        subs = [unpack_bits(sub.view(torch.uint8), 4, 2 * sub.shape[-1]).view(torch.int8) for sub in subs]
    return [level for index, sub in enumerate(subs) for level in (supers[..., index :: len(subs)], sub)]


def _sub_scaled_type(packed: Packed) -> str | None:
    format, subs = packed.format, torch.stack(_levels(packed)[1::2])
    least, greatest = map(int, subs.aminmax())
    for type, layout in LAYOUTS.items():
        own, span = Format.parse(layout.format), layout.sub_scale_range
        holds_codes = own.kind == format.kind and (own == format if own.table else own.bits >= format.bits)
        holds_groups = (format.group_size or 0) % (own.group_size or 0) == 0
        if span and holds_codes and holds_groups and span[0] <= least and greatest <= span[1]:
            return type
    return None


def choose_type(packed: Packed) -> tuple[str, bool]:
    """The type for a weight, and whether it rounds scales that have more digits than fp16. Raises ValueError."""
    format, encoding = packed.format, packed.encoding
    if encoding.has_sub_scales and (found := _sub_scaled_type(packed)):
        return found, False
    type = plain_type(format, encoding.has_zero_point)
    if packed.shape[-1] % _GROUP:
        raise ValueError(f"its rows have {packed.shape[-1]} values, and those of {type} a multiple of {_GROUP}")
    if type == "MXFP4":
        if encoding.scale_dtype != format.scale_dtype:
            raise ValueError(f"MXFP4 needs scales in {format.scale_dtype}, not {encoding.scale_dtype}")
        return type, False
    parts, is_rounded = packed.flattened().named_parts(), False
    for scales in (widen(parts[name]) for name in ("scale", "offset") if name in parts):
        error, largest = (scales.half().float() - scales).abs().max(), scales.abs().max()
        if not error <= largest * _MAX_ROUNDING + 2**-25:  # Half the least fp16.
            raise ValueError(f"{type} has fp16 scales, which cannot hold those of this {format}: up to {largest:.3g}")
        is_rounded |= bool(error > 2**-25)
    return type, is_rounded


def _chunks(packed: Packed) -> Iterator[Packed]:
    """Some rows at a time, for a format whose scales span no rows."""
    rows, columns = math.prod(packed.shape[:-1]), packed.shape[-1]
    for parts in zip(*(part.view(rows, -1).split(CHUNK_VALUES // columns + 1) for part in packed.parts), strict=True):
        yield Packed(packed.encoding, (len(parts[0]), columns), parts)


def _blocks(packed: Packed, type: str) -> BlockFields:
    layout, values, (rows, columns) = LAYOUTS[type], packed.to_quantized(), packed.shape
    own, count = Format.parse(layout.format), rows * columns // block_size(type)[0]

    def regrouped(grid: Tensor) -> Tensor:
        """One for each of the type's groups."""
        size = min(packed.format.group_size or columns, columns)
        return grid.repeat_interleave(size // (own.group_size or size), -1)[:, : columns // (own.group_size or size)]

    codes = values.codes.view(torch.uint8)  # Sums wrap around, as two's complement needs.
    if values.zero_point is not None:
        codes = codes - regrouped(values.zero_point).repeat_interleave(_GROUP, -1)
    if own.kind == "int" and own.bits < 8:
        codes = codes + (1 << (own.bits - 1))
    fields = {"codes": codes}
    if layout.sub_scale_range:
        levels = zip("dsmt", _levels(packed), strict=False)
        fields |= {name: regrouped(level) if name in "st" else level for name, level in levels}
    else:
        fields["d"] = regrouped(values.scale.view(torch.uint8) if type == "MXFP4" else values.scale.half())
        fields |= {} if values.offset is None else {"m": regrouped(values.offset.half())}
    arrays: dict[str, Any] = {name: field.reshape(count, -1).numpy() for name, field in fields.items()}
    return BlockFields(**arrays)


def pack(packed: Packed, type: str) -> np.ndarray:
    """The bytes of a weight on the CPU, whose scales span no rows."""
    return np.concatenate([LAYOUTS[type].write(_blocks(chunk, type)) for chunk in _chunks(packed)])
