"""Cross-attention. One program caches the keys and values of an encoder's output, and the decoder's reads them."""

from collections.abc import Callable, Sequence
from typing import Any

from qruntime._lowering.graph import Expr, Graph
from qruntime._program import AttentionOp, KVCache

ENCODER_STATES = "encoder_hidden_states"


def cache_context(
    g: Graph, layers: Sequence[Any], width: int, head_dim: int, key_and_value: Callable[[Any], Any]
) -> Expr:
    """The first program. `key_and_value` gives a layer's two linear layers. No call keeps any rows of the result."""

    def block(layer: Any, states: Expr) -> Expr:
        x = states.copy()
        k, v = (g.linear(own, x) for own in key_and_value(layer))
        heads = k.width // head_dim
        g.op(AttentionOp, k, k, v, heads, heads, 1.0, KVCache(g.layer, heads, head_dim, head_dim))
        return states

    return g.stack(layers, g.input(ENCODER_STATES, width), block)


def attend_across(g: Graph, q: Expr, head_dim: int, scale: float) -> Expr:
    heads = q.width // head_dim
    cache = KVCache(g.layer, heads, head_dim, head_dim)
    return g.op(AttentionOp, q, None, None, heads, heads, scale, cache, causal=False, cross=True)
