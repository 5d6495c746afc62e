"""DeepSeek V3, which Kimi K2 is too, GLM-4.7-Flash and Mistral 4: latent attention, and a shared expert."""

from typing import Any

from qruntime._families.ministral3 import growing_query_scale
from qruntime._lowering.blocks import attend_to, grouped_feed_forward
from qruntime._lowering.family import Decoder
from qruntime._lowering.graph import Expr, Graph
from qruntime._lowering.per_head import linear_per_head
from qruntime._program import KVCache


def latent_attention(g: Graph, layer: Any, x: Expr, rope: Expr, query_scale: Expr | float) -> Expr:
    """In the absorbed form: all heads attend to the one latent, and `kv_b_proj` acts on their queries and results."""
    heads, rank, plain, rotary = layer.num_heads, layer.kv_lora_rank, layer.qk_nope_head_dim, layer.qk_rope_head_dim

    def rotated(x: Expr) -> Expr:
        if layer.config.rope_interleave:
            even, odd = x.split_heads(1, 1)
            x = even.concat(odd, x.width // rotary)
        return g.rope(x, rope, rotary)

    if layer.q_lora_rank is None:
        q = g.linear(layer.q_proj, x)
    else:
        q = g.linear(layer.q_b_proj, g.norm(layer.q_a_layernorm, g.linear(layer.q_a_proj, x)))
    q_plain, q_rotary = q.split_heads(plain, rotary)
    q_latent = linear_per_head(g, layer.kv_b_proj, q_plain, heads, slice(None, plain), transposed=True)
    q = q_latent.concat(rotated(q_rotary), heads) * query_scale

    latent, k_rotary = g.linear(layer.kv_a_proj_with_mqa, x).split(rank, rotary)
    latent = g.norm(layer.kv_a_layernorm, latent)
    cache = KVCache(g.layer, 1, rank + rotary, rank, is_latent=True)
    y = attend_to(g, layer, q, cache, latent.concat(rotated(k_rotary)), latent)
    return g.linear(layer.o_proj, linear_per_head(g, layer.kv_b_proj, y, heads, slice(plain, None)))


def deepseek_v3(g: Graph, model: Any) -> Expr:
    x, rope = g.embed_tokens(model.embed_tokens), g.rope_table(model.rotary_emb)
    scale = growing_query_scale(g, model.config) if model.config.model_type == "mistral4" else 1.0

    def block(layer: Any, x: Expr) -> Expr:
        x = x + latent_attention(g, layer.self_attn, g.norm(layer.input_layernorm, x), rope, scale)
        return x + grouped_feed_forward(g, layer.mlp, g.norm(layer.post_attention_layernorm, x))

    return g.norm(model.norm, g.stack(model.layers, x, block))


_NAMES = ("DeepseekV3", "Glm4MoeLite", "Mistral4")
FAMILIES = [Decoder({f"{name}Model": f"{name}ForCausalLM" for name in _NAMES}, deepseek_v3)]
