"""How `torch.onnx.export` writes our ops: as `DequantizeLinear` before a float operator, which runtimes fuse.

This is imported only during such an export. The exporter gives its values their data after it has translated the graph,
so each constant here is made when it is first read.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import onnxscript
import torch
from onnxscript import ir
from torch import Tensor

from qruntime._dispatch.layouts import relayout
from qruntime._quant.format import Format
from qruntime._quant.packed import CANONICAL, Encoding, Packed
from qruntime._quant.values import Quantized, spread_rows

Opset = Any
"""onnxscript's operators of one opset."""
Value = Any
"""A tensor of the ONNX graph."""

# Each element's type, and the first opset whose `DequantizeLinear` takes it. 4-bit floats need a newer file version
# than torch writes.
_ELEMENTS = {
    "int8": (ir.DataType.INT8, 13),
    "uint8": (ir.DataType.UINT8, 13),
    "int4": (ir.DataType.INT4, 21),
    "uint4": (ir.DataType.UINT4, 21),
    "float8_e4m3fn": (ir.DataType.FLOAT8E4M3FN, 19),
    "float8_e4m3fnuz": (ir.DataType.FLOAT8E4M3FNUZ, 19),
    "float8_e5m2": (ir.DataType.FLOAT8E5M2, 19),
    "float8_e5m2fnuz": (ir.DataType.FLOAT8E5M2FNUZ, 19),
}
_FIRST_OPSET_WITH_BLOCKS = 21
_FLOATS = (ir.DataType.FLOAT, ir.DataType.FLOAT16, ir.DataType.BFLOAT16)
_LEAST_SCALE = 1e-37  # For a row of zeros.


def _code_type(op: Opset, format: Format, in_blocks: bool) -> Any:
    if format.element not in _ELEMENTS:
        raise ValueError(f"{format} cannot be exported to ONNX: quantize to one of {', '.join(_ELEMENTS)}")
    dtype, opset = _ELEMENTS[format.element]
    if op.version < (opset := max(opset, _FIRST_OPSET_WITH_BLOCKS * in_blocks)):
        raise ValueError(f"ONNX has {format} from opset {opset} on: pass opset_version={opset}")
    return dtype


def _constant(op: Opset, make: Callable[[], Tensor], dtype: Any, shape: Sequence[int]) -> Value:
    """`make` gives fp32 values, or one code in each byte."""

    def tensor() -> Any:
        values = make().detach().cpu().reshape(shape).contiguous()
        data = values.numpy() if dtype == ir.DataType.FLOAT else values.view(torch.uint8).numpy().view(dtype.numpy())
        return ir.Tensor(data, dtype)

    return op.Constant(value=ir.LazyTensor(tensor, dtype, ir.Shape(shape), cache=True))


def _in_fp32(op: Opset, value: Value) -> Value:
    return op.Cast(value, to=ir.DataType.FLOAT)


def _weight(op: Opset, parts: Sequence[Value], tag: str, shape: Sequence[int], transposed: bool = False) -> Value:
    """In fp32, with its leading axes joined: `[N, K]`, or `[K, N]` as `MatMul` takes it."""
    encoding, rows, columns = Encoding.from_tag(tag), torch.Size(shape[:-1]).numel(), shape[-1]
    format = encoding.format
    dtype = _code_type(op, format, in_blocks=format.group_size is not None)
    if any(part.producer() for part in parts):
        raise ValueError(
            f"ONNX takes {format} only for a weight that the model holds, and not for one that it computes"
        )

    @functools.cache
    def stored() -> Quantized:
        packed = Packed(encoding, tuple(shape), tuple(part.const_value.raw for part in parts))
        return relayout(packed, CANONICAL).to_quantized()

    def matrix(make: Callable[[Quantized], Tensor], dtype: Any, width: int | None) -> Value:
        """With no width, a vector of one number for each row."""
        sizes = [rows] if width is None else [width, rows] if transposed else [rows, width]
        return _constant(op, lambda: make(stored()).reshape(rows, -1).transpose(0, int(transposed)), dtype, sizes)

    def scales(q: Quantized) -> Tensor:
        return spread_rows(q.scale.float(), format, shape)

    def zero_points(q: Quantized) -> Tensor:
        assert q.zero_point is not None
        if q.zero_point.max() > format.code_range[1]:
            raise ValueError(f"ONNX cannot hold this {format} weight, as a zero point lies outside its codes")
        return spread_rows(q.zero_point, format, shape)

    def offsets(q: Quantized) -> Tensor:
        assert q.offset is not None
        return spread_rows(q.offset.float(), format, shape)

    block, inner = format.group_size, int(not transposed)
    groups = -(-columns // block) if block else None
    operands = [matrix(lambda q: q.codes, dtype, columns), matrix(scales, ir.DataType.FLOAT, groups)]
    if encoding.has_zero_point:
        operands.append(matrix(zero_points, dtype, groups))
    values = op.DequantizeLinear(*operands, **{"axis": inner, "block_size": block} if block else {"axis": 1 - inner})
    if encoding.offset_dtype and not encoding.has_zero_point:  # ONNX's own zero points are integers.
        group_of_column = op.Div(op.Range(0, columns, 1), block or columns)
        values = op.Add(values, op.Gather(matrix(offsets, ir.DataType.FLOAT, groups or 1), group_of_column, axis=inner))
    return values


def _rounded(op: Opset, x: Value, columns: int, format: Format, scale: Value | None = None) -> Value:
    """fp32 rows `[M, columns]`, quantized and dequantized again. Each row of `groups` has one scale."""
    dtype, size, limit = _code_type(op, format, False), format.group_size or columns, float(format.code_range[1])
    padding = -columns % size
    groups = op.Reshape(op.Pad(x, [0, 0, 0, padding]) if padding else x, [-1, size])
    scale_shape = op.Constant(value=ir.tensor([] if format.granularity == "tensor" else [-1], ir.DataType.INT64))
    if scale is None:
        peak = op.ReduceMax(op.Abs(groups), [0, 1] if format.granularity == "tensor" else [1], keepdims=0)
        scale = op.Max(op.Div(peak, limit), _LEAST_SCALE)
    else:
        scale = op.Reshape(scale, scale_shape)
        bound = op.Reshape(op.Mul(scale, limit), [-1, 1])  # ONNX's int8 would saturate at -128, and ours does at -127.
        groups = op.Max(op.Min(groups, bound), op.Neg(bound))
    zero = op.Cast(op.Mul(scale, 0.0), to=dtype)
    groups = op.DequantizeLinear(op.QuantizeLinear(groups, scale, zero, axis=0), scale, zero, axis=0)
    rows = op.Reshape(groups, [-1, columns + padding])
    return op.Slice(rows, [0], [columns], [1]) if padding else rows


def _dequantize(op: Opset, parts: Sequence[Value], tag: str, shape: Sequence[int], dtype: Any) -> Value:
    return op.Cast(op.Reshape(_weight(op, parts, tag, shape), list(shape)), to=dtype)


def _linear(
    op: Opset,
    x: Value,
    parts: Sequence[Value],
    tag: str,
    shape: Sequence[int],
    bias: Value | None,
    input_format: str | None,
    input_scale: Value | None,
    out_dtype: Any,
) -> Value:
    if x.dtype not in _FLOATS:
        raise ValueError("ONNX export takes float inputs to a quantized layer, and these are a QTensor")
    x = _in_fp32(op, x)
    if input_format:
        x = _rounded(op, x, shape[1], Format.parse(input_format), input_scale)
    y = op.MatMul(x, _weight(op, parts, tag, shape, transposed=True))
    return op.Cast(y if bias is None else op.Add(y, _in_fp32(op, bias)), to=out_dtype)


def _conv(
    op: Opset,
    x: Value,
    parts: Sequence[Value],
    tag: str,
    shape: Sequence[int],
    bias: Value | None,
    input_format: str,
    kernel: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    groups: int,
    channels_last: bool,
    input_scale: None = None,  # A layer with a static scale is exported as plain operators.
    input_zero_point: None = None,
) -> Value:
    channels, rank = shape[1] // torch.Size(kernel).numel(), len(kernel) + 2
    channels_first = [0, rank - 1, *range(1, rank - 1)]
    pixels = op.Transpose(_in_fp32(op, x), perm=[0, *range(2, rank), 1])
    rows = _rounded(op, op.Reshape(pixels, [-1, channels]), channels, Format.parse(input_format))
    weight = op.Reshape(_weight(op, parts, tag, shape), [shape[0], *kernel, channels])
    y = op.Conv(
        op.Transpose(op.Reshape(rows, op.Shape(pixels)), perm=channels_first),
        op.Transpose(weight, perm=channels_first),
        None if bias is None else _in_fp32(op, bias),
        strides=stride,
        pads=[*padding, *padding],
        dilations=dilation,
        group=groups,
    )
    return op.Cast(y, to=x.dtype)


def _refuse(name: str, op: Opset, *arguments: Any) -> Value:
    raise ValueError(
        f"ONNX has no standard nodes for {name}. Quantized linear layers, convolutions and embeddings can be exported; "
        "quantized experts, and inputs of fewer than 8 bits, cannot"
    )


_TRANSLATIONS: dict[str, Callable[..., Value]] = {
    "qruntime::packed_dequantize": _dequantize,
    "qruntime::packed_linear": _linear,
    "qruntime::packed_conv": _conv,
}


def translation(name: str, opset: int) -> Callable[..., Value]:
    translate = _TRANSLATIONS.get(name, functools.partial(_refuse, name))
    return functools.partial(translate, getattr(onnxscript, f"opset{opset}"))
