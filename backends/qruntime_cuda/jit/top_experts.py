"""A router: from each token's logits to its experts and their weights. `T` is a `Routing`."""

import triton
import triton.language as tl

from qruntime_cuda.jit.operands import load_operand


@triton.jit
def _best(ranks: tl.tensor, numbers: tl.tensor, LAST: tl.constexpr) -> tl.tensor:
    """The lowest number of those that rank highest. NaN gives the last, which is still one that exists."""
    return tl.min(tl.where(ranks == tl.max(ranks), tl.minimum(numbers, LAST), LAST))


@triton.jit
def _in_best_groups(ranks: tl.tensor, T: tl.constexpr) -> tl.tensor:
    """`[groups, members]`. A group counts its two best."""
    group, member = tl.arange(0, T.group_block), tl.arange(0, T.member_block)[None, :]
    first = tl.max(ranks, 1)
    winner = tl.min(tl.where(ranks == first[:, None], member, T.member_block), 1)
    merits = first + tl.max(tl.where(member == winner[:, None], float("-inf"), ranks), 1)
    is_chosen = group < 0
    for _ in range(T.top_groups):
        is_chosen |= group == _best(tl.where(is_chosen, float("-inf"), merits), group, T.groups - 1)
    return tl.where(is_chosen[:, None], ranks, float("-inf"))


@triton.jit(do_not_specialize=["slices"])
def top_experts(
    ids: tl.tensor, weights: tl.tensor, logits: tl.tensor, bias: tl.tensor, expert_scales: tl.tensor,
    slices: tl.tensor, pitch: tl.tensor, T: tl.constexpr, AT: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    group, member = tl.arange(0, T.group_block)[:, None], tl.arange(0, T.member_block)[None, :]
    mask = (group < T.groups) & (member < T.experts // T.groups)
    expert = group * (T.experts // T.groups) + member
    x = tl.where(mask, load_operand((logits, slices, pitch), row, expert, mask, AT, 1), float("-inf"))
    if T.score == "softmax":
        scores = tl.exp(x - tl.max(x))
        scores /= tl.sum(scores)
    else:
        scores = tl.sigmoid(x)
    ranks = scores + tl.load(bias + expert, mask, 0.0).to(tl.float32) if bias is not None else scores
    ranks, expert = tl.where(mask, ranks, float("-inf")), tl.where(mask, expert, T.experts)
    if T.top_groups < T.groups:
        ranks = _in_best_groups(ranks, T)
    place = tl.arange(0, T.top_block)
    chosen, shares = tl.zeros(place.shape, tl.int32), tl.zeros(place.shape, tl.float32)
    for turn in range(T.top_k):
        best = _best(ranks, expert, T.experts - 1)
        chosen = tl.where(place == turn, best, chosen)
        shares = tl.where(place == turn, tl.sum(tl.where(expert == best, scores, 0.0)), shares)
        ranks = tl.where(expert == best, float("-inf"), ranks)
    if T.renormalizes:
        shares /= tl.sum(shares) + T.epsilon
    if expert_scales is not None:
        shares *= tl.load(expert_scales + chosen).to(tl.float32)
    tl.store(ids + row * T.top_k + place, chosen.to(tl.int64), place < T.top_k)
    tl.store(weights + row * T.top_k + place, shares * T.scale, place < T.top_k)
