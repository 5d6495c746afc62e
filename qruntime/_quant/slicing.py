"""Cut and join canonical matrices. No value changes, and nothing is requantized."""

import dataclasses
import functools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from qruntime._quant.bits import pack_bits, packed_width, unpack_bits
from qruntime._quant.format import Format
from qruntime._quant.packed import Encoding, Packed, Shape, from_parts
from qruntime._quant.values import spread_rows, widen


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
    parts = []
    for name, (size, _) in encoding.canonical_parts(shape).items():
        if name == "data" and from_end == -1 and format.bits < 8:
            first = start - start % 8  # Eight codes always fill whole bytes.
            data = read(name, Slice(axis, first * format.bits // 8, packed_width(stop, format.bits)).index)
            if first != start or stop * format.bits % 8:
                data = pack_bits(unpack_bits(data, format.bits, stop - first)[..., start - first :], format.bits)
            parts.append(data)
        elif name == "data" or (size and size[axis] > 1):
            step = 1 if name in ("data", "global_scale") else side
            parts.append(read(name, Slice(axis, start // step, -(-stop // step)).index))
        else:
            parts.append(read(name, ()))
    return Packed(encoding, new_shape, tuple(part.contiguous() for part in parts))


def slice_packed(packed: Packed, part: Slice) -> Packed:
    parts = packed.named_parts()
    return read_packed_slice(packed.encoding, packed.shape, part, lambda name, index: parts[name][index].clone())


def by_row(packed: Packed) -> Packed:
    """The same values, in a format whose scales span no rows."""
    old = packed.format
    format = Format(old.element, "group", (1, old.block[1])) if old.block else Format(old.element)
    parts = (
        part if name in ("data", "global_scale") else spread_rows(part, old, packed.shape).contiguous()
        for name, part in packed.named_parts().items()
    )
    return Packed(dataclasses.replace(packed.encoding, format=format), packed.shape, tuple(parts))


def _joined(tensors: Sequence[Tensor]) -> Tensor:
    if len({tensor.dtype for tensor in tensors}) > 1:
        return torch.cat([widen(tensor) for tensor in tensors])
    return torch.cat([tensor.view(torch.uint8) for tensor in tensors]).view(tensors[0].dtype)


def join_rows(matrices: Sequence[Packed]) -> Packed:
    """Matrices `[N_i, K]`, one below the other. Scales that would straddle a seam are repeated for each row."""
    first = matrices[0].format
    keeps_blocks = first.block and all(m.format == first and m.shape[0] % first.block[0] == 0 for m in matrices)
    matrices = matrices if keeps_blocks else [by_row(matrix) for matrix in matrices]
    kinds = {f"{m.format}{' with zero points' * m.encoding.has_zero_point} of {m.shape[1]} columns" for m in matrices}
    if len(kinds) > 1:
        raise ValueError(f"weights that the model holds as one are stored differently: {' and '.join(sorted(kinds))}")
    named = [matrix.named_parts() for matrix in matrices]
    parts = {name: _joined([each[name] for each in named]) for name in named[0] if name != "global_scale"}
    if "global_scale" in named[0]:
        rows = torch.cat([each["global_scale"].expand(len(each["data"]), 1) for each in named])
        parts["global_scale"] = rows[0, 0].clone() if (rows == rows[0]).all() else rows
    shift, overall = parts.get("zero_point", parts.get("offset")), parts.get("global_scale")
    return from_parts(matrices[0].format, matrices[0].shape[1], parts["data"], parts["scale"], shift, overall)


def stack(experts: Sequence[Sequence[Packed]]) -> Packed:
    """`[E, N, K]` from each expert's matrices, such as its gate and its up projection."""
    flat = [matrix for matrices in experts for matrix in matrices]
    if len(experts[0]) == 1 and len({matrix.encoding for matrix in flat}) == 1 and flat[0].format.block:
        encoding, shape = flat[0].encoding, (len(flat), *flat[0].shape)
        if not encoding.has_global_scale:  # With no seam inside a matrix, partial blocks can stay as they are.
            columns = zip(*(matrix.parts for matrix in flat), strict=True)
            return Packed(encoding, shape, tuple(_joined([part[None] for part in parts]) for parts in columns))
    rows = join_rows(flat)
    split = functools.partial(torch.unflatten, dim=0, sizes=(len(experts), -1))
    shape = (len(experts), rows.shape[0] // len(experts), rows.shape[1])
    return Packed(rows.encoding, shape, tuple(split(part) if part.dim() else part for part in rows.parts))
