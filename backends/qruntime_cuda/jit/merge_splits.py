"""The second half of split-KV attention: weigh each split's sums by its share of the softmax."""

import triton
import triton.language as tl

from qruntime_cuda.jit.paged_attention import split_keys


@triton.jit(do_not_specialize=["splits"])
def merge_splits(
    y: tl.tensor, partials: tl.tensor, statistics: tl.tensor, sinks: tl.tensor, rows: tl.tensor, lengths: tl.tensor,
    splits: tl.tensor, A: tl.constexpr, MOST_SPLITS: tl.constexpr,
) -> None:  # fmt: skip
    """The grid is decoding rows by heads."""
    index, head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    length = tl.load(lengths + index)
    _, start, share = split_keys(length, splits, A)
    split, column = tl.arange(0, MOST_SPLITS), tl.arange(0, A.value_block)
    item, live = (index * A.heads + head) * splits + split, split < tl.cdiv(length - start, share)
    maxima = tl.load(statistics + 2 * item, live, float("-inf"))
    largest = tl.max(maxima)
    weights = tl.exp(maxima - largest)
    total = tl.sum(weights * tl.load(statistics + 2 * item + 1, live, 0.0))
    if sinks is not None:
        total += tl.exp(tl.load(sinks + head).to(tl.float32) - largest)
    sums = tl.load(
        partials + item[:, None] * A.value_dim + column[None, :], live[:, None] & (column[None, :] < A.value_dim), 0.0
    )
    pointers = y + (tl.load(rows + index).to(tl.int64) * A.heads + head) * A.value_dim + column
    tl.store(pointers, (tl.sum(sums * weights[:, None], 0) / total).to(y.dtype.element_ty), column < A.value_dim)
