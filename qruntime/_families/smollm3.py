"""SmolLM3: Llama without RoPE in some layers."""

from typing import Any

from qruntime._lowering.blocks import mlp, self_attention
from qruntime._lowering.family import Decoder
from qruntime._lowering.graph import Expr, Graph


def smollm3(g: Graph, model: Any) -> Expr:
    x, rope = g.embed_tokens(model.embed_tokens), g.rope_table(model.rotary_emb)

    def block(layer: Any, x: Expr) -> Expr:
        own_rope = rope if layer.self_attn.use_rope else None
        x = x + self_attention(g, layer.self_attn, g.norm(layer.input_layernorm, x), own_rope)
        return x + mlp(g, layer.mlp, g.norm(layer.post_attention_layernorm, x))

    return g.norm(model.norm, g.stack(model.layers, x, block))


FAMILIES = [Decoder({"SmolLM3Model": "SmolLM3ForCausalLM"}, smollm3)]
