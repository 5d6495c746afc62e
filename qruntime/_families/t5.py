"""T5, mT5 and UMT5: a learned bias for each distance. One class is the encoder or the decoder, as its config says."""

from typing import Any

from qruntime._lowering.cross_attention import attend_across, cache_context
from qruntime._lowering.encoders import attend_within, relative_bias
from qruntime._lowering.family import CrossDecoder, Encoder, two_layer_mlp
from qruntime._lowering.graph import Expr, Graph
from qruntime._model.hf_libraries import t5_buckets
from qruntime._program import AttentionOp, KVCache

_CLASSES = ("T5Stack", "MT5Stack", "UMT5Stack")


def _feed_forward(g: Graph, layer: Any, x: Expr) -> Expr:
    mlp, y = layer.DenseReluDense, g.norm(layer.layer_norm, x)
    if hasattr(mlp, "wi"):
        return x + two_layer_mlp(g, mlp.wi, mlp.act, mlp.wo, y)
    return x + g.linear(mlp.wo, g.activation(mlp.act, g.linear(mlp.wi_0, y), g.linear(mlp.wi_1, y)))


def _self_attention(g: Graph, model: Any, layer: Any, x: Expr) -> Expr:
    own, y = layer.SelfAttention, g.norm(layer.layer_norm, x)
    q, k, v = (g.linear(each, y) for each in (own.q, own.k, own.v))
    # Each layer of UMT5 has its own table, and the others share their first layer's.
    first = own if type(model).__name__ == "UMT5Stack" else model.block[0].layer[0].SelfAttention
    bias = relative_bias(g, first.relative_attention_bias, t5_buckets(first), first.relative_attention_max_distance + 1)
    heads, size = own.n_heads, own.key_value_proj_dim
    if model.is_decoder:
        y = g.op(AttentionOp, q, k, v, heads, heads, own.scaling, KVCache(g.layer, heads, size, size), **bias)
    else:
        y = attend_within(g, q, k, v, size, own.scaling, **bias)
    return x + g.linear(own.o, y)


def _cross_attention(g: Graph, layer: Any, x: Expr) -> Expr:
    own = layer.EncDecAttention
    q = g.linear(own.q, g.norm(layer.layer_norm, x))
    return x + g.linear(own.o, attend_across(g, q, own.key_value_proj_dim, own.scaling))


def stack(g: Graph, model: Any) -> Expr:
    def block(layer: Any, x: Expr) -> Expr:
        x = _self_attention(g, model, layer.layer[0], x)
        x = _cross_attention(g, layer.layer[1], x) if model.is_decoder else x
        return _feed_forward(g, layer.layer[-1], x)

    return g.norm(model.final_layer_norm, g.stack(model.block, g.embed_tokens(model.embed_tokens), block))


def context(g: Graph, model: Any) -> Expr:
    def key_and_value(layer: Any) -> tuple[Any, Any]:
        return layer.layer[1].EncDecAttention.k, layer.layer[1].EncDecAttention.v

    return cache_context(g, model.block, model.config.d_model, model.config.d_kv, key_and_value)


FAMILIES = [
    Encoder(
        _CLASSES,
        lambda g, model: {"last_hidden_state": stack(g, model)},
        applies=lambda model: not model.is_decoder,
        # With no decoder it is the text encoder of diffusion models, of which Chroma and DeepFloyd IF read the padding.
        computes_padding=lambda model: not model.config.is_encoder_decoder,
    ),
    CrossDecoder(dict.fromkeys(_CLASSES), stack, context=context),
]
