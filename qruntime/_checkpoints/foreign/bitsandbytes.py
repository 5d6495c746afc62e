"""bitsandbytes. Each layer describes itself, so no config is needed.

4 bits:  weight [N * K / 2, 1], the whole tensor as one run of codes, the first in the high nibble;
         weight.absmax, a scale for each block of that run; weight.quant_map, the value of each code
8 bits:  weight int8 [N, K]; SCB [N], 127 times the scale
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from qruntime._checkpoints.files.entries import Entry, Expected, QuantizedWeight
from qruntime._checkpoints.files.source import Source
from qruntime._checkpoints.foreign.catalog import FLOATS, Catalog, Layer, check_shape
from qruntime._checkpoints.foreign.settings import Settings
from qruntime._checkpoints.foreign.to_packed import as_bytes, check_grid, from_codes, from_stream, swap_nibbles
from qruntime._quant.bits import unpack_bits
from qruntime._quant.format import Format

STATES = ("weight.quant_state.bitsandbytes__nf4", "weight.quant_state.bitsandbytes__fp4")
_HARMLESS = """
    bnb_4bit_compute_dtype bnb_4bit_quant_storage bnb_4bit_use_double_quant llm_int8_enable_fp32_cpu_offload
    llm_int8_has_fp16_weight llm_int8_skip_modules llm_int8_threshold load_in_4bit load_in_8bit
"""
# In twelfths. One level differs from e2m1, so these codes are widened to e4m3, which holds them all exactly.
_FP4 = tuple(sign * size for sign in (1, -1) for size in (0, 0.0625, 8, 12, 4, 6, 2, 3))
_TABLES = {"nf4": Format("nf4").table, "fp4": tuple(level / 12 for level in _FP4)}
_SIZES = range(1, 2**31)


def _absmax_reader(layer: Layer, state: Settings, blocks: int) -> Callable[[], Tensor]:
    """Under double quantization, the scales are themselves 8-bit codes of a table."""
    is_nested = "weight.nested_absmax" in layer
    absmax = layer.take("weight.absmax", (torch.uint8,) if is_nested else FLOATS)
    check_shape(absmax, (blocks,), f"blocksize {state.get('blocksize')}")
    if not is_nested:
        return lambda: absmax.read().flatten().float()
    outer, table = layer.take("weight.nested_absmax", rank=1), layer.take("weight.nested_quant_map", rank=1)
    size, offset = state.integer("nested_blocksize", None, _SIZES), state.get("nested_offset")
    if not isinstance(offset, int | float):
        raise state.error(f"nested_offset must be a number, got {offset!r}")
    check_shape(outer, (math.ceil(blocks / size),), f"nested_blocksize {size}")
    check_shape(table, (256,), "a table of 8-bit codes")

    def read() -> Tensor:
        values = table.read().float()[absmax.read().flatten().long()]
        return values * outer.read().float()[torch.arange(blocks) // size] + offset

    return read


def _offer_4_bits(layer: Layer) -> None:
    state = layer.record(next(name for name in STATES if name in layer))
    kind, block = state.text("quant_type", "", _TABLES), state.integer("blocksize", None, _SIZES)
    shape = state.get("shape")
    if not (isinstance(shape, list) and len(shape) > 1 and all(type(size) is int and size > 0 for size in shape)):
        raise state.error(f"shape must be that of a matrix, got {shape!r:.60}")
    count, columns = math.prod(shape), shape[-1]
    weight, table = layer.take("weight", (torch.uint8, torch.int8, *FLOATS)), layer.take("weight.quant_map", rank=1)
    if weight.nbytes != (count + 1) // 2:
        raise weight.error(f"has {weight.nbytes} bytes, but the shape {shape} needs {(count + 1) // 2}")
    check_shape(weight, (math.prod(weight.shape),), "one run of codes")
    check_shape(table, (16,), "a table of 4-bit codes")
    read_absmax = _absmax_reader(layer, state, math.ceil(count / block))
    state.refuse_others("dtype nested_dtype")

    def read(expected: Expected) -> QuantizedWeight:
        levels = table.read()
        if not torch.allclose(levels.float(), levels.new_tensor(_TABLES[kind]).float(), rtol=0, atol=1e-6):
            raise table.error(f"is not the usual table of {kind}, and others are not supported")
        # Blocks run across the ends of rows, so a group is the longest run that neither cuts.
        group = math.gcd(block, columns)
        scale = read_absmax()[torch.arange(count // group) // (block // group)].view(*shape[:-1], -1)
        stream = swap_nibbles(as_bytes(weight.read().flatten()))
        nf4 = Format("nf4", "group", (1, group))
        if kind == "nf4" and columns % 2 == 0:
            return QuantizedWeight(from_stream(nf4, columns, stream.view(*shape[:-1], -1), scale))
        codes = unpack_bits(stream, 4, count)
        if kind == "nf4":
            return QuantizedWeight(from_codes(nf4, codes.view(shape), scale))
        wide = scale.new_tensor(_FP4).to(torch.float8_e4m3fn).index_select(0, codes.int()).view(shape)
        return QuantizedWeight(from_codes(Format("float8_e4m3fn", "group", (1, group)), wide, scale / 12))

    layer.offer(weight, read, tuple(shape))


def _offer_8_bits(layer: Layer) -> None:
    """Inputs stay in float: these weights were not made for int8 inputs without a float path for the outliers."""
    weight, absmax = layer.take("weight", (torch.int8,), rank=2), layer.take("SCB")
    grid = check_grid(absmax, Format("int8"), weight.shape)
    if (order := layer.optional("weight_format", (torch.uint8,))) and order.read().any():
        raise order.error("the tiled layouts of old releases are not supported, only row order")

    def read(expected: Expected) -> QuantizedWeight:
        return QuantizedWeight(from_codes(Format("int8"), weight.read(), absmax.read().float().view(grid) / 127))

    layer.offer(weight, read, weight.shape)


def read(source: Source, settings: Settings) -> list[Entry]:
    settings.text("bnb_4bit_quant_type", "fp4", _TABLES)
    settings.refuse_others(_HARMLESS)
    catalog = Catalog(source)
    for layer in catalog.layers(*STATES):
        _offer_4_bits(layer)
    for layer in catalog.layers("SCB"):
        _offer_8_bits(layer)
    return catalog.entries()
