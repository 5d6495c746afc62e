"""BERT and its relatives, whose norms follow the residual sums."""

from typing import Any

from qruntime._lowering.family import Encoder, encoder_attention, two_layer_mlp
from qruntime._lowering.graph import Expr, Graph


def _feed_forward(g: Graph, layer: Any, x: Expr) -> Expr:
    y = two_layer_mlp(g, layer.intermediate.dense, layer.intermediate.intermediate_act_fn, layer.output.dense, x)
    return g.norm(layer.output.LayerNorm, x + y)


def bert(g: Graph, layer: Any, x: Expr) -> Expr:
    own, output = layer.attention.self, layer.attention.output
    y = g.linear(output.dense, encoder_attention(g, own, x, own.query, own.key, own.value))
    return _feed_forward(g, layer, g.norm(output.LayerNorm, x + y))


def mpnet(g: Graph, layer: Any, x: Expr) -> Expr:
    own = layer.attention.attn
    bias = g.input("position_bias", own.num_attention_heads, rows="distances")
    y = g.linear(own.o, encoder_attention(g, own, x, own.q, own.k, own.v, bias=bias))
    return _feed_forward(g, layer, g.norm(layer.attention.LayerNorm, x + y))


def distilbert(g: Graph, layer: Any, x: Expr) -> Expr:
    own, ffn = layer.attention, layer.ffn
    y = g.linear(own.out_lin, encoder_attention(g, own, x, own.q_lin, own.k_lin, own.v_lin))
    x = g.norm(layer.sa_layer_norm, x + y)
    return g.norm(layer.output_layer_norm, x + two_layer_mlp(g, ffn.lin1, ffn.activation, ffn.lin2, x))


FAMILIES = [
    Encoder(("BertModel", "RobertaModel", "XLMRobertaModel"), "text", "encoder.layer", bert),
    Encoder(("MPNetModel",), "text", "encoder.layer", mpnet),
    Encoder(("DistilBertModel",), "text", "transformer.layer", distilbert),
]
