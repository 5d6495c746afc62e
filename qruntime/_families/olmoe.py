"""OLMoE, which may clip its queries, keys and values."""

from typing import Any

from qruntime._lowering.blocks import attend_with_rope, feed_forward, qkv
from qruntime._lowering.family import Decoder
from qruntime._lowering.graph import Expr, Graph
from qruntime._program import ClampOp


def olmoe(g: Graph, model: Any) -> Expr:
    x, rope, clip = g.embed_tokens(model.embed_tokens), g.rope_table(model.rotary_emb), model.config.clip_qkv

    def block(layer: Any, x: Expr) -> Expr:
        parts = qkv(g, layer.self_attn, g.norm(layer.input_layernorm, x))
        q, k, v = (part if clip is None else g.op(ClampOp, part, -clip, clip) for part in parts)
        x = x + g.linear(layer.self_attn.o_proj, attend_with_rope(g, layer.self_attn, q, k, v, rope))
        return x + feed_forward(g, layer.mlp, g.norm(layer.post_attention_layernorm, x))

    return g.norm(model.norm, g.stack(model.layers, x, block))


FAMILIES = [Decoder({"OlmoeModel": "OlmoeForCausalLM"}, olmoe)]
