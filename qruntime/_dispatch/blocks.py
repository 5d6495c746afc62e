"""The optional op behind `optimize`: a transformer, described in plain data, that a backend runs in one call.

Tensors are the model's own, contiguous unless said otherwise, and in fp32, fp16 or bf16. Their values may change
between calls. Their memory does not move: the core binds again if it has.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

from torch import Tensor

from qruntime._dispatch.tiles import Tiles
from qruntime._quant.format import Format
from qruntime._quant.packed import Packed


@dataclass(frozen=True, eq=False)
class Projection:
    """A linear layer, or a stack of them with a leading axis on every tensor but the two static scales.

    y = round(weight @ round(rotate((x * channel_scale)[permutation])) + bias + up @ down @ x)
    """

    weight: Packed | Tensor
    """`[N, K]`. A float one may be the transposed view of a contiguous tensor."""
    bias: Tensor | None = None
    input_format: Format | None = None
    input_scale: Tensor | None = None
    """One static fp32 scale, here and in `output_scale`."""
    channel_scale: Tensor | None = None
    permutation: Tensor | None = None
    rotation: int = 0
    """The size of the blocks that are rotated, or 0."""
    down: Tensor | None = None
    up: Tensor | None = None
    output_format: Format | None = None
    output_scale: Tensor | None = None

    @property
    def outputs(self) -> int:
        return self.weight.shape[-2]

    @property
    def inputs(self) -> int:
        return self.weight.shape[-1]


@dataclass(frozen=True, eq=False)
class Norm:
    """An RMS norm, or if `centered` a layer norm, over each stretch of `len(weight)` values."""

    weight: Tensor
    epsilon: float
    bias: Tensor | None = None
    """Of the weight's dtype."""
    centered: bool = False
    weight_offset: float = 0.0


@dataclass(frozen=True, eq=False)
class Residual:
    """How a branch joins the stream: `x = after_sum(x + scale * channel_scale * after(branch(before(x))))`."""

    before: Norm | None = None
    after: Norm | None = None
    after_sum: Norm | None = None
    scale: float = 1.0
    channel_scale: Tensor | None = None


@dataclass(frozen=True, eq=False)
class Attention:
    """Queries and keys are normalized, clipped with the values, and then turned by the rotary embedding."""

    residual: Residual
    qkv: Sequence[Projection]
    """Side by side, their outputs are the queries, the keys and the values."""
    output: Projection
    heads: int
    kv_heads: int
    head_size: int
    scale: float
    causal: bool = True
    window: int | None = None
    """How many positions a token sees, its own included."""
    rotary: int | None = None
    """An index into `Step.rotaries`."""
    query_norm: Norm | None = None
    key_norm: Norm | None = None
    clip: float | None = None
    sinks: Tensor | None = None
    """`[heads]`: a further score in each softmax, which has no value."""


@dataclass(frozen=True, eq=False)
class FeedForward:
    """With a router, `up` is one stack and `down` another, and each token takes its `top_k` best experts."""

    residual: Residual
    up: Sequence[Projection]
    down: Projection
    activation: str
    gating: Literal["none", "halves", "pairs"] = "halves"
    """"halves" is `activation(gate) * up`, with the gate first. In "pairs", the two alternate, the gate is at most
    `limit`, up is within `limit` of zero, and one is added to it."""
    limit: float = 0.0
    router: Projection | None = None
    top_k: int = 0
    renormalizes: bool = True
    """Whether the softmax that weighs the chosen experts is over them alone."""


@dataclass(frozen=True, eq=False)
class Transformer:
    width: int
    blocks: Sequence[tuple[Attention, FeedForward]]
    embeddings: Sequence[tuple[Packed | Tensor, float]] = ()
    """Tables `[ids, width]`, each with a factor. Their rows are added up."""
    first_norm: Norm | None = None
    last_norm: Norm | None = None
    head: Projection | None = None
    head_scale: float = 1.0
    head_cap: float | None = None
    """Scaled logits become `cap * tanh(logits / cap)`."""


@dataclass(slots=True)
class Step:
    """New tokens for each sequence of a batch, after `past` earlier ones."""

    batch: int
    tokens: int
    past: int
    kept: int
    """How many of each sequence's last tokens get an output."""
    caches: Sequence[Tiles]
    """One for each block, all of one dtype, with room for the new positions. Without a past they may be the same."""
    x: Tensor | None = None
    """fp32 `[batch, tokens, width]`, added to the embeddings."""
    ids: Sequence[Tensor | None] = ()
    """int64 `[batch, tokens]` for each embedding, or None to leave it out. One outside its table is an IndexError."""
    positions: Tensor | None = None
    """int64 `[batch, tokens]`, for the rotary embeddings. None counts on from `past`."""
    rotaries: Sequence[tuple[Tensor, float]] = ()
    """fp32 frequencies `[pairs]`, and a factor on cosines and sines. Values i and `pairs + i` of a head are a pair."""
    mask: Tensor | None = None
    """bool `[batch, past + tokens]`, False for padding. A token that sees only padding attends to zeros."""
    bias: Tensor | None = None
    """fp32 `[heads, tokens, past + tokens]`, added to every block's scores."""


RunStep = Callable[[Step], Tensor]


class BlocksKernel(ABC):
    """A backend's way to run a whole `Transformer`, whose quantized weights are in that backend's layouts."""

    name: str

    def why_not(self, model: Transformer) -> str | None:
        return None

    @abstractmethod
    def bind(self, model: Transformer) -> RunStep:
        """The function writes the new keys and values, and returns fp32 `[batch, kept, the head's outputs or width]`.

        Attention reads the new keys and values as the cache holds them. Several threads may call it at once.
        """
