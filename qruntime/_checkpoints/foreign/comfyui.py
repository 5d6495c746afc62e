"""ComfyUI's single files.

Legacy:   a marker tensor `scaled_fp8`; for each layer, weight, scale_weight and perhaps scale_input.
Current:  weight, weight_scale and perhaps input_scale. A layer's format is JSON, either in its tensor `comfy_quant` or
          in the header's `_quantization_metadata`.
          `comfyui_rotated` has the ConvRot formats. Any layer's pre_quant_scale [K] multiplies its inputs.
An fp8 weight with neither is a plain cast. Inputs are quantized only where a layer has a calibrated scale for them.
"""

import math
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from qruntime._checkpoints.files.entries import Entry, Expected, PlainEntry, QuantizedEntry, QuantizedWeight
from qruntime._checkpoints.files.source import Source
from qruntime._checkpoints.files.tensor_files import StoredTensor
from qruntime._checkpoints.files.text import parse_json
from qruntime._checkpoints.foreign import comfyui_rotated
from qruntime._checkpoints.foreign.catalog import BYTE_CODES, EXPONENTS, FLOAT8, FLOATS, Catalog, Layer, check_shape
from qruntime._checkpoints.foreign.settings import Settings
from qruntime._checkpoints.foreign.to_packed import (
    from_codes,
    from_scaled,
    from_stream,
    read_channel_scale,
    read_global_scale,
    read_static_scale,
    swap_nibbles,
    with_static_inputs,
)
from qruntime._quant.elements import dtype_name
from qruntime._quant.format import Format

HEADER = "_quantization_metadata"
_SCALED = {"float8_e4m3fn": torch.float8_e4m3fn, "float8_e5m2": torch.float8_e5m2, "int8_tensorwise": torch.int8}
_TILED = {"nvfp4": Format.parse("nvfp4"), "mxfp8": Format.parse("fp8-g32")}


def _offer_scaled(
    layer: Layer, weight: StoredTensor, scale: StoredTensor | None, input_scale: StoredTensor | None
) -> None:
    def read(expected: Expected) -> QuantizedWeight:
        is_calibrated = input_scale and len(expected.shape) == 2 and read_static_scale(input_scale) != 1
        packed = from_scaled(weight, scale, expected)
        return with_static_inputs(packed, dtype_name(weight.dtype), input_scale if is_calibrated else None)

    layer.offer(weight, read)


def _untiled(scale: StoredTensor, rows: int, columns: int) -> Tensor:
    """The bytes of a grid of scales that is padded, and cut into tiles of 128 by 4 for cuBLAS."""
    down, across = math.ceil(rows / 128), math.ceil(columns / 4)
    check_shape(scale, (down * 128, across * 4), f"a tiled grid of {rows} by {columns} scales")
    # Within a tile, the axes are row % 32, row // 32 and column.
    tiles = scale.read().view(torch.uint8).view(down, across, 32, 4, 4)
    return tiles.permute(0, 3, 2, 1, 4).reshape(down * 128, across * 4)[:rows, :columns]


def _offer_tiled(layer: Layer, format: Format) -> None:
    """Both sides of the weight may be padded to a multiple of the group size."""
    is_nvfp4 = format.element == "nvfp4"
    weight = layer.take("weight", (format.code_dtype,), rank=2)
    scale = layer.take("weight_scale", (torch.uint8, torch.float8_e4m3fn) if is_nvfp4 else EXPONENTS)
    overall = layer.take("weight_scale_2") if is_nvfp4 else None

    def read(expected: Expected) -> QuantizedWeight:
        (outputs, inputs), group = expected.stored_shape, format.group_size or 1
        groups = math.ceil(inputs / group)
        rows = outputs if weight.shape[0] == outputs else math.ceil(outputs / group) * group
        check_shape(weight, (rows, groups * group * format.bits // 8), f"a weight {[outputs, inputs]} in {format}")
        data, scales = weight.read([slice(outputs)]), _untiled(scale, outputs, groups)
        if overall is None:
            return QuantizedWeight(from_codes(format, data[:, :inputs], scales.view(torch.float8_e8m0fnu).bfloat16()))
        parts = (swap_nibbles(data), scales.view(torch.float8_e4m3fn), None, read_global_scale(overall))
        return QuantizedWeight(from_stream(format, inputs, *parts))

    layer.offer(weight, read)


def _scale_inputs(layer: Layer) -> None:
    """Add pre_quant_scale to a weight that has been offered."""
    entry = layer.catalog.offered.get(f"{layer.prefix}weight")
    if not isinstance(entry, QuantizedEntry):
        return
    scale = layer.take("pre_quant_scale")

    def read(expected: Expected) -> QuantizedWeight:
        weight = entry.read(expected)
        channel_scale = read_channel_scale(scale, expected.stored_shape[-1])
        return replace(weight, transform=replace(weight.transform, channel_scale=channel_scale))

    layer.catalog.offered[entry.name] = replace(entry, read=read)


def _offer_current(layer: Layer, marker: Settings) -> None:
    nested = marker.section("params")
    settings = Settings({**(nested.values if nested else {}), **marker.values, "params": None}, marker.origin)
    kind = settings.text("format", "", (*_SCALED, *_TILED, *comfyui_rotated.KINDS))
    keeps_float_inputs, input_scale = settings.flag("full_precision_matrix_mult"), layer.optional("input_scale")
    if kind in comfyui_rotated.KINDS or (kind == "int8_tensorwise" and settings.flag("convrot")):
        comfyui_rotated.offer(layer, kind, settings)
    elif kind in _TILED:
        size = _TILED[kind].group_size or 1
        settings.integer("group_size", size, range(size, size + 1))
        _offer_tiled(layer, _TILED[kind])
    else:
        weight, scale = layer.take("weight", (_SCALED[kind],)), layer.take("weight_scale")
        _offer_scaled(layer, weight, scale, None if keeps_float_inputs else input_scale)
    if settings.flag("pre_quant_scale") and "pre_quant_scale" not in layer:
        raise settings.error("pre_quant_scale is set, but the layer has no such tensor")
    settings.refuse_others("convrot_groupsize linear_dtype orig_dtype orig_shape per_row quant_group_size")


def _offer_legacy(layer: Layer, scale_name: str, input_name: str, keeps_float_inputs: bool) -> None:
    weight = layer.take("weight", (*BYTE_CODES, *FLOATS) if scale_name == "scale_weight" else BYTE_CODES)
    scale = layer.take(scale_name)
    input_scale = layer.optional(input_name)
    if weight.dtype in BYTE_CODES and len(weight.shape) > 1:
        _offer_scaled(layer, weight, scale, None if keeps_float_inputs else input_scale)
        return

    # Some converters give a scale to norms, and to the weights that they leave in float.
    def read() -> Tensor:
        return weight.read().float() * read_static_scale(scale)

    layer.catalog.offered[weight.name] = PlainEntry(weight.name, weight.file, weight.shape, weight.dtype, read)


def _header_layers(source: Source) -> dict[str, Any]:
    """Each layer's settings, by its prefix in the file. The header may leave out the file's key prefix."""
    layers: dict[str, Any] = {}
    for file, metadata in source.file_metadata.items():
        if HEADER in metadata:
            header = Settings(parse_json(metadata[HEADER], f"{file}: {HEADER}"), f"{file}: {HEADER}")
            header.text("format_version", "1.0", ("1.0", "1"))
            layers |= header.table("layers")
            header.refuse_others()
    names = {f"{name}.".removeprefix("."): values for name, values in layers.items()}
    first = f"{next(iter(names), '')}weight"
    for prefix in ("", *(name.removesuffix(first) for name in source.tensors if name.endswith(f".{first}"))):
        if all(f"{prefix}{name}weight" in source for name in names):
            return {prefix + name: values for name, values in names.items()}
    missing = next(name for name in names if f"{name}weight" not in source)
    raise source.error(f"{HEADER} lists a layer whose tensor {missing}weight is missing")


def read(source: Source, settings: Settings) -> list[Entry]:
    catalog = Catalog(source)
    for prefix, values in _header_layers(source).items():
        if "comfy_quant" not in (layer := Layer(catalog, prefix)):
            origin = f"{source[f'{prefix}weight'].file}: {HEADER}: {layer.name}"
            _offer_current(layer, Settings({"format": values} if isinstance(values, str) else values, origin))
    for layer in catalog.layers("comfy_quant"):
        _offer_current(layer, layer.record("comfy_quant"))

    float_input_prefixes: tuple[str, ...] = ()
    for model in catalog.layers("scaled_fp8"):
        model.discard("scaled_fp8")
        if math.prod(source[f"{model.prefix}scaled_fp8"].shape) == 2:
            float_input_prefixes += (model.prefix,)
    for scale_name, input_name in (("scale_weight", "scale_input"), ("weight_scale", "input_scale")):
        for layer in catalog.layers(scale_name):
            _offer_legacy(layer, scale_name, input_name, layer.prefix.startswith(float_input_prefixes))

    for layer in catalog.layers("weight"):
        weight = source[f"{layer.prefix}weight"]
        if weight.dtype in FLOAT8 and len(weight.shape) > 1:
            _offer_scaled(layer, layer.take("weight", FLOAT8), None, None)
    for layer in catalog.layers("pre_quant_scale"):
        _scale_inputs(layer)
    return catalog.entries()
