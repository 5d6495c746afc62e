"""EmbeddingGemma: Gemma 3 with attention that looks both ways."""

from typing import Any

from qruntime._lowering.blocks import mlp, qkv
from qruntime._lowering.encoders import attend_within, two_sided_window
from qruntime._lowering.family import Encoder
from qruntime._lowering.graph import Expr, Graph


def embedding_gemma(g: Graph, model: Any) -> dict[str, Expr]:
    g.norm_offset, config = 1.0, model.config
    x = g.embed_tokens(model.embed_tokens)
    ropes = {kind: g.rope_table(model.rotary_emb, kind) for kind in dict.fromkeys(config.layer_types)}

    def block(layer: Any, x: Expr) -> Expr:
        own, kind = layer.self_attn, config.layer_types[g.layer]
        q, k, v = qkv(g, own, g.norm(layer.input_layernorm, x))
        q, k = (g.rope(each, ropes[kind], own.head_dim) for each in (q, k))
        y = attend_within(g, q, k, v, own.head_dim, own.scaling, window=two_sided_window(config, kind))
        x = x + g.norm(layer.post_attention_layernorm, g.linear(own.o_proj, y))
        y = mlp(g, layer.mlp, g.norm(layer.pre_feedforward_layernorm, x))
        return x + g.norm(layer.post_feedforward_layernorm, y)

    return {"last_hidden_state": g.norm(model.norm, g.stack(model.layers[: config.num_hidden_layers], x, block))}


FAMILIES = [Encoder(("Gemma3TextModel",), embedding_gemma, lambda model: model.config.use_bidirectional_attention)]
