"""OLMo 3, whose norms follow each branch."""

from typing import Any

from qruntime._lowering.blocks import mlp, rope_tables, self_attention
from qruntime._lowering.family import Decoder
from qruntime._lowering.graph import Expr, Graph


def olmo3(g: Graph, model: Any) -> Expr:
    x, ropes = g.embed_tokens(model.embed_tokens), rope_tables(g, model)

    def block(layer: Any, x: Expr) -> Expr:
        x = x + g.norm(layer.post_attention_layernorm, self_attention(g, layer.self_attn, x, ropes[g.layer]))
        return x + g.norm(layer.post_feedforward_layernorm, mlp(g, layer.mlp, x))

    return g.norm(model.norm, g.stack(model.layers, x, block))


FAMILIES = [Decoder({"Olmo3Model": "Olmo3ForCausalLM"}, olmo3)]
