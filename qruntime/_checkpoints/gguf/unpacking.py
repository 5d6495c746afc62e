"""From a tensor's blocks to our canonical parts. No value changes."""

import dataclasses
import math
from collections.abc import Iterable, Sequence

import numpy as np
import torch
from torch import Tensor

from qruntime._checkpoints.files.tensor_files import StoredTensor
from qruntime._checkpoints.gguf.blocks import LAYOUTS, READERS
from qruntime._checkpoints.gguf.codebooks import CODEBOOK_READERS
from qruntime._checkpoints.gguf.container import block_size
from qruntime._quant.bits import pack_bits
from qruntime._quant.format import Format
from qruntime._quant.packed import Encoding, Packed, Shape, from_parts
from qruntime._quant.sub_scales import SUPER_COLUMNS, pack_levels
from qruntime._quant.values import Quantized, code_values, widen

READABLE = READERS | CODEBOOK_READERS
# So many codes have a byte each at a time, which keeps them in the cache.
CHUNK_VALUES = 1 << 20
# The kernel has its own small buffer, so it takes this many chunks at once.
_KERNEL_CHUNKS = 16


def format_of(type: str) -> Format:
    return Format.parse(READABLE[type][0])


def _chunks(raw: Tensor | StoredTensor, size: int, step: int) -> Iterable[Tensor]:
    """`step` blocks of `size` bytes at a time. Those of a file are never all in memory."""
    if isinstance(raw, Tensor):
        return raw.reshape(-1, size).split(step)
    blocks = dataclasses.replace(raw, shape=(raw.nbytes // size, size))
    return (blocks.read([slice(start, start + step)]) for start in range(0, blocks.shape[0], step))


def _read_chunk(type: str, blocks: Tensor) -> list[Tensor | None]:
    """The fields of `BlockFields`, with the codes as bit streams."""
    with np.errstate(invalid="ignore"):  # A scale that is NaN stays so.
        arrays = READABLE[type][1](blocks.numpy())
    codes, *others = (None if array is None else torch.from_numpy(np.ascontiguousarray(array)) for array in arrays)
    assert codes is not None
    if (bits := format_of(type).bits) == 8:
        return [codes.view(torch.int8), *others]
    return [pack_bits(codes, bits) if codes.shape[1] == block_size(type)[0] else codes, *others]


def _read_blocks(type: str, raw: Tensor | StoredTensor) -> list[Tensor | None]:
    values, size = block_size(type)
    count, step = raw.nbytes // size, CHUNK_VALUES * (_KERNEL_CHUNKS if type in LAYOUTS else 1) // values
    whole: list[Tensor | None] = []
    for index, chunk in enumerate(_chunks(raw, size, step)):
        parts = _read_chunk(type, chunk)
        if count <= step:
            return parts
        whole = whole or [None if part is None else part.new_empty(count, part.shape[1]) for part in parts]
        for part, destination in zip(parts, whole, strict=True):
            if part is not None and destination is not None:
                destination[index * step : (index + 1) * step] = part
    return whole


def _fits_fp16(values: Tensor | None) -> bool:
    return values is None or values.dtype == torch.float16 or torch.equal(values.half().float(), values)


def unpack(type: str, raw: Tensor | StoredTensor, shape: Shape, factor: Tensor | None = None) -> Packed:
    """`shape` may have other rows than the file's, if they are whole groups. `factor` is NVFP4's, for each matrix."""
    format, (data, d, m, s, t) = format_of(type), _read_blocks(type, raw)
    assert data is not None and d is not None

    def in_rows(part: Tensor) -> Tensor:
        return part.view(*shape[:-1], -1)

    is_fp16 = d.is_floating_point() and _fits_fp16(d) and _fits_fp16(m)
    if s is not None and is_fp16 and shape[-1] % SUPER_COLUMNS == 0:
        pairs = ((sub, whole) for sub, whole in ((s, d), (t, m)) if sub is not None and whole is not None)
        levels = pack_levels(format, [(in_rows(sub), in_rows(whole.half())) for sub, whole in pairs])
        encoding = Encoding(format, torch.int8, None if t is None else torch.int8)
        return Packed(encoding, shape, (in_rows(data), *levels))
    if s is not None:
        d, m = d.float() * s, None if m is None or t is None else m.float() * t
    elif is_fp16:
        d, m = d.half(), None if m is None else m.half()
    elif d.dtype == torch.uint8:
        d = d.view(format.scale_dtype)
    overall = None
    if format.has_global_scale:
        overall = torch.ones(1, device="cpu") if factor is None else factor.float().flatten()
        overall = overall.repeat_interleave(math.prod(shape[:-1]) // len(overall)).view(*shape[:-1], 1)
    return from_parts(format, shape[-1], in_rows(data), in_rows(d), None if m is None else in_rows(m), overall)


def widened_bytes(type: str, count: int) -> int:
    """What so many values of a codebook type take here, at the most: with fp32 scales."""
    format = format_of(type)
    assert format.group_size is not None
    return count * format.bits // 8 + count // format.group_size * (8 if format.kind == "uint" else 4)


def _integer_bits(format: Format) -> int:
    """A table's values are whole numbers, or for e2m1 halves of them up to 6."""
    return format.bits if format.table is None else 8 if format.element == "iq4" else 5


def _recoded(packed: Packed, format: Format) -> Packed:
    old = packed.to_quantized()
    assert old.format.group_size is not None and format.group_size is not None
    unit = 0.5 if old.format.element in ("mxfp4", "nvfp4") else 1.0
    codes, scale = code_values(old.codes, old.format) / unit, widen(old.scale) * unit
    scale = scale if old.global_scale is None else scale * old.global_scale
    offset = None if old.offset is None else old.offset.float()
    if format.kind == "uint" and offset is None:
        middle = 1 << (format.bits - 1)
        codes, offset = codes + middle, scale * -middle
    repeats = old.format.group_size // format.group_size
    offset = None if offset is None else offset.repeat_interleave(repeats, -1)
    new = Quantized(format, codes.to(format.code_dtype), scale.repeat_interleave(repeats, -1), offset)
    return Packed.from_quantized(new)


def in_one_format(pieces: Sequence[Packed]) -> list[Packed]:
    """Pieces that a model holds as one tensor, in the narrowest integer format that has the values of them all."""
    formats = {piece.format for piece in pieces}
    if len(formats) == 1:
        return list(pieces)
    kind = "uint" if any(format.kind == "uint" for format in formats) else "int"
    group = min(format.group_size or 0 for format in formats)
    common = Format(f"{kind}{max(map(_integer_bits, formats))}", "group", (1, group))

    def recoded(piece: Packed) -> Packed:
        if len(piece.shape) == 2:
            return _recoded(piece, common)
        matrices = [recoded(piece.matrix(index)) for index in range(piece.shape[0])]
        parts = zip(*(matrix.parts for matrix in matrices), strict=True)
        return Packed(matrices[0].encoding, piece.shape, tuple(map(torch.stack, parts)))

    return [recoded(piece) for piece in pieces]


def select_rows(packed: Packed, index: Tensor) -> Packed:
    """For a format whose scales span no rows."""
    parts = (part.view(torch.uint8).index_select(-2, index).view(part.dtype) for part in packed.parts)
    return Packed(packed.encoding, (*packed.shape[:-2], len(index), packed.shape[-1]), tuple(parts))
