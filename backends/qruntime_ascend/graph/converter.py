"""The GE converters of `npu_quant_gmm` and `grouped_swiglu`. Importing this module loads torchair."""

import functools
from typing import Any

import torch
import torchair
from torchair import ge
from torchair.ge import DataType, attr

import qruntime_ascend.swiglu  # noqa: F401  Defines its op.
from qruntime_ascend.grouped import COUNTS, ONE_OUTPUT, SPLIT_ROWS

# For each output dtype: GroupedMatmul's number for it, its GE type, and the type of the scales that it takes.
_OUTPUTS = {
    torch.float16: (0, DataType.DT_FLOAT16, DataType.DT_FLOAT),
    torch.bfloat16: (1, DataType.DT_BF16, DataType.DT_BF16),
}


def _node(op_type: str, attrs: dict[str, Any] | None = None, **inputs: ge.Tensor) -> ge.Tensor:
    return ge.custom_op(op_type, inputs=inputs, attrs=attrs, outputs=["y"])


def _cast(tensor: ge.Tensor, dtype: int) -> ge.Tensor:
    return tensor if tensor.dtype == dtype else ge.Cast(tensor, dst_type=dtype)


def _unused(dtype: int) -> list[ge.Tensor]:
    """A list port cannot be left out, so it takes one empty tensor."""
    return [_node("Fill", dims=ge.Const([0]), value=ge.Cast(0.0, dst_type=dtype))]


def _clear_unwritten(y: ge.Tensor, x: ge.Tensor, group_list: ge.Tensor, group_list_type: int, dtype: int) -> ge.Tensor:
    """Rows past the last group become zeros."""
    zero, one = (ge.Const(number, DataType.DT_INT64) for number in (0, 1))
    shape = _node("Shape", {"dtype": attr.Int(DataType.DT_INT64)}, x=x)
    rows = _node("GatherV2", x=shape, indices=zero, axis=zero)
    row_numbers = _node("Unsqueeze", {"axes": attr.ListInt([1])}, x=_node("Range", start=zero, limit=rows, delta=one))
    written = _node("ReduceSum" if group_list_type else "ReduceMax", x=group_list, axes=zero)
    inputs = {"condition": _node("Less", x1=row_numbers, x2=written), "then": y, "else": ge.Cast(0.0, dst_type=dtype)}
    return ge.custom_op("SelectV2", inputs=inputs, outputs=["result"])


def _convert_quant_gmm(
    x: ge.Tensor,
    weight: ge.Tensor,
    scale: ge.Tensor,
    *,
    offset: None = None,
    per_token_scale: ge.Tensor | None = None,
    bias: ge.Tensor | None = None,
    group_list: ge.Tensor | None = None,
    group_list_type: int | None = 0,
    output_dtype: torch.dtype | None = None,
    act_type: int | None = 0,
) -> ge.Tensor:
    """The op's Meta function has checked the arguments."""
    if output_dtype == torch.int8:
        raise ValueError("npu_quant_gmm has no int8 output in graph mode: ask for float16 or bfloat16, or run eagerly")
    if group_list is None or scale.dtype == DataType.DT_INT64:
        raise ValueError("off the NPU, npu_quant_gmm lowers to GE only with a group_list and float scales")
    dtype_number, dtype, scale_dtype = _OUTPUTS[output_dtype or torch.float16]
    group_list, group_list_type = _cast(group_list, DataType.DT_INT64), group_list_type or 0
    inputs = {  # In the order of the ports.
        "x": [x],
        "weight": [weight],
        "bias": _unused(DataType.DT_INT32) if bias is None else [bias],
        "scale": [_cast(scale, scale_dtype)],
        "offset": _unused(DataType.DT_FLOAT),
        "antiquant_scale": _unused(DataType.DT_FLOAT16),
        "antiquant_offset": _unused(DataType.DT_FLOAT16),
        "group_list": group_list,
        "per_token_scale": None if per_token_scale is None else _cast(per_token_scale, DataType.DT_FLOAT),
    }
    attrs = {
        "split_item": attr.Int(ONE_OUTPUT),
        "dtype": attr.Int(dtype_number),
        "transpose_weight": attr.Bool(False),
        "transpose_x": attr.Bool(False),
        "group_type": attr.Int(SPLIT_ROWS),
        "group_list_type": attr.Int(group_list_type),
        "act_type": attr.Int(act_type or 0),
        "tuning_config": attr.ListInt([0]),
    }
    (y,) = ge.custom_op("GroupedMatmul", inputs=inputs, attrs=attrs, outputs=[("y", 1)])
    return _clear_unwritten(y, x, group_list, group_list_type, dtype)


def _convert_grouped_swiglu(
    x: ge.Tensor,
    token_scale: ge.Tensor,
    codes: ge.Tensor,
    scale: ge.Tensor,
    correction: ge.Tensor | None,
    counts: ge.Tensor,
    needs_nz: bool,
    needs_dtype: bool = False,
) -> tuple[ge.Tensor, ge.Tensor]:
    """GE itself brings a weight to the format that a node needs."""
    mode = scale.rank - 2
    if correction is not None:
        codes = _node("Bitcast", {"type": attr.DataType(DataType.DT_INT4), "keep_dim": attr.Bool(True)}, x=codes)
        scale = ge.Cast(scale, dst_type=DataType.DT_UINT64)
    inputs = {  # In the order of the ports.
        "x": x,
        "x_scale": token_scale,
        "group_list": counts,
        "weight": [codes],
        "weight_scale": [scale],
        "weight_assist_matrix": _unused(DataType.DT_FLOAT) if correction is None else [correction],
    }
    attrs = {
        "dequant_mode": attr.Int(mode),
        "dequant_dtype": attr.Int(DataType.DT_FLOAT),
        "quant_dtype": attr.Int(DataType.DT_INT8),
        "group_list_type": attr.Int(COUNTS),
    }
    y, y_scale = ge.custom_op("GroupedMatmulSwigluQuantV2", inputs=inputs, attrs=attrs, outputs=["y", "y_scale"])
    return y, y_scale


@functools.cache
def register_converters() -> None:
    torchair.register_fx_node_ge_converter(torch.ops.qruntime.npu_quant_gmm.default)(_convert_quant_gmm)
    torchair.register_fx_node_ge_converter(torch.ops.qruntime_ascend.grouped_swiglu.default)(_convert_grouped_swiglu)
