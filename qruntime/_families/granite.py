"""Granite 3: Llama with a multiplier on the embeddings, on each branch and on the logits."""

from typing import Any

from qruntime._lowering.blocks import feed_forward, self_attention
from qruntime._lowering.family import Decoder
from qruntime._lowering.graph import Expr, Graph


def granite(g: Graph, model: Any) -> Expr:
    x, rope = g.embed_tokens(model.embed_tokens) * model.embedding_multiplier, g.rope_table(model.rotary_emb)

    def block(layer: Any, x: Expr) -> Expr:
        mlp, scale = layer.mlp if hasattr(layer, "mlp") else layer.block_sparse_moe, layer.residual_multiplier
        x = x.add(self_attention(g, layer.self_attn, g.norm(layer.input_layernorm, x), rope), scale)
        return x.add(feed_forward(g, mlp, g.norm(layer.post_attention_layernorm, x)), scale)

    return g.norm(model.norm, g.stack(model.layers, x, block))


def scaled_head(g: Graph, model: Any, x: Expr) -> Expr:
    return g.linear(model.lm_head, x) * (1 / model.config.logits_scaling)


FAMILIES = [
    Decoder({"GraniteModel": "GraniteForCausalLM", "GraniteMoeModel": "GraniteMoeForCausalLM"}, granite, scaled_head)
]
