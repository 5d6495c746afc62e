"""transformers' `rope_parameters`, from and to a file's keys under `rope` and its tensors of factors.

llama.cpp divides each frequency by a scaling factor, and by its own entry in such a tensor.
"""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from qruntime._checkpoints.gguf.container import GgufTensor, Metadata

FACTOR_TENSORS = _ALL, _SHORT, _LONG = "rope_freqs.weight", "rope_factors_short.weight", "rope_factors_long.weight"
_LLAMA3 = {"low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 8192}


def _llama3_factors(rope: Mapping[str, Any], size: int) -> Tensor:
    """Slow rotations are slowed by the whole factor, fast ones not at all, and those between by a blend."""
    frequencies = rope["rope_theta"] ** -(torch.arange(0, size, 2, dtype=torch.float64, device="cpu") / size)
    turns = frequencies * rope["original_max_position_embeddings"] / (2 * math.pi)
    kept = ((turns - rope["low_freq_factor"]) / (rope["high_freq_factor"] - rope["low_freq_factor"])).clamp(0, 1)
    factors: Tensor = 1 / (kept + (1 - kept) / rope["factor"])
    return factors.float()


def _yarn_attention_factor(factor: float, strength: float = 1.0) -> float:
    return 1 + 0.1 * strength * math.log(max(factor, 1))


def _read_factors(tensor: GgufTensor, size: int) -> Tensor:
    if tensor.shape != (size // 2,) or not tensor.dtype.is_floating_point:
        raise tensor.error(f"must be {size // 2} floats, got {tensor.type} of the shape {tensor.value_shape}")
    if not ((factors := tensor.read().float()) > 0).all():
        raise tensor.error("must be positive")
    return factors


def read_rope(keys: Metadata, tensors: Mapping[str, GgufTensor], size: int, context: int) -> dict[str, Any]:
    """`size` is how much of each head is rotated."""
    rope: dict[str, Any] = {"rope_type": "default", "rope_theta": keys.number("freq_base", 10000.0)}
    if rope["rope_theta"] <= 1:
        raise keys.error("freq_base", f"must be over 1, got {rope['rope_theta']}")
    kind = keys.text("scaling.type", "linear")
    factor = 1.0 if kind == "none" else keys.number("scaling.factor", keys.number("scale_linear", 0)) or 1.0
    original, gain = keys.count("scaling.original_context_length", context), keys.number("scaling.attn_factor", 1.0)
    found = {name: _read_factors(tensors[name], size) for name in FACTOR_TENSORS if name in tensors}
    if kind not in ("none", "linear", "yarn", "longrope") or (kind == "yarn" and found):
        raise keys.error("scaling.type", f"is {kind!r}{' beside a tensor of factors' * bool(found)}: not supported")
    if kind == "yarn":
        rope |= {"rope_type": "yarn", "factor": factor, "original_max_position_embeddings": original}
        rope |= {name: keys.number(f"scaling.yarn_{name}") for name in _betas(keys)}
        if "scaling.yarn_truncate" in keys:
            rope["truncate"] = keys.flag("scaling.yarn_truncate")
        if gain != 1 or "scaling.yarn_attn_factor" in keys:
            rope["attention_factor"] = keys.number("scaling.yarn_attn_factor", gain * _yarn_attention_factor(factor))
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
    usual, gain = _yarn_attention_factor(factor), rope.get("attention_factor")
    if gain is None and rope.get("mscale") and rope.get("mscale_all_dim"):
        gain = _yarn_attention_factor(factor, rope["mscale"]) / _yarn_attention_factor(factor, rope["mscale_all_dim"])
    keys = {"scaling.type": "yarn", "scaling.factor": factor, "scaling.yarn_truncate": rope.get("truncate", True)}
    keys |= {f"scaling.yarn_{name}": float(rope[name]) for name in ("beta_fast", "beta_slow") if rope.get(name)}
    return keys | ({} if gain is None else {"scaling.attn_factor": gain / usual})


def write_rope(rope: Mapping[str, Any], size: int, context: int) -> tuple[dict[str, Any], dict[str, Tensor]]:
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
        raise ValueError(f"it has no rope_type {kind!r}")
    keys["scaling.original_context_length"] = original = rope["original_max_position_embeddings"]
    factor = float(rope.get("factor") or context / original)
    if kind == "yarn":
        return keys | _write_yarn(rope, factor), {}
    gain = rope.get("attention_factor") or math.sqrt(1 + math.log(max(factor, 1)) / math.log(original))
    short, long = (
        torch.tensor(rope[name], dtype=torch.float32, device="cpu") for name in ("short_factor", "long_factor")
    )
    return keys | {"scaling.type": "longrope", "scaling.attn_factor": float(gain)}, {_SHORT: short, _LONG: long}
