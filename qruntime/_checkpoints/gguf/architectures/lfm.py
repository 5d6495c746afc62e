"""LFM2, dense or with experts, and LFM3: most of their layers are short convolutions."""

from qruntime._checkpoints.gguf.architectures.common import (
    CAUSAL,
    EXPERT_WIDTH,
    HEADS,
    HEADS_FILL_WIDTH,
    MLP,
    SIGMOID_SCORES,
    SIZES,
    WINDOW,
    HeadSize,
    Hybrid,
    Windows,
    experts,
    mixed_with,
)
from qruntime._checkpoints.gguf.family import Family, Places
from qruntime._checkpoints.gguf.places import Place
from qruntime._checkpoints.gguf.rope import Rope, TwoRopes
from qruntime._checkpoints.gguf.settings import Assumed, Config, Count, Derived, Implied, Number, Present, Written


class LfmWidth(Count):
    def write(self, config: Config, out: Written) -> None:
        """LFM2 may work its MLP's width out from several settings."""
        out.keys[self.key] = out.model.get_decoder().layers[0].feed_forward.w1.out_features


def _places(config: Config) -> Places:
    return {"conv.conv": Place(reshaped=(-1, config.conv_L_cache)), "expert_bias": "exp_probs_b.bias"}


def _lfm3_places(config: Config) -> Places:
    norms = {
        "post_operator_norm": "post_attention_norm",
        "post_ffn_norm": "post_ffw_norm",
        "embedding_norm": "output_norm",
    }
    return {**_places(config), **norms, "g_proj": "attn_gate"}


_LFM = (
    *SIZES,
    CAUSAL,
    HEADS,
    HeadSize(),
    Number("attention.layer_norm_rms_epsilon", "norm_eps"),
    Count("shortconv.l_cache", "conv_L_cache", least=2),
    Assumed(conv_bias=False),
    *mixed_with("conv"),
)
_LFM2 = (*_LFM, Hybrid("conv"), Rope(), HEADS_FILL_WIDTH, Derived(WINDOW, 0, is_written=False))
_DENSE = (*_LFM2, LfmWidth("feed_forward_length", "intermediate_size"), Implied(block_auto_adjust_ff_dim=False))
_SPARSE = (
    *_LFM2,
    MLP,
    *experts("num_experts"),
    EXPERT_WIDTH,
    SIGMOID_SCORES,
    Count("leading_dense_block_count", "num_dense_layers", 0, least=0),
    Assumed(use_expert_bias=True, norm_topk_prob=True, routed_scaling_factor=1.0),
)
_LFM3 = (
    *_LFM,
    MLP,
    Windows(),
    Hybrid("conv"),
    TwoRopes(is_proportional=True),
    Present("use_sandwich_norm", "post_ffw_norm.weight"),
    Assumed(use_attention_gate=True),
)

FAMILIES = [
    Family("lfm2", "Lfm2ForCausalLM", _DENSE, _places, other_classes=["Lfm2VlForConditionalGeneration"]),
    Family("lfm2moe", "Lfm2MoeForCausalLM", _SPARSE, _places),
    Family(
        "lfm3",
        "Lfm3ForCausalLM",
        _LFM3,
        _lfm3_places,
        other_classes=["Lfm3VlForConditionalGeneration"],
        named_like="lfm2",
    ),
]
