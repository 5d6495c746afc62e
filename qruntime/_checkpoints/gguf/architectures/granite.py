"""Granite 3, dense or with experts, and Granite 4, most of whose layers are Mamba-2."""

from dataclasses import replace
from typing import Any

from qruntime._checkpoints.gguf.architectures.common import (
    ATTENTION_BIAS,
    CAUSAL,
    DECODER,
    HEADS,
    MLP,
    QKV,
    RMS_NORM,
    SILU,
    SIZES,
    HeadSize,
    Hybrid,
    experts,
    has_experts,
    interleaved_heads,
)
from qruntime._checkpoints.gguf.architectures.llama import BIAS_FLAGS, BIASES
from qruntime._checkpoints.gguf.architectures.mamba import mamba_places, mamba_settings
from qruntime._checkpoints.gguf.family import Family, Places
from qruntime._checkpoints.gguf.rope import Rope
from qruntime._checkpoints.gguf.settings import (
    LINEAR,
    Assumed,
    Config,
    Count,
    Derived,
    File,
    Implied,
    Number,
    Present,
    Setting,
    Valid,
    Written,
)

_MULTIPLIERS = (
    Number("attention.scale", "attention_multiplier", lambda c: c.head_dim**-0.5),
    Number("embedding_scale", "embedding_multiplier", 1.0),
    Number("residual_scale", "residual_multiplier", 1.0),
    Number("logit_scale", "logits_scaling", 1.0),
)
_HAS_ROPE = "rope.scaling.finetuned"
_GRANITE = (*DECODER, Rope(has_factors=True), *_MULTIPLIERS, *BIAS_FLAGS, Derived(_HAS_ROPE, True, is_written=False))


class Positions(Setting):
    def read(self, file: File, config: Config) -> None:
        config.position_embedding_type = "rope" if file.keys.flag(_HAS_ROPE, True) else "nope"

    def write(self, config: Config, out: Written) -> None:
        out.keys[_HAS_ROPE] = config.position_embedding_type == "rope"


def _sparse_places(config: Config) -> Places:
    return {**interleaved_heads(config), "router": "ffn_gate_inp"}


def _hybrid_places(config: Config) -> Places:
    """The MLP that always runs is a shared expert if there are others."""
    kind = "_shexp" * bool(config.num_local_experts)
    mlp = {"input_linear": f"ffn_gate{kind} ffn_up{kind}", "output_linear": f"ffn_down{kind}"}
    return {**_sparse_places(config), **mamba_places(config.mamba_n_groups, config.mamba_d_conv), **mlp}


def _has_mamba(config: Config) -> bool:
    return LINEAR in config.layer_types


_MAMBA = (
    Count("ssm.conv_kernel", "mamba_d_conv"),
    Count("ssm.state_size", "mamba_d_state"),
    Count("ssm.group_count", "mamba_n_groups"),
    Count("ssm.time_step_rank", "mamba_n_heads"),
    Valid("ssm.group_count", lambda c: c.mamba_n_heads % c.mamba_n_groups == 0, "must divide the heads"),
    Assumed(mamba_expand=2),
    Derived("ssm.inner_size", lambda c: 2 * c.hidden_size),
    *mamba_settings("mamba_conv_bias"),
)
_DENSE = (Count("feed_forward_length", "shared_intermediate_size"), Implied(num_local_experts=0, num_experts_per_tok=0))
_SPARSE = (MLP, *experts("num_local_experts"), Count("expert_shared_feed_forward_length", "shared_intermediate_size"))


def _granite4(architecture: str, *settings: Setting, **conditions: Any) -> Family:
    attention = (HEADS, HeadSize(), Hybrid(LINEAR), Rope(), Positions(), Present("attention_bias", *ATTENTION_BIAS))
    return Family(
        architecture,
        "GraniteMoeHybridForCausalLM",
        (*SIZES, CAUSAL, *attention, RMS_NORM, SILU, *_MULTIPLIERS, *settings),
        _hybrid_places,
        (*QKV, "attn_output", "ssm_conv1d"),
        named_like="granitehybrid",
        **conditions,
    )


_MOE = Family("granitemoe", "GraniteMoeForCausalLM", (*_GRANITE, *experts("num_local_experts")), _sparse_places, BIASES)
_NO_MAMBA = Implied(mamba_n_heads=1)
_SHARED_MOE = _granite4(
    "granitemoe",
    _NO_MAMBA,
    *_SPARSE,
    reads=lambda file: file.has("ffn_up_shexp.weight"),
    writes=lambda c: c.num_local_experts and not _has_mamba(c),
)

FAMILIES = [
    Family("granite", "GraniteForCausalLM", _GRANITE, interleaved_heads, BIASES),
    _MOE,
    # llama.cpp's granitemoe always applies RoPE, and its granite also takes experts.
    replace(
        _SHARED_MOE,
        architecture="granite",
        writes=lambda c: c.num_local_experts and not _has_mamba(c) and c.position_embedding_type != "rope",
    ),
    replace(_MOE, architecture="granite", named_like="granitemoe", reads=has_experts, is_written=False),
    _granite4("granitehybrid", *_MAMBA, *_DENSE),
    _granite4(
        "granitehybrid", *_MAMBA, *_SPARSE, reads=has_experts, writes=lambda c: c.num_local_experts and _has_mamba(c)
    ),
    # llama.cpp runs a Granite 4 with no Mamba-2 layer only as a Granite 3.
    _granite4(
        "granite",
        _NO_MAMBA,
        *_DENSE,
        reads=lambda file: not file.keys.flag(_HAS_ROPE, True),
        writes=lambda c: not (c.num_local_experts or _has_mamba(c)),
    ),
    _SHARED_MOE,
]
