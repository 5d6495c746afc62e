"""Cut canonical matrices. No value changes, and nothing is requantized."""

import dataclasses
from collections.abc import Callable

from torch import Tensor

from qruntime._quant.bits import pack_bits, packed_width, unpack_bits
from qruntime._quant.format import Format
from qruntime._quant.packed import Encoding, Packed, Shape
from qruntime._quant.sub_scales import SUPER_COLUMNS
from qruntime._quant.values import gathered, spread_rows


@dataclasses.dataclass(frozen=True)
class Slice:
    """`start:stop` along one axis, counted from the first."""

    axis: int
    start: int
    stop: int

    @property
    def index(self) -> tuple[slice, ...]:
        return (*[slice(None)] * self.axis, slice(self.start, self.stop))

    def of_shape(self, shape: Shape) -> Shape:
        if not (0 <= self.axis < len(shape) and 0 <= self.start <= self.stop <= shape[self.axis]):
            raise ValueError(f"{self} is outside the shape {shape}")
        return (*shape[: self.axis], self.stop - self.start, *shape[self.axis + 1 :])


def scale_span(format: Format | None, axis: int) -> int:
    """The size of a group or block along a stored axis, counted from the end: -1 for columns, -2 for rows."""
    return format.block[axis] if format and format.block and axis >= -2 else 1


def read_packed_slice(
    encoding: Encoding, shape: Shape, part: Slice, read: Callable[[str, tuple[slice, ...]], Tensor]
) -> Packed:
    """A slice of a stored matrix, where `read(name, index)` fetches only so much of one canonical part."""
    format, axis, start, stop = encoding.format, part.axis, part.start, part.stop
    new_shape, from_end = part.of_shape(shape), axis - len(shape)
    side = scale_span(format, from_end)
    if start % side:
        raise ValueError(f"a slice of {format} has to start at a multiple of {side}, not at {start}")
    if encoding.has_sub_scales and from_end == -1 and (start % SUPER_COLUMNS or stop % SUPER_COLUMNS):
        first = start - start % SUPER_COLUMNS
        around = read_packed_slice(encoding, shape, Slice(axis, first, stop + -stop % SUPER_COLUMNS), read)
        return slice_packed(around.flattened(), Slice(axis, start - first, stop - first))
    parts = []
    for name, (size, _) in encoding.canonical_parts(shape).items():
        if name == "data" and from_end == -1 and format.bits < 8:
            first = start - start % 8  # Eight codes always fill whole bytes.
            data = read(name, Slice(axis, first * format.bits // 8, packed_width(stop, format.bits)).index)
            if first != start or stop * format.bits % 8:
                data = pack_bits(unpack_bits(data, format.bits, stop - first)[..., start - first :], format.bits)
            parts.append(data)
        elif encoding.has_sub_scales:  # No part is shared, and each has a whole number of items for 256 columns.
            step = shape[axis] // size[axis] if size[axis] else 1
            parts.append(read(name, Slice(axis, start // step, stop // step).index))
        elif name == "data" or (size and size[axis] > 1):
            step = 1 if name in ("data", "global_scale") else side
            parts.append(read(name, Slice(axis, start // step, -(-stop // step)).index))
        else:
            parts.append(read(name, ()))
    return Packed(encoding, new_shape, tuple(map(gathered, parts)))


def slice_packed(packed: Packed, part: Slice) -> Packed:
    parts = packed.named_parts()

    def copy(name: str, index: tuple[slice, ...]) -> Tensor:
        piece = parts[name][index]
        return piece.clone() if piece.is_contiguous() else gathered(piece)

    return read_packed_slice(packed.encoding, packed.shape, part, copy)


def by_row(packed: Packed) -> Packed:
    """The same values, in a format whose scales span no rows."""
    old = packed.format
    format = Format(old.element, "group", (1, old.block[1])) if old.block else Format(old.element)
    parts = (
        part if name in ("data", "global_scale") else gathered(spread_rows(part, old, packed.shape))
        for name, part in packed.named_parts().items()
    )
    return Packed(dataclasses.replace(packed.encoding, format=format), packed.shape, tuple(parts))
