"""How a weight is held on an NPU: codes as the vendor's products read them, and scales converted ahead of time.

| part         | shape                     | holds                                                                  |
|--------------|---------------------------|------------------------------------------------------------------------|
| codes        | int8 [N, K]               | signed codes, which the products take as a transposed view             |
|              | int32 [K, N / 8]          | signed nibbles, the first in the lowest bits                           |
| scale, shift | [groups, N]               | the canonical scales and offsets or zero points, transposed            |
| half_scale   | bf16 [groups, N]          | s in the vendor's `(code + o) * s`, unless `scale` serves as it is     |
| half_offset  | bf16 [groups, N]          | o; zeros where the grouped product demands one and has no use for it   |
| group_offset | bf16 [groups, N]          | what is added to `code * s` where the grouped product will not add it  |
| wide_scale   | fp32 [1, N]               | the scale of int8 by int8 products, unless `scale` serves as it is     |

A stack has a leading E on each. Scales are bf16 for fp16 inputs too: real ones fall below fp16's normal range.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from qruntime.backend import Encoding, Layout, Packed, PartSpec, Shape, pack_bits, spread_rows, unpack_bits
from qruntime_ascend.limits import INT4_PER_WORD, group_size, why_not_weight

# `(code + o) * s` cannot hold an offset whose scale is 0, so s is at least this share of the offset.
_LEAST_SCALE = 2.0**-16


def pad_columns(tensor: Tensor, columns: int) -> Tensor:
    return tensor if tensor.shape[-1] == columns else F.pad(tensor, (0, columns - tensor.shape[-1]))


def first_columns(tensor: Tensor, columns: int) -> Tensor:
    return tensor if tensor.shape[-1] == columns else tensor[..., :columns].contiguous()


def _bytes_of(words: Tensor) -> Tensor:
    # In a GE graph a view to a narrower type adds an axis, so the shape is set again afterwards.
    return words.unsqueeze(-1).view(torch.uint8).flatten(-2)


class Weight(NamedTuple):
    """The operands of a product. Scales and offsets are `[N]`, or `[groups, N]` if `group` is not 0."""

    codes: Tensor  # [K, N] or [K, N / 8], with a leading E if there are several experts, as the rest have.
    scale: Tensor
    offset: Tensor | None
    group_offset: Tensor | None
    wide_scale: Tensor | None
    group: int
    columns: int  # N before padding.


class Storage:
    """The parts that hold one kind of weight."""

    def __init__(self, encoding: Encoding, shape: Shape) -> None:
        self.encoding, self.shape, format = encoding, shape, encoding.format
        columns, inner = shape[-2:]
        # The grouped product refuses a single expert, so a stack of one is held as a matrix.
        self.stack = shape[:-2] if len(shape) == 3 and shape[0] > 1 else ()
        self.group = group_size(format, inner)
        self.adds_offsets_apart = bool(self.stack and self.group and format.kind == "uint")
        # Words are whole, and so are the grouped product's groups.
        self.padded_columns = columns + (-columns % INT4_PER_WORD if format.bits == 4 else 0)
        self.padded_inner = inner + (-inner % self.group if self.stack and self.group else 0)
        self.specs = self._specs()

    def _specs(self) -> dict[str, PartSpec]:
        encoding, format = self.encoding, self.encoding.format
        *leading, rows, groups = format.scale_shape(self.shape)
        stored, converted = (*leading, groups, rows), (*self.stack, groups, self.padded_columns)
        words = ((*self.stack, self.padded_inner, self.padded_columns // INT4_PER_WORD), torch.int32)
        specs: dict[str, PartSpec] = {
            "codes": words if format.bits == 4 else ((*self.stack, *self.shape[-2:]), torch.int8),
            "scale": (stored, encoding.scale_dtype),
        }
        if encoding.offset_dtype:
            specs["shift"] = (stored, encoding.offset_dtype)
        divides_offsets = format.kind == "uint" and not encoding.has_zero_point and not self.adds_offsets_apart
        if divides_offsets or specs["scale"] != (converted, torch.bfloat16):
            specs["half_scale"] = (converted, torch.bfloat16)
        if self.stack or format.kind == "uint":
            specs["half_offset"] = (converted, torch.bfloat16)
        if self.adds_offsets_apart:
            specs["group_offset"] = (converted, torch.bfloat16)
        if format.element == "int8" and not self.group and specs["scale"] != (converted, torch.float32):
            specs["wide_scale"] = (converted, torch.float32)
        return specs

    def weight(self, packed: Packed) -> Weight:
        parts = dict(zip(self.specs, packed.parts, strict=True))
        codes, scale, offset = parts["codes"], parts.get("half_scale", parts["scale"]), parts.get("half_offset")
        wide = None
        if not self.group:
            scale, offset = scale.squeeze(-2), None if offset is None else offset.squeeze(-2)
            if self.encoding.format.element == "int8":
                wide = parts.get("wide_scale", parts["scale"]).squeeze(-2)
        codes = codes.transpose(-1, -2) if codes.dtype == torch.int8 else codes
        return Weight(codes, scale, offset, parts.get("group_offset"), wide, self.group, self.shape[-2])

    def pack(self, canonical: Packed) -> list[Tensor]:
        data, scale, *shift = canonical.parts
        parts = {"codes": self._signed_codes(data), "scale": scale.mT}
        if shift:
            parts["shift"] = shift[0].mT
        parts |= self._converted_scales(*map(self._by_column, canonical.parts[1:]))
        return [parts[name].to(dtype).contiguous().view(size) for name, (size, dtype) in self.specs.items()]

    def unpack(self, packed: Packed) -> list[Tensor]:
        parts = dict(zip(self.specs, packed.parts, strict=True))
        grids = (parts[name].mT.contiguous() for name in ("scale", "shift") if name in parts)
        return [self._canonical_data(parts["codes"], self.shape), *grids]

    def unpack_selected(self, packed: Packed, index: Tensor) -> list[Tensor] | None:
        if len(self.shape) == 3 and not self.stack:
            return None  # A stack of one has nothing else to unpack.
        parts = dict(zip(self.specs, packed.parts, strict=True))
        codes, axis = parts["codes"], 0 if self.stack else 1
        if self.stack or codes.dtype == torch.int8:
            data = self._canonical_data(codes.index_select(0, index), (index.shape[0], *self.shape[1:]))
        else:
            pairs = _bytes_of(codes).index_select(1, index // 2) ^ 0x88
            data = pack_bits(torch.where(index % 2 == 0, pairs & 15, pairs >> 4).T, 4)
        grids = (parts[name].index_select(axis, index).mT.contiguous() for name in ("scale", "shift") if name in parts)
        return [data, *grids]

    def _signed_codes(self, data: Tensor) -> Tensor:
        """Canonical codes, but for int8's, are unsigned. Flipping the top bit takes half of their range off."""
        format = self.encoding.format
        if format.bits == 8:
            return data if format.kind == "int" else (data ^ 0x80).view(torch.int8)
        nibbles = pad_columns(unpack_bits(data ^ 0x88, 4, self.shape[-1]), self.padded_inner)
        data = pack_bits(pad_columns(nibbles.mT, self.padded_columns), 4)
        return data.unflatten(-1, (-1, 4)).view(torch.int32)

    def _canonical_data(self, codes: Tensor, shape: Shape) -> Tensor:
        format, (columns, inner) = self.encoding.format, self.shape[-2:]
        if format.bits == 8:
            return (codes if format.kind == "int" else codes.view(torch.uint8) ^ 0x80).view(shape)
        return pack_bits(unpack_bits(_bytes_of(codes) ^ 0x88, 4, columns).mT[..., :inner].reshape(shape), 4)

    def _by_column(self, grid: Tensor) -> Tensor:
        """fp32 `[..., groups, N]`, whatever the granularity."""
        return pad_columns(spread_rows(grid.float(), self.encoding.format, self.shape).mT, self.padded_columns)

    def _converted_scales(self, scale: Tensor, shift: Tensor | None = None) -> dict[str, Tensor]:
        """Each converted part that this weight has, in fp32, and perhaps some that it has no use for."""
        parts = {"half_scale": scale, "wide_scale": scale}
        if shift is None:
            return parts | ({"half_offset": torch.zeros_like(scale)} if self.stack else {})
        middle = 1 << (self.encoding.format.bits - 1)
        # The value of the middle code, which is 0 once the codes are signed.
        centre = (middle - shift) * scale if self.encoding.has_zero_point else shift + middle * scale
        if self.adds_offsets_apart:
            return parts | {"half_offset": torch.zeros_like(scale), "group_offset": centre}
        if self.encoding.has_zero_point:
            return parts | {"half_offset": middle - shift}
        least = centre.abs() * _LEAST_SCALE
        scale = torch.where(scale.abs() < least, least, scale).bfloat16().float()
        return {"half_scale": scale, "half_offset": centre / torch.where(scale == 0, 1, scale)}


class AscendLayout(Layout):
    name = "ascend-nd"

    def accepts(self, encoding: Encoding, shape: Shape, device: torch.device) -> bool:
        return why_not_weight(encoding.format, shape) is None

    def part_specs(self, encoding: Encoding, shape: Shape) -> Sequence[PartSpec]:
        return tuple(Storage(encoding, shape).specs.values())

    def pack(self, canonical: Packed) -> Sequence[Tensor]:
        return Storage(canonical.encoding, canonical.shape).pack(canonical)

    def unpack(self, packed: Packed) -> Sequence[Tensor]:
        return Storage(packed.encoding, packed.shape).unpack(packed)

    def unpack_selected(self, packed: Packed, index: Tensor) -> Sequence[Tensor] | None:
        return Storage(packed.encoding, packed.shape).unpack_selected(packed, index)
