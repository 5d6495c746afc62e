"""What the builders of encoders share."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from qruntime._lowering.graph import Expr, Graph
from qruntime._program import SEQUENCES, AttentionOp, GatherRowsOp


def attend_within(
    g: Graph, q: Expr, k: Expr, v: Expr, head_dim: int, scale: float | None = None, **options: Any
) -> Expr:
    """Attention with no cache. Unless `options` say otherwise, a query sees every key that the call's mask shows."""
    options = {"causal": False} | options
    if "key_mask" not in options:
        options["key_mask"] = g.input("key_mask", dtype=torch.bool, rows=k.value.rows)
    scale = head_dim**-0.5 if scale is None else scale
    return g.op(AttentionOp, q, k, v, q.width // head_dim, k.width // head_dim, scale, **options)


def encoder_attention(g: Graph, layer: Any, x: Expr, *qkv: Any, rope: Expr | None = None, **options: Any) -> Expr:
    """From the linear layers `qkv`."""
    q, k, v = (g.linear(own, x) for own in qkv)
    size = getattr(g.at(layer), "head_dim", None) or layer.attention_head_size
    scale = getattr(layer, "scaling", getattr(layer, "scale", None))
    return attend_within(g, g.rope(q, rope, size), g.rope(k, rope, size), v, size, scale, **options)


def two_sided_window(config: Any, layer_type: str) -> int | None:
    """transformers' mask for such a layer lets a token see `sliding_window` others on each side."""
    return config.sliding_window + 1 if layer_type == "sliding_attention" else None


def relative_bias(g: Graph, table: Any, bucket_of: Callable[[Tensor], Tensor], reach: int) -> dict[str, Any]:
    """Attention's options for an embedding of buckets of distances. Beyond `reach`, the buckets must not change."""
    buckets = bucket_of(torch.arange(-reach, reach + 1, device="cpu"))
    return {"bias": g.weights.dequantized(table.weight, *table.weight.shape), "buckets": tuple(buckets.tolist())}


def token_types(g: Graph, embeddings: Any) -> Expr:
    return g.embedding(embeddings.token_type_embeddings, g.input("token_type_ids", dtype=torch.int64))


def require_usual_defaults(g: Graph, embeddings: Any) -> None:
    """The model takes positions and token types from these buffers, and the calls count up from 0 and take zeros."""
    for name, step in (("position_ids", 1), ("token_type_ids", 0)):
        if (buffer := getattr(embeddings, name, None)) is not None:
            if buffer.is_meta or (buffer != step * torch.arange(buffer.shape[-1], device=buffer.device)).any():
                raise g.weights.refuse(embeddings, f"has its own default {name}")
            g.weights.copied.append(buffer)


def with_pooler(g: Graph, pooler: Any, x: Expr) -> dict[str, Expr]:
    """The outputs of a model that may pool its first token, as BERT does."""
    if pooler is None:
        return {"last_hidden_state": x}
    if isinstance(pooler, torch.nn.Identity):
        return {"last_hidden_state": x, "pooler_output": x}
    pooled = g.activation(pooler.activation, g.linear(pooler.dense, g.op(GatherRowsOp, x, SEQUENCES)))
    return {"last_hidden_state": x, "pooler_output": pooled}
