"""Gemma 3: a norm on both sides of each branch, and a rotary embedding for each type of layer."""

from typing import Any

from qruntime._lowering.blocks import mlp, rope_tables, self_attention
from qruntime._lowering.family import Decoder
from qruntime._lowering.graph import Expr, Graph


def gemma3(g: Graph, model: Any) -> Expr:
    g.norm_offset = 1.0
    x, ropes = g.embed_tokens(model.embed_tokens), rope_tables(g, model)

    def block(layer: Any, x: Expr) -> Expr:
        y = self_attention(g, layer.self_attn, g.norm(layer.input_layernorm, x), ropes[g.layer])
        x = x + g.norm(layer.post_attention_layernorm, y)
        y = mlp(g, layer.mlp, g.norm(layer.pre_feedforward_layernorm, x))
        return x + g.norm(layer.post_feedforward_layernorm, y)

    return g.norm(model.norm, g.stack(model.layers, x, block))


def capped_head(g: Graph, model: Any, x: Expr) -> Expr:
    return g.soft_cap(g.linear(model.lm_head, x), model.config.final_logit_softcapping)


FAMILIES = [Decoder({"Gemma3TextModel": "Gemma3ForCausalLM"}, gemma3, capped_head)]
