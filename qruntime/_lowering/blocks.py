"""The blocks that most families share: attention, the MLP and the mixture of experts."""

from typing import Any

import torch

from qruntime._lowering.graph import Expr, Graph
from qruntime._model.hf_libraries import has_usual_gate
from qruntime._model.offload import stays_on_host
from qruntime._program import AttentionOp, KVCache, LinearOp, MoeOp, RouteOp

_QUICK_GELU_FACTOR = 1.702


def window_of(config: Any, layer: int) -> int | None:
    """By the rule of transformers' own cache."""
    types = getattr(config, "layer_types", None)
    return getattr(config, "sliding_window", None) if not types or "sliding" in types[layer] else None


def rope_tables(g: Graph, model: Any) -> dict[int, Expr]:
    """By layer, from a rotary embedding that has a table for each type of layer with RoPE."""
    rotary, types = model.rotary_emb, model.config.layer_types
    tables = {kind: g.rope_table(rotary, kind) for kind in dict.fromkeys(types) if kind in rotary.rope_type}
    return {layer: tables[kind] for layer, kind in enumerate(types) if kind in tables}


def attend(
    g: Graph, layer: Any, q: Expr, k: Expr, v: Expr, head_dim: int, window: int | None = None, **options: Any
) -> Expr:
    """Causal attention over this layer's KV cache."""
    kv_heads = k.width // head_dim
    return attend_to(g, layer, q, KVCache(g.layer, kv_heads, head_dim, v.width // kv_heads, window), k, v, **options)


def attend_to(
    g: Graph, layer: Any, q: Expr, cache: KVCache, k: Expr | None = None, v: Expr | None = None, **options: Any
) -> Expr:
    """Without k and v, it reads what an earlier layer has cached."""
    if not getattr(g.at(layer), "is_causal", True):
        raise g.weights.refuse(layer, "is not causal")
    ahead = g.input("ahead_sliding" if cache.window else "ahead_full", dtype=torch.int64)
    sinks, heads = g.weights.floats(getattr(layer, "sinks", None)), q.width // cache.key_dim
    return g.op(
        AttentionOp, q, k, v, heads, cache.heads, layer.scaling, cache, True, cache.window, sinks, ahead, **options
    )


def qkv(g: Graph, layer: Any, x: Expr) -> list[Expr]:
    """After their norms, if the layer has any."""
    if hasattr(layer, "qkv_proj"):
        fused, keys = g.linear(layer.qkv_proj, x), layer.config.num_key_value_heads * layer.head_dim
        q, k, v = fused.split(fused.width - 2 * keys, keys, keys)
    else:
        q, k, v = (g.linear(own, x) for own in (layer.q_proj, layer.k_proj, layer.v_proj))
    return [g.norm(layer.q_norm, q), g.norm(layer.k_norm, k), v] if hasattr(layer, "q_norm") else [q, k, v]


def attend_with_rope(g: Graph, layer: Any, q: Expr, k: Expr, v: Expr, rope: Expr | None, **options: Any) -> Expr:
    q, k = (g.rope(x, rope, layer.head_dim) for x in (q, k))
    return attend(g, layer, q, k, v, layer.head_dim, window_of(layer.config, g.layer), **options)


def self_attention(g: Graph, layer: Any, x: Expr, rope: Expr | None) -> Expr:
    q, k, v = qkv(g, layer, x)
    return g.linear(layer.o_proj, attend_with_rope(g, layer, q, k, v, rope))


def mlp(g: Graph, layer: Any, x: Expr) -> Expr:
    """A GLU between two linear layers."""
    if hasattr(layer, "gate_up_proj"):
        gate, up = g.linear(layer.gate_up_proj, x).chunk(2)
    else:
        gate, up = g.linear(layer.gate_proj, x), g.linear(layer.up_proj, x)
    activation = layer.act_fn if hasattr(layer, "act_fn") else layer.activation_fn
    return g.linear(layer.down_proj, g.activation(activation, gate, up))


def router_logits(g: Graph, router: Any, x: Expr) -> Expr:
    return g.op(LinearOp, x, g.weights.projection(g.at(router), "weight", getattr(router, "bias", None)))


def softmax_route(g: Graph, router: Any, x: Expr) -> list[Expr]:
    """Each token's experts and their weights."""
    renormalizes = bool(getattr(router, "norm_topk_prob", True))
    return g.ops(RouteOp, router_logits(g, router, x), router.top_k, renormalizes=renormalizes)


def grouped_route(g: Graph, router: Any, x: Expr) -> list[Expr]:
    """DeepSeek V3's router: sigmoid scores, chosen with a bias from within the best groups. Mistral 4's has a
    softmax and no bias."""
    options = dict(renormalizes=bool(router.norm_topk_prob), epsilon=1e-20, scale=router.routed_scaling_factor)
    options |= dict(groups=router.num_group, top_groups=router.topk_group)
    bias = g.weights.floats(getattr(router, "e_score_correction_bias", None))
    score = "softmax" if bias is None else "sigmoid"
    return g.ops(RouteOp, router_logits(g, router, x), router.top_k, score, bias=bias, **options)


def experts(g: Graph, layer: Any, x: Expr, ids: Expr, weights: Expr) -> Expr:
    """From a layer with transformers' experts interface."""
    if getattr(g.at(layer), "has_post_expert_norm", False):
        raise g.weights.refuse(layer, "has a norm after each expert, which is not supported")
    on_host = stays_on_host(layer)
    up, down = (
        (g.weights.on_host() if on_host else g.weights).projection(
            layer, name, getattr(layer, f"{name}_bias", None), layer.is_transposed
        )
        for name in ("gate_up_proj" if layer.has_gate else "up_proj", "down_proj")
    )
    if not layer.has_gate or has_usual_gate(layer):
        gating = "halves" if layer.has_gate else "none"
        return g.op(MoeOp, x, ids, weights, up, down, g.function(layer.act_fn), gating, on_host=on_host)
    if getattr(layer, "alpha", None) == _QUICK_GELU_FACTOR:
        return g.op(MoeOp, x, ids, weights, up, down, "quick_gelu", "pairs", layer.limit, on_host)
    raise g.weights.refuse(layer, "has a gate that is not supported")


def feed_forward(g: Graph, layer: Any, x: Expr) -> Expr:
    """An MLP, or experts behind a softmax router, perhaps beside a gated shared expert."""
    if not hasattr(layer, "experts"):
        return mlp(g, layer, x)
    y = experts(g, layer.experts, x, *softmax_route(g, layer.router if hasattr(layer, "router") else layer.gate, x))
    if not hasattr(layer, "shared_expert"):
        return y
    return y + mlp(g, layer.shared_expert, x) * g.activation("sigmoid", g.linear(layer.shared_expert_gate, x))


def grouped_feed_forward(g: Graph, layer: Any, x: Expr) -> Expr:
    """An MLP, or experts behind DeepSeek V3's router, beside a shared expert."""
    if not hasattr(layer, "experts"):
        return mlp(g, layer, x)
    y = experts(g, layer.experts, x, *grouped_route(g, layer.gate, x))
    return y + mlp(g, layer.shared_experts, x) if layer.shared_experts.intermediate_size else y
