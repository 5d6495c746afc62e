"""MiniMax M2: norms across all heads of the queries and keys, and experts chosen by sigmoid scores with a bias."""

from typing import Any

from qruntime._lowering.blocks import experts, router_logits, self_attention
from qruntime._lowering.family import Decoder
from qruntime._lowering.graph import Expr, Graph
from qruntime._program import RouteOp


def moe(g: Graph, layer: Any, x: Expr) -> Expr:
    bias = g.weights.floats(layer.e_score_correction_bias)
    route = g.ops(RouteOp, router_logits(g, layer.gate, x), layer.gate.top_k, "sigmoid", bias=bias)
    return experts(g, layer.experts, x, *route)


def minimax_m2(g: Graph, model: Any) -> Expr:
    x, rope = g.embed_tokens(model.embed_tokens), g.rope_table(model.rotary_emb)

    def block(layer: Any, x: Expr) -> Expr:
        x = x + self_attention(g, layer.self_attn, g.norm(layer.input_layernorm, x), rope)
        return x + moe(g, layer.mlp, g.norm(layer.post_attention_layernorm, x))

    return g.norm(model.norm, g.stack(model.layers, x, block))


FAMILIES = [Decoder({"MiniMaxM2Model": "MiniMaxM2ForCausalLM"}, minimax_m2)]
