"""NVIDIA's ModelOpt. `quant_algo` names the layout, for the whole model or in `quantized_layers` for each layer.

fp8, int8  weight [N, K]; weight_scale for the tensor, each row, each block, or (MXFP8) exponents for groups of 32
e2m1       weight uint8 [N, K / 2], the first code in the low nibble; weight_scale [N, groups], as exponents, or in
           e4m3 and then multiplied by weight_scale_2
int4       weight uint8 [N / 2, K], signed, with row 2i in the low nibbles; weight_scale [N, groups]

Any layer may have pre_quant_scale [K], which multiplies its inputs before they are rounded.
"""

from dataclasses import dataclass, replace

import torch

from qruntime._checkpoints.files.entries import Entry, Expected, QuantizedWeight
from qruntime._checkpoints.files.source import Source
from qruntime._checkpoints.files.tensor_files import StoredTensor
from qruntime._checkpoints.foreign.catalog import EXPONENTS, FLOATS, Catalog, Layer, check_shape
from qruntime._checkpoints.foreign.settings import Settings
from qruntime._checkpoints.foreign.to_packed import (
    check_grid,
    from_codes,
    from_stream,
    read_channel_scale,
    read_global_scale,
    read_scale,
    signed_nibbles,
    with_static_inputs,
)
from qruntime._quant.format import Format
from qruntime._quant.packed import Packed, Shape
from qruntime._quant.transform import Transform

_SIDE_FILE = "hf_quant_config.json"
_HARMLESS = "config_groups quant_method pre_quant_scale"  # The groups repeat `quant_algo` for other programs.


@dataclass(frozen=True)
class _Algorithm:
    weights: str
    """A format, with a place for `group_size`."""
    group_size: int = 0
    inputs: str | None = None
    """Those of 4 bits, and the 8-bit ones that only lead into a 4-bit kernel, stay in float."""
    has_exponents: bool = False


_NVFP4, _MXFP4 = _Algorithm("nvfp4-g{0}", 16), _Algorithm("mxfp4-g{0}", 32, has_exponents=True)
_ALGORITHMS = {
    "fp8": _Algorithm("fp8-tensor", inputs="fp8-tensor"),
    "fp8_per_channel_per_token": _Algorithm("fp8", inputs="fp8"),
    "fp8_pb_wo": _Algorithm("fp8-b{0}x{0}", 128),
    "mxfp8": _Algorithm("fp8-g{0}", 32, has_exponents=True),
    "w8a16": _Algorithm("int8"),
    "w8a8_sq_per_channel": _Algorithm("int8", inputs="int8-tensor"),
    **dict.fromkeys(("nvfp4", "nvfp4_awq", "w4a16_nvfp4", "w4a8_nvfp4_fp8"), _NVFP4),
    **dict.fromkeys(("mxfp4", "w4a16_mxfp4", "w4a8_mxfp4_fp8"), _MXFP4),
    **dict.fromkeys(("w4a16_awq", "w4a8_awq"), _Algorithm("int4-g{0}", 128)),
}


def side_file(source: Source) -> Settings | None:
    """Older exports have nothing in config.json."""
    if values := source.json(_SIDE_FILE):
        outer = Settings(values, str(source.folder / _SIDE_FILE))
        return outer.section("quantization") or outer
    return None


def _algorithm(settings: Settings) -> _Algorithm:
    algorithm = _ALGORITHMS[settings.text("quant_algo", "", _ALGORITHMS)]
    size = settings.integer("group_size", 0, range(-1, 2**31))
    settings.refuse_others(_HARMLESS)
    return replace(algorithm, group_size=size) if size > 0 else algorithm


def _shape(weight: StoredTensor, format: Format) -> Shape:
    rows, columns = weight.shape
    return (rows * 2, columns) if format.element == "int4" else (rows, columns * 8 // format.bits)


def _offer(layer: Layer, algorithm: _Algorithm) -> None:
    format = Format.parse(algorithm.weights.format(algorithm.group_size))
    weight = layer.take("weight", (format.code_dtype if format.bits == 8 else torch.uint8,), rank=2)
    scale_dtypes = EXPONENTS if algorithm.has_exponents else (format.scale_dtype,) if format.table else FLOATS
    scale, shape = layer.take("weight_scale", scale_dtypes), _shape(weight, format)
    grid = check_grid(scale, format, shape)
    overall = layer.take("weight_scale_2") if format.has_global_scale else None
    if format.element == "int4":
        layer.discard("weight_scale_2")  # It takes the values on to fp8, inside the vendor's kernel.
    inputs = Format.parse(algorithm.inputs) if algorithm.inputs else None
    input_scale, channel_scale = layer.optional("input_scale"), layer.optional("pre_quant_scale")
    if channel_scale:
        check_shape(channel_scale, shape[1:], weight.name)

    def read_packed() -> Packed:
        if format.table:
            scales = scale.read().view(format.scale_dtype).view(grid)
            global_scale = read_global_scale(overall) if overall else None
            return from_stream(format, shape[1], weight.read(), scales, None, global_scale)
        codes = signed_nibbles(weight.read(), axis=0) if format.bits == 4 else weight.read()
        return from_codes(format, codes, read_scale(scale).view(grid))

    def read(expected: Expected) -> QuantizedWeight:
        if inputs and inputs.granularity == "tensor":
            result = with_static_inputs(read_packed(), inputs.element, input_scale)
        else:
            result = QuantizedWeight(read_packed(), inputs)
        return replace(result, transform=Transform(read_channel_scale(channel_scale, shape[1])))

    layer.offer(weight, read, shape)


def read(source: Source, settings: Settings) -> list[Entry]:
    settings = settings.section("quantization") or settings
    catalog, kind = Catalog(source), settings.text("quant_algo")
    layers = list(catalog.layers("weight_scale"))
    if "quantization_config" in source.metadata and any("weight_scale_2" in layer for layer in layers):
        raise source.error("ModelOpt has reworked this file, and does not record whether it tiled the nvfp4 scales")
    if kind == "mixed_precision":
        by_name = settings.table("quantized_layers") or (side_file(source) or settings).table("quantized_layers")
        settings.refuse_others(f"{_HARMLESS} group_size")
        for layer in layers:
            # The experts of a block may be listed as one.
            if (values := by_name.get(layer.name) or by_name.get(layer.name.rsplit(".", 2)[0])) is None:
                raise settings.error(f"{layer.name} is quantized, but quantized_layers does not list it")
            _offer(layer, _algorithm(Settings(values, f"{settings.origin}: quantized_layers: {layer.name}")))
    elif any(tensor.dtype.itemsize == 1 for tensor in source.tensors.values()):  # Or only the KV cache is quantized.
        algorithm = _algorithm(settings)
        for layer in layers:
            _offer(layer, algorithm)
    return catalog.entries()
