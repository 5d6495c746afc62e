"""MiniMax M2."""

from qruntime._checkpoints.gguf.architectures.common import DECODER, SIGMOID_SCORES, experts
from qruntime._checkpoints.gguf.family import Family
from qruntime._checkpoints.gguf.rope import Rope
from qruntime._checkpoints.gguf.settings import Count

_SETTINGS = (
    *DECODER,
    Rope(is_partial=True),
    *experts("num_local_experts"),
    Count("expert_feed_forward_length", "intermediate_size"),
    SIGMOID_SCORES,
)

FAMILIES = [Family("minimax-m2", "MiniMaxM2ForCausalLM", _SETTINGS, needs_head=True)]
