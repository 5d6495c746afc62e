"""Ministral 3, whose queries grow with their position."""

from typing import Any

from qruntime._lowering.blocks import attend_with_rope, mlp, qkv
from qruntime._lowering.family import Decoder
from qruntime._lowering.graph import Expr, Graph


def growing_query_scale(g: Graph, config: Any) -> Expr:
    beta, length = (config.rope_parameters[key] for key in ("llama_4_scaling_beta", "original_max_position_embeddings"))
    return g.host_input(lambda inputs: 1 + beta * (inputs["positions"] / length).floor().log1p(), 1)


def ministral3(g: Graph, model: Any) -> Expr:
    x, rope = g.embed_tokens(model.embed_tokens), g.rope_table(model.rotary_emb)
    scale = growing_query_scale(g, model.config)

    def block(layer: Any, x: Expr) -> Expr:
        q, k, v = qkv(g, layer.self_attn, g.norm(layer.input_layernorm, x))
        x = x + g.linear(layer.self_attn.o_proj, attend_with_rope(g, layer.self_attn, q * scale, k, v, rope))
        return x + mlp(g, layer.mlp, g.norm(layer.post_attention_layernorm, x))

    return g.norm(model.norm, g.stack(model.layers, x, block))


FAMILIES = [Decoder({"Ministral3Model": "Ministral3ForCausalLM"}, ministral3)]
