"""GLM-4.5 to 4.7."""

from qruntime._checkpoints.gguf.architectures.common import (
    BIASED_ROUTER,
    DECODER,
    FIRST_DENSE,
    NO_DRAFT_LAYERS,
    QKV,
    SIGMOID_SCORES,
)
from qruntime._checkpoints.gguf.family import Family
from qruntime._checkpoints.gguf.rope import Rope
from qruntime._checkpoints.gguf.settings import Present

_SETTINGS = (
    *DECODER,
    Rope(is_partial=True),
    *BIASED_ROUTER,
    SIGMOID_SCORES,
    FIRST_DENSE,
    NO_DRAFT_LAYERS,
    Present("use_qk_norm", "attn_q_norm.weight"),
    Present("attention_bias", ".attn_q.bias"),
)

FAMILIES = [Family("glm4moe", "Glm4MoeForCausalLM", _SETTINGS, biases=QKV)]
