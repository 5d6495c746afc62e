"""msModelSlim. Its description file maps each tensor's name to a type.

| type           | tensors                                                                                         |
|----------------|-------------------------------------------------------------------------------------------------|
| most           | weight [N, K], weight_scale and weight_offset [N, groups]; a value is (code - offset) * scale   |
| W8A8, W8A8_MIX | also input_scale s, input_offset z, deq_scale [N] = s * weight_scale, which may stand in for    |
|                | it, and quant_bias [N] = round(bias / deq_scale - z * the row's sum of codes)                   |
| W4A8_DYNAMIC   | in version 1.0.0 weight [N / 2, K], with row 2i in the low nibbles. With groups, weight_scale   |
|                | is [N, 1], and weight_scale_second and weight_offset_second [N, groups] come before it          |
"""

import functools
import math
from pathlib import Path

import torch
from torch import Tensor

from qruntime._checkpoints.files.entries import Entry, Expected, OptionalBias, PlainEntry, QuantizedWeight
from qruntime._checkpoints.files.source import Source
from qruntime._checkpoints.files.tensor_files import StoredTensor
from qruntime._checkpoints.foreign.catalog import EXPONENTS, FLOATS, Catalog, Layer, check_shape
from qruntime._checkpoints.foreign.harmless import serves_quantized_attention
from qruntime._checkpoints.foreign.settings import Settings
from qruntime._checkpoints.foreign.to_packed import (
    check_grid,
    from_codes,
    from_signed_with_zero_points,
    grouped,
    read_scale,
    read_static_scale,
    signed_nibbles,
)
from qruntime._quant.format import Format
from qruntime._quant.packed import Shape

# The elements of the weights and of the inputs. Static inputs have a zero point, which ours lack, so they go dynamic.
_TYPES = {
    "W8A16": ("int8", None),
    "W8A8": ("int8", Format("int8")),
    "W8A8_MIX": ("int8", Format("int8")),
    "W8A8_DYNAMIC": ("int8", Format("int8")),
    "W4A8_DYNAMIC": ("int4", Format("int8")),
    "WFP8AFP8_DYNAMIC": ("float8_e4m3fn", Format.parse("fp8")),
    "W8A8_MXFP8": ("float8_e4m3fn", None),
}
_OFFSETS = (*FLOATS, torch.int8, torch.int32)
_RUN_TIME_ROTATIONS = ("heads_rotation", "kronecker_rotation_m", "kronecker_rotation_n")


def descriptions(source: Source) -> list[Path]:
    """Older releases add the type to the file's name."""
    return sorted(source.folder.glob("quant_model_description*.json"))


def _format(element: str, shape: Shape, scale: StoredTensor, group_size: int) -> Format:
    (outputs, inputs), count = shape, math.prod(scale.shape)
    groups = max(count // outputs, 1)
    if group_size <= 0 or math.ceil(inputs / group_size) != groups:  # The file records only one layer's size.
        group_size = max(inputs // groups, 1)
    return Format(element, "tensor") if count == 1 else grouped(element, group_size if groups > 1 else None, inputs)


class _ModelSlimWeight:
    """One layer's weight as most types store it. Subclasses replace the steps that their types differ in."""

    scale_name, offset_name = "weight_scale", "weight_offset"

    def __init__(self, layer: Layer, kind: str) -> None:
        self.layer, self.kind, (self.element, self.input_format) = layer, kind, _TYPES[kind]
        self.codes = layer.take("weight", (Format(self.element).code_dtype,), rank=2)
        self.shape = self.codes.shape

    def take_scale(self) -> StoredTensor:
        return self.layer.take(self.scale_name, EXPONENTS if self.kind == "W8A8_MXFP8" else FLOATS)

    def read_codes(self) -> Tensor:
        return self.codes.read()

    def read_scales(self, scale: StoredTensor, grid: Shape) -> Tensor:
        return read_scale(scale).view(grid)

    def offer(self, group_size: int) -> None:
        scale, offset = self.take_scale(), self.layer.optional(self.offset_name, _OFFSETS)
        format = _format(self.element, self.shape, scale, group_size)
        grid = check_grid(scale, format, self.shape)
        if offset:
            check_shape(offset, grid, scale.name)

        def read(expected: Expected) -> QuantizedWeight:
            codes, scales = self.read_codes(), self.read_scales(scale, grid)
            if offset is None or not (offsets := offset.read().view(grid)).any():
                return QuantizedWeight(from_codes(format, codes, scales), self.input_format)
            if format.kind != "int":
                raise offset.error(f"{self.kind} with offsets is not supported")
            return QuantizedWeight(from_signed_with_zero_points(format, codes, scales, offsets), self.input_format)

        self.layer.offer(self.codes, read, self.shape)


class _StaticWeight(_ModelSlimWeight):
    def __init__(self, layer: Layer, kind: str) -> None:
        super().__init__(layer, kind)
        self.input_scale, self.input_offset = layer.take("input_scale"), layer.take("input_offset", _OFFSETS)
        self.deq_scale = layer.take("deq_scale", (torch.float32, torch.int64))
        self.quant_bias = layer.take("quant_bias", (torch.int32,))
        check_shape(self.input_offset, (), "an offset for the whole input")
        check_shape(self.quant_bias, self.shape[:1], self.codes.name)
        if math.prod(self.deq_scale.shape) > 1:
            check_shape(self.deq_scale, self.shape[:1], self.codes.name)
        if "bias" not in layer:  # The vendor's programs read only quant_bias, so a writer may leave it out.
            name, read = f"{layer.prefix}bias", functools.cache(self._read_bias)
            layer.catalog.offered[name] = PlainEntry(name, self.quant_bias.file, self.shape[:1], torch.float32, read)

    def _read_deq_scale(self) -> Tensor:
        """For a model that is not bf16, its bits are the low half of an int64."""
        values = self.deq_scale.read().flatten()
        return values if values.is_floating_point() else values.int().view(torch.float32)

    def _read_bias(self) -> Tensor:
        shift = self.codes.read().sum(1, dtype=torch.int32).double() * self.input_offset.read().item()
        steps = self.quant_bias.read().flatten() + shift
        is_rounding = (steps.abs() <= 0.5 + shift.abs() * 2.0**-23).all()  # The writer works in fp32.
        return torch.zeros_like(steps).float() if is_rounding else steps.float() * self._read_deq_scale()

    def take_scale(self) -> StoredTensor:
        return self.layer.optional(self.scale_name) or self.deq_scale

    def read_scales(self, scale: StoredTensor, grid: Shape) -> Tensor:
        if scale is not self.deq_scale:
            return super().read_scales(scale, grid)
        return (self._read_deq_scale() / read_static_scale(self.input_scale)).view(grid)


class _FourBitWeight(_ModelSlimWeight):
    def __init__(self, layer: Layer, kind: str, is_packed: bool) -> None:
        super().__init__(layer, kind)
        self.is_packed, self.shape = is_packed, (self.shape[0] * (2 if is_packed else 1), self.shape[1])
        layer.discard("scale_bias")  # It corrects the vendor's kernel, and is no bias of the layer.
        self.row_scale = self.row_offset = None
        if "weight_scale_second" in layer:
            self.row_scale, self.row_offset = layer.take("weight_scale"), layer.optional("weight_offset", _OFFSETS)
            self.scale_name, self.offset_name = "weight_scale_second", "weight_offset_second"
            check_shape(self.row_scale, self.shape[:1], self.codes.name)

    def read_codes(self) -> Tensor:
        codes = self.codes.read()
        if self.is_packed:
            return signed_nibbles(codes, axis=0)
        if codes.min() < -8 or codes.max() > 7:
            raise self.codes.error("holds values outside -8..7, though only version 1.0.0 has two codes to a byte")
        return codes

    def read_scales(self, scale: StoredTensor, grid: Shape) -> Tensor:
        if self.row_offset is not None and self.row_offset.read().any():
            raise self.row_offset.error("offsets by row are not supported together with weight_scale_second")
        scales = super().read_scales(scale, grid)
        return scales if self.row_scale is None else scales.float() * self.row_scale.read().float().view(-1, 1)


def _check_rotations(source: Source, header: Settings) -> None:
    """Accept only the rotation that is folded into the weights. Its matrix is kept for draft models, which we lack."""
    for name, tensor in source.tensors.items():
        if name.rpartition(".")[2] in _RUN_TIME_ROTATIONS:
            raise tensor.error("is a rotation that acts at run time, which is not supported")
    metadata, optional = header.section("metadata"), header.section("optional")
    if metadata and (quarot := metadata.section("quarot")):
        for name in ("heads_rotation", "kronecker_rotation"):
            if (rotation := quarot.section(name)) and rotation.get("layers"):
                raise quarot.error(f"{name} acts at run time, which is not supported")
    if optional:
        if quarot := optional.section("quarot"):
            if rotations := quarot.section("rotation_map"):
                rotations.refuse_others("global_rotation")
            quarot.refuse_others()
        optional.refuse_others()


def _unwrap_norms(catalog: Catalog) -> None:
    """Older writers wrap a smoothed norm, and save what it computes with under `module` as well as beside that."""
    for layer in catalog.layers("module.weight"):
        if "module.bias" in layer and len(catalog.source[f"{layer.prefix}module.weight"].shape) == 1:
            for name in ("weight", "bias"):
                catalog.offered[layer.prefix + name] = PlainEntry.of(layer.take(f"module.{name}"), layer.prefix + name)
                layer.discard(name)


def _as_optional(entry: Entry) -> Entry:
    """Smoothing may give a bias to any norm, and to the layers that read it."""
    is_bias = isinstance(entry, PlainEntry) and entry.name.endswith(".bias")
    return OptionalBias(**vars(entry)) if is_bias else entry


def read(source: Source, settings: Settings) -> list[Entry]:
    file, *others = descriptions(source)
    if others:
        raise source.error(f"both {file.name} and {others[0].name} describe it; keep the one that belongs")
    description = source.json(file.name) or {}
    kinds = {name: str(kind).upper() for name, kind in description.items() if name in source}
    header = Settings({key: value for key, value in description.items() if key not in source}, str(file))
    for name, kind in kinds.items():
        if kind != "FLOAT" and kind not in _TYPES and not serves_quantized_attention(name):
            raise header.error(f"{name} is {kind}, which is not supported, only {', '.join(_TYPES)}")
    group_size, is_packed = header.integer("group_size", 0, range(-1, 2**31)), header.text("version") == "1.0.0"
    _check_rotations(source, header)
    catalog = Catalog(source)
    if header.flag("is_rot_used"):
        Layer(catalog, "rot.").discard("weight")  # Only multi-token prediction reads it.
    # A float tensor that is described but absent, such as a tied head, is for the loader to judge.
    absent = " ".join(key for key in header.values if str(header.values[key]).upper() == "FLOAT")
    header.refuse_others(f"model_quant_type {absent}")
    _unwrap_norms(catalog)
    for layer in catalog.layers("weight"):
        kind = kinds.get(f"{layer.prefix}weight", "FLOAT")
        if kind == "W4A8_DYNAMIC":
            _FourBitWeight(layer, kind, is_packed).offer(group_size)
        elif kind != "FLOAT":
            (_StaticWeight if kind in ("W8A8", "W8A8_MIX") else _ModelSlimWeight)(layer, kind).offer(group_size)
    return list(map(_as_optional, catalog.entries()))
