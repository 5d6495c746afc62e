"""What a family's file declares."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from qruntime._lowering.graph import Expr, Graph
from qruntime._program import TOKENS


def plain_head(g: Graph, model: Any, x: Expr) -> Expr:
    return g.linear(model.lm_head, x)


@dataclass(frozen=True)
class Decoder:
    """A family of language models."""

    classes: Mapping[str, str | None]
    """The class of each base model, with that of the model that adds only the language head to it."""
    build: Callable[[Graph, Any], Expr]
    """From a base model to its last hidden state."""
    head: Callable[[Graph, Any, Expr], Expr] = plain_head
    logits_dtype: torch.dtype | None = None
    """If it is not the model's."""
    rewrite_call: Callable[[dict[str, Any]], dict[str, Any]] | None = None
    """Turns a call's keywords that have no value for each token into the builder's arguments, which do."""


@dataclass(frozen=True)
class CrossDecoder(Decoder):
    """A family of decoders that also attend to an encoder's output."""

    context: Callable[[Graph, Any], Expr] = field(kw_only=True)
    """Builds the program that caches the keys and values of that output."""


@dataclass(frozen=True)
class Encoder:
    """A family of text encoders."""

    classes: tuple[str, ...]
    build: Callable[[Graph, Any], dict[str, Expr]]
    """From a model to the fields of its output."""
    applies: Callable[[Any], object] = lambda model: True
    """For a class that its config makes either an encoder or a decoder."""
    padding_id: Callable[[Any], int | None] = lambda model: None
    """If positions count from after this id, and skip its tokens, as RoBERTa's do."""
    computes_padding: Callable[[Any], object] = lambda model: False
    """Whether the models that it serves read its outputs at padding."""


class BlockCall(NamedTuple):
    """A block's arguments as its builder names them. Each is `[batch or 1, rows, width]`, unless there are `counts`."""

    streams: tuple[Tensor, ...]
    inputs: dict[str, Tensor | None]
    counts: dict[str, tuple[int, ...]] | None = None
    """For sequences that lie end to end: how many rows of each kind they have."""
    mask: Any = None
    """One that transformers has made. It becomes the input `key_mask`."""


Noise: TypeAlias = Callable[..., Tensor]
"""From a shape to a batch of two equal samples of it, with the model's dtype and device."""


@dataclass(frozen=True)
class Blocks:
    """A family whose blocks are a program, while the model's own code embeds the inputs and shapes the outputs."""

    classes: tuple[str, ...]
    stacks: Mapping[str, Callable[..., Expr | tuple[Expr, ...]]]
    """By the path to each list of blocks, the builder that takes the streams through one: `(g, layer, *streams)`."""
    read: Callable[..., BlockCall]
    """It is called as a block would be."""
    probe: Callable[[Any, Noise], dict[str, Any]]
    """The arguments of a small call of the model, for the self-check: a batch of two equal samples."""
    streams: tuple[str, ...] = (TOKENS,)
    """The kinds of rows of what a block takes and returns, in the order of its results."""
    width: Callable[[Any], int] = lambda config: config.hidden_size
    looks_between: Callable[[dict[str, Any]], object] = lambda options: False
    """Whether, in a call with these arguments, the model's own code reads or changes a stream between two blocks."""


Family: TypeAlias = Decoder | Encoder | Blocks


def two_layer_mlp(g: Graph, first: Any, activation: Any, second: Any, x: Expr) -> Expr:
    return g.linear(second, g.activation(activation, g.linear(first, x)))
