"""msModelSlim. Its description file maps each tensor's name to a type.

weight [N, K], with weight_scale and weight_offset [N, groups]; a value is (code - offset) * scale.
"""

import math
from pathlib import Path

import torch
from torch import Tensor

from qruntime._checkpoints.files.entries import Entry, Expected, QuantizedWeight
from qruntime._checkpoints.files.source import Source
from qruntime._checkpoints.foreign.catalog import EXPONENTS, FLOATS, Catalog, Layer, check_shape
from qruntime._checkpoints.foreign.settings import Settings
from qruntime._checkpoints.foreign.to_packed import check_grid, from_codes, grouped, read_scale
from qruntime._quant.format import Format
from qruntime._quant.packed import Packed

# The elements of the weights and of the inputs.
_TYPES = {
    "W8A16": ("int8", None),
    "W8A8_DYNAMIC": ("int8", Format("int8")),
    "WFP8AFP8_DYNAMIC": ("float8_e4m3fn", Format.parse("fp8")),
    "W8A8_MXFP8": ("float8_e4m3fn", None),
}


def descriptions(source: Source) -> list[Path]:
    """Older releases add the type to the file's name."""
    return sorted(source.folder.glob("quant_model_description*.json"))


def _asymmetric(format: Format, codes: Tensor, scale: Tensor, offset: Tensor) -> Packed:
    """Only unsigned elements have zero points, so both sides move up by 128."""
    zeros = offset.float() + 128
    shift = zeros.to(torch.uint8) if torch.equal(zeros, zeros.round().clamp(0, 255)) else -zeros * scale.float()
    return from_codes(Format("uint8", format.granularity, format.block), codes.view(torch.uint8) ^ 0x80, scale, shift)


def _offer(layer: Layer, kind: str, group_size: int) -> None:
    element, input_format = _TYPES[kind]
    weight = layer.take("weight", (Format(element).code_dtype,), rank=2)
    scale = layer.take("weight_scale", EXPONENTS if kind == "W8A8_MXFP8" else FLOATS)
    offset = layer.optional("weight_offset", (*FLOATS, torch.int8, torch.int32))
    (outputs, inputs), count = weight.shape, math.prod(scale.shape)
    groups = max(count // outputs, 1)
    if group_size <= 0 or math.ceil(inputs / group_size) != groups:  # The file records only one layer's size.
        group_size = max(inputs // groups, 1)
    format = Format(element, "tensor") if count == 1 else grouped(element, group_size if groups > 1 else None, inputs)
    grid = check_grid(scale, format, weight.shape)
    if offset:
        check_shape(offset, grid, scale.name)

    def read(expected: Expected) -> QuantizedWeight:
        codes, scales = weight.read(), read_scale(scale).view(grid)
        if offset is None or not (offsets := offset.read().view(grid)).any():
            return QuantizedWeight(from_codes(format, codes, scales), input_format)
        if element != "int8":
            raise offset.error(f"{kind} with offsets is not supported")
        return QuantizedWeight(_asymmetric(format, codes, scales, offsets), input_format)

    layer.offer(weight, read, weight.shape)


def read(source: Source, settings: Settings) -> list[Entry]:
    file, *others = descriptions(source)
    if others:
        raise source.error(f"both {file.name} and {others[0].name} describe it; keep the one that belongs")
    description = source.json(file.name) or {}
    kinds = {name: str(kind).upper() for name, kind in description.items() if name in source}
    header = Settings({key: value for key, value in description.items() if key not in source}, str(file))
    for name, kind in kinds.items():
        if kind != "FLOAT" and kind not in _TYPES:
            raise header.error(f"{name} is {kind}, which is not supported, only {', '.join(_TYPES)}")
    group_size = header.integer("group_size", 0, range(-1, 2**31))
    # A float tensor that is described but absent, such as a tied head, is for the loader to judge.
    absent = " ".join(key for key in header.values if str(header.values[key]).upper() == "FLOAT")
    header.refuse_others(f"metadata model_quant_type version {absent}")
    catalog = Catalog(source)
    for layer in catalog.layers("weight"):
        if (kind := kinds.get(f"{layer.prefix}weight", "FLOAT")) != "FLOAT":
            _offer(layer, kind, group_size)
    return catalog.entries()
