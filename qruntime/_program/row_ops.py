"""The ops that work on one row at a time."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from qruntime._ops.activations import ACTIVATIONS
from qruntime._program.batch import KEPT, TOKENS, Batch
from qruntime._program.program import ProgramOp, Value

FUNCTIONS: dict[str, Callable[[Tensor], Tensor]] = {
    **ACTIVATIONS,
    "relu2": lambda x: x.relu().square(),
    "sigmoid": torch.sigmoid,
    "signed_sqrt": lambda x: x.abs().sqrt() * x.sign(),
    "softplus": F.softplus,
    "tanh": torch.tanh,
    "relu6": F.relu6,
    "hardsigmoid": F.hardsigmoid,
    "hardswish": F.hardswish,
}


def _by_group(x: Tensor, y: Tensor, combine: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
    """Each of y's values meets a run of consecutive values of x."""
    return combine(x.unflatten(1, (y.shape[-1], -1)), y.unsqueeze(-1)).flatten(1)


@dataclass(frozen=True, eq=False)
class NormOp(ProgramOp):
    """An RMS norm, or if `centered` a layer norm, over each run of `size` values; times `scale`, before the bias."""

    name = "norm"
    x: Value
    size: int
    epsilon: float
    weight: Tensor | None = None
    """`[size]`, which every run shares, or `[width]`. The bias is like it."""
    bias: Tensor | None = None
    centered: bool = False
    weight_offset: float = 0.0
    scale: float = 1.0

    def results(self) -> tuple[Value, ...]:
        self.require_floats(self.x)
        self.require(self.size > 0 and self.x.width % self.size == 0, f"{self.size} does not divide {self.x.width}")
        length = self.x.width if self.weight is not None and self.weight.numel() != self.size else self.size
        self.require_tensor("weight", self.weight, length)
        self.require_tensor("bias", self.bias, length)
        has_like_bias = self.bias is None or (self.weight is not None and self.weight.dtype == self.bias.dtype)
        self.require(has_like_bias, "its bias needs a weight of the same dtype")
        return (replace(self.x),)

    def reference(self, batch: Batch, x: Tensor) -> Tensor:
        y = x.float().unflatten(1, (-1, self.size))
        y = y - y.mean(2, keepdim=True) if self.centered else y
        y = y * (y.square().mean(2, keepdim=True) + self.epsilon).rsqrt() * self.scale
        y = y if self.weight is None else y * (self.weight.float() + self.weight_offset).view(-1, self.size)
        return (y if self.bias is None else y + self.bias.view(-1, self.size)).flatten(1)


@dataclass(frozen=True, eq=False)
class AddOp(ProgramOp):
    """`x + scale * y`"""

    name = "add"
    x: Value
    y: Value
    scale: float = 1.0

    def results(self) -> tuple[Value, ...]:
        self.require_floats(self.x, self.y)
        self.require(self.x.width == self.y.width, f"the widths {self.x.width} and {self.y.width} differ")
        return (replace(self.x),)

    def reference(self, batch: Batch, x: Tensor, y: Tensor) -> Tensor:
        return x.float().add(y, alpha=self.scale)


@dataclass(frozen=True, eq=False)
class MulOp(ProgramOp):
    """`x * y`. Each value of a narrower y multiplies a run of x, such as a head."""

    name = "mul"
    x: Value
    y: Value

    def results(self) -> tuple[Value, ...]:
        self.require_floats(self.x, self.y)
        self.require(self.x.width % self.y.width == 0, f"{self.y.width} does not divide {self.x.width}")
        return (replace(self.x),)

    def reference(self, batch: Batch, x: Tensor, y: Tensor) -> Tensor:
        return _by_group(x.float(), y, torch.mul)


@dataclass(frozen=True, eq=False)
class DotOp(ProgramOp):
    """The dot product of each run of `size` values of x with the same run of y."""

    name = "dot"
    x: Value
    y: Value
    size: int

    def results(self) -> tuple[Value, ...]:
        self.require_floats(self.x, self.y)
        self.require(self.x.width == self.y.width, f"the widths {self.x.width} and {self.y.width} differ")
        self.require(self.size > 0 and self.x.width % self.size == 0, f"{self.size} does not divide {self.x.width}")
        return (replace(self.x, width=self.x.width // self.size),)

    def reference(self, batch: Batch, x: Tensor, y: Tensor) -> Tensor:
        return (x.float() * y).unflatten(1, (-1, self.size)).sum(2)


@dataclass(frozen=True, eq=False)
class AffineOp(ProgramOp):
    """`x * weight * scale + bias`. Each value of a narrower weight multiplies a run of x."""

    name = "affine"
    x: Value
    scale: float = 1.0
    weight: Tensor | None = None
    bias: Tensor | None = None

    def results(self) -> tuple[Value, ...]:
        self.require_floats(self.x)
        length = self.x.width if self.weight is None else self.weight.numel()
        self.require_tensor("weight", self.weight, length)
        self.require(self.x.width % length == 0, f"{length} does not divide {self.x.width}")
        self.require_tensor("bias", self.bias, self.x.width)
        return (replace(self.x),)

    def reference(self, batch: Batch, x: Tensor) -> Tensor:
        y = (x.float() if self.weight is None else _by_group(x.float(), self.weight, torch.mul)) * self.scale
        return y if self.bias is None else y + self.bias


@dataclass(frozen=True, eq=False)
class ActivationOp(ProgramOp):
    """`function(x)`, or with `up` a GLU: `function(x) * up`."""

    name = "activation"
    x: Value
    function: str
    up: Value | None = None

    def results(self) -> tuple[Value, ...]:
        self.require_floats(*self.inputs.values())
        self.require(self.function in FUNCTIONS, f"there is no function {self.function!r}")
        self.require(self.up is None or self.up.width == self.x.width, "its gate and its up differ in width")
        return (replace(self.x),)

    def reference(self, batch: Batch, x: Tensor, up: Tensor | None = None) -> Tensor:
        y = FUNCTIONS[self.function](x.float())
        return y if up is None else y * up


@dataclass(frozen=True, eq=False)
class ClampOp(ProgramOp):
    name = "clamp"
    x: Value
    low: float
    high: float

    def results(self) -> tuple[Value, ...]:
        self.require_floats(self.x)
        self.require(self.low <= self.high, "its range is empty")
        return (replace(self.x),)

    def reference(self, batch: Batch, x: Tensor) -> Tensor:
        return x.clamp(self.low, self.high)


@dataclass(frozen=True, eq=False)
class SliceOp(ProgramOp):
    """Some consecutive columns. Executors copy nothing for it."""

    name = "slice"
    x: Value
    start: int
    width: int

    def results(self) -> tuple[Value, ...]:
        self.require_floats(self.x)
        self.require(0 <= self.start < self.start + self.width <= self.x.width, "its columns are outside its input")
        return (replace(self.x, width=self.width),)

    def reference(self, batch: Batch, x: Tensor) -> Tensor:
        return x[:, self.start : self.start + self.width]


@dataclass(frozen=True, eq=False)
class TakeOp(ProgramOp):
    """Any columns, in any order, of x or of x and y side by side. It splits heads, repeats and concatenates."""

    name = "take"
    x: Value
    columns: tuple[int, ...]
    y: Value | None = None

    def results(self) -> tuple[Value, ...]:
        self.require_floats(*self.inputs.values())
        width = sum(value.width for value in self.inputs.values())
        self.require(self.columns and 0 <= min(self.columns) <= max(self.columns) < width, "a column is out of range")
        return (replace(self.x, width=len(self.columns)),)

    def reference(self, batch: Batch, x: Tensor, y: Tensor | None = None) -> Tensor:
        return (x if y is None else torch.cat([x, y], 1))[:, self.columns]


@dataclass(frozen=True, eq=False)
class KeepRowsOp(ProgramOp):
    """The rows that want an output."""

    name = "keep_rows"
    x: Value
    rowwise_inputs = None

    def results(self) -> tuple[Value, ...]:
        self.require(self.x.rows == TOKENS, "its input must have a row for each token")
        return (replace(self.x, rows=KEPT),)

    def reference(self, batch: Batch, x: Tensor) -> Tensor:
        if batch.totals[KEPT] == len(x):
            return x
        pairs = zip(batch.slices(TOKENS), batch.counts[KEPT], strict=True)
        return torch.cat([x[rows.stop - kept : rows.stop] for rows, kept in pairs])


@dataclass(frozen=True, eq=False)
class RopeTableOp(ProgramOp):
    """RoPE's cosines and then its sines, both times `scale`. Pair i turns with the position on the axis `axes[i]`."""

    name = "rope_table"
    positions: Value
    frequencies: Tensor
    axes: tuple[int, ...]
    scale: float = 1.0

    def results(self) -> tuple[Value, ...]:
        self.require(self.positions.dtype == torch.int64, "its positions must be int64")
        self.require_tensor("frequencies", self.frequencies, len(self.axes))
        self.require(all(0 <= axis < self.positions.width for axis in self.axes), "its positions lack an axis")
        return (Value(2 * len(self.axes), self.positions.rows),)

    def reference(self, batch: Batch, positions: Tensor) -> Tensor:
        return self.table(positions[:, self.axes] if any(self.axes) else positions[:, :1])

    def table(self, positions: Tensor) -> Tensor:
        """From each pair's own position, or from one for all."""
        angles = positions.float() * self.frequencies.float()
        return torch.cat([angles.cos(), angles.sin()], 1) * self.scale


@dataclass(frozen=True, eq=False)
class RopeOp(ProgramOp):
    """Turns the values i and `pairs + i` of each head together, and leaves the rest of the head."""

    name = "rope"
    x: Value
    table: Value
    head_dim: int

    def results(self) -> tuple[Value, ...]:
        self.require_floats(self.x, self.table)
        fits = self.table.width % 2 == 0 and self.table.width <= self.head_dim and self.x.width % self.head_dim == 0
        self.require(fits, f"a table of {self.table.width} does not fit heads of {self.head_dim} in {self.x.width}")
        return (replace(self.x),)

    def reference(self, batch: Batch, x: Tensor, table: Tensor) -> Tensor:
        cos, sin = table.unsqueeze(1).chunk(2, 2)
        a, b, rest = x.float().unflatten(1, (-1, self.head_dim)).tensor_split((cos.shape[2], table.shape[1]), 2)
        return torch.cat([a * cos - b * sin, b * cos + a * sin, rest], 2).flatten(1)


@dataclass(frozen=True, eq=False)
class RouteOp(ProgramOp):
    """From a router's logits to each token's experts and their weights.

    Experts are chosen by `score + bias`, within the best `top_groups` groups, each of which counts its two best.
    They are weighed by the score alone.
    """

    name = "route"
    logits: Value
    top_k: int
    score: Literal["softmax", "sigmoid"] = "softmax"
    renormalizes: bool = True
    epsilon: float = 0.0
    """Added to the sum that renormalizes."""
    bias: Tensor | None = None
    groups: int = 1
    top_groups: int = 1
    scale: float = 1.0
    expert_scales: Tensor | None = None

    def results(self) -> tuple[Value, ...]:
        experts = self.logits.width
        self.require_floats(self.logits)
        self.require(self.score in ("softmax", "sigmoid"), f"there is no score {self.score!r}")
        has_groups = 0 < self.top_groups <= self.groups and experts % self.groups == 0
        self.require(has_groups and (self.groups == 1 or experts >= 2 * self.groups), "its groups do not fit")
        self.require(0 < self.top_k <= experts // self.groups * self.top_groups, f"it cannot choose {self.top_k}")
        self.require_tensor("bias", self.bias, experts)
        self.require_tensor("expert scales", self.expert_scales, experts)
        return Value(self.top_k, self.logits.rows, torch.int64), Value(self.top_k, self.logits.rows)

    def reference(self, batch: Batch, logits: Tensor) -> tuple[Tensor, Tensor]:
        scores = logits.float().softmax(1) if self.score == "softmax" else logits.float().sigmoid()
        ranks = scores if self.bias is None else scores + self.bias
        if self.top_groups < self.groups:
            grouped = ranks.unflatten(1, (self.groups, -1))
            worst = grouped.topk(2).values.sum(2).topk(self.groups - self.top_groups, largest=False).indices
            ranks = grouped.scatter(1, worst.unsqueeze(2).expand(-1, -1, grouped.shape[2]), -torch.inf).flatten(1)
        ids = ranks.topk(self.top_k).indices
        weights = scores.gather(1, ids)
        weights = weights / (weights.sum(1, keepdim=True) + self.epsilon) if self.renormalizes else weights
        return ids, weights * self.scale * (1 if self.expert_scales is None else self.expert_scales[ids])
