"""Llama, and the families whose layers show how they differ from it."""

from collections.abc import Callable
from typing import Any

from qruntime._lowering.blocks import feed_forward, self_attention
from qruntime._lowering.family import Decoder
from qruntime._lowering.graph import Expr, Graph


def llama(g: Graph, model: Any, mlp: Callable[[Graph, Any, Expr], Expr] = feed_forward) -> Expr:
    x, rope = g.embed_tokens(model.embed_tokens), g.rope_table(model.rotary_emb)

    def block(layer: Any, x: Expr) -> Expr:
        x = x + self_attention(g, layer.self_attn, g.norm(layer.input_layernorm, x), rope)
        return x + mlp(g, layer.mlp, g.norm(layer.post_attention_layernorm, x))

    return g.norm(model.norm, g.stack(model.layers, x, block))


_NAMES = ("Llama", "Mistral", "Mixtral", "Qwen2", "Qwen2Moe", "Qwen3", "Qwen3Moe", "Phi3", "GptOss")
FAMILIES = [
    Decoder({f"{name}Model": f"{name}ForCausalLM" for name in _NAMES}, llama),
    Decoder(dict.fromkeys(("Qwen2VLTextModel", "Qwen2_5_VLTextModel")), llama),
]
