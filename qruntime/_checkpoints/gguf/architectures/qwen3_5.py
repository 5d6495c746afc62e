"""Qwen3.5, dense or with experts, and Qwen3-Next: most of their layers follow the gated delta rule."""

import numpy as np

from qruntime._checkpoints.gguf.architectures.common import (
    ATTENTION,
    CAUSAL,
    EXPERT_WIDTH,
    MLP,
    RMS_NORM,
    SILU,
    SIZES,
    experts,
    mixed_with,
)
from qruntime._checkpoints.gguf.architectures.qwen import ALL_SPARSE, SHARED_EXPERT, SHARED_EXPERT_GATE
from qruntime._checkpoints.gguf.family import Family, Places
from qruntime._checkpoints.gguf.places import NEGATIVE_EXP, Order, Place, by_head, tiled_heads
from qruntime._checkpoints.gguf.rope import Rope, Sections
from qruntime._checkpoints.gguf.settings import (
    FULL,
    LINEAR,
    Assumed,
    Config,
    Count,
    Derived,
    File,
    Setting,
    Valid,
    Written,
    per_layer,
)


class DeltaLayers(Setting):
    def read(self, file: File, config: Config) -> None:
        period = file.keys.count("full_attention_interval", 4)
        is_linear = [(index + 1) % period for index in range(config.num_hidden_layers)]
        is_linear = per_layer(file, _RECURRENT, config) if _RECURRENT in file.keys else is_linear
        config.layer_types = [LINEAR if each else FULL for each in is_linear]

    def write(self, config: Config, out: Written) -> None:
        is_linear = [each == LINEAR for each in config.layer_types]
        out.keys[_RECURRENT] = np.array(is_linear)
        # Older builds of llama.cpp know only this.
        out.keys["full_attention_interval"] = [*is_linear, False].index(False) + 1


_RECURRENT = "attention.recurrent_layers"
DELTA = (
    *SIZES,
    CAUSAL,
    *ATTENTION,
    RMS_NORM,
    SILU,
    Rope(is_partial=True),
    DeltaLayers(),
    *mixed_with(LINEAR),
    Count("ssm.conv_kernel", "linear_conv_kernel_dim"),
    Count("ssm.state_size", "linear_key_head_dim"),
    Count("ssm.group_count", "linear_num_key_heads"),
    Count("ssm.time_step_rank", "linear_num_value_heads"),
    Valid("ssm.group_count", lambda c: c.linear_num_value_heads % c.linear_num_key_heads == 0, "must divide the heads"),
    Assumed(linear_value_head_dim=lambda c: c.linear_key_head_dim),
    Derived("ssm.inner_size", lambda c: c.linear_num_value_heads * c.linear_value_head_dim),
)
SECTIONS = Sections(11, 11, 10)
EXPERTS = (*experts("num_experts"), EXPERT_WIDTH, SHARED_EXPERT)
OFFSET_NORMS = r"(?<!linear_attn\.)norm$"


def _decay_and_convolution(config: Config, heads: Order | None = None, channels: Order | None = None) -> Places:
    return {
        "A_log": Place("ssm_a", rows=heads, change=NEGATIVE_EXP),
        "dt_bias": Place("ssm_dt.bias", rows=heads),
        "linear_attn.conv1d": Place(rows=channels, reshaped=(-1, config.linear_conv_kernel_dim)),
        **SHARED_EXPERT_GATE,
    }


def tiled_places(config: Config) -> Places:
    """Everything that has a row or a column for a value head is reordered."""
    keys, size = config.linear_num_key_heads, config.linear_value_head_dim
    if keys == config.linear_num_value_heads:
        return _decay_and_convolution(config)
    heads, values, qkv = tiled_heads(keys, 1), tiled_heads(keys, size), tiled_heads(keys, size, 2 * keys * size)
    return {
        **_decay_and_convolution(config, heads, qkv),
        "in_proj_qkv": Place(rows=qkv),
        "in_proj_z": Place(rows=values),
        "in_proj_a": Place(rows=heads),
        "in_proj_b": Place(rows=heads),
        "out_proj": Place(columns=values),
    }


def _next_places(config: Config) -> Places:
    heads, key = config.linear_num_key_heads, config.linear_key_head_dim
    value = key * config.linear_num_value_heads // heads  # Those of one key head.
    heights, order = (heads * (2 * key + value), heads * value), by_head(heads, key, key, value, value)
    qkvz = Place("attn_qkv attn_gate", heights, order, otherwise=Place("ssm_in"))
    return {**_decay_and_convolution(config), "in_proj_qkvz": qkvz}


_NEXT = (*DELTA, *EXPERTS, ALL_SPARSE, Assumed(norm_topk_prob=True))

FAMILIES = [
    Family(
        "qwen35",
        "Qwen3_5ForCausalLM",
        (*DELTA, SECTIONS, MLP),
        tiled_places,
        offset_norms=OFFSET_NORMS,
        other_classes=["Qwen3_5ForConditionalGeneration"],
    ),
    Family(
        "qwen35moe",
        "Qwen3_5MoeForCausalLM",
        (*DELTA, SECTIONS, *EXPERTS),
        tiled_places,
        offset_norms=OFFSET_NORMS,
        other_classes=["Qwen3_5MoeForConditionalGeneration"],
    ),
    Family("qwen3next", "Qwen3NextForCausalLM", _NEXT, _next_places, offset_norms=OFFSET_NORMS),
]
