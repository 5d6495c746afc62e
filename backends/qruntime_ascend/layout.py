"""How a weight is held on an NPU: codes as the vendor's matmuls read them, and scales converted ahead of time.

| part         | shape                     | holds                                                                  |
|--------------|---------------------------|------------------------------------------------------------------------|
| codes        | int8 [N, K]               | signed codes, which the matmuls take as a transposed view             |
|              | int32 [K, N / 8]          | signed nibbles, the first in the lowest bits                           |
| scale, shift | [groups, N]               | the canonical scales and offsets or zero points, transposed            |
| half_scale   | bf16 [groups, N]          | s in the vendor's `(code + o) * s`, unless `scale` serves as it is     |
| half_offset  | bf16 [groups, N]          | o; zeros where the grouped matmul demands one and has no use for it   |
| group_offset | bf16 [groups, N]          | what is added to `code * s` where the grouped matmul will not add it  |
| wide_scale   | fp32 [1, N]               | the scale of int8 by int8 matmuls, unless `scale` serves as it is     |
| coded_scale  | int64 [groups, N]         | the scale of int8 by int4 matmuls: an fp32 number in each low half    |
| correction   | fp32 [N]                  | 8 times each row's sum, since those matmuls take 8 off every input    |

Codes of 1 to 3 bits are held as nibbles, and those of 5 to 7 bits as int8.
A stack has a leading E on each. Scales are bf16 for fp16 inputs too: real ones fall below fp16's normal range.
That is the layout "ascend-nd", less the last two parts. "ascend-v2" holds the weights that need any of `Refinements`.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from qruntime.backend import CANONICAL, Encoding, Format, Layout, Packed, PartSpec, Shape, spread_rows
from qruntime_ascend.codes import data_of, flip_top_bit, group_sums, narrowed, pad_columns, rows_of, widened, words_of
from qruntime_ascend.host import on_host
from qruntime_ascend.limits import (
    INT4_PER_WORD,
    MAX_EXPERT_GROUP,
    fits_int4_matmul,
    group_size,
    held_bits,
    is_held_as,
    why_not_weight,
)
from qruntime_ascend.nz import is_whole_tiles, to_nd, to_nz_if_allowed

# `(code + o) * s` cannot hold an offset whose scale is 0, so s is at least this share of the offset.
_LEAST_SCALE = 2.0**-16
# A matrix of more rows is likely a vocabulary, and looking a row up in tiles takes a copy of them all.
_MOST_NZ_ROWS = 30_000


class Refinements(NamedTuple):
    """How a weight in "ascend-v2" departs from the table above."""

    scales_by_row: bool = False
    """An 8-bit matrix with groups has its scales as `[N, groups]`. Given a transposed weight, the dense matmul reads
    their memory that way, whatever their strides say."""
    fits_nz: bool = False
    """int8 codes are stored as NZ where that is allowed. A stack's are `[E, K, N]`, as the fused matmul demands."""
    splits_groups: bool = False
    """int4 experts have each group cut into groups of a size that the 950 takes, which repeat its scale."""
    takes_int8: bool = False
    """int4 experts have `coded_scale` and `correction`."""

    @staticmethod
    def of(format: Format, shape: Shape) -> "Refinements":
        (columns, inner), is_stack = shape[-2:], len(shape) == 3 and shape[0] > 1
        group = group_size(format, inner)
        fits = is_whole_tiles(inner, columns) if is_stack else is_whole_tiles(columns, inner)
        return Refinements(
            scales_by_row=bool(held_bits(format) == 8 and group),
            fits_nz=bool(is_held_as(format, 8) and not group and fits and columns <= _MOST_NZ_ROWS),
            splits_groups=bool(is_stack and group and MAX_EXPERT_GROUP % group),
            takes_int8=fits_int4_matmul(format, shape),
        )


class WeightOperands(NamedTuple):
    """The operands of a matmul. Scales and offsets are `[N]`, or `[groups, N]` if `group` is not 0."""

    codes: Tensor  # [K, N] or [K, N / 8], with a leading E if there are several experts, as the rest have.
    scale: Tensor
    offset: Tensor | None
    group_offset: Tensor | None
    wide_scale: Tensor | None
    coded_scale: Tensor | None  # Always [groups, N].
    correction: Tensor | None
    group: int
    columns: int  # N before padding.
    fits_nz: bool


class Storage:
    """The parts that hold one kind of weight."""

    def __init__(self, encoding: Encoding, shape: Shape) -> None:
        self.encoding, self.shape, format = encoding, shape, encoding.format
        columns, inner = shape[-2:]
        self.refined = Refinements() if encoding.layout == PlainLayout.name else Refinements.of(format, shape)
        if encoding.layout == CANONICAL:  # A plain tensor is packed on every call, so its codes stay where they are.
            self.refined = self.refined._replace(fits_nz=False)
        # The grouped matmul refuses a single expert, so a stack of one is held as a matrix.
        self.stack = shape[:-2] if len(shape) == 3 and shape[0] > 1 else ()
        self.group = group_size(format, inner)
        if self.refined.splits_groups:
            self.group = math.gcd(self.group, MAX_EXPERT_GROUP)
        self.adds_offsets_apart = bool(self.stack and self.group and format.kind == "uint")
        self.in_words = held_bits(format) == 4
        self.has_inner_first = self.in_words or bool(self.stack and self.refined.fits_nz)
        # Words are whole, and so are the grouped matmul's groups.
        self.padded_columns = columns + (-columns % INT4_PER_WORD if self.in_words else 0)
        self.padded_inner = inner + (-inner % self.group if self.stack and self.group else 0)
        self.groups = -(-inner // self.group) if self.group else 1
        self.specs = self._specs()

    def _specs(self) -> dict[str, PartSpec]:
        encoding, format = self.encoding, self.encoding.format
        *leading, rows, groups = format.scale_shape(self.shape)
        order = -1 if self.refined.scales_by_row else 1
        stored = (*leading, *(groups, rows)[::order])
        converted = (*self.stack, *(self.groups, self.padded_columns)[::order])
        width = self.padded_columns // INT4_PER_WORD if self.in_words else self.padded_columns
        matrix = (self.padded_inner, width) if self.has_inner_first else self.shape[-2:]
        specs: dict[str, PartSpec] = {
            "codes": ((*self.stack, *matrix), torch.int32 if self.in_words else torch.int8),
            "scale": (stored, encoding.scale_dtype),
        }
        if encoding.offset_dtype:
            specs["shift"] = (stored, encoding.offset_dtype)
        divides_offsets = format.kind == "uint" and not encoding.has_zero_point and not self.adds_offsets_apart
        if divides_offsets or self.refined.splits_groups or specs["scale"] != (converted, torch.bfloat16):
            specs["half_scale"] = (converted, torch.bfloat16)
        if self.stack or format.kind == "uint":
            specs["half_offset"] = (converted, torch.bfloat16)
        if self.adds_offsets_apart:
            specs["group_offset"] = (converted, torch.bfloat16)
        if is_held_as(format, 8) and not self.group and specs["scale"] != (converted, torch.float32):
            specs["wide_scale"] = (converted, torch.float32)
        if self.refined.takes_int8:
            specs["coded_scale"] = (converted, torch.int64)
            specs["correction"] = ((*self.stack, self.padded_columns), torch.float32)
        return specs

    def weight(self, packed: Packed) -> WeightOperands:
        parts = dict(
            zip(self.specs, self.pack(packed) if self.encoding.layout == CANONICAL else packed.parts, strict=True)
        )
        codes, scale, offset = parts["codes"], parts.get("half_scale", parts["scale"]), parts.get("half_offset")
        wide = None
        if self.refined.scales_by_row:
            scale, offset = scale.mT, None if offset is None else offset.mT
        elif not self.group:
            scale, offset = scale.squeeze(-2), None if offset is None else offset.squeeze(-2)
            if is_held_as(self.encoding.format, 8):
                wide = parts.get("wide_scale", parts["scale"]).squeeze(-2)
        extras = parts.get("group_offset"), wide, parts.get("coded_scale"), parts.get("correction")
        codes = codes if self.has_inner_first else codes.mT
        return WeightOperands(codes, scale, offset, *extras, self.group, self.shape[-2], self.refined.fits_nz)

    def pack(self, canonical: Packed) -> list[Tensor]:
        has_bit_stream = self.encoding.format.bits < 8
        codes, *rest = on_host(self._arranged, *canonical.parts) if has_bit_stream else self._arranged(*canonical.parts)
        return [to_nz_if_allowed(codes) if self.refined.fits_nz else codes, *rest]

    def unpack(self, packed: Packed) -> list[Tensor]:
        codes, *grids = self._canonical_contents(packed)
        return [self._canonical_data(codes).view(*self.shape[:-1], -1), *map(self._turned, grids)]

    def unpack_selected(self, packed: Packed, index: Tensor) -> list[Tensor] | None:
        if len(self.shape) == 3 and not self.stack:
            return None  # A stack of one has nothing else to unpack.
        codes, *grids = self._canonical_contents(packed)
        if self.has_inner_first and not self.stack:
            data = narrowed(rows_of(codes, index), self.encoding.format.bits, self.shape[-1])
        else:
            data = self._canonical_data(codes.index_select(0, index))
        axis = 0 if self.stack or self.refined.scales_by_row else 1
        return [data, *(self._turned(grid.index_select(axis, index)) for grid in grids)]

    def _canonical_contents(self, packed: Packed) -> list[Tensor]:
        """The parts that hold the canonical ones. The rest follow from them."""
        codes, *grids = packed.parts[: 3 if self.encoding.offset_dtype else 2]
        return [to_nd(codes) if self.refined.fits_nz else codes, *grids]

    def _turned(self, grid: Tensor) -> Tensor:
        """Scales from `[N, groups]` to the way that they are held, or back."""
        return grid if self.refined.scales_by_row else grid.mT.contiguous()

    def _arranged(self, data: Tensor, *grids: Tensor) -> list[Tensor]:
        scale, *shift = map(self._by_row, grids)
        if (bits := self.encoding.format.bits) < 8:
            data = widened(data, bits, self.shape[-1])
        by_row = dict(zip(("scale", "shift"), grids, strict=False)) | self._converted_scales(scale, *shift)
        parts = {"codes": self._signed_codes(data)}
        if self.refined.takes_int8:
            # The matmul drops a scale's low 13 bits. Rounding them off first keeps the correction true to it.
            rounded = (scale.contiguous().view(torch.int32) + (1 << 12)) & -(1 << 13)
            sums = pad_columns(group_sums(data, self.group or self.shape[-1]).mT, self.padded_columns).mT
            by_row["coded_scale"] = rounded.long() & 0xFFFFFFFF
            parts["correction"] = 8 * (sums * rounded.view(torch.float32)).sum(-1)
        parts |= {name: self._turned(grid) for name, grid in by_row.items() if name in self.specs}
        return [parts[name].to(dtype).contiguous().view(size) for name, (size, dtype) in self.specs.items()]

    def _signed_codes(self, data: Tensor) -> Tensor:
        format = self.encoding.format
        if self.in_words:
            return words_of(data, self.shape[-1], self.padded_inner, self.padded_columns)
        codes = flip_top_bit(data, 8).view(torch.int8) if format.element == "uint8" else data
        return codes.mT if self.has_inner_first else codes

    def _canonical_data(self, codes: Tensor) -> Tensor:
        format = self.encoding.format
        if self.in_words:
            return narrowed(data_of(codes, *self.shape[-2:]), format.bits, self.shape[-1])
        codes = codes.mT.contiguous() if self.has_inner_first else codes
        if format.bits < 8:
            return narrowed(codes, format.bits, self.shape[-1])
        return codes if format.kind == "int" else flip_top_bit(codes.view(torch.uint8), 8)

    def _by_row(self, grid: Tensor) -> Tensor:
        """fp32 `[..., N, groups]` for the matmul's rows and groups, whatever the granularity."""
        format = self.encoding.format
        grid = spread_rows(grid.float(), format, self.shape)
        if self.refined.splits_groups:
            pieces = group_size(format, self.shape[-1]) // self.group
            grid = grid.unsqueeze(-1).expand(*grid.shape, pieces).flatten(-2)[..., : self.groups]
        return pad_columns(grid.mT, self.padded_columns).mT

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


class PlainLayout(Layout):
    """It accepts the weights that `RefinedLayout` takes first too, since exported programs hold them in it."""

    name = "ascend-nd"

    def accepts(self, encoding: Encoding, shape: Shape, device: torch.device) -> bool:
        return why_not_weight(encoding.format, shape) is None

    def part_specs(self, encoding: Encoding, shape: Shape) -> Sequence[PartSpec]:
        return tuple(Storage(encoding.in_layout(self.name), shape).specs.values())

    def pack(self, canonical: Packed) -> Sequence[Tensor]:
        return Storage(canonical.encoding.in_layout(self.name), canonical.shape).pack(canonical)

    def unpack(self, packed: Packed) -> Sequence[Tensor]:
        return Storage(packed.encoding, packed.shape).unpack(packed)

    def unpack_selected(self, packed: Packed, index: Tensor) -> Sequence[Tensor] | None:
        return Storage(packed.encoding, packed.shape).unpack_selected(packed, index)


class RefinedLayout(PlainLayout):
    name = "ascend-v2"

    def accepts(self, encoding: Encoding, shape: Shape, device: torch.device) -> bool:
        return super().accepts(encoding, shape, device) and any(Refinements.of(encoding.format, shape))

    def is_optional(self, encoding: Encoding) -> bool:
        return encoding.format.element == "int8"
