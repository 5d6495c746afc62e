"""Laguna: attention with a softplus gate and its own number of heads in each layer, and experts beside a shared one."""

from typing import Any

from qruntime._lowering.blocks import attend_with_rope, experts, mlp, qkv, rope_tables, router_logits
from qruntime._lowering.family import Decoder
from qruntime._lowering.graph import Expr, Graph
from qruntime._program import RouteOp


def attention(g: Graph, layer: Any, x: Expr, rope: Expr) -> Expr:
    q, k, v = qkv(g, layer, x)
    y = attend_with_rope(g, layer, q, k, v, rope)
    return g.linear(layer.o_proj, y * g.activation("softplus", g.linear(layer.g_proj, x)))


def feed_forward(g: Graph, layer: Any, x: Expr) -> Expr:
    if not hasattr(layer, "experts"):
        return mlp(g, layer, x)
    gate, cap = layer.gate, layer.gate.router_logit_softcapping
    logits = g.soft_cap(router_logits(g, gate, x), cap if cap > 0 else None)
    bias = g.weights.floats(gate.e_score_correction_bias)
    route = g.ops(RouteOp, logits, gate.top_k, "sigmoid", bias=bias, scale=layer.routed_scaling_factor)
    return experts(g, layer.experts, x, *route) + mlp(g, layer.shared_experts, x)


def laguna(g: Graph, model: Any) -> Expr:
    x, ropes = g.embed_tokens(model.embed_tokens), rope_tables(g, model)

    def block(layer: Any, x: Expr) -> Expr:
        x = x + attention(g, layer.self_attn, g.norm(layer.input_layernorm, x), ropes[g.layer])
        return x + feed_forward(g, layer.mlp, g.norm(layer.post_attention_layernorm, x))

    return g.norm(model.norm, g.stack(model.layers, x, block))


FAMILIES = [Decoder({"LagunaModel": "LagunaForCausalLM"}, laguna)]
