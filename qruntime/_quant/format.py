"""`Format`: which numbers a code can be, and how many values share a scale."""

import functools
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

import torch

from qruntime._quant.elements import ELEMENTS, Kind

Granularity = Literal["channel", "tensor", "expert", "group", "block"]


_ALIASES = {"fp8": "float8_e4m3fn", "e4m3": "float8_e4m3fn", "e5m2": "float8_e5m2", "bool": "uint1"}
_NAMED_GRANULARITIES: dict[str, Granularity] = {
    "channel": "channel",
    "token": "channel",
    "tensor": "tensor",
    "expert": "expert",
}
_MAX_BLOCK_SIDE = 2**31 - 1
_MAX_TEXT_LENGTH = 100


@dataclass(frozen=True, repr=False)
class Format:
    """An element and a granularity, for weights and activations alike. Make one with `Format.parse("int4-g128")`."""

    element: str
    granularity: Granularity = "channel"
    block: tuple[int, int] | None = None
    """Rows and columns that share a scale: `(1, size)` for a group. None for the named granularities."""
    name: str = field(init=False, compare=False)

    def __post_init__(self) -> None:
        if self.element not in ELEMENTS:
            if isinstance(self.element, str) and (self.element in _ALIASES or "-" in self.element):
                raise ValueError(f"Format() takes an element's full name; use Format.parse({self.element!r})")
            others = ", ".join(name for name, element in ELEMENTS.items() if element.kind not in ("int", "uint"))
            raise ValueError(f"unknown element {self.element!r}: expected int2 to int8, uint1 to uint8, fp8, {others}")
        if self.block is not None and not (type(self.block) is tuple and set(map(type, self.block)) == {int}):
            raise TypeError(f"block must be None or a tuple of two ints, got {self.block!r}")
        match self.granularity, self.block:
            case "channel", None:
                suffix = "-channel" if ELEMENTS[self.element].group_size else ""
            case "tensor" | "expert", None:
                suffix = f"-{self.granularity}"
            case "group", (1, int(size)):
                suffix = f"-g{size}"
            case "block", (int(rows), int(columns)):
                suffix = f"-b{rows}x{columns}"
            case _:
                raise ValueError(f"granularity {self.granularity!r} cannot have the block {self.block!r}")
        if self.block and not all(1 <= side <= _MAX_BLOCK_SIDE for side in self.block):
            raise ValueError(f"the sides of a group or block must be from 1 to {_MAX_BLOCK_SIDE}, got {suffix[1:]}")
        object.__setattr__(self, "name", self.element + suffix)

    @staticmethod
    def parse(format: "Format | str") -> "Format":
        """Read `<element>[-<granularity>]` in any letter case. A Format is returned as it is."""
        if isinstance(format, Format):
            return format
        if not isinstance(format, str):
            raise TypeError(f"a format is a Format or a string such as 'int4-g128', got {type(format).__name__}")
        if len(format) > _MAX_TEXT_LENGTH:
            raise ValueError(f"a format has at most {_MAX_TEXT_LENGTH} characters, got {len(format)}")
        return _parse(format)

    def __str__(self) -> str:
        return self.name

    def __repr__(self) -> str:
        return f"Format.parse({self.name!r})"

    @property
    def kind(self) -> Kind:
        """The element's family. Only "uint" is asymmetric."""
        return ELEMENTS[self.element].kind

    @property
    def bits(self) -> int:
        return ELEMENTS[self.element].bits

    @property
    def group_size(self) -> int | None:
        """Columns that share a scale, or None when a whole row does."""
        return self.block[1] if self.block else None

    @property
    def table(self) -> tuple[float, ...] | None:
        """The value of each code of a table element."""
        return ELEMENTS[self.element].table

    @property
    def code_dtype(self) -> torch.dtype:
        if self.kind == "float8":
            dtype: torch.dtype = getattr(torch, self.element)
            return dtype
        return torch.int8 if self.kind == "int" else torch.uint8

    @property
    def code_range(self) -> tuple[float, float]:
        """The least and the greatest number that a code stands for, before scaling."""
        if self.table:
            return min(self.table), max(self.table)
        if self.kind == "float8":
            limit = torch.finfo(self.code_dtype).max
            return -limit, limit
        lowest = -(1 << (self.bits - 1)) if self.kind == "int" else 0
        return lowest, lowest + (1 << self.bits) - 1

    @property
    def scale_dtype(self) -> torch.dtype:
        """The dtype of the scales and offsets that `quantize` chooses."""
        usual = torch.bfloat16 if self.bits < 8 and self.granularity == "group" else torch.float32
        return ELEMENTS[self.element].scale_dtype or usual

    @property
    def has_global_scale(self) -> bool:
        return ELEMENTS[self.element].has_global_scale

    def scale_shape(self, shape: Sequence[int]) -> tuple[int, ...]:
        """The number of scales along each axis of a tensor of this shape."""
        rank = len(shape)
        if self.granularity == "tensor":
            return (1,) * rank
        if self.granularity == "expert":
            return (*shape[:-2], 1, 1)[-rank:]
        if self.block is None:
            return (*shape[:-1], 1)
        rows, columns = self.block
        groups = (shape[-1] + columns - 1) // columns
        if rank == 1 or rows == 1:
            return (*shape[:-1], groups)
        return (*shape[:-2], (shape[-2] + rows - 1) // rows, groups)


@functools.lru_cache(maxsize=1024)
def _parse(text: str) -> Format:
    element, dash, granularity = text.strip().lower().partition("-")
    element = _ALIASES.get(element, element)
    if not dash:
        group = ELEMENTS[element].group_size if element in ELEMENTS else None
        return Format(element, "group", (1, group)) if group else Format(element)
    if granularity in _NAMED_GRANULARITIES:
        return Format(element, _NAMED_GRANULARITIES[granularity])
    if found := re.fullmatch(r"g([0-9]{1,18})", granularity):
        return Format(element, "group", (1, int(found[1])))
    if found := re.fullmatch(r"b([0-9]{1,18})x([0-9]{1,18})", granularity):
        return Format(element, "block", (int(found[1]), int(found[2])))
    Format(element)  # An unknown element is the likelier mistake, so it is reported first.
    raise ValueError(
        f"unknown granularity {granularity!r} in {text!r}: expected channel, token, tensor, expert, "
        "g<size> or b<rows>x<cols>"
    )
