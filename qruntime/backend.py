"""Everything that a backend may import. docs/backends.md is the guide."""

from qruntime._dispatch.convolution import Convolution, Finish
from qruntime._dispatch.hooks import hookimpl
from qruntime._dispatch.interface import API_VERSION, Backend, Kernel, Layout, Op, Precision, Problem, Run, Unavailable
from qruntime._ops.activations import ACTIVATIONS
from qruntime._ops.groups import group_ends, sort_by_expert
from qruntime._ops.registration import IMPLEMENTATIONS
from qruntime._quant.bits import pack_bits, unpack_bits
from qruntime._quant.format import Format
from qruntime._quant.packed import CANONICAL, Encoding, Packed, PartSpec, Shape
from qruntime._quant.rotation import rotate
from qruntime._quant.values import Quantized, has_integer_levels, nearest_codes, spread, spread_rows, widen

__all__ = [
    "ACTIVATIONS",
    "API_VERSION",
    "CANONICAL",
    "IMPLEMENTATIONS",
    "Backend",
    "Convolution",
    "Encoding",
    "Finish",
    "Format",
    "Kernel",
    "Layout",
    "Op",
    "Packed",
    "PartSpec",
    "Precision",
    "Problem",
    "Quantized",
    "Run",
    "Shape",
    "Unavailable",
    "group_ends",
    "has_integer_levels",
    "hookimpl",
    "nearest_codes",
    "pack_bits",
    "rotate",
    "sort_by_expert",
    "spread",
    "spread_rows",
    "unpack_bits",
    "widen",
]
