"""torchao's safetensors. The header describes each weight `X.weight` in JSON, so the config is not needed.

X._weight_qdata       int8 or fp8, in the weight's shape, one code to a byte
X._weight_scale       one for each `block_size`; a value is `(qdata - zero_point) * scale`
X._weight_zero_point  int8 like the scales, for integers
"""

import math
from dataclasses import replace

import torch

from qruntime._checkpoints.files.entries import Entry, Expected, QuantizedWeight
from qruntime._checkpoints.files.source import Source
from qruntime._checkpoints.files.tensor_files import StoredTensor
from qruntime._checkpoints.files.text import parse_json
from qruntime._checkpoints.foreign.catalog import FLOAT8, FLOATS, Catalog, Layer, check_shape
from qruntime._checkpoints.foreign.settings import Settings
from qruntime._checkpoints.foreign.to_packed import (
    blocked,
    check_grid,
    from_codes,
    from_signed_with_zero_points,
    read_channel_scale,
    read_scale,
    with_static_inputs,
)
from qruntime._quant.elements import dtype_name
from qruntime._quant.format import Format
from qruntime._quant.packed import Packed
from qruntime._quant.transform import Transform

CODES = "_qdata"
_TYPES = ("float8tensor", "int8tensor", "intxunpackedtoint8tensor")
_WIDTHS = {f"int{bits}": bits for bits in range(1, 9)}
_ZERO_POINTS = (torch.int8, torch.int32, torch.int64, *FLOATS)
# `activation_quantization` has zero points, so those inputs stay in float.
_HARMLESS = "activation_quantization dtype kernel_preference mm_config reduce_range"


def _named(settings: Settings, key: str, default: str) -> str:
    """Dtypes and enums are `{"_type": ..., "_data": name}`."""
    section = settings.section(key)
    return section.text("_data", default) if section else default


def _format(element: str, codes: StoredTensor, fields: Settings) -> Format:
    block, (*stack, rows, columns) = fields.get("block_size"), codes.shape
    is_valid = isinstance(block, list) and all(type(side) is int and 0 < side < 2**31 for side in block)
    if is_valid and block == list(codes.shape):
        return Format(element, "tensor")
    if not (is_valid and len(block) == len(codes.shape) and block[:-2] == [1] * len(stack)):
        raise fields.error(f"block_size {block!r:.60} is not supported for a weight {list(codes.shape)}")
    if block[-1] == columns and block[-2] in (1, rows):
        return Format(element, "channel" if block[-2] == 1 else "expert")
    return blocked(element, (block[-2], block[-1]))


def _input_format(fields: Settings, is_float: bool) -> Format | None:
    """None for float inputs, and for those with zero points, blocks or a narrower range, which stay in float."""
    record = fields.section("act_quant_kwargs")
    if not (options := record and record.section("_data")):
        return None
    granularity = options.section("granularity")
    suffix = {"perrow": "", "pertensor": "-tensor"}.get(granularity.text("_type") if granularity else "")
    is_narrowed = any(options.get(key) for key in ("hp_value_lb", "hp_value_ub", "reduce_range"))
    element = _named(options, "float8_dtype", "float8_e4m3fn") if is_float else "int8"
    is_symmetric = _named(options, "mapping_type", "symmetric") == "symmetric"
    if suffix is None or is_narrowed or not is_symmetric or element not in ("int8", "float8_e4m3fn"):
        return None
    return Format.parse(element + suffix)


def _offer(layer: Layer, name: str, record: Settings) -> None:
    is_float = record.text("_type", "", _TYPES) == "float8tensor"
    fields = record.section("_data") or Settings({}, record.origin)
    codes, scale = layer.take(f"_{name}{CODES}", FLOAT8 if is_float else (torch.int8,)), layer.take(f"_{name}_scale")
    if len(codes.shape) not in (2, 3):
        raise codes.error(f"has the shape {list(codes.shape)}, and only matrices and stacks of them are supported")
    if (bits := _WIDTHS.get(_named(fields, "target_dtype", "int8"))) is None:
        raise fields.error(f"target_dtype {_named(fields, 'target_dtype', '')!r} is not supported")
    format = _format(dtype_name(codes.dtype) if is_float else f"int{max(bits, 2)}", codes, fields)
    grid, inputs = check_grid(scale, format, codes.shape), _input_format(fields, is_float)
    fields.refuse_others(_HARMLESS)
    zero_point = None
    if not is_float and (f"_{name}_zero_point" in layer or "zero_point" in record.names("_tensor_data_names")):
        check_shape(zero_point := layer.take(f"_{name}_zero_point", _ZERO_POINTS), grid, scale.name)
    has_channel_scale = "act_pre_scale" in record.names("_tensor_data_names") or f"_{name}_act_pre_scale" in layer
    channel_scale = layer.take(f"_{name}_act_pre_scale") if has_channel_scale else None
    input_scale = layer.optional(f"_{name}_act_quant_scale")
    layer.discard(f"_{name}_act_quant_zero_point")

    def read_packed() -> Packed:
        values, scales = codes.read(), read_scale(scale).view(grid)
        if not is_float and not -(1 << (bits - 1)) <= int(values.min()) <= int(values.max()) < 1 << (bits - 1):
            raise codes.error(f"holds values that do not fit int{bits}")
        if zero_point and (zeros := zero_point.read().view(grid)).any():
            return from_signed_with_zero_points(format, values, scales, zeros)
        return from_codes(format, values, scales)

    def read(expected: Expected) -> QuantizedWeight:
        weight = QuantizedWeight(read_packed(), inputs)
        if inputs and input_scale and math.prod(input_scale.shape) == 1:
            weight = with_static_inputs(weight.packed, inputs.element, input_scale)
        return replace(weight, transform=Transform(read_channel_scale(channel_scale, codes.shape[-1])))

    layer.offer(codes, read, codes.shape, name)


def read(source: Source, settings: Settings) -> list[Entry]:
    settings.refuse_others("include_input_output_embeddings quant_type quant_type_kwargs untie_embedding_weights")
    catalog = Catalog(source)
    for key, tensor in source.tensors.items():
        leaf = key.rpartition(".")[2]
        if leaf.startswith("_") and leaf.endswith(CODES):
            layer, name = Layer(catalog, key.removesuffix(leaf)), leaf[1:].removesuffix(CODES)
            if (text := source.metadata.get(layer.prefix + name)) is None:
                raise tensor.error(f"the header's metadata does not describe {layer.prefix}{name}")
            origin = f"{tensor.file}: the metadata of {layer.prefix}{name}"
            _offer(layer, name, Settings(parse_json(text, origin), origin))
    return catalog.entries()
