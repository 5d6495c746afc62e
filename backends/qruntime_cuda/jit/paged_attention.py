"""Split-KV attention for decoding rows. Each program takes one split of the keys, for the queries that share them.

Lengths and block tables are read on the device, so the launch is the same at every position.
`A` is an `AttentionShape`.
"""

import triton
import triton.language as tl


@triton.jit
def split_keys(length: tl.tensor, splits: tl.tensor, A: tl.constexpr) -> tl.tuple:
    """The first key that a query sees, the start of its first split, and the keys in each split."""
    first = tl.maximum(length - A.window, 0) if A.window else length * 0
    start = first // A.tile * A.tile
    return first, start, tl.cdiv(tl.cdiv(length - start, A.tile), splits) * A.tile


@triton.jit(do_not_specialize=["table_width"])
def paged_attention(
    partials: tl.tensor, statistics: tl.tensor, q: tl.tensor, pages: tl.tensor, scales: tl.tensor, rows: tl.tensor,
    lengths: tl.tensor, tables: tl.tensor, table_width: tl.tensor, A: tl.constexpr,
) -> None:  # fmt: skip
    """Writes `partials` `[n, heads, splits, value_dim]`, and the maximum and the total of each in `statistics`.

    A split with no keys writes nothing. Unwritten places may hold NaN, so their values are masked too.
    """
    GROUP: tl.constexpr = A.heads // A.kv_heads
    BLOCKS: tl.constexpr = (GROUP + 15) // 16
    DTYPE: tl.constexpr = q.dtype.element_ty
    TILE: tl.constexpr = A.tile
    VALUE_BLOCK: tl.constexpr = A.value_block
    index, split = (tl.program_id(0) // (A.kv_heads * BLOCKS)).to(tl.int64), tl.program_id(1)
    length = tl.load(lengths + index)
    first, start, share = split_keys(length, tl.num_programs(1), A)
    start += split * share
    if start >= length:
        return
    kv_head, member = tl.program_id(0) // BLOCKS % A.kv_heads, tl.program_id(0) % BLOCKS * 16 + tl.arange(0, 16)
    head, live = kv_head * GROUP + member, member < GROUP
    queries = q + (tl.load(rows + index).to(tl.int64) * A.heads + head[:, None]) * A.key_dim
    column = tl.arange(0, A.value_block)[None, :]
    largest, total = tl.full((16,), float("-inf"), tl.float32), tl.zeros((16,), tl.float32)
    sums = tl.zeros((16, VALUE_BLOCK), tl.float32)
    for at in range(start, tl.minimum(start + share, length), A.tile):
        page, key = tl.load(tables + index * table_width + at // A.page).to(tl.int64), tl.arange(0, A.tile)
        entry, seen = (
            (page * A.page + at % A.page + key) * A.kv_heads + kv_head,
            (at + key >= first) & (at + key < length),
        )
        scores = tl.zeros((16, TILE), tl.float32)
        for part in tl.static_range(0, tl.constexpr(A.key_dim), tl.constexpr(A.key_block)):
            i = part + tl.arange(0, A.key_block)
            left = tl.load(queries + i[None, :], live[:, None] & (i[None, :] < A.key_dim), 0.0)
            right = tl.load(pages + entry[None, :] * A.pitch + i[:, None], seen[None, :] & (i[:, None] < A.key_dim), 0)
            scores = tl.dot(left, right.to(DTYPE), scores, input_precision="ieee")
        if scales is not None:
            scores *= tl.load(scales + (entry + 1) * (A.pitch // 4) - 2, seen, 0.0)[None, :]
        scores = tl.where(seen[None, :], scores * A.scale, float("-inf"))
        new_largest = tl.maximum(largest, tl.max(scores, 1))
        shares, decay = tl.exp(scores - new_largest[:, None]), tl.exp(largest - new_largest)
        largest, total = new_largest, total * decay + tl.sum(shares, 1)
        values = tl.load(
            pages + entry[:, None] * A.pitch + A.key_dim + column, seen[:, None] & (column < A.value_dim), 0
        )
        if scales is not None:
            values = values.to(tl.float32) * tl.load(scales + (entry + 1) * (A.pitch // 4) - 1, seen, 0.0)[:, None]
        sums = tl.dot(shares.to(DTYPE), values.to(DTYPE), sums * decay[:, None], input_precision="ieee")
    item = (index * A.heads + head) * tl.num_programs(1) + split
    tl.store(partials + item[:, None] * A.value_dim + column, sums, live[:, None] & (column < A.value_dim))
    tl.store(statistics + 2 * item, largest, live)
    tl.store(statistics + 2 * item + 1, total, live)
