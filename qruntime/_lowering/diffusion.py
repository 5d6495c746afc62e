"""What the builders of diffusion transformers share: modulation, joint attention, and RoPE on neighbouring pairs."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from qruntime._lowering.encoders import attend_within
from qruntime._lowering.family import two_layer_mlp
from qruntime._lowering.graph import Expr, Graph
from qruntime._lowering.weights import Unsupported
from qruntime._model.hf_libraries import has_processor
from qruntime._program import TOKENS, ConcatRowsOp, GatherRowsOp

TEXT = "text"
"""The rows of a prompt. Those of the image or the video are `TOKENS`."""
JOINT = "joint"
"""The rows of the prompt, and then those of the image."""
CONDITIONS = "conditions"
"""The rows of the time step's embedding: one for each sequence, unless its tokens have different time steps."""


class Modulation(NamedTuple):
    """What the time step does to one branch of a block."""

    shift: Expr
    factor: Expr
    """One more than the model's `scale`."""
    gate: Expr
    choice: Expr | None = None
    """Which of its sequence's rows each token takes, if not the one at its own place or the last."""

    def before(self, normed: Expr) -> Expr:
        return normed * self._beside(normed, self.factor) + self._beside(normed, self.shift)

    def after(self, x: Expr, branch: Expr) -> Expr:
        return x + branch * self._beside(branch, self.gate)

    def _beside(self, x: Expr, values: Expr) -> Expr:
        return x.graph.op(GatherRowsOp, values, x.value.rows, self.choice)


def modulations(g: Graph, values: Expr, width: int, index: Expr | None = None) -> list[Modulation]:
    """From a shift, a scale and a gate for each branch, side by side."""
    ones = torch.tensor([0.0, 1.0, 0.0], dtype=torch.float32, device=g.weights.device).repeat_interleave(width)
    branches = values.width // len(ones)
    parts = (part.chunk(3) for part in values.plus(ones.repeat(branches)).chunk(branches))
    return [Modulation(shift, factor, gate, index) for shift, factor, gate in parts]


def stream_width(config: Any) -> int:
    return int(config.num_attention_heads * config.attention_head_dim)


def feed_forward(g: Graph, layer: Any, x: Expr) -> Expr:
    """diffusers' `FeedForward` with a GELU."""
    first, _, second, *_ = layer.net
    if type(first).__name__ != "GELU":
        raise g.weights.refuse(first, f"is a {type(first).__name__}, which is not supported")
    return two_layer_mlp(g, first.proj, "gelu_tanh" if first.approximate == "tanh" else "gelu", second, x)


def require_processor(g: Graph, layer: Any, name: str) -> None:
    if not has_processor(layer, name):
        raise g.weights.refuse(layer, f"has another attention processor than diffusers' own {name}")


def projections(g: Graph, layer: Any, x: Expr, names: Sequence[str], fused: str | None = None) -> list[Expr]:
    """From an attention layer's linear layers of these names, or the one that `fuse_qkv_projections` made of them."""
    if fused and layer.fused_projections:
        return g.linear(getattr(layer, fused), x).chunk(len(names))
    return [g.linear(getattr(layer, name), x) for name in names]


def attend_with_pairs(g: Graph, q: Expr, k: Expr, v: Expr, head_dim: int) -> Expr:
    """RoPE turns neighbours here. Moving them half a head apart in both q and k changes no score."""
    order = torch.arange(q.width, device="cpu").view(-1, head_dim // 2, 2).mT.flatten().tolist()
    table = g.input("rope", head_dim, rows=q.value.rows)
    q, k = (g.rope(each.take(order), table, head_dim) for each in (q, k))
    return attend_within(g, q, k, v, head_dim)


def joined(g: Graph, text: Expr, image: Expr) -> Expr:
    return g.op(ConcatRowsOp, text, image, JOINT)


def part_of(g: Graph, joint: Expr, rows: str) -> Expr:
    return g.op(GatherRowsOp, joint, rows, from_end=rows == TOKENS)


class BlockHalf(NamedTuple):
    """One half of a double-stream block."""

    x: Expr
    modulations: list[Modulation]
    norms: tuple[Any, Any]
    mlp: Any


def double_stream(g: Graph, layer: Any, text: BlockHalf, image: BlockHalf, may_be_fused: bool) -> tuple[Expr, Expr]:
    """Each stream has its own weights, and they meet only in the attention `layer`."""
    own_layers = (
        (text, ("add_q_proj", "add_k_proj", "add_v_proj"), "to_added_qkv", layer.norm_added_q, layer.norm_added_k),
        (image, ("to_q", "to_k", "to_v"), "to_qkv", layer.norm_q, layer.norm_k),
    )
    halves = []
    for stream, names, fused, q_norm, k_norm in own_layers:
        x = stream.modulations[0].before(g.norm(stream.norms[0], stream.x))
        q, k, v = projections(g, layer, x, names, fused if may_be_fused else None)
        halves.append((g.norm(q_norm, q), g.norm(k_norm, k), v))
    q, k, v = (joined(g, *pair) for pair in zip(*halves, strict=True))
    y = attend_with_pairs(g, q, k, v, q.width // layer.heads)

    def finish(stream: BlockHalf, output: Any) -> Expr:
        first, second = stream.modulations
        x = first.after(stream.x, g.linear(output, part_of(g, y, stream.x.value.rows)))
        return second.after(x, feed_forward(g, stream.mlp, second.before(g.norm(stream.norms[1], x))))

    return finish(text, layer.to_add_out), finish(image, layer.to_out[0])


def rope_input(cos: Tensor, sin: Tensor, *streams: Tensor) -> Tensor:
    """From `[rows, pairs]` each, for the rows of these streams together."""
    if cos.dim() != 2 or len(cos) != sum(x.shape[1] for x in streams):
        raise Unsupported("its rotary embedding does not have a row for each token")
    return torch.cat([cos, sin], 1).unsqueeze(0)


def require_plain_attention(options: dict[str, Any] | None) -> None:
    if options:
        raise Unsupported(f"its attention gets the arguments {', '.join(options)}")
