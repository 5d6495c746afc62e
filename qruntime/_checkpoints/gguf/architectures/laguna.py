"""Laguna, whose layers differ in their number of heads."""

import numpy as np

from qruntime._checkpoints.gguf.architectures.common import (
    CAUSAL,
    EXPERT_WIDTH,
    HEADS,
    KV_HEADS,
    MLP,
    RMS_NORM,
    SIGMOID_SCORES,
    SILU,
    SIZES,
    HeadSize,
    LeadingDense,
    Windows,
    experts,
)
from qruntime._checkpoints.gguf.family import Family
from qruntime._checkpoints.gguf.rope import TwoRopes
from qruntime._checkpoints.gguf.settings import (
    Assumed,
    Config,
    Count,
    Derived,
    File,
    Number,
    Setting,
    Written,
    per_layer,
)


class HeadsByLayer(Setting):
    def read(self, file: File, config: Config) -> None:
        heads = config.num_attention_heads_per_layer = per_layer(file, HEADS.key, config)
        config.num_attention_heads, config.num_key_value_heads = heads[0], file.keys.count(KV_HEADS)
        if not all(count and count % config.num_key_value_heads == 0 for count in heads):
            raise file.keys.error(HEADS.key, f"must be multiples of the {config.num_key_value_heads} KV heads")
        gate = file.tensors.get("blk.0.attn_gate.weight")
        config.gating = "per-head" if gate and gate.value_shape[:1] == (heads[0],) else "per-element"

    def write(self, config: Config, out: Written) -> None:
        out.keys |= {HEADS.key: np.int32(config.num_attention_heads_per_layer), KV_HEADS: config.num_key_value_heads}


_SETTINGS = (
    *SIZES,
    CAUSAL,
    HeadsByLayer(),
    HeadSize(),
    RMS_NORM,
    MLP,
    SILU,
    Windows(4, full_at=0, is_optional=True),
    TwoRopes(is_partial=True, has_betas=True, sliding_base=None),
    *experts("num_experts"),
    EXPERT_WIDTH,
    LeadingDense(),
    SIGMOID_SCORES,
    Count("expert_shared_feed_forward_length", "shared_expert_intermediate_size", lambda c: c.moe_intermediate_size),
    Number("expert_weights_scale", "moe_routed_scaling_factor", 1.0),
    Derived("expert_weights_norm", True),
    Assumed(moe_router_logit_softcapping=0.0),
)
_PLACES = {"g_proj": "attn_gate", "post_attention_layernorm": "ffn_norm"}

FAMILIES = [Family("laguna", "LagunaForCausalLM", _SETTINGS, _PLACES, named_like="glm4moe")]
