"""transformers' `rope_parameters`, from and to a file's keys under `rope` and its tensors of factors.

llama.cpp divides each frequency by a scaling factor, and by its own entry in such a tensor.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from qruntime._checkpoints.gguf.container import GgufTensor, Metadata
from qruntime._checkpoints.gguf.settings import FULL, SLIDING, Config, File, Setting, Written, head_size

_FACTOR_TENSORS = _ALL, _SHORT, _LONG = "rope_freqs.weight", "rope_factors_short.weight", "rope_factors_long.weight"
_UNROTATED = 1e30
_LLAMA3 = {"low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 8192}


def _llama3_factors(rope: Mapping[str, Any], size: int) -> Tensor:
    """Slow rotations are slowed by the whole factor, fast ones not at all, and those between by a blend."""
    frequencies = rope["rope_theta"] ** -(torch.arange(0, size, 2, dtype=torch.float64, device="cpu") / size)
    turns = frequencies * rope["original_max_position_embeddings"] / (2 * math.pi)
    kept = ((turns - rope["low_freq_factor"]) / (rope["high_freq_factor"] - rope["low_freq_factor"])).clamp(0, 1)
    factors: Tensor = 1 / (kept + (1 - kept) / rope["factor"])
    return factors.float()


def yarn_attention_factor(factor: float, strength: float = 1.0) -> float:
    return 1 + 0.1 * strength * math.log(max(factor, 1))


def _read_factors(tensor: GgufTensor, size: int) -> Tensor:
    if tensor.shape != (size // 2,) or not tensor.dtype.is_floating_point:
        raise tensor.error(f"must be {size // 2} floats, got {tensor.type} of the shape {tensor.value_shape}")
    if not ((factors := tensor.read().float()) > 0).all():
        raise tensor.error("must be positive")
    return factors


def _read_base(keys: Metadata, key: str, default: float) -> float:
    if (base := keys.number(key, default)) <= 1:
        raise keys.error(key, f"must be over 1, got {base}")
    return float(base)


def _read_rope(keys: Metadata, tensors: Mapping[str, GgufTensor], size: int, context: int) -> dict[str, Any]:
    """`size` is how much of each head is rotated."""
    rope: dict[str, Any] = {"rope_type": "default", "rope_theta": _read_base(keys, "freq_base", 10000.0)}
    kind = keys.text("scaling.type", "linear")
    factor = 1.0 if kind == "none" else keys.number("scaling.factor", keys.number("scale_linear", 0)) or 1.0
    original, gain = keys.count("scaling.original_context_length", context), keys.number("scaling.attn_factor", 1.0)
    found = {name: _read_factors(tensors[name], size) for name in _FACTOR_TENSORS if name in tensors}
    if kind not in ("none", "linear", "yarn", "longrope") or (kind == "yarn" and found):
        raise keys.error("scaling.type", f"is {kind!r}{' beside a tensor of factors' * bool(found)}: not supported")
    if kind == "yarn":
        rope |= {"rope_type": "yarn", "factor": factor, "original_max_position_embeddings": original}
        rope |= {name: keys.number(f"scaling.yarn_{name}") for name in _betas(keys)}
        if "scaling.yarn_truncate" in keys:
            rope["truncate"] = keys.flag("scaling.yarn_truncate")
        if gain != 1 or "scaling.yarn_attn_factor" in keys:
            rope["attention_factor"] = keys.number("scaling.yarn_attn_factor", gain * yarn_attention_factor(factor))
        return rope
    if not found and gain == 1:
        return rope if factor == 1 else rope | {"rope_type": "linear", "factor": factor}
    if _ALL in found and factor == gain == 1:
        llama3 = rope | _LLAMA3 | {"rope_type": "llama3", "factor": found[_ALL].max().item()}
        if torch.allclose(_llama3_factors(llama3, size), found[_ALL], rtol=1e-5, atol=0):
            return llama3
    # This type takes any factors at all.
    short, long = (
        found.get(_ALL, found.get(name, torch.ones(size // 2, device="cpu"))) * factor for name in (_SHORT, _LONG)
    )
    return rope | {
        "rope_type": "longrope",
        "short_factor": short.tolist(),
        "long_factor": long.tolist(),
        "original_max_position_embeddings": original,
        "factor": max(context / original, 1.0),
        "attention_factor": gain,
    }


def _betas(keys: Metadata) -> list[str]:
    return [name for name in ("beta_fast", "beta_slow") if f"scaling.yarn_{name}" in keys]


def _write_yarn(rope: Mapping[str, Any], factor: float) -> dict[str, Any]:
    usual, gain = yarn_attention_factor(factor), rope.get("attention_factor")
    if gain is None and rope.get("mscale") and rope.get("mscale_all_dim"):
        gain = yarn_attention_factor(factor, rope["mscale"]) / yarn_attention_factor(factor, rope["mscale_all_dim"])
    keys = {"scaling.type": "yarn", "scaling.factor": factor, "scaling.yarn_truncate": rope.get("truncate", True)}
    keys |= {f"scaling.yarn_{name}": float(rope[name]) for name in ("beta_fast", "beta_slow") if rope.get(name)}
    return keys | ({} if gain is None else {"scaling.attn_factor": gain / usual})


def _write_rope(rope: Mapping[str, Any], size: int, context: int) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """The keys under `rope`, and the tensors."""
    kind = rope.get("rope_type", "default")
    keys = {"freq_base": float(rope["rope_theta"]), "dimension_count": size}
    if kind == "default":
        return keys, {}
    if kind == "linear":
        return keys | {"scaling.type": "linear", "scaling.factor": float(rope["factor"])}, {}
    if kind == "llama3":
        return keys, {_ALL: _llama3_factors(rope, size)}
    if kind not in ("yarn", "longrope"):
        raise ValueError(f"has no rope_type {kind!r}")
    keys["scaling.original_context_length"] = original = rope["original_max_position_embeddings"]
    factor = float(rope.get("factor") or context / original)
    if kind == "yarn":
        return keys | _write_yarn(rope, factor), {}
    gain = rope.get("attention_factor") or math.sqrt(1 + math.log(max(factor, 1)) / math.log(original))
    short, long = (
        torch.tensor(rope[name], dtype=torch.float32, device="cpu") for name in ("short_factor", "long_factor")
    )
    return keys | {"scaling.type": "longrope", "scaling.attn_factor": float(gain)}, {_SHORT: short, _LONG: long}


def _read_proportional(rope: dict[str, Any], tensor: GgufTensor, size: int) -> dict[str, Any]:
    """The slowest rotations are left out, by dividing their frequencies by a huge number."""
    factors = _read_factors(tensor, size)
    rotated = int((factors == 1).sum())
    if rope["rope_type"] != "default" or (factors[rotated:] < _UNROTATED / 1e10).any():
        raise tensor.error("must be ones and then 1e30s, with no other scaling")
    return rope | {"rope_type": "proportional", "partial_rotary_factor": _share(2 * rotated, size)}


def _write_proportional(rope: Mapping[str, Any], size: int) -> Tensor:
    if rope["rope_type"] != "proportional" or rope.get("factor", 1.0) != 1:
        raise ValueError(f"needs the rope_type 'proportional', with no factor, and this model has {dict(rope)}")
    rotated = int(rope.get("partial_rotary_factor", 1.0) * size) // 2
    return torch.tensor([1.0] * rotated + [_UNROTATED] * (size // 2 - rotated), dtype=torch.float32, device="cpu")


def _share(size: int, whole: int) -> float:
    """transformers rounds its product with the head's size down."""
    return size / whole if int(size / whole * whole) == size else math.nextafter(size / whole, 1)


@dataclass
class Rope(Setting):
    is_partial: bool = False
    """Whether it may rotate only the start of each head."""
    has_factors: bool = False
    """Whether llama.cpp reads tensors of factors."""
    has_betas: bool = False
    """Whether llama.cpp applies YaRN's `beta_fast` and `beta_slow`."""
    is_proportional: bool = False
    head_size: Callable[[Config], int] = head_size

    def _read_size(self, keys: Metadata, key: str, whole: int, default: int) -> tuple[int, dict[str, float]]:
        size = keys.count(key, default)
        if size % 2 or not 0 < size <= whole or (size < whole and not self.is_partial):
            raise keys.error(key, f"is {size} for heads of {whole}, which is not supported")
        return size, {"partial_rotary_factor": _share(size, whole)} if self.is_partial else {}

    def _size(self, rope: Mapping[str, Any], whole: int) -> int:
        return int(whole * rope.get("partial_rotary_factor", 1.0)) if self.is_partial else whole

    def read(self, file: File, config: Config) -> None:
        keys, whole, context = file.keys.under("rope"), self.head_size(config), config.max_position_embeddings
        size, share = self._read_size(keys, "dimension_count", whole, whole)
        file.spare.update(_FACTOR_TENSORS)
        if not self.is_proportional:
            config.rope_parameters = _read_rope(keys, file.tensors, size, context) | share
        elif _ALL in file.tensors:
            config.rope_parameters = _read_proportional(_read_rope(keys, {}, size, context), file.tensors[_ALL], size)
        else:
            raise file.metadata.error(_ALL, "is missing from the tensors")

    def write(self, config: Config, out: Written) -> None:
        self._write(config.rope_parameters, config, out)

    def _write(self, rope: Mapping[str, Any], config: Config, out: Written) -> None:
        size = self._size(rope, self.head_size(config))
        if self.is_proportional:
            out.tensors[_ALL], rope = _write_proportional(rope, size), {"rope_theta": rope["rope_theta"]}
        keys, tensors = _write_rope(rope, size, config.max_position_embeddings)
        if tensors and not self.has_factors:
            raise ValueError(f"has no rope_type {rope['rope_type']!r}")
        betas = keys.get("scaling.yarn_beta_fast", 32), keys.get("scaling.yarn_beta_slow", 1)
        if betas != (32, 1) and not self.has_betas:
            out.notes.append("llama.cpp ignores YaRN's beta_fast and beta_slow")
        out.keys |= {f"rope.{key}": value for key, value in keys.items()}
        out.tensors |= tensors


@dataclass
class TwoRopes(Rope):
    """One for the full layers, as `Rope` has it, and a plain one for the sliding layers."""

    sliding_base: float | None = 10000.0
    """For a file that gives none. None stands for the base of the full layers."""

    def read(self, file: File, config: Config) -> None:
        super().read(file, config)
        keys, full = file.keys.under("rope"), config.rope_parameters
        base = _read_base(keys, "freq_base_swa", self.sliding_base or full["rope_theta"])
        _, share = self._read_size(keys, "dimension_count_swa", config.head_dim, self._size(full, config.head_dim))
        config.rope_parameters = {FULL: full, SLIDING: {"rope_type": "default", "rope_theta": base, **share}}

    def write(self, config: Config, out: Written) -> None:
        full, sliding = config.rope_parameters.get(FULL), config.rope_parameters.get(SLIDING)
        self._write(full or sliding, config, out)
        if sliding and SLIDING in config.layer_types:
            if sliding.get("rope_type", "default") != "default":
                raise ValueError("scales no rotary embedding of sliding layers")
            out.keys["rope.freq_base_swa"] = float(sliding["rope_theta"])
            if self.is_partial:
                out.keys["rope.dimension_count_swa"] = self._size(sliding, config.head_dim)


class Sections(Setting):
    """How many frequencies follow each axis of an image's positions. For text they make no difference."""

    def __init__(self, *default: int) -> None:
        self.default = list(default)

    def _read(self, file: File) -> list[int]:
        keys = file.keys.under("rope")
        sections: list[int] = keys.numbers("dimension_sections", 3, self.default)
        if not all(type(each) is int and 0 <= each < 2**16 for each in sections):
            raise keys.error("dimension_sections", f"must be whole numbers under 2**16, got {sections}")
        return sections

    def read(self, file: File, config: Config) -> None:
        config.rope_parameters |= {"mrope_section": self._read(file), "mrope_interleaved": True}

    def write(self, config: Config, out: Written) -> None:
        sections = config.rope_parameters.get("mrope_section") or getattr(config, "mrope_section", self.default)
        out.keys["rope.dimension_sections"] = np.array([*sections[:3], 0], np.int32)


class KeptSections(Sections):
    """For a class that knows only text. Its config keeps them for the file that it may be written to."""

    def read(self, file: File, config: Config) -> None:
        config.mrope_section = self._read(file)
