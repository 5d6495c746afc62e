"""BERT and its relatives, whose norms follow the residual sums."""

from typing import Any

from qruntime._lowering.blocks import mlp
from qruntime._lowering.encoders import (
    encoder_attention,
    relative_bias,
    require_usual_defaults,
    token_types,
    with_pooler,
)
from qruntime._lowering.family import Encoder, two_layer_mlp
from qruntime._lowering.graph import Expr, Graph

_MPNET_REACH = 128


def _embed(g: Graph, layer: Any) -> Expr:
    require_usual_defaults(g, layer)
    x = g.embed_tokens(layer.word_embeddings)
    if hasattr(layer, "token_type_embeddings"):
        x = x + token_types(g, layer)
    if hasattr(layer, "position_embeddings"):
        x = x + g.embedding(layer.position_embeddings, g.positions())
    return g.norm(layer.LayerNorm, x)


def _feed_forward(g: Graph, layer: Any, x: Expr) -> Expr:
    y = two_layer_mlp(g, layer.intermediate.dense, layer.intermediate.intermediate_act_fn, layer.output.dense, x)
    return g.norm(layer.output.LayerNorm, x + y)


def bert(g: Graph, model: Any) -> dict[str, Expr]:
    def block(layer: Any, x: Expr) -> Expr:
        own, output = layer.attention.self, layer.attention.output
        y = g.linear(output.dense, encoder_attention(g, own, x, own.query, own.key, own.value))
        return _feed_forward(g, layer, g.norm(output.LayerNorm, x + y))

    return with_pooler(g, model.pooler, g.stack(model.encoder.layer, _embed(g, model.embeddings), block))


def mpnet(g: Graph, model: Any) -> dict[str, Expr]:
    bias = relative_bias(g, model.encoder.relative_attention_bias, model.encoder.relative_position_bucket, _MPNET_REACH)

    def block(layer: Any, x: Expr) -> Expr:
        own = layer.attention.attn
        y = g.linear(own.o, encoder_attention(g, own, x, own.q, own.k, own.v, **bias))
        return _feed_forward(g, layer, g.norm(layer.attention.LayerNorm, x + y))

    return with_pooler(g, model.pooler, g.stack(model.encoder.layer, _embed(g, model.embeddings), block))


def distilbert(g: Graph, model: Any) -> dict[str, Expr]:
    def block(layer: Any, x: Expr) -> Expr:
        own, ffn = layer.attention, layer.ffn
        y = g.linear(own.out_lin, encoder_attention(g, own, x, own.q_lin, own.k_lin, own.v_lin))
        x = g.norm(layer.sa_layer_norm, x + y)
        return g.norm(layer.output_layer_norm, x + two_layer_mlp(g, ffn.lin1, ffn.activation, ffn.lin2, x))

    return {"last_hidden_state": g.stack(model.transformer.layer, _embed(g, model.embeddings), block)}


def nomic_bert(g: Graph, model: Any) -> dict[str, Expr]:
    rope = g.rope_table(model.rotary_emb)

    def block(layer: Any, x: Expr) -> Expr:
        own = layer.self_attn
        y = g.linear(own.o_proj, encoder_attention(g, own, x, own.q_proj, own.k_proj, own.v_proj, rope=rope))
        x = g.norm(layer.post_attention_layernorm, x + y)
        return g.norm(layer.post_mlp_layernorm, x + mlp(g, layer.mlp, x))

    layers = model.layers[: model.config.num_hidden_layers]
    return with_pooler(g, model.pooler, g.stack(layers, _embed(g, model.embeddings), block))


def _padding_id(model: Any) -> int:
    return int(model.embeddings.padding_idx)


FAMILIES = [
    Encoder(("BertModel",), bert),
    Encoder(("RobertaModel", "XLMRobertaModel"), bert, padding_id=_padding_id),
    Encoder(("MPNetModel",), mpnet, padding_id=_padding_id),
    Encoder(("DistilBertModel",), distilbert),
    Encoder(("NomicBertModel",), nomic_bert),
]
