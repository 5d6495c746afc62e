"""ModernBERT: norms first, a GLU, and a two-sided window in most layers."""

from typing import Any

from qruntime._lowering.encoders import attend_within, two_sided_window
from qruntime._lowering.family import Encoder
from qruntime._lowering.graph import Expr, Graph


def modernbert(g: Graph, model: Any) -> dict[str, Expr]:
    x = g.norm(model.embeddings.norm, g.embed_tokens(model.embeddings.tok_embeddings))
    ropes = {kind: g.rope_table(model.rotary_emb, kind) for kind in dict.fromkeys(model.config.layer_types)}

    def block(layer: Any, x: Expr) -> Expr:
        own, kind = layer.attn, layer.attention_type
        q, k, v = g.linear(own.Wqkv, g.norm(layer.attn_norm, x)).chunk(3)
        q, k = (g.rope(each, ropes[kind], own.head_dim) for each in (q, k))
        x = x + g.linear(own.Wo, attend_within(g, q, k, v, own.head_dim, window=two_sided_window(model.config, kind)))
        gate, up = g.linear(layer.mlp.Wi, g.norm(layer.mlp_norm, x)).chunk(2)
        return x + g.linear(layer.mlp.Wo, g.activation(layer.mlp.act, gate, up))

    return {"last_hidden_state": g.norm(model.final_norm, g.stack(model.layers, x, block))}


FAMILIES = [Encoder(("ModernBertModel",), modernbert)]
