"""Quantize one weight as well as what is known of its inputs allows."""

import torch
from torch import Tensor

from qruntime._accuracy.compensate import chosen_group, compensate
from qruntime._accuracy.feedback import Feedback, falling_order, shrunk
from qruntime._accuracy.moments import Moments, OutputMoments
from qruntime._accuracy.output_side import compensate_both_ways, row_feedback
from qruntime._accuracy.search import searched
from qruntime._accuracy.steering import steered
from qruntime._quant.format import Format
from qruntime._quant.packed import Packed

# With fewer rows than this, a matrix's statistics say nothing about how its inputs vary together.
MIN_ROWS = 32
_MIN_CHANCE = 0.08
_MAX_CHANCE = 1.0
_CHANCE_ROWS = 3
_STEADY_SHARE = 0.98
_POOLED_ROWS = 2
# Attention rests on a sequence's first token, so an error there reaches every other. It counts as this share of all
# the rows, unless it is already more than _LOUD times the usual size.
_FIRST_TOKEN_SHARE = 0.2
_LOUD = 10
# Weights that are in fp32 at once. Compensation pays for each column of each slab, so it takes larger ones.
_SEARCH_SLAB = 1 << 21
_COMPENSATION_SLAB = 1 << 25
# Experts are compensated together up to this many rows, or entries of their moments. A CPU's must fit its caches.
_CPU_BATCH = 1 << 12
_DEVICE_BATCH = 1 << 16


def is_searchable(format: Format) -> bool:
    """At 8 bits there is little to gain, and the symmetric elements promise absmax scales."""
    return format.bits < 8


def _importance(moments: Moments | None) -> Tensor | None:
    if moments is None or moments.squares is None:
        return None
    # A channel that was quiet in a few rows may not be in the next.
    return moments.squares + moments.squares.median() * (2 / moments.rows)


def _feedback(moments: Moments | None, format: Format, pooled: Moments | None) -> Feedback | None:
    if moments is None or moments.products is None or moments.rows < MIN_ROWS:
        return None
    assert moments.sums is not None
    rows, columns = moments.rows, len(moments.products)
    steady = moments.sums * (_STEADY_SHARE / rows) ** 0.5
    products = torch.addr(moments.products, steady, steady, alpha=-1)
    if pooled is not None and pooled.products is not None:
        borrowed = min(_POOLED_ROWS * columns, pooled.rows - rows)
        products += pooled.products * (moments.products.trace() / pooled.products.trace() * borrowed / rows)
        rows += borrowed
    # The fewer rows there are to a column, the more of their correlations is chance.
    moment = shrunk(products, min(_MIN_CHANCE + _CHANCE_ROWS * columns / (_CHANCE_ROWS * columns + rows), _MAX_CHANCE))
    if moment is None:
        return None
    moment.addr_(steady, steady)
    if moments.firsts is not None:
        first = moments.firsts / moments.sequences
        usual = (moments.products.diagonal().median() * columns / moments.rows).sqrt()
        first *= (_FIRST_TOKEN_SHARE * rows) ** 0.5 * (_LOUD * usual / first.norm()).nan_to_num().clamp(max=1)
        moment.addr_(first, first)
    return Feedback.from_moment(moment, falling_order(moment.diagonal(), chosen_group(format)))


def _slabs(matrices: Tensor, format: Format, size: int) -> tuple[Tensor, ...]:
    """Pieces of `[..., N, K]`, cut between rows that share no scale."""
    rows = format.block[0] if format.block else 1 if format.granularity == "channel" else matrices.shape[-2]
    return matrices.split(max(size // (rows * matrices.shape[-1]), 1) * rows, -2)


def _searched(
    matrix: Tensor, format: Format, moments: Moments | None, global_scale: Tensor | None
) -> tuple[list[Packed], str]:
    importance = _importance(moments)
    slabs = [searched(slab, format, importance, global_scale) for slab in _slabs(matrix, format, _SEARCH_SLAB)]
    return slabs, "search" if importance is None else "weighted search"


def _compensated(
    matrices: Tensor, format: Format, feedback: Feedback, global_scale: Tensor | None, outputs: OutputMoments | None
) -> list[list[Packed]]:
    """The slabs of each of the matrices `[B, N, K]`."""
    if outputs is not None and (rows := row_feedback(weight := matrices[0].float(), format, outputs)):
        grid, levels = compensate_both_ways(weight, format, feedback, *rows, global_scale)
        return [[grid.pack(levels)]]
    slabs = [
        [grid.pack(levels) for grid, levels in compensate(slab.float(), format, feedback, global_scale)]
        for slab in _slabs(matrices, format, _COMPENSATION_SLAB)
    ]
    return [list(each) for each in zip(*slabs, strict=True)]


def _joined(slabs: list[Packed], shape: torch.Size) -> Packed:
    encoding, parts = slabs[0].encoding, []
    for index, (size, dtype) in enumerate(encoding.canonical_parts(tuple(shape)).values()):
        pieces = [slab.parts[index] for slab in slabs]
        is_shared = size == ()
        joined = pieces[0] if is_shared else torch.cat([piece.view(-1).view(torch.uint8) for piece in pieces])
        parts.append(joined.view(dtype).view(size))
    return Packed(encoding, tuple(shape), tuple(parts))


def fit(
    stored: Tensor,
    format: Format,
    moments: list[Moments] | None = None,
    *,
    outputs: OutputMoments | None = None,
    shares_inputs: bool = False,
    peak: float = 0,
) -> tuple[Packed, list[str]]:
    """Quantize a finite matrix `[N, K]` or stack `[E, N, K]`, given the moments of each matrix's inputs or none.

    `outputs` is for a lone matrix. With `shares_inputs`, a stack's matrices read the same features, so that each can
    learn from the others' rows. A global scale leaves room for weights as large as `peak`. Also returns how each matrix
    was quantized.
    """
    if moments and moments[0].rows >= MIN_ROWS:
        stored = steered(stored, moments[0])
    global_scale = None
    if format.has_global_scale:  # As in plain rounding, the largest weight gets the largest level and scale.
        largest = format.code_range[1] * torch.finfo(format.scale_dtype).max
        global_scale = (torch.stack(stored.aminmax()).abs().max().float().clamp(min=peak) / largest).clamp(min=1e-37)
    matrices = stored if stored.dim() == 3 else stored[None]
    if stored.dim() == 3 and format.granularity == "tensor":
        matrices, moments = stored.flatten(0, 1)[None], None
    known: list[Moments | None] = [*moments] if moments else [None] * len(matrices)
    pooled = None
    if shares_inputs and moments:
        pooled = Moments()
        for each in moments:
            pooled.add(each)
    rows, columns = matrices.shape[1:]
    results: dict[int, tuple[list[Packed], str]] = {}
    together = min((_CPU_BATCH if stored.is_cpu else _DEVICE_BATCH) // rows, _COMPENSATION_SLAB // columns**2)
    for batch in torch.arange(len(matrices), device="cpu").split(max(together, 1)):
        feedbacks = {i: feedback for i in batch.tolist() if (feedback := _feedback(known[i], format, pooled))}
        if indices := list(feedbacks):
            found = _compensated(
                matrices[indices], format, Feedback.joined([*feedbacks.values()]), global_scale, outputs
            )
            results |= {index: (slabs, "gptq") for index, slabs in zip(indices, found, strict=True)}
    done = [results.get(i) or _searched(matrix, format, known[i], global_scale) for i, matrix in enumerate(matrices)]
    return _joined([slab for slabs, _ in done for slab in slabs], stored.shape), [method for _, method in done]
