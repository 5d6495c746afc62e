"""`Packed`: the plain tensors that hold a quantized tensor, and the `Encoding` that says how to read them."""

import functools
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from qruntime._quant.bits import pack_bits, packed_width, unpack_bits
from qruntime._quant.elements import dtype_name
from qruntime._quant.format import Format
from qruntime._quant.sub_scales import can_have_sub_scales, flat_scales, pack_levels, sub_scale_parts
from qruntime._quant.values import FLOAT_DTYPES, Quantized, gathered

CANONICAL = "canonical"
SCALE_DTYPES = (*FLOAT_DTYPES, torch.float8_e8m0fnu, torch.float8_e4m3fn)

Shape = tuple[int, ...]
PartSpec = tuple[Shape, torch.dtype]

_DTYPES_BY_NAME = {dtype_name(dtype): dtype for dtype in (*SCALE_DTYPES, torch.uint8, torch.int8)}
_DTYPE_NAMES = {dtype: name for name, dtype in _DTYPES_BY_NAME.items()}


@dataclass(frozen=True)
class Encoding:
    """Everything about stored quantized data but its shape."""

    format: Format
    scale_dtype: torch.dtype
    """int8 stands for sub-scales (see sub_scales.py), whose offsets are int8 too."""
    offset_dtype: torch.dtype | None = None
    """None if symmetric; a float dtype for `code * scale + offset`; uint8 for `(code - zero_point) * scale`."""
    row_global_scale: bool = False
    """Whether nvfp4's global scale is `[..., rows, 1]` and not a single number."""
    layout: str = CANONICAL

    def __post_init__(self) -> None:
        # 8-bit scales belong to the element that defines them, so kernels need not decode them for any other.
        is_usual = self.scale_dtype in (*FLOAT_DTYPES, self.format.scale_dtype)
        if not (is_usual or (self.has_sub_scales and can_have_sub_scales(self.format))):
            raise TypeError(f"{self.format} cannot have {self.scale_dtype} scales")
        offset_dtypes = (*FLOAT_DTYPES, torch.uint8) if is_usual else (torch.int8,)
        if self.offset_dtype not in (offset_dtypes if self.format.kind == "uint" else (None,)):
            raise TypeError(f"{self.format} cannot have offsets of dtype {self.offset_dtype}")
        if self.row_global_scale and not self.has_global_scale:
            raise ValueError(f"{self.format} has no global scale")

    @staticmethod
    def default(format: Format, scale_dtype: torch.dtype | None = None) -> "Encoding":
        """What `quantize` produces; `scale_dtype` is that of a static scale."""
        scale_dtype = scale_dtype or format.scale_dtype
        return Encoding(format, scale_dtype, scale_dtype if format.kind == "uint" else None)

    @property
    def has_zero_point(self) -> bool:
        return self.offset_dtype == torch.uint8

    @property
    def has_sub_scales(self) -> bool:
        return self.scale_dtype == torch.int8

    @property
    def has_global_scale(self) -> bool:
        return self.format.has_global_scale

    def in_layout(self, layout: str) -> "Encoding":
        return self if layout == self.layout else replace(self, layout=layout)

    @functools.cached_property
    def tag(self) -> str:
        """The string that stands for this in an op's arguments, and so in exported programs."""
        offset = _DTYPE_NAMES[self.offset_dtype] if self.offset_dtype else ""
        rows = "rows" if self.row_global_scale else ""
        return ":".join((self.format.name, _DTYPE_NAMES[self.scale_dtype], offset, rows, self.layout))

    @staticmethod
    @functools.lru_cache(maxsize=1024)
    def from_tag(tag: str) -> "Encoding":
        try:
            format, scale, offset, rows, layout = tag.split(":", 4)
            offset_dtype = _DTYPES_BY_NAME[offset] if offset else None
            return Encoding(Format.parse(format), _DTYPES_BY_NAME[scale], offset_dtype, bool(rows), layout)
        except (KeyError, TypeError, ValueError) as error:
            raise ValueError(f"{tag!r} is not the tag of an encoding: {error}") from None

    def canonical_parts(self, shape: Shape) -> dict[str, PartSpec]:
        """The name, shape and dtype of each part in the canonical layout, in order.

        8-bit codes are stored as they are. Narrower ones form a bit stream per row (see `pack_bits`),
        signed ones as `code + 2**(bits - 1)`.
        """
        format, grid = self.format, self.format.scale_shape(shape)
        data_dtype = format.code_dtype if format.bits == 8 else torch.uint8
        parts = {"data": ((*shape[:-1], packed_width(shape[-1], format.bits)), data_dtype)}
        if self.has_sub_scales:
            return parts | sub_scale_parts(format, shape)
        parts["scale"] = (grid, self.scale_dtype)
        if self.offset_dtype:
            parts["zero_point" if self.has_zero_point else "offset"] = (grid, self.offset_dtype)
        if self.has_global_scale:
            parts["global_scale"] = ((*shape[:-1], 1) if self.row_global_scale else (), torch.float32)
        return parts


class Packed:
    """A quantized tensor of `shape`, held in contiguous `parts` whose meaning `encoding.layout` defines."""

    __slots__ = ("encoding", "parts", "shape")

    def __init__(self, encoding: Encoding, shape: Shape, parts: tuple[Tensor, ...]) -> None:
        self.encoding = encoding
        self.shape = shape
        self.parts = parts

    @property
    def format(self) -> Format:
        return self.encoding.format

    @property
    def device(self) -> torch.device:
        return self.parts[0].device

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in self.parts)

    def clone(self) -> "Packed":
        return Packed(self.encoding, self.shape, tuple(part.clone() for part in self.parts))

    def named_parts(self) -> dict[str, Tensor]:
        """The parts by the names of `Encoding.canonical_parts`."""
        if self.encoding.layout != CANONICAL:
            raise ValueError(f"only the canonical layout has named parts, and this is {self.encoding.layout!r}")
        return dict(zip(self.encoding.canonical_parts(self.shape), self.parts, strict=True))

    def matrix(self, index: int) -> "Packed":
        """One matrix of a canonical stack, sharing its memory."""
        parts = (p if p.dim() == 0 else p[index if len(p) > 1 else 0] for p in self.named_parts().values())
        return Packed(self.encoding, self.shape[1:], tuple(parts))

    def flattened(self) -> "Packed":
        """The same canonical codes, with any sub-scales multiplied out into fp32."""
        if not self.encoding.has_sub_scales:
            return self
        data, *levels = self.named_parts().values()
        scale, offset, *_ = *flat_scales(self.format, *levels), None
        assert scale is not None
        return from_parts(self.format, self.shape[-1], data, scale, offset, None)

    @staticmethod
    def with_sub_scales(
        format: Format, codes: Tensor, scale: tuple[Tensor, Tensor], offset: tuple[Tensor, Tensor] | None = None
    ) -> "Packed":
        """`scale` and `offset` are each an int8 for every group, and an fp16 for every 256 columns."""
        encoding = Encoding(format, torch.int8, None if offset is None else torch.int8)
        levels = pack_levels(format, [scale] if offset is None else [scale, offset])
        return Packed(encoding, tuple(codes.shape), (_code_stream(codes, format), *levels))

    @staticmethod
    def from_quantized(quantized: Quantized) -> "Packed":
        """Pack into the canonical layout."""
        format, codes = quantized.format, quantized.codes
        shift = quantized.offset if quantized.zero_point is None else quantized.zero_point
        data = _code_stream(codes, format)
        return from_parts(format, codes.shape[-1], data, quantized.scale, shift, quantized.global_scale)

    def to_quantized(self) -> Quantized:
        """Unpack from the canonical layout."""
        format = self.format
        parts: dict[str, Any] = self.flattened().named_parts()
        codes = parts.pop("data")
        if format.bits < 8:
            codes = unpack_bits(codes, format.bits, self.shape[-1])
            if format.kind == "int":
                codes = codes.to(torch.int8) - (1 << (format.bits - 1))
        return Quantized(format, codes, **parts)


def _code_stream(codes: Tensor, format: Format) -> Tensor:
    if format.bits == 8:
        return codes
    return pack_bits((codes + (1 << (format.bits - 1))).to(torch.uint8) if format.kind == "int" else codes, format.bits)


def from_parts(
    format: Format, columns: int, data: Tensor, scale: Tensor, shift: Tensor | None, global_scale: Tensor | None
) -> Packed:
    """From parts in the canonical layout, which tell their own encoding. `shift` is an offset or a zero point."""
    is_by_row = global_scale is not None and global_scale.dim() > 0
    encoding = Encoding(format, scale.dtype, None if shift is None else shift.dtype, is_by_row)
    parts = (gathered(part) for part in (data, scale, shift, global_scale) if part is not None)
    return Packed(encoding, (*data.shape[:-1], columns), tuple(parts))
