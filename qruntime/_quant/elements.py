"""The table of elements: the numbers that a code can stand for. The core knows an element only by its row here."""

from dataclasses import dataclass
from typing import Literal

import torch

Kind = Literal["int", "uint", "float8", "table"]


def dtype_name(dtype: torch.dtype) -> str:
    """Such as "bfloat16". For the dtype of 8-bit codes, this is also the name of their element."""
    return str(dtype).removeprefix("torch.")


@dataclass(frozen=True)
class Element:
    kind: Kind
    bits: int
    table: tuple[float, ...] | None = None
    """The value of each code, for the kind "table"."""
    group_size: int | None = None
    """For a format that names no granularity. None gives each row one scale."""
    scale_dtype: torch.dtype | None = None
    """If the element defines 8-bit scales of its own."""
    has_global_scale: bool = False
    """Whether those are relative to one more scale, in fp32."""


# The sign is bit 3.
_E2M1 = tuple(sign * size for sign in (1.0, -1.0) for size in (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0))
# Quantiles of the normal distribution (Dettmers et al., QLoRA).
_NF4 = (
    -1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453,
    -0.28444138169288635, -0.18477343022823334, -0.09105003625154495, 0.0,
    0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224,
    0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0,
)  # fmt: skip
# The levels of llama.cpp's IQ4 types. They are bytes, so integer kernels can sum them.
_IQ4 = tuple(map(float, (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)))

ELEMENTS = {
    **{f"int{bits}": Element("int", bits) for bits in range(2, 9)},
    **{f"uint{bits}": Element("uint", bits) for bits in range(1, 9)},
    **{f"float8_{name}": Element("float8", 8) for name in ("e4m3fn", "e5m2", "e4m3fnuz", "e5m2fnuz")},
    "nf4": Element("table", 4, _NF4, group_size=64),
    "iq4": Element("table", 4, _IQ4, group_size=32),
    "mxfp4": Element("table", 4, _E2M1, group_size=32, scale_dtype=torch.float8_e8m0fnu),
    "nvfp4": Element("table", 4, _E2M1, group_size=16, scale_dtype=torch.float8_e4m3fn, has_global_scale=True),
}
