"""SDNQ's number types and bit layouts. Codes are packed over the flattened tensor."""

import functools
import math
import re

import torch
from torch import Tensor

from qruntime._quant.bits import unpack_bits
from qruntime._quant.format import Format

# At these widths, a row of bytes holds a few codes. Each byte's low bits are a whole code, and the later codes are
# made from its high bits. They are listed as (byte, first bit, bits), from a code's lowest bits to its highest.
_LATER_CODES = {
    3: [[(0, 3, 3)], [(1, 3, 3)], [(2, 3, 3)], [(0, 6, 2), (2, 6, 1)], [(1, 6, 2), (2, 7, 1)]],
    5: [[(0, 5, 3), (3, 5, 2)], [(1, 5, 3), (4, 5, 2)], [(2, 5, 3), (4, 7, 1), (3, 7, 1)]],
    6: [[(2, 6, 2), (1, 6, 2), (0, 6, 2)]],
    7: [[(byte, 7, 1) for byte in reversed(range(7))]],
}
_ALIASES = {
    "bool": "uint1",
    "int1": "uint1",
    "fp8": "float8_e4m3fn",
    "fp7": "float7_e3m3fn",
    "fp6": "float6_e3m2fn",
    "fp5": "float5_e2m2fn",
    "fp4": "float4_e2m1fn",
    "fp3": "float3_e1m1fn",
    "fp2": "float2_e1m0fn",
}
_NATIVE = re.compile(r"int[2-8]|uint[1-8]|float8_(e4m3fn|e5m2|e4m3fnuz|e5m2fnuz)")
_SMALL_FLOAT = re.compile(r"float([1-8])_e([1-5])m([0-7])fn(u?)(_sdnq)?")


def row_bytes(bits: int) -> int:
    """The fewest bytes that hold a whole number of codes."""
    return bits // math.gcd(bits, 8)


def unpack(data: Tensor, bits: int) -> Tensor:
    """Bytes of any shape to flat uint8 codes."""
    data = data.flatten()
    if bits not in _LATER_CODES:
        return unpack_bits(data, bits, len(data) * 8 // bits)
    rows = data.view(-1, row_bytes(bits)).unbind(-1)
    codes = [byte & ((1 << bits) - 1) for byte in rows]
    for pieces in _LATER_CODES[bits]:
        code = torch.zeros_like(rows[0])
        for byte, first, count in reversed(pieces):
            code = (code << count) | ((rows[byte] >> first) & ((1 << count) - 1))
        codes.append(code)
    return torch.stack(codes, -1).flatten()


class NumberType:
    """How one of SDNQ's types maps to an element: a stored code stands for `element's code * unit`.

    Its small floats have no element of their own, and become the narrowest that holds every value exactly.
    """

    def __init__(self, name: str) -> None:
        """Raises ValueError for a type that no element holds."""
        self.name = name = _ALIASES.get(name, name)
        self.unit = 1.0
        self._table: Tensor | None = None
        if _NATIVE.fullmatch(name) or name == "float4_e2m1fn":
            self.element = "mxfp4" if name == "float4_e2m1fn" else name
            self.bits = Format(self.element).bits
            self.is_packed, self.is_unsigned = self.bits < 8, name.startswith("uint")
        elif (found := _SMALL_FLOAT.fullmatch(name)) and int(found[1]) == int(found[2]) + int(found[3]) + (
            not found[4]
        ):
            self.bits, self.is_packed, self.is_unsigned = int(found[1]), True, bool(found[4])
            self._widen(int(found[2]), int(found[3]))
        else:
            raise ValueError(f"the type {name} is not supported, only those that an 8-bit element can hold")

    def _widen(self, exponent_bits: int, mantissa_bits: int) -> None:
        exponent, mantissa = torch.cartesian_prod(torch.arange(1 << exponent_bits), torch.arange(1 << mantissa_bits)).T
        steps = torch.where(exponent > 0, mantissa + (1 << mantissa_bits), mantissa) << (exponent - 1).clamp(min=0)
        unit = 2.0 ** (2 - (1 << (exponent_bits - 1)) - mantissa_bits)  # The least value above zero.
        width = int(steps.max()).bit_length() + (not self.is_unsigned)
        steps = steps if self.is_unsigned else torch.cat([steps, -steps])
        if width <= 8:
            self.element, self.unit = f"{'uint' if self.is_unsigned else 'int'}{width}", unit
            self._table = steps.to(Format(self.element).code_dtype)
            return
        for element in () if self.is_unsigned else ("float8_e4m3fn", "float8_e5m2"):
            for shrink in (1, 2):
                values = steps.float() * (unit / shrink)
                if torch.equal((table := values.to(Format(element).code_dtype)).float(), values):
                    self.element, self.unit, self._table = element, shrink, table
                    return
        raise ValueError(f"the type {self.name} is not supported, since no 8-bit element holds all its values")

    def codes(self, stored: Tensor) -> Tensor:
        """The element's codes, flat."""
        if not self.is_packed:
            return stored.flatten()
        codes = unpack(stored.to(torch.uint8), self.bits)  # 1-bit codes come as bytes in int64.
        if self._table is not None:
            return self._table.index_select(0, codes.int())
        return codes.view(torch.int8) - (1 << (self.bits - 1)) if self.element.startswith("int") else codes


number_type = functools.cache(NumberType)
