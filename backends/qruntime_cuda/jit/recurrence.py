"""The gated delta rule and Mamba-2, a token at a time, with the state in registers. `G` is a `RecurrenceShape`."""

import triton
import triton.language as tl

from qruntime_cuda.jit.numbers import activate
from qruntime_cuda.jit.operands import inverse_rms, load_operand


@triton.jit
def _head(
    x: tl.tuple, row: tl.tensor, column: tl.tensor, mask: tl.tensor, N: tl.constexpr, AT: tl.constexpr
) -> tl.tensor:
    values = load_operand(x, row, column, mask, AT, 1)
    if N is not None:
        values *= inverse_rms(values, N)
    return values[:, None]


@triton.jit
def _gate(
    x: tl.tuple, bias: tl.tensor, row: tl.tensor, head: tl.tensor, FUNCTION: tl.constexpr, AT: tl.constexpr
) -> tl.tensor:
    """One number, as `[1]`."""
    column = head + tl.arange(0, 1)
    value = load_operand(x, row, column, column >= 0, AT, 1)
    if bias is not None:
        value += tl.load(bias + column).to(tl.float32)
    if FUNCTION is not None:
        value = activate(value, FUNCTION)
    return value


@triton.jit(do_not_specialize=["q_slices", "k_slices", "v_slices", "dt_slices", "beta_slices"])
def recurrence(
    y: tl.tensor, q: tl.tensor, k: tl.tensor, v: tl.tensor, dt: tl.tensor, beta: tl.tensor, dt_bias: tl.tensor,
    beta_bias: tl.tensor, log_rate: tl.tensor, slots: tl.tensor,
    runs: tl.tensor, sources: tl.tensor, targets: tl.tensor,
    q_slices: tl.tensor, k_slices: tl.tensor, v_slices: tl.tensor, dt_slices: tl.tensor, beta_slices: tl.tensor,
    q_pitch: tl.tensor, k_pitch: tl.tensor, v_pitch: tl.tensor, dt_pitch: tl.tensor, beta_pitch: tl.tensor,
    G: tl.constexpr, AT: tl.constexpr,
) -> None:  # fmt: skip
    """The grid is tokens by blocks of each head's value columns. Those of a sequence's first token do all its work."""
    Q_NORM: tl.constexpr = G.q_norm
    K_NORM: tl.constexpr = G.k_norm
    DT_FUNCTION: tl.constexpr = G.dt_function
    BETA_FUNCTION: tl.constexpr = G.beta_function
    first = tl.program_id(0).to(tl.int64)
    count = tl.load(runs + first)
    if count == 0:
        return
    BLOCKS: tl.constexpr = (G.value_dim + G.value_block - 1) // G.value_block
    head, i = tl.program_id(1) // BLOCKS, tl.arange(0, G.key_block)
    j = tl.program_id(1) % BLOCKS * G.value_block + tl.arange(0, G.value_block)
    key_column, value_column = head // (G.heads // G.key_heads) * G.key_dim + i, head * G.value_dim + j
    own = slots + (head * G.key_dim + i[:, None]) * G.value_dim + j[None, :]
    inside, SLOT = (i[:, None] < G.key_dim) & (j[None, :] < G.value_dim), G.heads * G.key_dim * G.value_dim
    state = tl.load(own + tl.load(sources + first).to(tl.int64) * SLOT, inside, 0.0)
    rate = tl.exp(tl.load(log_rate + head).to(tl.float32))
    for token in range(count):
        row = first + token
        query = _head((q, q_slices, q_pitch), row, key_column, i < G.key_dim, Q_NORM, AT)
        key = _head((k, k_slices, k_pitch), row, key_column, i < G.key_dim, K_NORM, AT)
        update = load_operand((v, v_slices, v_pitch), row, value_column, j < G.value_dim, AT, 1)
        step = _gate((dt, dt_slices, dt_pitch), dt_bias, row, head, DT_FUNCTION, AT)
        state *= tl.exp(-rate * step)[:, None]
        if G.delta:
            update -= tl.sum(key * state, 0)
        update *= _gate((beta, beta_slices, beta_pitch), beta_bias, row, head, BETA_FUNCTION, AT)
        state += key * update[None, :]
        tl.store(y + row * (G.heads * G.value_dim) + value_column, tl.sum(query * state, 0), j < G.value_dim)
        target = tl.load(targets + row).to(tl.int64)
        tl.store(own + target * SLOT, state, inside & (target > 0))
