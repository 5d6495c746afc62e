"""gpt-oss, whose experts are transposed in the model, with their gates and ups interleaved."""

from qruntime._checkpoints.gguf.architectures.common import (
    ATTENTION,
    CAUSAL,
    MLP,
    QKV,
    RMS_NORM,
    SIZES,
    Windows,
    experts,
)
from qruntime._checkpoints.gguf.family import Family, Places
from qruntime._checkpoints.gguf.places import Place, alternating
from qruntime._checkpoints.gguf.rope import Rope
from qruntime._checkpoints.gguf.settings import Assumed, Count

_SETTINGS = (
    *SIZES,
    CAUSAL,
    *ATTENTION,
    RMS_NORM,
    MLP,
    Rope(),
    Windows(2),
    *experts("num_local_experts"),
    Count("expert_feed_forward_length", "intermediate_size", lambda c: c.intermediate_size),
    Assumed(attention_bias=True, swiglu_alpha=1.702, swiglu_limit=7.0),
)
_PLACES: Places = {
    "sinks": "attn_sinks.weight",
    "experts.gate_up_proj": Place("ffn_gate_exps.weight ffn_up_exps.weight", rows=alternating, is_transposed=True),
    "experts.gate_up_proj_bias": Place("ffn_gate_exps.bias ffn_up_exps.bias", rows=alternating, is_vector=True),
    "experts.down_proj": Place("ffn_down_exps.weight", is_transposed=True),
    "experts.down_proj_bias": Place("ffn_down_exps.bias", is_vector=True),
}

FAMILIES = [
    Family("gpt-oss", "GptOssForCausalLM", _SETTINGS, _PLACES, (*QKV, "attn_output", "ffn_gate_inp"), needs_head=True)
]
