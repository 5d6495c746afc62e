"""`quant_method: "fp8"`: the block fp8 of DeepSeek and Qwen, and its per-tensor relatives.

weight            fp8 [N, K], or int8 [N, K / 2] that holds pairs of e2m1 codes
weight_scale_inv  [ceil(N / rows), ceil(K / columns)]; a multiplier, despite its name

Dynamic input scales are not stored, and only serve to reach fp8 arithmetic. Those inputs stay in float.
"""

import math

import torch

from qruntime._checkpoints.files.entries import Entry, Expected, QuantizedWeight
from qruntime._checkpoints.files.source import Source
from qruntime._checkpoints.foreign.catalog import BYTE_CODES, EXPONENTS, FLOATS, Catalog, Layer
from qruntime._checkpoints.foreign.settings import Settings
from qruntime._checkpoints.foreign.to_packed import (
    as_bytes,
    blocked,
    check_grid,
    from_codes,
    from_stream,
    read_scale,
    with_static_inputs,
)
from qruntime._quant.elements import dtype_name
from qruntime._quant.format import Format

_HARMLESS = """
    act_per_tensor dequantize expert_dtype ignore ignored_layers modules_to_convert modules_to_not_convert
    weight_per_tensor
"""
_WEIGHTS = ("weight", "gate_up_proj", "up_proj", "down_proj")  # The last three are fused experts.
_DEFAULT_BLOCK = (128, 128)
_SCALES = ("_scale_inv", "_scale")


def _offer(layer: Layer, name: str, block: tuple[int, int] | None, is_static: bool) -> None:
    weight = layer.take(name, BYTE_CODES, rank=2 if name == "weight" else 3)
    scale = layer.take(next(name + end for end in _SCALES if name + end in layer), (*FLOATS, *EXPONENTS))
    shape, element, count = weight.shape, dtype_name(weight.dtype), math.prod(scale.shape)
    if weight.dtype == torch.int8:
        format, shape = Format.parse("mxfp4"), (*shape[:-1], shape[-1] * 2)
    elif block is not None:
        format = blocked(element, block)
    elif count == 1:
        format = Format(element, "tensor")
    elif count == math.prod(shape[:-2]):
        format = Format(element, "expert")
    elif count == math.prod(shape[:-1]):
        format = Format(element)
    else:
        format = blocked(element, _DEFAULT_BLOCK)
    grid = check_grid(scale, format, shape)
    layer.discard(f"{name}_activation_scale")  # The grouped kernels take no static input scales.
    input_scale = None
    if is_static and name == "weight":
        input_scale = layer.take("activation_scale" if "activation_scale" in layer else "input_scale")

    def read(expected: Expected) -> QuantizedWeight:
        if format.bits == 8:
            packed = from_codes(format, weight.read(), read_scale(scale).view(grid))
        else:
            scales = scale.read().view(torch.float8_e8m0fnu) if scale.dtype in EXPONENTS else read_scale(scale)
            packed = from_stream(format, shape[-1], as_bytes(weight.read()), scales.view(grid))
        return with_static_inputs(packed, "float8_e4m3fn", input_scale)

    layer.offer(weight, read, shape, name)


def read(source: Source, settings: Settings) -> list[Entry]:
    settings.text("fmt", "e4m3", ("e4m3", "e4m3fn", "e5m2"))
    settings.text("scale_fmt", "float", ("float", "ue8m0"))
    is_static = settings.text("activation_scheme", "dynamic", ("dynamic", "static")) == "static"
    block = settings.block("weight_block_size")
    settings.refuse_others(_HARMLESS)
    catalog = Catalog(source)
    for name in _WEIGHTS:
        for layer in catalog.layers(*(name + end for end in _SCALES)):
            _offer(layer, name, block, is_static)
    return catalog.entries()
