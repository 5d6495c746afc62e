"""compressed-tensors, as llm-compressor writes it. Groups of settings name the layers that they apply to.

weight             int8 or fp8 [N, K]
weight_packed      int32 [N, ceil(K * bits / 32)], a bit stream of `code + 2 ** (bits - 1)` along each row;
                   or uint8 [N, K / 2], pairs of e2m1 codes
weight_zero_point  int8 like weight_scale; or int32, a bit stream down each column
weight_global_scale  nvfp4's, which divides
"""

import math
import re
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from qruntime._checkpoints.files.entries import Entry, Expected, QuantizedWeight
from qruntime._checkpoints.files.source import Source
from qruntime._checkpoints.files.tensor_files import StoredTensor
from qruntime._checkpoints.foreign.catalog import BYTE_CODES, EXPONENTS, FLOAT8, FLOATS, Catalog, Layer, check_shape
from qruntime._checkpoints.foreign.settings import Settings
from qruntime._checkpoints.foreign.to_packed import (
    as_bytes,
    blocked,
    check_grid,
    from_codes,
    from_stream,
    grouped,
    read_scale,
    read_static_scale,
    sort_groups,
)
from qruntime._model.extras import Extras
from qruntime._quant.bits import pack_bits, unpack_bits
from qruntime._quant.elements import dtype_name
from qruntime._quant.format import Format
from qruntime._quant.packed import Packed, Shape
from qruntime._quant.transform import Transform

_FORMATS = (
    *(f"{kind}-quantized" for kind in ("int", "float", "naive", "pack", "nvfp4-pack", "mxfp4-pack", "mxfp8")),
    "mixed-precision",
    "dense",
)
_STRATEGIES = ("tensor", "channel", "token", "group", "tensor_group", "block")


@dataclass(frozen=True)
class _QuantizationArgs:
    """How weights, inputs or outputs are quantized."""

    bits: int
    is_float: bool
    is_symmetric: bool
    is_static: bool
    strategy: str
    block: tuple[int, int] | None

    @staticmethod
    def parse(settings: Settings) -> "_QuantizationArgs":
        size = settings.group_size("group_size", -1)
        usual = "group" if size else "tensor" if settings.get("group_size") is None else "channel"
        strategy, block = settings.text("strategy", usual, _STRATEGIES), settings.block("block_structure")
        if strategy in ("group", "tensor_group"):
            block = (1, settings.integer("group_size", None, range(1, 2**31)))
        elif strategy == "block" and block is None:
            raise settings.error("block_structure is missing")
        is_float, bits = settings.text("type", "int", ("int", "float")) == "float", settings.integer("num_bits", 8)
        if bits not in ((4, 8) if is_float else range(1, 9)):
            raise settings.error(f"num_bits {bits} is not supported for the type {settings.text('type', 'int')}")
        is_static = settings.text("dynamic", "false", ("false", "true", "local")) == "false"
        arguments = _QuantizationArgs(bits, is_float, settings.flag("symmetric", True), is_static, strategy, block)
        settings.refuse_others("actorder observer observer_kwargs scale_dtype zp_dtype")
        return arguments

    def format(self, element: str, columns: int) -> Format:
        if self.block and self.strategy == "block":
            return blocked(element, self.block)
        if self.block and self.strategy in ("group", "tensor_group"):
            return grouped(element, self.block[1], columns)
        return Format(element, "tensor" if self.strategy == "tensor" else "channel")

    def activation_format(self, columns: int) -> Format | None:
        """None for those that no kernel takes: 4 bits, zero points, or several static scales. They stay in float."""
        if self.bits != 8 or not self.is_symmetric or (self.is_static and self.strategy != "tensor"):
            return None
        return self.format("float8_e4m3fn" if self.is_float else "int8", columns)


@dataclass(frozen=True)
class _ConfigGroup:
    weights: _QuantizationArgs | None
    inputs: _QuantizationArgs | None
    outputs: _QuantizationArgs | None

    @staticmethod
    def parse(settings: Settings) -> "_ConfigGroup":
        settings.text("format", "naive-quantized", _FORMATS)
        sections = map(settings.section, ("weights", "input_activations", "output_activations"))
        scheme = _ConfigGroup(*(_QuantizationArgs.parse(section) if section else None for section in sections))
        if scheme.weights and scheme.outputs and not (scheme.outputs.is_static and scheme.outputs.activation_format(1)):
            raise settings.error("output_activations are supported only at one static, symmetric 8-bit scale")
        settings.refuse_others("targets")
        return scheme


class _Targets:
    """A layer's name decides first, then a pattern, then its class."""

    def __init__(self, settings: Settings) -> None:
        self.by_name: dict[str, _ConfigGroup] = {}
        for name, values in settings.table("config_groups").items():
            group = Settings(values, f"{settings.origin}: {name}")
            if (scheme := _ConfigGroup.parse(group)).weights:  # The others round attention, or a float layer's inputs.
                self.by_name |= dict.fromkeys(group.names("targets") or ["Linear"], scheme)
        targets = sorted(self.by_name.items(), key=lambda item: item[0])
        self.patterns = [(settings.pattern(name[3:]), scheme) for name, scheme in targets if name.startswith("re:")]
        self.classes = {name: scheme for name, scheme in targets if re.fullmatch(r"[A-Z]\w*", name)}

    def find(self, name: str) -> _ConfigGroup | None:
        if scheme := self.by_name.get(name) or next((s for pattern, s in self.patterns if pattern.match(name)), None):
            return scheme
        # Files do not record classes. A wrong choice of group shows up in the shapes of the layer's tensors.
        is_embedding = re.search(r"(embed\w*|wte|wpe|shared)$", name)
        likely = self.classes.get("Embedding" if is_embedding else "Linear")
        return likely or next(iter(self.classes.values()), None)


def _stream(words: Tensor, bits: int, count: int, tensor: StoredTensor) -> Tensor:
    """int32 rows of `count` codes as bit streams. Older releases let no code cross from one word to the next."""
    if words.shape[-1] == math.ceil(count * bits / 32):
        return as_bytes(words)
    if words.shape[-1] != math.ceil(count / (32 // bits)):
        raise tensor.error(f"the shape {list(tensor.shape)} does not hold runs of {count} codes with num_bits {bits}")
    return pack_bits(unpack_bits(as_bytes(words.unsqueeze(-1)), bits, 32 // bits).flatten(-2)[..., :count], bits)


def _offset_binary(tensor: StoredTensor, bits: int) -> Tensor:
    """Signed int8 values as `value + 2 ** (bits - 1)` in uint8."""
    values = tensor.read().view(torch.uint8) + (1 << (bits - 1))
    if int(values.max()) >> bits:
        raise tensor.error(f"holds values that do not fit num_bits {bits}")
    return values


def _zero_points(tensor: StoredTensor, bits: int, grid: Shape) -> Tensor:
    if tensor.dtype == torch.int8:
        check_shape(tensor, grid, "weight_scale")
        return _offset_binary(tensor, bits).view(grid)
    check_shape(tensor, (*tensor.shape[:1], grid[1]), "weight_scale")
    return unpack_bits(_stream(tensor.read().view(-1, grid[1]).T, bits, grid[0], tensor), bits, grid[0]).T


def _offer(layer: Layer, scheme: _ConfigGroup) -> None:
    weights = scheme.weights
    assert weights is not None
    bits, scale = weights.bits, layer.take("weight_scale", (*FLOATS, *EXPONENTS, torch.float8_e4m3fn))
    if "weight" in layer and (dense := layer.catalog.source[f"{layer.prefix}weight"]).dtype in FLOATS:
        raise dense.error("is still in float: a checkpoint that was calibrated but not compressed is not supported")
    zero_point = overall = None
    if weights.is_float and bits == 4:
        weight = layer.take("weight_packed", (torch.uint8,), rank=2)
        overall = layer.take("weight_global_scale") if weights.strategy == "tensor_group" else None
    elif weights.is_float or "weight_packed" not in layer:
        weight = layer.take("weight", FLOAT8 if weights.is_float else (torch.int8,), rank=2)
    else:
        weight = layer.take("weight_packed", (torch.int32,), rank=2)
    if not weights.is_symmetric:
        zero_point = layer.take("weight_zero_point", () if weights.is_float else (torch.int8, torch.int32))
    elif (unused := layer.optional("weight_zero_point", (*BYTE_CODES, *FLOATS))) and unused.read().float().any():
        raise unused.error("is not zero, but the config says that the weights are symmetric")
    recorded_shape = layer.optional("weight_shape", (torch.int64, torch.int32))
    g_idx = layer.optional("weight_g_idx", (torch.int64, torch.int32)) if not weights.is_float else None
    has_static_inputs = scheme.inputs and scheme.inputs.is_static and scheme.inputs.activation_format(1)
    input_scale = layer.take("input_scale") if has_static_inputs else None
    output_scale = layer.take("output_scale") if scheme.outputs else None
    if scheme.inputs:
        layer.discard("input_scale", "input_zero_point", "input_global_scale")

    def read_floats(shape: Shape) -> Packed:
        element = dtype_name(weight.dtype) if bits == 8 else "nvfp4" if overall else "mxfp4"
        format = weights.format(element, shape[1])
        check_shape(weight, (shape[0], math.ceil(shape[1] * bits / 8)), f"a weight {list(shape)} in {format}")
        grid = check_grid(scale, format, shape)
        if bits == 8:
            return from_codes(format, weight.read(), read_scale(scale).view(grid))
        scales = scale.read().view(format.scale_dtype) if scale.dtype.itemsize == 1 else read_scale(scale)
        global_scale = 1 / read_static_scale(overall) if overall else None
        return from_stream(format, shape[1], weight.read(), scales.view(grid), None, global_scale)

    def read_integers(shape: Shape) -> tuple[Packed, Tensor | None]:
        format = weights.format(f"uint{bits}" if zero_point or bits == 1 else f"int{bits}", shape[1])
        grid = check_grid(scale, format, shape)
        is_packed = weight.dtype == torch.int32
        check_shape(weight, (shape[0], weight.shape[1]) if is_packed else shape, "the model")
        if format.element == "int8" and not (is_packed or g_idx):
            return from_codes(format, weight.read(), read_scale(scale).view(grid)), None
        zeros = torch.ones(grid, dtype=torch.uint8, device="cpu") if bits == 1 else None
        zeros = _zero_points(zero_point, bits, grid) if zero_point else zeros
        stream = (
            _stream(weight.read(), bits, shape[1], weight)
            if is_packed
            else pack_bits(_offset_binary(weight, bits), bits)
        )
        order = None
        if g_idx and g_idx.read().max() >= 0:  # All -1 means that it is not in use.
            check_shape(g_idx, shape[1:], "the model")
            stream, order = sort_groups(stream, format, g_idx)
        return from_stream(format, shape[1], stream, read_scale(scale).view(grid), zeros), order

    def read(expected: Expected) -> QuantizedWeight:
        shape = expected.stored_shape
        if recorded_shape and (recorded := recorded_shape.read().flatten().tolist()) != list(shape):
            raise recorded_shape.error(f"is {recorded[:4]}, but the model needs {list(shape)}")
        packed, order = (read_floats(shape), None) if weights.is_float else read_integers(shape)
        extras = None
        if input_scale or output_scale:
            extras = Extras(
                str(scheme.outputs.activation_format(shape[0])) if scheme.outputs else None,
                input_scale=read_static_scale(input_scale) if input_scale else None,
                output_scale=read_static_scale(output_scale) if output_scale else None,
            )
        input_format = scheme.inputs.activation_format(shape[1]) if scheme.inputs else None
        return QuantizedWeight(packed, input_format, extras, transform=Transform(permutation=order))

    layer.offer(weight, read)


def _has_partial_input_groups(layer: Layer, scheme: _ConfigGroup) -> bool:
    """The format does not define those, and its own package cannot run such a scheme. Its inputs stay in float."""
    weight, block = layer.catalog.left.get(f"{layer.prefix}weight"), scheme.inputs and scheme.inputs.block
    return bool(weight and block and math.prod(weight.shape[1:]) % block[1])


def read(source: Source, settings: Settings) -> list[Entry]:
    if settings.get("transform_config"):
        raise settings.error("transform_config is not supported")
    if sparsity := settings.section("sparsity_config"):
        sparsity.text("format", "dense", ("dense",))  # The rest of it is then statistics.
    settings.text("format", "naive-quantized", _FORMATS)
    targets = _Targets(settings)
    settings.refuse_others(
        "dequantize global_compression_ratio quantization_status run_compressed use_optimized_inference"
    )
    catalog, layers = Catalog(source), []
    for layer in catalog.layers("weight_scale", "weight_packed"):
        if (scheme := targets.find(layer.name)) is None:
            raise settings.error(f"{layer.name} is quantized, but no group of config_groups has it among its targets")
        layers.append((layer, scheme))
    undefined = {scheme for layer, scheme in layers if _has_partial_input_groups(layer, scheme)}
    for layer, scheme in layers:
        _offer(layer, replace(scheme, inputs=None) if scheme in undefined else scheme)
    for layer in catalog.layers("input_scale", "input_global_scale"):
        if "weight" in layer:  # A float weight takes float inputs.
            layer.discard("input_scale", "input_zero_point", "input_global_scale")
    return catalog.entries()
