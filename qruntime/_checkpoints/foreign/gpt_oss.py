"""`quant_method: "mxfp4"`: the fused experts of gpt-oss.

<name>_blocks  uint8 [E, N, K / 32, 16]  pairs of e2m1 codes, the first in the low nibble
<name>_scales  uint8 [E, N, K / 32]      exponents
"""

import torch

from qruntime._checkpoints.files.entries import Entry, Expected, QuantizedWeight
from qruntime._checkpoints.files.source import Source
from qruntime._checkpoints.foreign.catalog import EXPONENTS, Catalog, Layer, check_shape
from qruntime._checkpoints.foreign.settings import Settings
from qruntime._checkpoints.foreign.to_packed import check_grid, from_stream
from qruntime._quant.format import Format

_MXFP4 = Format.parse("mxfp4")


def _offer(layer: Layer, name: str) -> None:
    blocks, scales = layer.take(f"{name}_blocks", (torch.uint8,), rank=4), layer.take(f"{name}_scales", EXPONENTS)
    experts, outputs, groups, _ = blocks.shape
    shape = (experts, outputs, groups * 32)
    check_shape(blocks, (experts, outputs, groups, 16), "a block of 32 codes")
    grid = check_grid(scales, _MXFP4, shape)

    def read(expected: Expected) -> QuantizedWeight:
        scale = scales.read().view(torch.float8_e8m0fnu).view(grid)
        return QuantizedWeight(from_stream(_MXFP4, shape[-1], blocks.read().flatten(-2), scale))

    layer.offer(blocks, read, shape, name)


def read(source: Source, settings: Settings) -> list[Entry]:
    settings.refuse_others("dequantize")
    catalog = Catalog(source)
    for name in ("gate_up_proj", "down_proj"):
        for layer in catalog.layers(f"{name}_blocks"):
            _offer(layer, name)
    return catalog.entries()
