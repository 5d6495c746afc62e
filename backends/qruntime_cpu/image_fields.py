"""Choose the kernel for an op on images, and describe its work to csrc/python/program.cpp."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from qruntime._program import ConvOp, PoolOp, ProgramOp, UpsampleOp, Window
from qruntime.backend import CANONICAL, Packed
from qruntime_cpu.conv import axis_fields, conv_fields, is_on_integer_kernels
from qruntime_cpu.describe import values_fields
from qruntime_cpu.layout import PANEL_ROWS, Panels

_MOST_TAPS = 1024  # As in csrc/image_kernels.h.
_STEP_BYTES = 64
_LONGEST_SUM = 1 << 16  # Of products of bytes that is sure to fit in an int32.
_WITHOUT_DOT = ("avx2", "avx512")
_SIGNED_DOT = ("scalar", "neon", "i8mm")


def _is_depthwise(op: ConvOp) -> bool:
    return 1 < op.groups == op.x.width == op.weight.shape[0]


def why_not_image_op(op: ProgramOp) -> str | None:
    if isinstance(op, ConvOp) and isinstance(op.weight, Packed):
        is_usual = op.weight.encoding.layout == Panels.name and is_on_integer_kernels(op.problem())
        return None if is_usual else "a convolution's formats are not those of the integer kernels"
    if isinstance(op, ConvOp) and op.groups > 1 and not _is_depthwise(op):
        return "a float convolution has groups, and is not depthwise"
    if isinstance(op, ConvOp | PoolOp) and op.window.taps > _MOST_TAPS:
        return f"a window has more than {_MOST_TAPS} taps"
    return None


def takes_strips(op: ConvOp, isa: str) -> bool:
    """Whether it goes through the matmul kernels. The dense kernel needs one scale for the whole of each sum."""
    if not isinstance(w := op.weight, Packed):
        return False
    format = w.format
    has_row_scales = format.kind == "int" and (format.granularity == "channel" and not w.encoding.has_sub_scales)
    is_exact = w.shape[1] <= _LONGEST_SUM and (format.bits < 8 or isa not in _WITHOUT_DOT)
    return not (op.input_scale is not None and op.groups == 1 and has_row_scales and is_exact)


def _in_panels(matrix: Tensor) -> Tensor:
    """`[panels, words, 16 rows, word]`, with zeros up to whole panels and steps."""
    word, step = 4 // matrix.itemsize, _STEP_BYTES // matrix.itemsize
    padded = F.pad(matrix, (0, -matrix.shape[1] % step, 0, -len(matrix) % PANEL_ROWS))
    return padded.view(-1, PANEL_ROWS, padded.shape[1] // word, word).transpose(1, 2).contiguous()


def _integer_weights(w: Packed, isa: str) -> dict[str, Any]:
    """8-bit codes are read where they lie if their rows are whole steps. Any others are copied, a byte to each."""
    values = Packed(w.encoding.in_layout(CANONICAL), w.shape, tuple(Panels().unpack(w))).to_quantized()
    excess = 0 if isa in _SIGNED_DOT else 1 << (w.format.bits - 1)
    is_in_place = excess == 128 and w.shape[1] % _STEP_BYTES == 0
    weights = w.parts[0] if is_in_place else _in_panels(values.codes.view(torch.uint8) + excess)
    scales = values.scale.float().flatten()
    return {
        "weights": weights,
        "excess": excess,
        "scales": scales,
        "sums": values.codes.sum(1, dtype=torch.int32) * scales,
    }


def window_fields(window: Window) -> tuple[int, ...]:
    ones = [1] * (3 - len(window.size))
    axes = axis_fields(window.kernel, window.stride, window.dilation, window.padding)
    return (*axes, window.images, *ones, *window.size, *ones, *window.out_size)


def work_fields(op: ConvOp | PoolOp | UpsampleOp | None, isa: str) -> dict[str, Any]:
    """The plan points into the tensors among these, so they must be kept."""
    if op is None:
        return {"work": "copy"}
    if isinstance(op, PoolOp):
        return {"work": "pool", "is_maximum": op.is_maximum, "counts_padding": op.counts_padding}
    if isinstance(op, UpsampleOp):
        positions = [(0.0,)] * (3 - len(op.size)) + [*op.positions]
        fractions = [tuple(at % 1 for at in along) for along in positions]
        return {
            "work": "upsample",
            "before": tuple(tuple(map(math.floor, along)) for along in positions),
            "fractions": tuple(along if any(along) else () for along in fractions),
        }
    w = op.weight
    fields = {"work": "dense", "bias": values_fields(op.bias), "input": (op.input_scale, op.input_zero_point)}
    if isinstance(w, Packed) and takes_strips(op, isa):
        return fields | {"work": "strips", "plan": conv_fields(op.problem(), op.window.padding), "parts": w.parts}
    if isinstance(w, Packed):
        return fields | _integer_weights(w, isa)
    if _is_depthwise(op):
        return fields | {"work": "depthwise", "weights": w.T.contiguous()}
    return fields | {"weights": _in_panels(w), "excess": 0, "scales": None, "sums": None}
