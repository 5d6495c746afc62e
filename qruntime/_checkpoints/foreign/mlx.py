"""MLX, as mlx-lm writes it. A value is `code * scale + bias`; the float modes have no biases.

weight  uint32 [..., N, K * bits / 32], a bit stream along each row
scales  [..., N, K / group_size]: floats, or for the float modes the bytes of exponents or of e4m3
biases  like scales, and no relation of the layer's `bias`

Experts are three stacks, `switch_mlp.gate_proj`, `up_proj` and `down_proj`.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from qruntime._checkpoints.files.entries import Entry, Expected, PlainEntry, QuantizedWeight
from qruntime._checkpoints.files.source import Source
from qruntime._checkpoints.files.tensor_files import StoredTensor
from qruntime._checkpoints.foreign.catalog import FLOATS, Catalog, Layer, check_shape
from qruntime._checkpoints.foreign.settings import Settings
from qruntime._checkpoints.foreign.to_packed import as_bytes, check_grid, from_codes, from_stream, read_scale
from qruntime._quant.format import Format

# The element, its bits and the usual size of its groups.
_MODES = {"affine": ("uint{}", 4, 64), "mxfp4": ("mxfp4", 4, 32), "nvfp4": ("nvfp4", 4, 16), "mxfp8": ("fp8", 8, 32)}
_EXPERTS = re.compile(r"(.*\.)(?:switch_mlp|experts)\.(?:gate|down)_proj\.")
# mlx-lm adds 1 to these families' norms, or folds multipliers into their weights.
_REWRITTEN_FAMILIES = ("falcon_h1", "qwen3_5", "qwen3_next", "step3p5")


def is_config(values: object) -> bool:
    """Whether config.json's `quantization` is MLX's, which names no method."""
    return isinstance(values, dict) and {"bits", "group_size"} <= {key.lower() for key in values}


def _format(settings: Settings) -> Format:
    mode = settings.text("mode", "affine", _MODES)
    element, bits, size = _MODES[mode]
    bits = settings.integer("bits", bits, range(1, 9) if mode == "affine" else range(bits, bits + 1))
    return Format.parse(f"{element.format(bits)}-g{settings.integer('group_size', size, range(1, 2**31))}")


class _Formats:
    """A key that holds an object or a flag is a layer's name."""

    def __init__(self, settings: Settings) -> None:
        self.settings, self.default = settings, _format(settings)
        for key, value in settings.values.items():
            if "." in key or key == "lm_head" or (isinstance(value, dict) and "bits" in value):
                settings.get(key)
        settings.refuse_others("quant_method")

    def of(self, layer: Layer) -> Format:
        values = self.settings.values.get(layer.name.lower())
        if not isinstance(values, dict):
            return self.default
        format = _format(own := Settings(values, f"{self.settings.origin}: {layer.name}"))
        own.refuse_others()
        return format


@dataclass(frozen=True)
class _Pieces:
    """The layers that make up one weight: one, or the experts' gates and ups."""

    layers: Sequence[Layer]
    is_interleaved: bool = False

    def take(self, suffix: str, dtypes: Sequence[torch.dtype]) -> list[StoredTensor]:
        first, *others = tensors = [layer.take(suffix, dtypes) for layer in self.layers]
        for other in others:
            if (other.shape, other.dtype) != (first.shape, first.dtype) or len(first.shape) < 2:
                raise other.error(f"is not stored like {first.name}, and the model holds them as one")
        return tensors

    def shape(self, tensor: StoredTensor) -> tuple[int, ...]:
        return tuple(size * len(self.layers) if axis == 1 else size for axis, size in enumerate(tensor.shape))

    def join(self, tensors: list[Tensor]) -> Tensor:
        if len(tensors) == 1:
            return tensors[0]
        return torch.stack(tensors, 2 if self.is_interleaved else 1).flatten(1, 2)


def _offer_floats(pieces: _Pieces, suffix: str, target: Layer, name: str) -> None:
    first, *_ = tensors = pieces.take(suffix, FLOATS)

    def read() -> Tensor:
        return pieces.join([tensor.read() for tensor in tensors])

    name = target.prefix + name
    target.catalog.offered[name] = PlainEntry(name, first.file, pieces.shape(first), first.dtype, read)


def _offer_codes(pieces: _Pieces, formats: _Formats, target: Layer, name: str) -> None:
    format, *others = map(formats.of, pieces.layers)
    words = pieces.take("weight", (torch.uint32,))
    if others and others != [format]:
        raise words[1].error(f"is {others[0]} and its gate {format}, but the model holds them as one")
    if len(words[0].shape) < 2 + len(others) or words[0].shape[-1] * 32 % format.bits:
        raise words[0].error(f"the shape {list(words[0].shape)} does not hold rows of codes with bits {format.bits}")
    columns = words[0].shape[-1] * 32 // format.bits
    scales = pieces.take("scales", FLOATS if format.kind == "uint" else (torch.uint8,))
    biases = pieces.take("biases", FLOATS) if format.kind == "uint" else []
    grid = check_grid(scales[0], format, (*words[0].shape[:-1], columns))
    if biases:
        check_shape(biases[0], grid, scales[0].name)

    def read(expected: Expected) -> QuantizedWeight:
        stream = pieces.join([as_bytes(tensor.read()) for tensor in words])
        scale = pieces.join([(tensor.read() if format.table else read_scale(tensor)).view(grid) for tensor in scales])
        if format.kind == "float8":
            return QuantizedWeight(from_codes(format, stream.view(format.code_dtype), scale))
        if format.table:
            overall = torch.ones((), dtype=torch.float32, device="cpu") if format.has_global_scale else None
            return QuantizedWeight(from_stream(format, columns, stream, scale.view(format.scale_dtype), None, overall))
        offset = pieces.join([read_scale(tensor).view(grid) for tensor in biases])
        return QuantizedWeight(from_stream(format, columns, stream, scale, offset))

    target.offer(words[0], read, (*pieces.shape(words[0])[:-1], columns), name)


def _offer_experts(catalog: Catalog, formats: _Formats, is_interleaved: bool) -> None:
    for layer in catalog.layers("weight"):
        if found := _EXPERTS.fullmatch(layer.prefix):
            is_gate = layer.prefix.endswith("gate_proj.")
            ups = [Layer(catalog, f"{layer.prefix.removesuffix('gate_proj.')}up_proj.")] if is_gate else []
            pieces, target = _Pieces([layer, *ups], is_interleaved), Layer(catalog, f"{found[1]}experts.")
            name = "gate_up_proj" if is_gate else "down_proj"
            if "scales" in layer:
                _offer_codes(pieces, formats, target, name)
            else:
                _offer_floats(pieces, "weight", target, name)
            if "bias" in layer:
                _offer_floats(pieces, "bias", target, f"{name}_bias")


def read(source: Source, settings: Settings) -> list[Entry]:
    family = str(source.config.get("model_type"))
    if family.startswith(_REWRITTEN_FAMILIES):
        raise source.error(f"MLX changes the values of a {family} model's weights, which is not supported")
    catalog, formats = Catalog(source), _Formats(settings)
    _offer_experts(catalog, formats, is_interleaved=family == "gpt_oss")
    for layer in catalog.layers("scales"):
        if "weight" in layer:
            _offer_codes(_Pieces([layer]), formats, layer, "weight")
    return catalog.entries()
