"""ComfyUI's ConvRot formats. They store `W @ H`, where H rotates blocks of inputs.

int8_tensorwise  with `convrot`: weight int8 [N, K], weight_scale for each row
convrot_w4a4     weight [N, K / 2], signed nibbles with the even column low; weight_scale for each row
asym_w4a8_int8   weight [N, K / 2] of nibbles. A level is weight_codebook[code], or code - 8. A value is
                 clamp(round(level * weight_s_rel), -127, 127) * weight_s_channel + weight_correction
w6a8_int8        likewise with code - 32. A row is the codes' low nibbles, and then their top 2 bits

That inner rounding follows no scale of a group, so the last two are exact only when widened to a byte a weight.
"""

import torch
from torch import Tensor

from qruntime._checkpoints.files.entries import Expected, QuantizedWeight
from qruntime._checkpoints.files.tensor_files import StoredTensor
from qruntime._checkpoints.foreign.catalog import FLOATS, Layer, check_shape
from qruntime._checkpoints.foreign.settings import Settings
from qruntime._checkpoints.foreign.to_packed import check_grid, from_codes, from_scaled, from_stream, read_scale
from qruntime._quant.bits import unpack_bits
from qruntime._quant.format import Format
from qruntime._quant.packed import Packed
from qruntime._quant.transform import Transform
from qruntime._quant.values import widen

_GROUPED_BITS = {"asym_w4a8_int8": 4, "w6a8_int8": 6}
KINDS = ("convrot_w4a4", *_GROUPED_BITS)
_BYTES = (torch.int8, torch.uint8)
_SIZES = [4**power for power in range(1, 7)]
_SLAB = 1 << 22  # Codes that are in fp32 at once.


def _rotation(settings: Settings, weight: StoredTensor, columns: int) -> Transform:
    size = settings.integer("convrot_groupsize", 256)
    if size not in _SIZES:
        raise settings.error(f"convrot_groupsize {size} is not supported, only powers of 4 up to {_SIZES[-1]}")
    if columns % size:
        raise weight.error(f"has {columns} inputs, which convrot_groupsize {size} does not divide")
    return Transform(rotation=size)


def _offer_int8(layer: Layer, settings: Settings) -> None:
    weight, scale = layer.take("weight", (torch.int8,), rank=2), layer.take("weight_scale")
    rotation = _rotation(settings, weight, weight.shape[1])

    def read(expected: Expected) -> QuantizedWeight:
        return QuantizedWeight(from_scaled(weight, scale, Expected(weight.shape)), transform=rotation)

    layer.offer(weight, read, weight.shape)


def _offer_int4(layer: Layer, settings: Settings) -> None:
    weight, scale = layer.take("weight", _BYTES, rank=2), layer.take("weight_scale")
    shape, format = (weight.shape[0], weight.shape[1] * 2), Format("int4")
    grid, rotation = check_grid(scale, format, shape), _rotation(settings, weight, shape[1])

    def read(expected: Expected) -> QuantizedWeight:
        stream = weight.read().view(torch.uint8) ^ 0x88  # From two's complement to `code + 8`.
        packed = from_stream(format, shape[1], stream, read_scale(scale).view(grid))
        return QuantizedWeight(packed, transform=rotation)

    layer.offer(weight, read, shape)


def _widened(data: Tensor, bits: int, levels: Tensor, relative: Tensor) -> Tensor:
    """int8 `[rows, K]` from the bytes of some rows, the level of each code, and the scales of their groups."""
    columns = data.shape[1] * 8 // bits
    codes = unpack_bits(data[:, : columns // 2], 4, columns)
    if bits == 6:
        codes |= unpack_bits(data[:, columns // 2 :], 2, columns) << 4
    values = levels.index_select(0, codes.flatten().int()).view(*relative.shape, -1) * relative.unsqueeze(-1)
    return values.round_().clamp_(-127, 127).to(torch.int8).flatten(1)


def _offer_grouped(layer: Layer, settings: Settings, bits: int) -> None:
    weight, group = layer.take("weight", _BYTES, rank=2), settings.integer("group_size", 16, range(1, 2**31))
    rows, columns = weight.shape[0], weight.shape[1] * 8 // bits
    if columns * bits != weight.shape[1] * 8 or columns % group:
        raise weight.error(f"rows of {weight.shape[1]} bytes do not hold {bits}-bit codes with group_size {group}")
    rotation, grouped = _rotation(settings, weight, columns), Format("uint8", "group", (1, group))
    relative = layer.take("weight_s_rel", (torch.float8_e4m3fn, torch.uint8, *FLOATS))
    scale = layer.take("weight_s_channel")
    table, correction = layer.optional("weight_codebook"), layer.optional("weight_correction")
    grid = check_grid(relative, grouped, (rows, columns))
    check_shape(scale, (rows,), weight.name)
    if table:
        check_shape(table, (1 << bits,), f"a table of {bits}-bit codes")
    if correction:
        check_shape(correction, grid[::-1], relative.name)

    def read_packed() -> Packed:
        levels = table.read().flatten() if table else torch.arange(1 << bits, device="cpu") - (1 << (bits - 1))
        relatives = relative.read().view(grid)
        relatives = widen(relatives.view(torch.float8_e4m3fn) if relative.dtype == torch.uint8 else relatives)
        for tensor, values in ((table, levels), (relative, relatives)):
            if tensor and not values.isfinite().all():  # Rounding to int8 would hide it.
                raise tensor.error("holds NaN or Inf")
        height = max(_SLAB // columns, 1)
        slabs = zip(weight.read().view(torch.uint8).split(height), relatives.split(height), strict=True)
        codes = torch.cat([_widened(data, bits, levels.float(), each) for data, each in slabs])
        scales = scale.read().float().view(rows, 1)
        if correction is None:
            return from_codes(Format("int8"), codes, scales)
        offsets = correction.read().float().view(grid[::-1]).T - 128 * scales
        return from_codes(grouped, codes.view(torch.uint8) ^ 0x80, scales.expand(grid), offsets)

    layer.offer(weight, lambda expected: QuantizedWeight(read_packed(), transform=rotation), (rows, columns))


def offer(layer: Layer, kind: str, settings: Settings) -> None:
    """Inputs are rotated, and stay in float."""
    if not settings.flag("convrot", True):
        raise settings.error(f"convrot is off, but {kind} is always rotated")
    if kind in _GROUPED_BITS:
        _offer_grouped(layer, settings, _GROUPED_BITS[kind])
    elif kind == "convrot_w4a4":
        _offer_int4(layer, settings)
    else:
        _offer_int8(layer, settings)
