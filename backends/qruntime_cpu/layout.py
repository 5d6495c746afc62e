"""The layout of integer and table codes. csrc/encoding.h describes it bit by bit."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from qruntime.backend import Encoding, Layout, Packed, PartSpec, Shape
from qruntime_cpu import _native
from qruntime_cpu.describe import allocate, encoding_fields, rows_own_scales

PANEL_ROWS = 16
_BLOCK_COLUMNS = 32
_LINE_BYTES = 64
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32}


def _moved_parts(encoding: Encoding) -> int:
    """How many parts, from the first, go into panels: the codes, and scales and offsets that rows do not share."""
    return 2 + bool(encoding.offset_dtype) + encoding.has_sub_scales if rows_own_scales(encoding.format) else 1


def _change_layout(source: Packed, specs: Sequence[PartSpec]) -> tuple[Tensor, ...]:
    moved = _moved_parts(source.encoding)
    parts = (*allocate(specs[:moved]), *source.parts[moved:])
    _native.change_layout(encoding_fields(source.encoding, source.shape), tuple(source.parts), parts)
    return parts


def _select(part: Tensor, index: Tensor) -> Tensor:
    return part.view(torch.uint8).index_select(0, index).view(part.dtype)


def _select_lanes(part: Tensor, index: Tensor) -> Tensor:
    """New panels that hold the rows `index` of these."""
    item_bytes = 4 if part.dim() == 2 else part.element_size()  # A row has one word of each line of codes.
    lanes = part.view(_INTEGERS[item_bytes]).view(len(part), -1, PANEL_ROWS)
    index = F.pad(index, (0, -len(index) % PANEL_ROWS)).view(-1, PANEL_ROWS)
    picked = lanes[index // PANEL_ROWS, :, index % PANEL_ROWS].mT.contiguous()
    return picked.view(-1).view(part.dtype).view(-1, *part.shape[1:])


class Panels(Layout):
    """The same for every instruction set. fp8 weights stay canonical."""

    name = "cpu-panels"

    def accepts(self, encoding: Encoding, shape: Shape, device: torch.device) -> bool:
        return encoding.format.kind != "float8"

    def is_optional(self, encoding: Encoding) -> bool:
        return encoding.format.bits == 8

    def part_specs(self, encoding: Encoding, shape: Shape) -> Sequence[PartSpec]:
        *stack, rows, columns = shape
        panels = (*stack, (rows + PANEL_ROWS - 1) // PANEL_ROWS)
        blocks = (columns + _BLOCK_COLUMNS - 1) // _BLOCK_COLUMNS
        specs = list(encoding.canonical_parts(shape).values())
        specs[0] = ((*panels, blocks * encoding.format.bits * _LINE_BYTES), torch.uint8)
        for index in range(1, _moved_parts(encoding)):
            grid, dtype = specs[index]
            specs[index] = ((*panels, grid[-1], PANEL_ROWS), dtype)
        return specs

    def pack(self, canonical: Packed) -> Sequence[Tensor]:
        return _change_layout(canonical, self.part_specs(canonical.encoding, canonical.shape))

    def unpack(self, packed: Packed) -> Sequence[Tensor]:
        return _change_layout(packed, list(packed.encoding.canonical_parts(packed.shape).values()))

    def unpack_selected(self, packed: Packed, index: Tensor) -> Sequence[Tensor]:
        moved = 0 if len(packed.shape) == 3 else _moved_parts(packed.encoding)
        parts = [_select_lanes(part, index) for part in packed.parts[:moved]]
        parts += [_select(part, index) if part.dim() else part.clone() for part in packed.parts[moved:]]
        return self.unpack(Packed(packed.encoding, (len(index), *packed.shape[1:]), tuple(parts)))
