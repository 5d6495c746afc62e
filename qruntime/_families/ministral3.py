"""Ministral 3, whose queries grow with their position."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from qruntime._lowering.blocks import attend_with_rope, mlp, qkv
from qruntime._lowering.family import Decoder
from qruntime._lowering.graph import Expr, Graph


def ministral3(g: Graph, model: Any) -> Expr:
    settings = model.config.rope_parameters
    beta, length = settings["llama_4_scaling_beta"], settings["original_max_position_embeddings"]

    def query_scale(inputs: Mapping[str, Tensor]) -> Tensor:
        return 1 + beta * (inputs["positions"] / length).floor().log1p()

    x, rope, scale = g.embed_tokens(model.embed_tokens), g.rope_table(model.rotary_emb), g.host_input(query_scale, 1)

    def block(layer: Any, x: Expr) -> Expr:
        q, k, v = qkv(g, layer.self_attn, g.norm(layer.input_layernorm, x))
        x = x + g.linear(layer.self_attn.o_proj, attend_with_rope(g, layer.self_attn, q * scale, k, v, rope))
        return x + mlp(g, layer.mlp, g.norm(layer.post_attention_layernorm, x))

    return g.norm(model.norm, g.stack(model.layers, x, block))


FAMILIES = [Decoder({"Ministral3Model": "Ministral3ForCausalLM"}, ministral3)]
