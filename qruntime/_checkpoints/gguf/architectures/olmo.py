"""OLMoE, and OLMo 3, which without its sliding window is OLMo 2."""

from qruntime._checkpoints.gguf.architectures.common import DECODER, HEADS_FILL_WIDTH, Windows, experts
from qruntime._checkpoints.gguf.family import Family
from qruntime._checkpoints.gguf.rope import Rope, TwoRopes
from qruntime._checkpoints.gguf.settings import Assumed, Config, Needs


def _has_one_base(config: Config) -> bool:
    return len({config.rope_parameters[each]["rope_theta"] for each in config.layer_types}) == 1


_OLMOE = (
    *DECODER,
    Rope(),
    HEADS_FILL_WIDTH,
    Needs(lambda c: c.num_key_value_heads == c.num_attention_heads, "num_key_value_heads = num_attention_heads"),
    *experts("num_experts"),
    Assumed(norm_topk_prob=False, clip_qkv=None),
)
_OLMO3 = (
    *DECODER,
    HEADS_FILL_WIDTH,
    Windows(4, is_optional=True),
    TwoRopes(sliding_base=None),
    Needs(_has_one_base, "one rope_theta for all layers"),
)

FAMILIES = [
    Family("olmoe", "OlmoeForCausalLM", _OLMOE, needs_head=True),
    Family("olmo2", "Olmo3ForCausalLM", _OLMO3, needs_head=True),
]
