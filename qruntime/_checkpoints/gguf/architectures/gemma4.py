"""Gemma 4, whose sliding and full layers differ in their heads, and whose last layers may share a KV cache."""

from dataclasses import replace

import numpy as np

from qruntime._checkpoints.gguf.architectures.common import (
    CAUSAL,
    EXPERT_WIDTH,
    HEADS,
    KV_HEADS,
    MAX_HEAD_SIZE,
    Windows,
    experts,
)
from qruntime._checkpoints.gguf.architectures.gemma3 import GEMMA
from qruntime._checkpoints.gguf.family import Family
from qruntime._checkpoints.gguf.rope import TwoRopes
from qruntime._checkpoints.gguf.settings import (
    FULL,
    SLIDING,
    Config,
    Count,
    File,
    Implied,
    Needs,
    Number,
    Setting,
    Valid,
    Written,
    only_one,
    per_layer,
)

_SUFFIXES = {FULL: "", SLIDING: "_swa"}


def _unshared(config: Config) -> list[str]:
    """The types of the layers that have keys and values of their own."""
    types: list[str] = config.layer_types[: config.num_hidden_layers - config.num_kv_shared_layers]
    return types


def _heads_of(config: Config, kind: str) -> tuple[int, int]:
    """The size and the number of the KV heads in one type of layer."""
    layers = [config.per_layer_config[index] for index, each in enumerate(config.layer_types) if each == kind]
    if len(found := {(layer.head_dim, layer.num_key_value_heads) for layer in layers}) != 1:
        raise ValueError(f"needs layers of the type {kind}, all with one head_dim and num_key_value_heads")
    return found.pop()


class HeadsByLayerType(Setting):
    def read(self, file: File, config: Config) -> None:
        counts, sizes = per_layer(file, KV_HEADS, config, config.num_attention_heads), {}
        for kind, suffix in _SUFFIXES.items():
            size = file.keys.count(key := f"attention.key_length{suffix}")
            own = [count for count, each in zip(counts, config.layer_types, strict=True) if each == kind]
            count = only_one(file, KV_HEADS, own, 1)
            if size > MAX_HEAD_SIZE or config.num_attention_heads % count:
                raise file.keys.error(key, f"is {size} for {count} KV heads, which is not supported")
            sizes[kind] = {"head_dim": size, "num_key_value_heads": count}
        config.__dict__.update(sizes[SLIDING], global_head_dim=sizes[FULL]["head_dim"])
        config.per_layer_config = {index: sizes[FULL] for index, each in enumerate(config.layer_types) if each == FULL}
        if config.layer_types[-1] != FULL or set(_unshared(config)) != set(config.layer_types):
            raise file.keys.error(
                "attention.sliding_window_pattern", "must end in a full layer, and share no KV cache that no layer has"
            )
        first = config.layer_types.index(FULL)
        config.attention_k_eq_v = file.tensors.keys().isdisjoint(f"blk.{first}.attn_{x}.weight" for x in ("v", "qkv"))
        for index in range(len(_unshared(config)), config.num_hidden_layers):  # Published checkpoints have them.
            file.spare.update(
                name for name in file.tensors if name.startswith((f"blk.{index}.attn_k", f"blk.{index}.attn_v"))
            )

    def write(self, config: Config, out: Written) -> None:
        heads = {kind: _heads_of(config, kind) for kind in _SUFFIXES}
        out.keys[KV_HEADS] = np.array([heads[each][1] for each in config.layer_types], np.int32)
        for kind, suffix in _SUFFIXES.items():
            for key in ("attention.key_length", "attention.value_length", "rope.dimension_count"):
                out.keys[key + suffix] = heads[kind][0]


class Widths(Setting):
    """The MLPs of the layers that share a KV cache may be twice as wide."""

    def _widths(self, config: Config) -> list[int]:
        shared = config.intermediate_size * (1 + config.use_double_wide_mlp)
        return [config.intermediate_size] * len(_unshared(config)) + [shared] * config.num_kv_shared_layers

    def read(self, file: File, config: Config) -> None:
        widths = per_layer(file, "feed_forward_length", config)
        config.intermediate_size, config.use_double_wide_mlp = widths[0], widths[-1] != widths[0]
        if widths != self._widths(config):
            raise file.keys.error("feed_forward_length", "may only double, in the layers that share a KV cache")

    def write(self, config: Config, out: Written) -> None:
        out.keys["feed_forward_length"] = np.array(self._widths(config), np.int32)


class LogitCap(Number):
    def read(self, file: File, config: Config) -> None:
        config.final_logit_softcapping = file.keys.number(self.key, 30.0) or None  # llama.cpp's default.


class PerLayerInputs(Count):
    def write(self, config: Config, out: Written) -> None:
        out.keys[self.key] = width = getattr(config, self.name, 0) or 0
        if width and config.vocab_size_per_layer_input != config.vocab_size:
            raise ValueError("needs a vocab_size_per_layer_input that is the vocab_size")


def _full_head_size(config: Config) -> int:
    return getattr(config, "global_head_dim", None) or _heads_of(config, FULL)[0]


_SETTINGS = (
    *GEMMA,
    CAUSAL,
    Needs(lambda c: c.use_bidirectional_attention != "all", "a use_bidirectional_attention other than 'all'"),
    HEADS,
    Windows(),
    Count("attention.shared_kv_layers", "num_kv_shared_layers", 0, least=0),
    Valid("attention.shared_kv_layers", lambda c: c.num_kv_shared_layers < c.num_hidden_layers, "leaves no other"),
    Needs(
        lambda c: not c.num_kv_shared_layers or _unshared(c)[-2:] == [SLIDING, FULL],
        "a sliding layer and then a full one just before the num_kv_shared_layers",
    ),
    HeadsByLayerType(),
    Widths(),
    TwoRopes(is_proportional=True, head_size=_full_head_size),
    PerLayerInputs("embedding_length_per_layer_input", "hidden_size_per_layer_input", 0, least=0),
    Implied(vocab_size_per_layer_input=lambda c: c.vocab_size),
    LogitCap("final_logit_softcapping", "final_logit_softcapping"),
)
_PLACES = {
    "layer_scalar": "layer_output_scale.weight",
    "router.scale": "ffn_gate_inp.scale",
    "router.per_expert_scale": "ffn_down_exps.scale",
}
_DENSE = Family(
    "gemma4",
    "Gemma4ForCausalLM",
    _SETTINGS,
    _PLACES,
    overflows_fp16=True,
    other_classes=[
        "Gemma4ForConditionalGeneration",
        "Gemma4UnifiedForCausalLM",
        "Gemma4UnifiedForConditionalGeneration",
    ],
)

FAMILIES = [
    _DENSE,
    replace(
        _DENSE,
        settings=(*_SETTINGS, *experts("num_experts", "top_k_experts"), EXPERT_WIDTH, Implied(enable_moe_block=True)),
        reads=lambda file: file.has("ffn_gate_inp.weight"),
        writes=lambda config: getattr(config, "enable_moe_block", False),
    ),
]
