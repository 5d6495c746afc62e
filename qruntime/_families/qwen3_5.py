"""Qwen3.5, dense and with experts: Gated DeltaNet in most layers, and gated attention in the rest."""

from collections.abc import Callable
from typing import Any

from qruntime._lowering.blocks import attend_with_rope, feed_forward
from qruntime._lowering.family import Decoder
from qruntime._lowering.graph import Expr, Graph
from qruntime._lowering.recurrent import gated_delta_net


def gated_attention(g: Graph, layer: Any, x: Expr, rope: Expr, **options: Any) -> Expr:
    q, gate = g.linear(layer.q_proj, x).split_heads(layer.head_dim, layer.head_dim)
    q, k = g.norm(layer.q_norm, q), g.norm(layer.k_norm, g.linear(layer.k_proj, x))
    y = attend_with_rope(g, layer, q, k, g.linear(layer.v_proj, x), rope, **options)
    return g.linear(layer.o_proj, g.activation("sigmoid", gate, y))


def qwen3_5(g: Graph, model: Any, delta_net: Callable[[Graph, Any, Expr], Expr] = gated_delta_net) -> Expr:
    g.norm_offset = 1.0
    x, rope = g.embed_tokens(model.embed_tokens), g.rope_table(model.rotary_emb)

    def block(layer: Any, x: Expr) -> Expr:
        y = g.norm(layer.input_layernorm, x)
        if layer.block_type == "linear_attention":
            x = x + delta_net(g, layer.linear_attn, y)
        else:
            x = x + gated_attention(g, layer.self_attn, y, rope)
        return x + feed_forward(g, layer.mlp, g.norm(layer.post_attention_layernorm, x))

    return g.norm(model.norm, g.stack(model.layers, x, block))


FAMILIES = [Decoder({f"{name}TextModel": f"{name}ForCausalLM" for name in ("Qwen3_5", "Qwen3_5Moe")}, qwen3_5)]
