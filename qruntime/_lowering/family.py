"""What a family's file declares."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import torch

from qruntime._lowering.graph import Expr, Graph
from qruntime._program import AttentionOp


def plain_head(g: Graph, model: Any, x: Expr) -> Expr:
    return g.linear(model.lm_head, x)


@dataclass(frozen=True)
class Decoder:
    """A family of language models."""

    classes: dict[str, str | None]
    """The class of each base model, with that of the model that adds only the language head to it."""
    build: Callable[[Graph, Any], Expr]
    """From a base model to its last hidden state."""
    head: Callable[[Graph, Any, Expr], Expr] = plain_head


@dataclass(frozen=True)
class Encoder:
    """A family whose blocks are a program. The model's own code still embeds the inputs and pools the outputs."""

    classes: tuple[str, ...]
    inputs: Literal["text", "image", "speech"]
    layers: str
    """The path from the model to its list of blocks."""
    block: Callable[[Graph, Any, Expr], Expr]


def encoder_attention(g: Graph, layer: Any, x: Expr, *qkv: Any, causal: bool = False, bias: Expr | None = None) -> Expr:
    """Attention with no cache, from the linear layers `qkv`."""
    q, k, v = (g.linear(own, x) for own in qkv)
    size = getattr(g.at(layer), "head_dim", None) or layer.attention_head_size
    scale, mask = getattr(layer, "scaling", getattr(layer, "scale", size**-0.5)), g.input("key_mask", dtype=torch.bool)
    return g.op(AttentionOp, q, k, v, q.width // size, k.width // size, scale, causal=causal, key_mask=mask, bias=bias)


def two_layer_mlp(g: Graph, first: Any, activation: Any, second: Any, x: Expr) -> Expr:
    return g.linear(second, g.activation(activation, g.linear(first, x)))
