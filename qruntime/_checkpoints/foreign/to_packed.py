"""Steps from stored tensors to canonical `Packed` data that several formats share. None of them rounds a weight."""

import math

import torch
from torch import Tensor

from qruntime._checkpoints.files.entries import Expected, QuantizedWeight
from qruntime._checkpoints.files.tensor_files import StoredTensor
from qruntime._checkpoints.foreign.catalog import check_shape
from qruntime._model.extras import Extras
from qruntime._quant.bits import pack_bits, packed_width, unpack_bits
from qruntime._quant.elements import dtype_name
from qruntime._quant.format import Format
from qruntime._quant.packed import Packed, Shape, from_parts
from qruntime._quant.values import Quantized


def grouped(element: str, size: int | None, columns: int) -> Format:
    """Groups of `size` along rows of `columns`; a scale per row for None, or for a group longer than the row."""
    return Format(element) if size is None or size > columns else Format(element, "group", (1, size))


def blocked(element: str, block: tuple[int, int]) -> Format:
    return Format(element, "group" if block[0] == 1 else "block", block)


def read_scale(tensor: StoredTensor) -> Tensor:
    """In a float dtype that any element's scales may have. An exponent byte `s` stands for `2 ** (s - 127)`."""
    values = tensor.read()
    if values.element_size() == 1:
        return (values.view(torch.float8_e8m0fnu) if values.dtype == torch.uint8 else values).to(torch.bfloat16)
    return values.float() if values.dtype == torch.float64 else values


def check_grid(scale: StoredTensor, format: Format, shape: Shape) -> Shape:
    """The canonical shape of the scales, if the stored ones have it."""
    grid = format.scale_shape(shape)
    check_shape(scale, grid, f"a weight {list(shape)} in {format}")
    return grid


def read_static_scale(tensor: StoredTensor) -> Tensor:
    """One positive number, as an fp32 scalar."""
    check_shape(tensor, (), "a scale for the whole tensor")
    scale = tensor.read().float().reshape(())
    if not 0 < scale < math.inf:
        raise tensor.error(f"must be positive and finite, got {scale.item()}")
    return scale


def read_global_scale(tensor: StoredTensor) -> Tensor:
    """nvfp4's, where it multiplies."""
    check_shape(tensor, (), "a scale for the whole tensor")
    return tensor.read().float().reshape(())


def read_channel_scale(tensor: StoredTensor | None, columns: int) -> Tensor | None:
    """What smoothing multiplies a layer's inputs by."""
    if tensor is None:
        return None
    check_shape(tensor, (columns,), f"a scale for each of {columns} inputs")
    return tensor.read().float().flatten()


def with_static_inputs(packed: Packed, element: str, input_scale: StoredTensor | None) -> QuantizedWeight:
    """Inputs are rounded at the stored scale; without one they stay in float."""
    if input_scale is None:
        return QuantizedWeight(packed)
    return QuantizedWeight(packed, Format(element, "tensor"), Extras(input_scale=read_static_scale(input_scale)))


def as_bytes(words: Tensor) -> Tensor:
    """Little-endian words along the last axis, as the bytes of the same bit stream."""
    return words.reshape(-1).contiguous().view(torch.uint8).view(*words.shape[:-1], -1)


def swap_nibbles(data: Tensor) -> Tensor:
    return (data << 4) | (data >> 4)


def signed_nibbles(data: Tensor, axis: int) -> Tensor:
    """Bytes to int8 codes. Each becomes two along `axis`, the low nibble first. Shifting right copies the sign."""
    data = data.view(torch.int8)
    return torch.stack([(data << 4) >> 4, data >> 4], axis + 1).flatten(axis, axis + 1)


def from_stream(
    format: Format,
    columns: int,
    stream: Tensor,
    scale: Tensor,
    shift: Tensor | None = None,
    global_scale: Tensor | None = None,
) -> Packed:
    """From uint8 rows that are bit streams, where signed codes are stored as `code + 2 ** (bits - 1)`.

    That is the canonical layout but for any padding, so nothing is unpacked. `shift` is a float offset or a uint8 zero
    point.
    """
    data = stream[..., : packed_width(columns, format.bits)].contiguous()
    if format.element == "int8":
        data = (data ^ 0x80).view(torch.int8)
    if used := columns * format.bits % 8:
        data[..., -1] &= (1 << used) - 1
    return from_parts(format, columns, data, scale, shift, global_scale)


def from_codes(format: Format, codes: Tensor, scale: Tensor, shift: Tensor | None = None) -> Packed:
    """From one code to an element. `shift` is a float offset or a uint8 zero point."""
    if shift is not None and shift.dtype == torch.uint8:
        return Packed.from_quantized(Quantized(format, codes, scale, zero_point=shift))
    return Packed.from_quantized(Quantized(format, codes, scale, offset=shift))


def from_signed_with_zero_points(format: Format, codes: Tensor, scale: Tensor, zero_point: Tensor) -> Packed:
    """Only unsigned elements have zero points, so both sides move up by half their range."""
    half = 1 << (format.bits - 1)
    zeros = zero_point.float() + half
    is_whole = torch.equal(zeros, zeros.round().clamp(0, 2 * half - 1))
    shift = zeros.to(torch.uint8) if is_whole else -zeros * scale.float()
    unsigned = Format(f"u{format.element}", format.granularity, format.block)
    return from_codes(unsigned, codes.view(torch.uint8) + half, scale, shift)


def from_scaled(weight: StoredTensor, scale: StoredTensor | None, expected: Expected) -> Packed:
    """From 8-bit codes in the float weight's own shape, with no scale, one scale, or one for each output."""
    check_shape(weight, expected.shape, "the model")
    shape = expected.stored_shape
    is_single = scale is None or math.prod(scale.shape) == 1
    if not is_single and shape[0] != expected.shape[0]:
        raise weight.error("scales along the inputs of a transposed weight are not supported")
    format = Format(dtype_name(weight.dtype), "tensor" if is_single else "channel")
    grid = format.scale_shape(shape) if scale is None else check_grid(scale, format, shape)
    codes = expected.arrangement.store(weight.read().view(expected.shape))
    scales = torch.ones(grid, dtype=torch.float32, device="cpu") if scale is None else read_scale(scale).view(grid)
    return from_codes(format, codes, scales)


def sort_groups(stream: Tensor, format: Format, group_index: StoredTensor) -> tuple[Tensor, Tensor | None]:
    """Undo activation order: bring the columns of each group together.

    Returns the new bit streams, and the order that inputs must then take; None if the groups were together already.
    """
    groups, order = group_index.read().flatten().long().sort(stable=True)
    columns = torch.arange(len(order), device="cpu")
    if not torch.equal(groups, columns // (format.group_size or len(order))):
        raise group_index.error(f"does not divide {len(order)} inputs into the equal groups of {format}")
    if torch.equal(order, columns):
        return stream, None
    return pack_bits(unpack_bits(stream, format.bits, len(order)).index_select(-1, order), format.bits), order
