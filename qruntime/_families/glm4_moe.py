"""GLM-4.5 to 4.7: Llama's attention with RoPE on half of each head, and DeepSeek's experts."""

from typing import Any

from qruntime._lowering.blocks import grouped_feed_forward, self_attention
from qruntime._lowering.family import Decoder
from qruntime._lowering.graph import Expr, Graph


def glm4_moe(g: Graph, model: Any) -> Expr:
    x, rope = g.embed_tokens(model.embed_tokens), g.rope_table(model.rotary_emb)

    def block(layer: Any, x: Expr) -> Expr:
        x = x + self_attention(g, layer.self_attn, g.norm(layer.input_layernorm, x), rope)
        return x + grouped_feed_forward(g, layer.mlp, g.norm(layer.post_attention_layernorm, x))

    return g.norm(model.norm, g.stack(model.layers, x, block))


FAMILIES = [Decoder({"Glm4MoeModel": "Glm4MoeForCausalLM"}, glm4_moe)]
