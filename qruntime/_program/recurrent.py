"""The ops that carry a state of a fixed size along a sequence."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from qruntime._program.batch import TOKENS, Batch
from qruntime._program.program import ProgramOp, Value
from qruntime._program.row_ops import FUNCTIONS
from qruntime._program.states import ConvState, MatrixState

_CHUNK = 64


def _runs(batch: Batch, rows: slice) -> Iterator[tuple[slice, int]]:
    """A sequence's rows in chunks, each with the slot that gets the state after it, or 0."""
    start = rows.start
    for end in range(start + 1, rows.stop + 1):
        if (slot := batch.targets[end - 1]) or end in (start + _CHUNK, rows.stop):
            yield slice(start, start := end), slot


@dataclass(frozen=True, eq=False)
class CausalConvOp(ProgramOp):
    """A depthwise convolution along each sequence, whose last tap meets the row itself."""

    name = "causal_conv1d"
    x: Value
    weight: Tensor
    """`[width, taps]`"""
    memory: ConvState
    bias: Tensor | None = None
    dilation: int = 1
    function: str | None = None
    rowwise_inputs = None

    @property
    def state(self) -> ConvState:
        return self.memory

    def results(self) -> tuple[Value, ...]:
        x, taps = self.x, self.weight.shape[-1]
        self.require_floats(x)
        self.require_tensor("weight", self.weight, x.width, taps)
        self.require_tensor("bias", self.bias, x.width)
        self.require(self.function in (None, *FUNCTIONS), f"there is no function {self.function!r}")
        fits = self.dilation > 0 and self.memory.length >= max((taps - 1) * self.dilation, 1)
        self.require(fits and (x.rows, x.width) == (TOKENS, self.memory.width), "its state does not fit it")
        return (replace(x),)

    def reference(self, batch: Batch, x: Tensor) -> Tensor:
        assert batch.store
        slots, length, results = batch.store.memories[self.memory], self.memory.length, []
        for source, rows in zip(batch.sources, batch.slices(TOKENS), strict=True):
            whole, count = torch.cat([slots.read(source), x[rows].float()]), rows.stop - rows.start
            taps = enumerate(self.weight.float().T.flip(0))
            results.append(torch.stack([whole[length - i * self.dilation :][:count] * w for i, w in taps]).sum(0))
            for end, slot in enumerate(batch.targets[rows], 1):
                if slot:
                    slots.write(slot, whole[end : end + length])
        y = torch.cat(results) + (0 if self.bias is None else self.bias)
        return FUNCTIONS[self.function](y) if self.function else y


@dataclass(frozen=True, eq=False)
class RecurrenceOp(ProgramOp):
    """For each token and head: `S = exp(-exp(log_rate) * dt) * S`, then `S += outer(k, u)`, and the result is `q @ S`.

    In the gated delta rule `u = beta * (v - k @ S)`. Without `delta`, `u = beta * v`, which is Mamba-2.
    Each head of q and k serves some consecutive heads of v.
    """

    name = "recurrence"
    q: Value
    k: Value
    v: Value
    dt: Value
    beta: Value
    log_rate: Tensor
    memory: MatrixState
    delta: bool
    rowwise_inputs = None

    @property
    def state(self) -> MatrixState:
        return self.memory

    def results(self) -> tuple[Value, ...]:
        heads, key_dim, value_dim = self.memory.shape
        self.require_floats(*self.inputs.values())
        self.require_tensor("log rate", self.log_rate, heads)
        self.require(self.q.rows == TOKENS and min(key_dim, value_dim) > 0, "it takes rows of tokens")
        has_keys = self.q.width == self.k.width and self.k.width % key_dim == 0 and heads * key_dim % self.k.width == 0
        widths = self.v.width, self.dt.width, self.beta.width
        self.require(has_keys and widths == (heads * value_dim, heads, heads), "its inputs do not fit its state")
        return (replace(self.v),)

    def reference(self, batch: Batch, q: Tensor, k: Tensor, v: Tensor, dt: Tensor, beta: Tensor) -> Tensor:
        assert batch.store
        slots, (heads, key_dim, _), results = batch.store.memories[self.memory], self.memory.shape, []
        q, k = (x.unflatten(1, (-1, key_dim)).repeat_interleave(heads * key_dim // x.shape[1], 1) for x in (q, k))
        log_decay = -self.log_rate.float().exp() * dt.float()
        parts = [x.float().transpose(0, 1) for x in (q, k, v.unflatten(1, (heads, -1)), log_decay, beta)]
        for source, rows in zip(batch.sources, batch.slices(TOKENS), strict=True):
            state = slots.read(source)
            for chunk, slot in _runs(batch, rows):
                y, state = self._chunk(state, *(x[:, chunk] for x in parts))
                results.append(y.transpose(0, 1).flatten(1))
                if slot:
                    slots.write(slot, state)
        return torch.cat(results)

    def _chunk(
        self, state: Tensor, q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Several tokens in a few matmuls. Everything is `[heads, tokens, ...]`."""
        # between[i, j] is the decay from after token j to after token i. Summing only those terms keeps it exact.
        between = log_decay.unsqueeze(2).expand(-1, -1, q.shape[1]).tril(-1).cumsum(1).exp().tril()
        since_start, beta = log_decay.cumsum(1).exp().unsqueeze(2), beta.unsqueeze(2)
        u = beta * v
        if self.delta:  # Each u depends on the earlier ones, which makes a triangular system.
            mixing, known = beta * (k @ k.mT * between).tril(-1), u - beta * since_start * (k @ state)
            u = torch.linalg.solve_triangular(mixing, known, upper=False, unitriangular=True)
        y = since_start * (q @ state) + (q @ k.mT * between) @ u
        return y, since_start[:, -1:] * state + (k * between[:, -1:].mT).mT @ u
