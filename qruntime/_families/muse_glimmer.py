"""Muse Glimmer: normed embeddings, norms on both sides of a branch, and gated attention with RoPE in some layers."""

from typing import Any

from qruntime._lowering.blocks import attend_with_rope, mlp, qkv
from qruntime._lowering.family import Decoder
from qruntime._lowering.graph import Expr, Graph


def attention(g: Graph, layer: Any, x: Expr, rope: Expr | None) -> Expr:
    q, k, v = qkv(g, layer, x)
    q, k = (g.norm(layer.qk_norm, each, layer.head_dim) for each in (q, k))
    y = attend_with_rope(g, layer, q * layer.qk_scale_factor, k, v, rope)
    return g.linear(layer.o_proj, g.activation("sigmoid", g.linear(layer.gate_proj, x), y))


def muse_glimmer(g: Graph, model: Any) -> Expr:
    g.norm_offset, table, rope = 1.0, model.embed_tokens, g.rope_table(model.rotary_emb)
    x = g.argument("inputs_embeds", g.norm(table.embed_norm, g.embedding(table, g.ids())))

    def block(layer: Any, x: Expr) -> Expr:
        own_rope = rope if model.config.layer_rope_theta[g.layer] else None
        y = attention(g, layer.self_attn, g.norm(layer.input_layernorm, x), own_rope)
        x = x + g.norm(layer.post_attention_layernorm, y)
        y = mlp(g, layer.mlp, g.norm(layer.pre_feedforward_layernorm, x))
        return x + g.norm(layer.post_feedforward_layernorm, y)

    return g.norm(model.norm, g.stack(model.layers, x, block), offset=0)


FAMILIES = [Decoder({"MuseGlimmerTextModel": None}, muse_glimmer)]
