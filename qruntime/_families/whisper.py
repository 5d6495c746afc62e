"""Whisper's decoder. Its encoder is in vit.py."""

from typing import Any

from qruntime._lowering.blocks import attend, qkv
from qruntime._lowering.cross_attention import attend_across, cache_context
from qruntime._lowering.family import CrossDecoder, two_layer_mlp
from qruntime._lowering.graph import Expr, Graph


def decoder(g: Graph, model: Any) -> Expr:
    def block(layer: Any, x: Expr) -> Expr:
        own, cross = layer.self_attn, layer.encoder_attn
        q, k, v = qkv(g, own, g.norm(layer.self_attn_layer_norm, x))
        x = x + g.linear(own.out_proj, attend(g, own, q, k, v, own.head_dim))
        q = g.linear(cross.q_proj, g.norm(layer.encoder_attn_layer_norm, x))
        x = x + g.linear(cross.out_proj, attend_across(g, q, cross.head_dim, cross.scaling))
        return x + two_layer_mlp(g, layer.fc1, layer.activation_fn, layer.fc2, g.norm(layer.final_layer_norm, x))

    x = g.embed_tokens(model.embed_tokens) + g.embedding(model.embed_positions, g.positions())
    return g.norm(model.layer_norm, g.stack(model.layers, x, block))


def context(g: Graph, model: Any) -> Expr:
    width, heads = model.config.d_model, model.config.decoder_attention_heads
    return cache_context(
        g, model.layers, width, width // heads, lambda layer: (layer.encoder_attn.k_proj, layer.encoder_attn.v_proj)
    )


FAMILIES = [CrossDecoder({"WhisperDecoder": None}, decoder, context=context)]
