"""SDNQ. A value is `code * scale + zero_point`, plus `svd_up @ svd_down` if the layer has those.
With `use_hadamard`, that sum is the weight with its rows rotated in blocks.

Codes are flat, so the shape comes from the model, and the groups from the shape of `scale`:

linear, embedding  [N, 1] or [N, groups, 1]
for int8 matmuls  [1, N], with 8-bit codes stored as [K, N] and the low-rank factors transposed
convolution        [out, 1, *kernel] or [out, groups, 1, *kernel]: groups of input channels, at each kernel position
"""

import fnmatch
import math
import re
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from qruntime._checkpoints.files.entries import Entry, Expected, PlainEntry, QuantizedWeight
from qruntime._checkpoints.files.source import Source
from qruntime._checkpoints.files.tensor_files import StoredTensor
from qruntime._checkpoints.foreign.catalog import FLOATS, Catalog, Layer, check_shape, squeezed
from qruntime._checkpoints.foreign.sdnq_codes import NumberType, number_type, row_bytes
from qruntime._checkpoints.foreign.settings import Settings
from qruntime._checkpoints.foreign.to_packed import from_codes, grouped, read_scale
from qruntime._quant.format import Format
from qruntime._quant.packed import Shape
from qruntime._quant.rotation import rotate
from qruntime._quant.transform import NO_TRANSFORM, Transform
from qruntime._tensor.arrangement import Arrangement, Kind

_HARMLESS = """
    add_skip_keys codebook_steps dequantize_fp32 dynamic_loss_average_error_weight dynamic_loss_max_error_weight
    dynamic_loss_max_row_error_weight dynamic_loss_threshold group_size hadamard_group_size is_integer is_unsigned
    minimum_allowed_channel_size minimum_allowed_numel non_blocking quant_conv quant_embedding quantization_device
    quantized_matmul_dtype return_device svd_rank svd_steps use_dynamic_quantization use_grad_ckpt use_hadamard
    use_quantized_matmul use_quantized_matmul_conv use_static_quantization use_stochastic_rounding use_svd weights_dtype
    weights_dtype_order modules_dtype_dict modules_quant_config modules_to_not_use_matmul
"""
_MAX_HADAMARD = 4096
_MINIMUM = re.compile(r"(?:minimum[-_]?)?(u?)(?:int)?(\d+)[-_]?(?:bits?)?")
_CHANNELS_LAST: dict[Kind, Kind] = {"conv": "conv_channels_last", "conv_transposed": "conv_transposed_channels_last"}


def _matches(name: str, pattern: str) -> bool:
    """A pattern is a parameter's name, one of its parts, a glob for its start, or a dot and its start."""
    if pattern.startswith("."):
        return name.startswith(pattern[1:])
    return pattern in (name, *name.split(".")) or ("*" in pattern and fnmatch.fnmatchcase(name, f"{pattern}*"))


def _layer_settings(name: str, settings: Settings) -> Settings:
    for pattern, values in settings.table("modules_quant_config").items():
        if _matches(name, pattern):
            own = Settings(values, f"{settings.origin}: modules_quant_config: {pattern}")
            own.refuse_others(_HARMLESS)
            return Settings(settings.values | own.values, own.origin)
    return settings


def _number_type(name: str, settings: Settings) -> NumberType:
    """`modules_dtype_dict` gives some layers another type, or a least width such as "minimum_6bit"."""
    chosen = settings.text("weights_dtype", "int8")
    exceptions = Settings(settings.table("modules_dtype_dict"), f"{settings.origin}: modules_dtype_dict")
    key = next((key for key in exceptions.values if any(_matches(name, p) for p in exceptions.names(key))), chosen)
    try:
        if (key.startswith("minimum") or key.endswith(("bit", "bits"))) and (least := _MINIMUM.fullmatch(key)):
            bits = int(least[2])
            key = chosen if number_type(chosen).bits >= bits else f"{'u' * (bool(least[1]) or bits <= 4)}int{bits}"
        return number_type(key)
    except ValueError as error:
        raise settings.error(f"{name}: {error}") from None


def _is_for_matmul(name: str, settings: Settings, expected: Expected) -> bool:
    """Whether SDNQ prepares this layer for a matmul with quantized inputs."""
    return (
        settings.flag("use_quantized_matmul" if len(expected.shape) == 2 else "use_quantized_matmul_conv")
        and not any(_matches(name, pattern) for pattern in settings.names("modules_to_not_use_matmul"))
        and all(size >= 32 and size % 16 == 0 for size in expected.shape[:2])
        and expected.arrangement.kind != "conv_transposed"
    )


def _input_format(settings: Settings, numbers: NumberType) -> Format | None:
    matmul = settings.text("quantized_matmul_dtype", numbers.name)
    return None if matmul in ("fp16", "float16") else Format.parse("int8" if "int" in matmul else "fp8")


def _is_transposed(weight: StoredTensor, scale: StoredTensor, expected: Expected, is_for_matmul: bool) -> bool:
    """Whether unpacked codes are `[K, N]`. The scales tell; if there is only one, the shape or else the config."""
    outputs, inputs = expected.stored_shape
    if len(scale.shape) != 2:
        return False
    if scale.shape != (1, 1):
        return scale.shape == (1, outputs)
    return weight.shape == (inputs, outputs) and (weight.shape != expected.shape or is_for_matmul)


def _check_codes(
    weight: StoredTensor, scale: StoredTensor, numbers: NumberType, expected: Expected, is_transposed: bool
) -> None:
    """Their count is not enough: the same bytes in another shape were most likely moved."""
    first, second, *kernel = expected.shape
    size, groups = (
        math.prod(expected.shape) * numbers.bits,
        scale.shape[1] if len(scale.shape) > len(expected.shape) else 1,
    )
    if math.prod(weight.shape) * 8 != size:
        raise weight.error(f"{list(weight.shape)} does not hold a weight {list(expected.shape)} in {numbers.name}")
    if is_transposed:
        shapes = [expected.stored_shape[::-1]]
    elif numbers.bits < 8:
        shapes = [(size // 8 // row_bytes(numbers.bits), row_bytes(numbers.bits))]
    else:
        shapes = [expected.shape, (first, groups, second // groups, *kernel), (first, math.prod(expected.shape[1:]))]
        shapes += [(size // 8,)] if weight.dtype == torch.uint8 else []  # A stream, as at the narrower widths.
    if squeezed(weight.shape) not in map(squeezed, shapes):
        check_shape(weight, shapes[0], f"a weight {list(expected.shape)} in {numbers.name}, with these scales,")


def _layout(scale: StoredTensor, element: str, expected: Expected) -> tuple[Format, Arrangement]:
    (outputs, inputs), count, arrangement = expected.stored_shape, math.prod(scale.shape), expected.arrangement
    if count == 1:
        return Format(element, "tensor"), arrangement
    if len(expected.shape) == 2 or len(scale.shape) == 2:
        groups = max(count // outputs, 1)
        check_shape(scale, (outputs, math.gcd(groups, inputs)), f"a weight {[outputs, inputs]} in equal groups")
        return grouped(element, inputs // groups if groups > 1 else None, inputs), arrangement
    first, second, *kernel = expected.shape
    channels = inputs // math.prod(kernel)
    if arrangement.kind == "conv_transposed":
        groups = 1
        check_shape(scale, (second, *kernel), "a transposed convolution, which is supported only without groups,")
    else:
        groups = math.gcd(max(count // (first * math.prod(kernel)), 1), channels)
        check_shape(scale, (first, groups, *kernel), f"a convolution {list(expected.shape)} in equal groups")
    if inputs > channels:
        arrangement = Arrangement(_CHANNELS_LAST[arrangement.kind], arrangement.groups)
    return grouped(element, channels // groups if inputs > channels // groups else None, inputs), arrangement


def _grid(values: Tensor, format: Format, expected: Expected) -> Tensor:
    """Scales or offsets in the order of the stored matrix."""
    if len(expected.shape) > 2 and values.dim() > 2 and values.numel() > 1:
        positions, arrangement = math.prod(expected.shape[2:]), expected.arrangement
        if arrangement.kind == "conv_transposed":  # Its channel groups all have the same scales.
            return values.reshape(-1, positions).repeat(arrangement.groups, 1)
        return values.reshape(expected.shape[0], -1, positions).mT.flatten(1)
    return values.reshape(format.scale_shape(expected.stored_shape))


def _low_rank(up: StoredTensor, down: StoredTensor, expected: Expected, is_for_matmul: bool) -> Transform:
    rows, columns = expected.shape[0], math.prod(expected.shape[1:])
    rank = math.prod(up.shape) // rows
    fits = (up.shape, down.shape) == ((rows, rank), (rank, columns))
    if (up.shape, down.shape) == ((rank, rows), (columns, rank)) and (is_for_matmul or not fits):
        return Transform(up=up.read().T, down=down.read().T)
    if not fits:
        raise up.error(f"factors {list(up.shape)} and {list(down.shape)} do not make a weight {list(expected.shape)}")
    return Transform(up=up.read(), down=down.read())


def _rotation(settings: Settings, channels: int) -> int:
    """The size of the blocks, or 0. It is halved until it divides the channels."""
    if not settings.flag("use_hadamard"):
        return 0
    wanted = min(settings.integer("hadamard_group_size", 256, range(1, _MAX_HADAMARD + 1)), channels)
    size = math.gcd(1 << (wanted - 1).bit_length(), channels)
    return size if size >= 4 else 0


def _rotated(transform: Transform, size: int) -> Transform:
    """SDNQ's factors take the rotated inputs, and ours the inputs as they come."""
    down = transform.down if transform.down is None or not size else rotate(transform.down.float(), size)
    return replace(transform, rotation=size, down=down)


def _rotated_convolution(weight: StoredTensor, scale: StoredTensor, bits: int, settings: Settings) -> Shape | None:
    """The shape of a rotated convolution that has scales for each position of its kernel; None for other layers."""
    channel_axis = 2 if len(scale.shape) > 3 and scale.shape[1] > 1 else 1
    kernel = scale.shape[channel_axis + 1 :]
    if math.prod(kernel) == 1 or scale.shape[channel_axis] != 1:
        return None
    channels = math.prod(weight.shape) * 8 // (bits * scale.shape[0] * math.prod(kernel))
    return (scale.shape[0], channels, *kernel) if channels and _rotation(settings, channels) else None


def _in_float(codes: StoredTensor, shape: Shape, read: Callable[[Expected], QuantizedWeight]) -> PlainEntry:
    """Such a convolution's blocks run along its kernels, and its groups across them. No QTensor has both."""

    def read_values() -> Tensor:
        weight = read(Expected(shape, Arrangement("conv")))
        channels_last = weight.packed.to_quantized().values().view(shape[0], -1, shape[1])
        values, low_rank = weight.transform.from_stored(channels_last.mT.flatten(1)), weight.transform.low_rank()
        return (values if low_rank is None else values + low_rank).reshape(shape)

    return PlainEntry(codes.name, codes.file, shape, torch.float32, read_values)


def _offer(layer: Layer, settings: Settings) -> None:
    name = f"{layer.prefix}weight"
    settings = _layer_settings(name, settings)
    numbers = _number_type(name, settings)
    dtypes = (torch.uint8, torch.int64) if numbers.is_packed else (Format(numbers.element).code_dtype,)
    weight, scale = layer.take("weight", dtypes), layer.take("scale")
    offset = layer.take("zero_point") if numbers.is_unsigned else None
    if offset:
        check_shape(offset, scale.shape, scale.name)
    factors = (layer.take("svd_up"), layer.take("svd_down")) if "svd_up" in layer else None
    float_shape = _rotated_convolution(weight, scale, numbers.bits, settings)

    def read(expected: Expected) -> QuantizedWeight:
        is_for_matmul = _is_for_matmul(name, settings, expected)
        is_transposed = not numbers.is_packed and _is_transposed(weight, scale, expected, is_for_matmul)
        _check_codes(weight, scale, numbers, expected, is_transposed)
        if is_transposed and not (settings.flag("use_quantized_matmul") or settings.flag("use_quantized_matmul_conv")):
            raise weight.error("it or its scale is transposed, but the config does not have use_quantized_matmul")
        format, arrangement = _layout(scale, numbers.element, expected)
        codes = numbers.codes(weight.read())
        codes = codes.view(weight.shape).T if is_transposed else arrangement.store(codes.view(expected.shape))
        scales = read_scale(scale) if numbers.unit == 1 else read_scale(scale).float() * numbers.unit
        offsets = _grid(read_scale(offset), format, expected) if offset else None
        rotation = _rotation(settings, expected.shape[1])
        if rotation and arrangement.kind not in ("plain", "conv") and not float_shape:
            raise weight.error("use_hadamard is not supported for a transposed weight")
        low_rank = _low_rank(*factors, expected, is_for_matmul) if factors else NO_TRANSFORM
        return QuantizedWeight(
            from_codes(format, codes, _grid(scales, format, expected), offsets),
            _input_format(settings, numbers) if is_for_matmul and len(expected.shape) == 2 else None,
            arrangement=arrangement,
            transform=_rotated(low_rank, rotation),
        )

    if float_shape:
        layer.catalog.offered[name] = _in_float(weight, float_shape, read)
    else:
        layer.offer(weight, read)


def read(source: Source, settings: Settings) -> list[Entry]:
    settings.refuse_others(_HARMLESS)
    catalog = Catalog(source)
    for layer in catalog.layers("scale"):
        weight = source.tensors.get(f"{layer.prefix}weight")
        if weight and (weight.dtype not in FLOATS or len(weight.shape) > 1):  # Norms may have a `scale` of their own.
            _offer(layer, settings)
    return catalog.entries()
