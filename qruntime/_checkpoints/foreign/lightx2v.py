"""LightX2V: `weight` int8 or fp8 [N, K] and `weight_scale` [N, 1], with inputs quantized per token.

The files do not name their scheme. A config beside them may, as `dit_quant_scheme`.
"""

from qruntime._checkpoints.files.entries import Entry, Expected, QuantizedWeight
from qruntime._checkpoints.files.source import Source
from qruntime._checkpoints.foreign.catalog import BYTE_CODES, Catalog, Layer
from qruntime._checkpoints.foreign.settings import Settings
from qruntime._checkpoints.foreign.to_packed import blocked, check_grid, from_codes, read_scale
from qruntime._quant.elements import dtype_name
from qruntime._quant.format import Format


def _offer(layer: Layer, has_blocks: bool) -> None:
    if "weight_global_scale" in layer:
        raise layer.take("weight_global_scale").error("LightX2V's nvfp4 is not supported")
    weight, scale = layer.take("weight", BYTE_CODES, rank=2), layer.take("weight_scale")
    element = dtype_name(weight.dtype)
    format = blocked(element, (128, 128)) if has_blocks else Format(element)
    input_format = blocked(element, (1, 128)) if has_blocks else format
    grid = check_grid(scale, format, weight.shape)

    def read(expected: Expected) -> QuantizedWeight:
        return QuantizedWeight(from_codes(format, weight.read(), read_scale(scale).view(grid)), input_format)

    layer.offer(weight, read, weight.shape)


def read(source: Source, settings: Settings) -> list[Entry]:
    config = Settings(source.config, str(source.folder / "config.json"))
    scheme = config.text("dit_quant_scheme", "default")
    if scheme != "default" and not scheme.startswith(("int8", "fp8")):
        raise config.error(f"dit_quant_scheme {scheme!r} is not supported, only the int8 and fp8 schemes")
    catalog = Catalog(source)
    for layer in catalog.layers("weight_scale"):
        _offer(layer, has_blocks="b128" in scheme)
    return catalog.entries()
