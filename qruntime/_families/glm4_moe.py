"""GLM-4.5 to 4.7: Llama's attention with RoPE on half of each head, and DeepSeek's experts."""

from typing import Any

from qruntime._families.llama import llama
from qruntime._lowering.blocks import grouped_feed_forward
from qruntime._lowering.family import Decoder
from qruntime._lowering.graph import Expr, Graph


def glm4_moe(g: Graph, model: Any) -> Expr:
    return llama(g, model, grouped_feed_forward)


FAMILIES = [Decoder({"Glm4MoeModel": "Glm4MoeForCausalLM"}, glm4_moe)]
