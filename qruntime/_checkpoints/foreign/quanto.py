"""optimum-quanto. A separate map gives each module's types.

8 bits:     weight._data in the weight's shape; weight._scale for each output
4, 2 bits:  the weight is seen as R rows of one group each, with weight._scale and weight._shift [R, 1];
            weight._data._data holds slabs of those rows, the first slab in the lowest bits
"""

import math

import torch

from qruntime._checkpoints.files.entries import Entry, Expected, QuantizedWeight
from qruntime._checkpoints.files.source import Source
from qruntime._checkpoints.files.tensor_files import StoredTensor
from qruntime._checkpoints.foreign.catalog import BYTE_CODES, FLOATS, Catalog, Layer, check_shape
from qruntime._checkpoints.foreign.settings import Settings
from qruntime._checkpoints.foreign.to_packed import from_codes, from_scaled, grouped, read_scale, read_static_scale
from qruntime._model.extras import Extras
from qruntime._quant.format import Format
from qruntime._quant.packed import Packed

MAPS = ("quanto_qmap.json", "quantization_map.json")
_BYTE_TYPES = {
    "qint8": "int8",
    "qfloat8": "float8_e4m3fn",
    **{f"qfloat8_{name}": f"float8_{name}" for name in ("e4m3fn", "e4m3fnuz", "e5m2")},
}
_SLAB_BITS = {"qint4": 4, "qint2": 2}


def _from_slabs(
    data: StoredTensor, scale: StoredTensor, shift: StoredTensor, bits: int | None, expected: Expected
) -> Packed:
    (outputs, inputs), rows, group = expected.stored_shape, math.prod(scale.shape), math.prod(data.shape[1:])
    if outputs == 1 and rows == group == inputs:  # A single short row gets a scale for each value.
        rows, group = 1, 1
    elif rows * group != outputs * inputs or inputs % group or expected.shape[0] != outputs:
        raise data.error(f"{rows} groups of {group} do not make a weight {list(expected.shape)}")
    bits = bits or (4 if data.shape[0] == math.ceil(rows / 2) else 2)
    check_shape(data, (math.ceil(rows * bits / 8), *data.shape[1:]), f"qint{bits} in {rows} groups")
    check_shape(scale, (math.prod(scale.shape),), "a scale for each group")
    check_shape(shift, scale.shape, scale.name)
    words = data.read()
    codes = torch.cat([(words >> start) & ((1 << bits) - 1) for start in range(0, 8, bits)])[:rows]
    if shift.dtype in FLOATS:
        shifts = -read_scale(shift)
    elif (shifts := shift.read().view(torch.int8)).min() >= 0:
        shifts = shifts.view(torch.uint8)
    else:
        shifts = -shifts.float().view(scale.shape) * read_scale(scale).float()
    format, grid = grouped(f"uint{bits}", group, inputs), (outputs, inputs // group)
    return from_codes(format, codes.reshape(outputs, inputs), read_scale(scale).view(grid), shifts.view(grid))


def _with_activations(
    packed: Packed, activations: str | None, input_scale: StoredTensor, output_scale: StoredTensor
) -> QuantizedWeight:
    """A scale that is still 1 was never calibrated, and that side stays in float."""
    before, after = (scale if (scale := read_static_scale(s)) != 1 else None for s in (input_scale, output_scale))
    if before is None and after is None:
        return QuantizedWeight(packed)
    if activations is None:
        raise input_scale.error(f"activations are calibrated, but there is no {MAPS[0]} to give their type")
    format = Format(_BYTE_TYPES[activations], "tensor")
    extras = Extras(None if after is None else format.name, input_scale=before, output_scale=after)
    return QuantizedWeight(packed, None if before is None else format, extras)


def _offer(layer: Layer, types: Settings | None) -> None:
    weights = activations = None
    if types:
        weights = types.text("weights", "", (*_BYTE_TYPES, *_SLAB_BITS))
        activations = types.text("activations", "none", ("none", *_BYTE_TYPES))
        types.refuse_others()
    scale, shift = layer.take("weight._scale"), None
    if weights in _SLAB_BITS or (not weights and "weight._data._data" in layer):
        data = layer.take("weight._data._data", (torch.uint8,))
        shift = layer.take("weight._shift", (*FLOATS, torch.uint8, torch.int8))
    else:
        dtypes = (Format(_BYTE_TYPES[weights]).code_dtype,) if weights else BYTE_CODES
        data = layer.take("weight._data", dtypes)
    input_scale, output_scale = layer.optional("input_scale"), layer.optional("output_scale")

    def read(expected: Expected) -> QuantizedWeight:
        if shift is None:
            packed = from_scaled(data, scale, expected)
        else:
            packed = _from_slabs(data, scale, shift, _SLAB_BITS.get(weights or ""), expected)
        if activations == "none" or len(expected.shape) > 2 or not (input_scale and output_scale):
            return QuantizedWeight(packed)
        return _with_activations(packed, activations, input_scale, output_scale)

    layer.offer(data, read)


def read(source: Source, settings: Settings) -> list[Entry]:
    settings.refuse_others("weights weights_dtype")
    file = next((name for name in MAPS if (source.folder / name).exists()), MAPS[0])
    modules = source.json(file) or {}
    catalog = Catalog(source)
    for layer in catalog.layers("weight._scale"):
        types = modules.get(layer.name)
        _offer(layer, None if types is None else Settings(types, f"{source.folder / file}: {layer.name}"))
    # Layer norms, and layers that were saved unfrozen, have float weights and keep float activations.
    for layer in catalog.layers("output_scale"):
        if "input_scale" in layer:
            layer.discard("input_scale", "output_scale")
    return catalog.entries()
