"""MiniMax M2: norms across all heads of the queries and keys, and experts chosen by sigmoid scores with a bias."""

from typing import Any

from qruntime._families.llama import llama
from qruntime._lowering.blocks import experts, router_logits
from qruntime._lowering.family import Decoder
from qruntime._lowering.graph import Expr, Graph
from qruntime._program import RouteOp


def moe(g: Graph, layer: Any, x: Expr) -> Expr:
    bias = g.weights.floats(layer.e_score_correction_bias)
    route = g.ops(RouteOp, router_logits(g, layer.gate, x), layer.gate.top_k, "sigmoid", bias=bias)
    return experts(g, layer.experts, x, *route)


def minimax_m2(g: Graph, model: Any) -> Expr:
    return llama(g, model, moe)


FAMILIES = [Decoder({"MiniMaxM2Model": "MiniMaxM2ForCausalLM"}, minimax_m2)]
