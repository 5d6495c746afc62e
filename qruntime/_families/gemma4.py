"""Gemma 4: embeddings for each layer, layers that share an earlier KV cache, and experts beside the MLP."""

from typing import Any

from qruntime._families.gemma3 import capped_head
from qruntime._lowering.blocks import attend_to, experts, mlp, rope_tables
from qruntime._lowering.family import Decoder
from qruntime._lowering.graph import Expr, Graph
from qruntime._program import KVCache, RouteOp


def attention(g: Graph, layer: Any, x: Expr, rope: Expr, shared: dict[str, KVCache]) -> Expr:
    size = layer.head_dim
    q = g.linear(layer.q_proj, x)
    if layer.is_kv_shared_layer:
        q = g.rope(g.norm(layer.q_norm, q), rope, size)
        return g.linear(layer.o_proj, attend_to(g, layer, q, shared[layer.layer_type]))
    k = g.linear(layer.k_proj, x)
    v = g.norm(layer.v_norm, k if layer.v_proj is None else g.linear(layer.v_proj, x), size)
    q, k = g.rope(g.norm(layer.q_norm, q), rope, size), g.rope(g.norm(layer.k_norm, k), rope, size)
    cache = KVCache(g.layer, k.width // size, size, size, layer.sliding_window)
    if layer.store_full_length_kv:
        shared[layer.layer_type] = cache
    return g.linear(layer.o_proj, attend_to(g, layer, q, cache, k, v))


def feed_forward(g: Graph, layer: Any, x: Expr) -> Expr:
    dense_input = g.norm(layer.pre_feedforward_layernorm, x)
    if not hasattr(layer, "experts"):
        return mlp(g, layer.mlp, dense_input)
    router = layer.router
    logits = g.linear(router.proj, g.norm(router.norm, x) * router.scale) * router.scalar_root_size
    route = g.ops(RouteOp, logits, router.config.top_k_experts, expert_scales=g.weights.floats(router.per_expert_scale))
    sparse = experts(g, layer.experts, g.norm(layer.pre_feedforward_layernorm_2, x), *route)
    dense = mlp(g, layer.mlp, dense_input)
    return g.norm(layer.post_feedforward_layernorm_1, dense) + g.norm(layer.post_feedforward_layernorm_2, sparse)


def per_layer_inputs(g: Graph, model: Any, x: Expr) -> list[Expr]:
    looked_up = g.argument("per_layer_inputs", g.embedding(model.embed_tokens_per_layer, g.ids()))
    projected = g.linear(model.per_layer_model_projection, x) * model.per_layer_model_projection_scale
    mixed = (g.norm(model.per_layer_projection_norm, projected) + looked_up) * model.per_layer_input_scale
    return mixed.chunk(len(model.layers))


def gemma4(g: Graph, model: Any) -> Expr:
    x, ropes, shared = g.embed_tokens(model.embed_tokens), rope_tables(g, model), dict[str, KVCache]()
    extras = per_layer_inputs(g, model, x) if hasattr(model, "embed_tokens_per_layer") else []

    def block(layer: Any, x: Expr) -> Expr:
        y = attention(g, layer.self_attn, g.norm(layer.input_layernorm, x), ropes[g.layer], shared)
        x = x + g.norm(layer.post_attention_layernorm, y)
        x = x + g.norm(layer.post_feedforward_layernorm, feed_forward(g, layer, x))
        if extras:
            y = g.activation(layer.act_fn, g.linear(layer.per_layer_input_gate, x), extras[g.layer])
            x = x + g.norm(layer.post_per_layer_input_norm, g.linear(layer.per_layer_projection, y))
        return x * layer.layer_scalar

    return g.norm(model.norm, g.stack(model.layers, x, block))


_CLASSES = {f"{name}TextModel": f"{name}ForCausalLM" for name in ("Gemma4", "Gemma4Unified")}
FAMILIES = [Decoder(_CLASSES, gemma4, capped_head)]
