"""LFM2, its mixture of experts, and LFM3: gated short convolutions in most layers, and attention in the rest."""

from typing import Any

from qruntime._lowering.blocks import attend_with_rope, experts, qkv, rope_tables, router_logits
from qruntime._lowering.family import Decoder
from qruntime._lowering.graph import Expr, Graph
from qruntime._lowering.recurrent import causal_conv1d, recurrent_input
from qruntime._program import RouteOp


def short_conv(g: Graph, layer: Any, x: Expr) -> Expr:
    b, c, x = recurrent_input(g, layer.in_proj, x).chunk(3)
    return g.linear(layer.out_proj, c * causal_conv1d(g, layer.conv, b * x))


def feed_forward(g: Graph, layer: Any, x: Expr) -> Expr:
    if not hasattr(layer, "experts"):
        return g.linear(layer.w2, g.activation("silu", g.linear(layer.w1, x), g.linear(layer.w3, x)))
    gate, bias = layer.gate, g.weights.floats(layer.expert_bias if layer.use_expert_bias else None)
    options = dict(renormalizes=bool(gate.norm_topk_prob), epsilon=1e-6, bias=bias, scale=gate.routed_scaling_factor)
    return experts(g, layer.experts, x, *g.ops(RouteOp, router_logits(g, gate, x), gate.top_k, "sigmoid", **options))


def lfm2(g: Graph, model: Any) -> Expr:
    x, rope = g.embed_tokens(model.embed_tokens), g.rope_table(model.rotary_emb)

    def attention(layer: Any, x: Expr) -> Expr:
        q, k, v = qkv(g, layer, x)
        q, k = g.norm(layer.q_layernorm, q), g.norm(layer.k_layernorm, k)
        return g.linear(layer.out_proj, attend_with_rope(g, layer, q, k, v, rope))

    def block(layer: Any, x: Expr) -> Expr:
        y = g.norm(layer.operator_norm, x)
        x = x + (attention(layer.self_attn, y) if layer.is_attention_layer else short_conv(g, layer.conv, y))
        return x + feed_forward(g, layer.feed_forward, g.norm(layer.ffn_norm, x))

    return g.norm(model.embedding_norm, g.stack(model.layers, x, block))


def lfm3(g: Graph, model: Any) -> Expr:
    x, ropes = g.embed_tokens(model.embed_tokens), rope_tables(g, model)

    def attention(layer: Any, x: Expr) -> Expr:
        q, k, v = qkv(g, layer, x)
        y = attend_with_rope(g, layer, q, k, v, ropes.get(g.layer))
        y = y if layer.g_proj is None else y * g.activation("sigmoid", g.linear(layer.g_proj, x))
        return g.linear(layer.o_proj, y)

    def block(layer: Any, x: Expr) -> Expr:
        y = g.norm(layer.operator_norm, x)
        y = attention(layer.self_attn, y) if layer.is_attention_layer else short_conv(g, layer.conv, y)
        x = x + g.norm(layer.post_operator_norm, y)
        return x + g.norm(layer.post_ffn_norm, feed_forward(g, layer.feed_forward, g.norm(layer.ffn_norm, x)))

    return g.norm(model.embedding_norm, g.stack(model.layers, x, block))


FAMILIES = [
    Decoder({"Lfm2Model": "Lfm2ForCausalLM", "Lfm2MoeModel": "Lfm2MoeForCausalLM"}, lfm2),
    Decoder({"Lfm3Model": "Lfm3ForCausalLM"}, lfm3),
]
