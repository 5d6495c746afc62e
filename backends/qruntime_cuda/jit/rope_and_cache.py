"""Normalize and turn the heads of q and k, and write k and v to their pages. `A` is an `AttentionShape`."""

import triton
import triton.language as tl

from qruntime_cuda.jit.numbers import as_float, magnitude_bits, to_int8_values
from qruntime_cuda.jit.operands import inverse_rms, load_operand, weighted


@triton.jit
def _heads(
    x: tl.tuple, weight: tl.tensor, table: tl.tensor, row: tl.tensor, head: tl.tensor, live: tl.tensor,
    H: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """fp32 `[heads, H.block]`, for a `HeadRecipe`."""
    AT: tl.constexpr = H.columns
    N: tl.constexpr = H.norm
    i = tl.arange(0, H.block)[None, :]
    mask = live & (i < H.dim)
    own = load_operand(x, row, head * H.dim + i, mask, AT, 2)
    if N is not None:
        gain = inverse_rms(own, N)
        own = weighted(own * gain, weight, head * H.dim + i, mask, N)
    if table is not None:
        turns, column = i < 2 * H.pairs, head * H.dim + (i + H.pairs) % (2 * H.pairs)
        partner = load_operand(x, row, column, live & turns, AT, 2)
        if N is not None:
            partner = weighted(partner * gain, weight, column, live & turns, N)
        cosines = table + row * (2 * H.pairs) + i % H.pairs
        cos, sin = tl.load(cosines, turns, 1.0), tl.load(cosines + H.pairs, turns, 0.0)
        own = own * cos + tl.where(i < H.pairs, -partner, partner) * sin
    return own


@triton.jit
def _write(pages: tl.tensor, scales: tl.tensor, live: tl.tensor, values: tl.tensor, DIM: tl.constexpr) -> None:
    if scales is not None:
        step = tl.math.div_rn(as_float(tl.max(magnitude_bits(values), 1, keep_dims=True)), 127.0)
        tl.store(scales, step, live)
        values = to_int8_values(tl.math.div_rn(values, step), -127.0)
    i = tl.arange(0, values.shape[1])[None, :]
    tl.store(pages + i, values.to(pages.dtype.element_ty), live & (i < DIM))


@triton.jit(do_not_specialize=["q_rows", "rows", "q_slices", "k_slices", "v_slices"])
def rope_and_cache(
    pages: tl.tensor, scales: tl.tensor, places: tl.tensor, turned_q: tl.tensor, q: tl.tensor, k: tl.tensor,
    v: tl.tensor, q_weight: tl.tensor, k_weight: tl.tensor, q_table: tl.tensor, k_table: tl.tensor,
    q_rows: tl.tensor, rows: tl.tensor, q_slices: tl.tensor, k_slices: tl.tensor, v_slices: tl.tensor,
    q_pitch: tl.tensor, k_pitch: tl.tensor, v_pitch: tl.tensor,
    A: tl.constexpr, Q: tl.constexpr, K: tl.constexpr, V: tl.constexpr, HEADS: tl.constexpr,
) -> None:  # fmt: skip
    """The grid is rows by blocks of `HEADS` heads: those of q, and then those of the cache. q may have fewer rows.

    For an int8 cache, `scales` is the pages as fp32.
    """
    Q_BLOCKS: tl.constexpr = (A.heads + HEADS - 1) // HEADS
    row, block = tl.program_id(0).to(tl.int64), tl.program_id(1)
    if block < Q_BLOCKS:
        if row < q_rows:
            head, i = block * HEADS + tl.arange(0, HEADS)[:, None], tl.arange(0, Q.block)[None, :]
            queries = _heads((q, q_slices, q_pitch), q_weight, q_table, row, head, head < A.heads, Q)
            pointers = turned_q + (row * A.heads + head) * Q.dim + i
            tl.store(pointers, queries.to(turned_q.dtype.element_ty), (head < A.heads) & (i < Q.dim))
    elif k is not None:  # noqa: SIM102  Only this one is known when it compiles.
        if row < rows:
            kv_head = (block - Q_BLOCKS) * HEADS + tl.arange(0, HEADS)[:, None]
            live, entry = kv_head < A.kv_heads, tl.load(places + row).to(tl.int64) * A.kv_heads + kv_head
            key_scales = scales + (entry + 1) * (A.pitch // 4) - 2 if scales is not None else None
            keys = _heads((k, k_slices, k_pitch), k_weight, k_table, row, kv_head, live, K)
            _write(pages + entry * A.pitch, key_scales, live, keys, K.dim)
            values = _heads((v, v_slices, v_pitch), None, None, row, kv_head, live, V)
            value_scales = scales + (entry + 1) * (A.pitch // 4) - 1 if scales is not None else None
            _write(pages + entry * A.pitch + K.dim, value_scales, live, values, V.dim)
