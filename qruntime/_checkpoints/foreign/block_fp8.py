"""`quant_method: "fp8"`: the block fp8 of DeepSeek and Qwen, and its per-tensor relatives.

weight            fp8 [N, K], or bytes [N, K / 2] that hold pairs of e2m1 codes
weight_scale_inv  [ceil(N / rows), ceil(K / columns)]; a multiplier, despite its name

Dynamic input scales are not stored, and only serve to reach fp8 arithmetic. Those inputs stay in float.
"""

import math

import torch

from qruntime._checkpoints.files.entries import Entry, Expected, QuantizedWeight
from qruntime._checkpoints.files.source import Source
from qruntime._checkpoints.files.tensor_files import StoredTensor
from qruntime._checkpoints.foreign.catalog import BYTE_CODES, EXPONENTS, FLOAT8, FLOATS, Catalog, Layer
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

_HARMLESS = "act_per_tensor dequantize expert_dtype is_checkpoint_fp8_serialized weight_per_tensor"
_ELEMENTS = ("e4m3", "e4m3fn", "e4m3fnuz", "e5m2")  # The tensors' own dtype decides.
_WEIGHTS = ("weight", "gate_up_proj", "up_proj", "down_proj")  # The last three are fused experts.
_DEFAULT_BLOCK = (128, 128)
_SCALES = ("_scale_inv", "_scale")


def _format(weight: StoredTensor, scale: StoredTensor, block: tuple[int, int] | None) -> Format:
    shape, element, count = weight.shape, dtype_name(weight.dtype), math.prod(scale.shape)
    if block is not None:
        # Experts that are stored transposed have their blocks transposed too.
        usual, transposed = blocked(element, block), blocked(element, block[::-1])
        is_transposed = len(shape) == 3 and usual.scale_shape(shape) != scale.shape == transposed.scale_shape(shape)
        return transposed if is_transposed else usual
    if count == 1:
        return Format(element, "tensor")
    if count == math.prod(shape[:-2]):
        return Format(element, "expert")
    if len(shape) == 3 and scale.shape == (shape[0], 1, shape[2]):
        return blocked(element, (shape[1], 1))
    return Format(element) if count == math.prod(shape[:-1]) else blocked(element, _DEFAULT_BLOCK)


def _offer(layer: Layer, name: str, block: tuple[int, int] | None, is_static: bool, has_pairs: bool) -> None:
    weight = layer.take(
        name, (*BYTE_CODES, torch.uint8) if has_pairs else BYTE_CODES, rank=2 if name == "weight" else 3
    )
    scale = layer.take(next(name + end for end in _SCALES if name + end in layer), (*FLOATS, *EXPONENTS))
    if weight.dtype in FLOAT8:
        format, shape = _format(weight, scale, block), weight.shape
    else:
        format, shape = Format.parse("mxfp4"), (*weight.shape[:-1], weight.shape[-1] * 2)
    grid = check_grid(scale, format, shape)
    layer.discard(f"{name}_activation_scale")  # The grouped kernels take no static input scales.
    input_scale = None
    if is_static and name == "weight":
        input_scale = layer.take("activation_scale" if "activation_scale" in layer else "input_scale")
    layer.discard("input_scale")

    def read(expected: Expected) -> QuantizedWeight:
        if format.bits == 8:
            packed = from_codes(format, weight.read(), read_scale(scale).view(grid))
        else:
            scales = scale.read().view(torch.float8_e8m0fnu) if scale.dtype in EXPONENTS else read_scale(scale)
            packed = from_stream(format, shape[-1], as_bytes(weight.read()), scales.view(grid))
        return with_static_inputs(packed, "float8_e4m3fn", input_scale)

    layer.offer(weight, read, shape, name)


def read(source: Source, settings: Settings) -> list[Entry]:
    if settings.text("fmt", "e4m3").removeprefix("torch.").removeprefix("float8_") not in _ELEMENTS:
        raise settings.error(f"fmt {settings.get('fmt')!r} is not supported, only {', '.join(_ELEMENTS)}")
    has_pairs = settings.text("store_dtype", "fp8", ("fp8", "mxfp4")) == "mxfp4"
    settings.integer("mxfp4_block_size", 32, range(32, 33))
    settings.text("scale_fmt", "float", ("float", "ue8m0"))
    is_static = settings.text("activation_scheme", "dynamic", ("dynamic", "static")) == "static"
    block = settings.block("weight_block_size")
    settings.refuse_others(_HARMLESS)
    catalog = Catalog(source)
    codes = (tensor for name, tensor in source.tensors.items() if name.rpartition(".")[2] in _WEIGHTS)
    if has_pairs and not any(tensor.dtype in (torch.uint8, torch.int8) for tensor in codes):
        raise settings.error("store_dtype is 'mxfp4', but no weight holds pairs of 4-bit codes")
    for name in _WEIGHTS:
        for layer in catalog.layers(*(name + end for end in _SCALES)):
            _offer(layer, name, block, is_static, has_pairs)
    return catalog.entries()
