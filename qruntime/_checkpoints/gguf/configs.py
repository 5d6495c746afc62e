"""A transformers config from a file's metadata, and the metadata for a config."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from qruntime._checkpoints.gguf.container import GgufTensor, Metadata
from qruntime._checkpoints.gguf.families import FAMILIES, Family
from qruntime._checkpoints.gguf.rope import read_rope, write_rope

SIZE_KEYS = {
    "block_count": "num_hidden_layers",
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "attention.head_count": "num_attention_heads",
}
_GPT2_NAMES = {
    "num_hidden_layers": "n_layer",
    "max_position_embeddings": "n_positions",
    "hidden_size": "n_embd",
    "num_attention_heads": "n_head",
}
_MULTIPLIERS = {
    "attention.scale": "attention_multiplier",
    "embedding_scale": "embedding_multiplier",
    "residual_scale": "residual_multiplier",
    "logit_scale": "logits_scaling",
}
_SYNONYMS = {"swish": "silu", "gelu_pytorch_tanh": "gelu_new", "gelu_fast": "gelu_new"}
_MAX_LAYERS, _MAX_HEAD_SIZE = 1024, 65536
_SLIDING, _FULL = "sliding_attention", "full_attention"
_WINDOW, _PATTERN = "attention.sliding_window", "attention.sliding_window_pattern"


def find_family(metadata: Metadata) -> Family | None:
    architecture = metadata.text("general.architecture", "")
    keys = metadata.under(architecture)
    if architecture in ("llama", "granite") and keys.count("expert_count", 0, least=0):
        return FAMILIES["mixtral" if architecture == "llama" else "granitemoe"]
    if architecture == "llama" and keys.count(_WINDOW, 0, least=0):
        return FAMILIES["mistral"]
    return next((family for family in FAMILIES.values() if family.architecture == architecture), None)


class Sizes(NamedTuple):
    layers: int
    heads: int
    kv_heads: int
    head_size: int


def read_sizes(keys: Metadata) -> Sizes:
    layers, heads = keys.count("block_count"), keys.count("attention.head_count")
    if layers > _MAX_LAYERS:
        raise keys.error("block_count", f"is {layers}, and the limit is {_MAX_LAYERS}")
    kv_heads = keys.count("attention.head_count_kv", heads)
    if heads % kv_heads:
        raise keys.error("attention.head_count_kv", f"is {kv_heads}, which does not divide the {heads} heads")
    head_size = keys.count("attention.key_length", keys.count("embedding_length") // heads)
    if head_size > _MAX_HEAD_SIZE:
        raise keys.error("attention.key_length", f"is {head_size}, and the limit is {_MAX_HEAD_SIZE}")
    if keys.count("attention.value_length", head_size) != head_size:
        raise keys.error("attention.value_length", "differs from the keys' length, which is not supported")
    return Sizes(layers, heads, kv_heads, head_size)


def vocabulary_size(metadata: Metadata, tensors: Mapping[str, GgufTensor]) -> int:
    embedding = tensors.get("token_embd.weight")
    if embedding is None or len(embedding.value_shape) != 2 or not embedding.nbytes:
        raise metadata.error("token_embd.weight", "is missing from the tensors, or is no matrix")
    return embedding.value_shape[0]


def _gemma_query_scalar(layers: int, width: int, heads: int, head_size: int) -> int:
    """No file holds it. llama.cpp knows the one model that differs by its 62 layers."""
    return width // heads if layers == 62 else head_size


def _layer_types(period: int, layers: int) -> list[str]:
    return [_FULL if period and (index + 1) % period == 0 else _SLIDING for index in range(layers)]


def _read_windows(keys: Metadata, family: Family, layers: int) -> dict[str, Any]:
    window = keys.count(_WINDOW, 0, least=0)
    if family.model_type in ("mistral", "mixtral", "phi3"):
        return {"sliding_window": window or None}
    if not family.window_period:
        return {}
    if not window:
        return {"layer_types": [_FULL] * layers}
    if isinstance(keys.get(_PATTERN), np.ndarray):
        types = [_SLIDING if slides else _FULL for slides in keys.numbers(_PATTERN, layers)]
    else:
        types = _layer_types(keys.count(_PATTERN, family.window_period, least=0), layers)
    return {"sliding_window": window, "layer_types": types}


def _read_experts(keys: Metadata, family: Family) -> dict[str, Any]:
    count, used, width = (keys.count(key) for key in ("expert_count", "expert_used_count", "feed_forward_length"))
    if used > count:
        raise keys.error("expert_used_count", f"is {used}, but there are only {count} experts")
    config = {"num_experts" if family.model_type == "olmoe" else "num_local_experts": count}
    if family.model_type == "qwen3_moe":
        config["moe_intermediate_size"] = keys.count("expert_feed_forward_length", width // used)
    elif family.model_type == "gpt_oss":
        config["intermediate_size"] = keys.count("expert_feed_forward_length", width)
    return config | {"num_experts_per_tok": used}


def _read_positions(
    keys: Metadata, family: Family, tensors: Mapping[str, GgufTensor], head_size: int
) -> dict[str, Any]:
    size, context = keys.count("rope.dimension_count", head_size), keys.count("context_length")
    if size % 2 or not 0 < size <= head_size or (size < head_size and family.model_type != "phi3"):
        raise keys.error("rope.dimension_count", f"is {size} for heads of {head_size}, which is not supported")
    rope = read_rope(keys.under("rope"), tensors, size, context)
    if family.model_type == "gemma3_text":
        local = {"rope_type": "default", "rope_theta": keys.number("rope.freq_base_swa", 0) or 10000.0}
        return {"rope_parameters": {_FULL: rope, _SLIDING: local}}
    if family.model_type == "phi3":
        share = size / head_size  # transformers rounds its product with the head's size down.
        rope["partial_rotary_factor"] = share if int(share * head_size) == size else math.nextafter(share, 1)
        original = rope.get("original_max_position_embeddings", context)
        return {"rope_parameters": rope, "original_max_position_embeddings": original}
    return {"rope_parameters": rope}


def read_config(metadata: Metadata, family: Family, tensors: Mapping[str, GgufTensor]) -> dict[str, Any]:
    """What config.json would say, but for the dtype and the special tokens."""
    keys, kind = metadata.under(family.architecture), family.model_type
    layers, heads, kv_heads, head_size = read_sizes(keys)
    if not keys.flag("attention.causal", True):
        raise keys.error("attention.causal", "is false: a language model that looks ahead is not supported")
    config = {name: keys.count(key) for key, name in SIZE_KEYS.items()}
    common = family.fixed | {
        "model_type": kind,
        "architectures": [family.model_class],
        "vocab_size": vocabulary_size(metadata, tensors),
        "tie_word_embeddings": "output.weight" not in tensors,
    }
    inner = keys.count("feed_forward_length")
    if kind == "gpt2":
        config = {_GPT2_NAMES[name]: value for name, value in config.items()}
        return common | config | {"n_inner": inner, "layer_norm_epsilon": keys.number("attention.layer_norm_epsilon")}
    config |= common | {"intermediate_size": inner, "num_key_value_heads": kv_heads, "head_dim": head_size}
    config |= {"rms_norm_eps": keys.number("attention.layer_norm_rms_epsilon")}
    config |= _read_positions(keys, family, tensors, head_size) | _read_windows(keys, family, layers)
    if family.experts:
        config |= _read_experts(keys, family)
    if kind in ("llama", "granite", "granitemoe"):  # Where only some of these layers have one, it is added to them.
        config["attention_bias"] = all(f"blk.0.attn_{name}.bias" in tensors for name in ("q", "k", "v", "output"))
    if kind in ("llama", "granite"):
        config["mlp_bias"] = all(f"blk.0.ffn_{name}.bias" in tensors for name in ("gate", "up", "down"))
    if kind in ("granite", "granitemoe"):
        if not keys.flag("rope.scaling.finetuned", True):
            raise keys.error("rope.scaling.finetuned", "is false: a Granite with no rotary embedding is not supported")
        config |= {name: keys.number(key, 0) or 1.0 for key, name in _MULTIPLIERS.items()}
        config["attention_multiplier"] = keys.number("attention.scale", 0) or head_size**-0.5
    if kind == "gemma3_text":
        config["query_pre_attn_scalar"] = _gemma_query_scalar(layers, config["hidden_size"], heads, head_size)
        config["final_logit_softcapping"] = keys.number("final_logit_softcapping", 0) or None
    return config


class Settings(NamedTuple):
    """A config, as a file holds it."""

    keys: dict[str, Any]
    """Those under the architecture's name."""
    tensors: dict[str, Tensor]
    sizes: Sizes
    query_gain: float = 1.0
    """For the weight of the queries' norm, which makes up for a scale of attention that no key can give."""
    ignored: tuple[str, ...] = ()
    """What the file records, but llama.cpp does not apply."""


def _write_windows(config: Any, family: Family) -> tuple[dict[str, Any], list[str]]:
    """Also what llama.cpp ignores of them."""
    window, types = getattr(config, "sliding_window", None), getattr(config, "layer_types", [])
    if family.window_period:
        # llama.cpp aborts on a window with no layer that slides. Only Gemma 3 can do without one.
        if _SLIDING not in types and family.model_type != "gemma3_text":
            raise ValueError(f"its {family.architecture} needs a layer with a sliding window")
        if _SLIDING not in types:
            return {_WINDOW: 0}, []
        is_usual = types == _layer_types(family.window_period, len(types))
        return {_WINDOW: window or 0} | ({} if is_usual else {_PATTERN: np.array(types) == _SLIDING}), []
    if not window or window >= config.max_position_embeddings or (types and _SLIDING not in types):
        return {}, []
    if family.model_type in ("mistral", "mixtral", "phi3"):
        return {_WINDOW: window}, [f"the sliding window, and so differs after {window} tokens"]
    if family.architecture.startswith("qwen"):
        raise ValueError(f"its {family.architecture} has no sliding window")
    return {}, []


def _write_positions(config: Any, family: Family, head_size: int) -> tuple[dict[str, Any], dict[str, Tensor]]:
    rope, others = config.rope_parameters, {}
    if family.model_type == "gemma3_text":
        local = rope.get(_SLIDING) or {"rope_theta": 10000.0}
        if local.get("rope_type", "default") != "default":
            raise ValueError("it scales no rotary embedding of sliding layers")
        rope, others = rope.get(_FULL) or local, {"freq_base_swa": float(local["rope_theta"])}
    share = rope.get("partial_rotary_factor", 1.0) if family.model_type == "phi3" else 1.0
    keys, tensors = write_rope(rope, int(head_size * share), config.max_position_embeddings)
    if tensors and not family.has_rope_factors:
        raise ValueError(f"its {family.architecture} has no rope_type {rope['rope_type']!r}")
    return {f"rope.{key}": value for key, value in (keys | others).items()}, tensors


def write_config(whole: Any, family: Family) -> Settings:
    """Raises ValueError for a model that llama.cpp would run as another."""
    config = whole.get_text_config()
    for name, assumed in family.fixed.items():
        value = getattr(config, name, assumed)
        if (value or assumed) and _SYNONYMS.get(str(value), value) != _SYNONYMS.get(str(assumed), assumed):
            raise ValueError(f"its {family.architecture} always has {name}={assumed!r}, and this model has {value!r}")
    keys = {key: getattr(config, name) for key, name in SIZE_KEYS.items()} | {"vocab_size": config.vocab_size}
    layers, width, heads = config.num_hidden_layers, config.hidden_size, config.num_attention_heads
    head_size = getattr(config, "head_dim", None) or width // heads
    sizes = Sizes(layers, heads, getattr(config, "num_key_value_heads", heads), head_size)
    if family.model_type == "gpt2":
        keys["feed_forward_length"] = config.n_inner or 4 * width
        return Settings(keys | {"attention.layer_norm_epsilon": float(config.layer_norm_epsilon)}, {}, sizes)
    if family.model_type in ("qwen2", "phi3", "olmoe") and heads * head_size != width:
        raise ValueError(f"its {family.architecture} has no head_dim but hidden_size / num_attention_heads")
    if family.model_type == "olmoe" and sizes.kv_heads != heads:
        raise ValueError("its olmoe has no num_key_value_heads but num_attention_heads")
    positions, tensors = _write_positions(config, family, head_size)
    windows, ignored = _write_windows(config, family)
    keys |= positions | windows
    keys |= {
        "feed_forward_length": config.intermediate_size,
        "attention.head_count_kv": sizes.kv_heads,
        "attention.key_length": head_size,
        "attention.value_length": head_size,
        "attention.layer_norm_rms_epsilon": float(config.rms_norm_eps),
    }
    if (keys.get("rope.scaling.yarn_beta_fast", 32), keys.get("rope.scaling.yarn_beta_slow", 1)) != (32, 1):
        ignored.append("YaRN's beta_fast and beta_slow")
    if family.experts:
        keys |= {"expert_count": config.num_local_experts, "expert_used_count": config.num_experts_per_tok}
        keys["expert_feed_forward_length"] = getattr(config, "moe_intermediate_size", config.intermediate_size)
    if family.model_type in ("granite", "granitemoe"):
        keys |= {key: float(getattr(config, name)) for key, name in _MULTIPLIERS.items()}
    gain = 1.0
    if family.model_type == "gemma3_text":
        gain = (_gemma_query_scalar(layers, width, heads, head_size) / config.query_pre_attn_scalar) ** 0.5
        keys["final_logit_softcapping"] = float(getattr(whole, "final_logit_softcapping", None) or 0)
    return Settings(keys, tensors, sizes, gain, tuple(ignored))
