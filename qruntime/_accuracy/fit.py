"""Quantize one weight as well as what is known of its inputs allows."""

import torch
from torch import Tensor

from qruntime._accuracy.error_propagation import corrected_weight
from qruntime._accuracy.feedback import Feedback, falling_order, regularized
from qruntime._accuracy.gptq import chosen_group, compensate
from qruntime._accuracy.search import searched
from qruntime._accuracy.statistics import InputStats, OutputHessian
from qruntime._accuracy.yaqa import compensate_both_ways, row_feedback
from qruntime._quant.format import Format
from qruntime._quant.packed import Packed

# With fewer rows than this, a matrix's statistics say nothing about how its inputs vary together.
MIN_ROWS = 32
_MIN_SHRINKAGE = 0.08
_SHRINKAGE_ROWS = 3
_MEAN_SHARE = 0.98  # Of the mean's part in the Hessian, which is known well and so is not shrunk.
_POOLED_ROWS = 2
# Attention sinks into a sequence's first token, so an error there reaches every other. That token counts as this share
# of all the rows, with its norm clipped at so many times the usual one.
_FIRST_TOKEN_SHARE = 0.2
_FIRST_TOKEN_CLIP = 10
# GPTQ moves errors from the channels that were large in the calibration to those that were small. Without a limit, it
# ruins the weight for inputs that the calibration did not show. So no channel counts for more than this many times the
# median one, and the Hessian is damped until the weight's error is at most about this many times plain rounding's.
_MAX_CHANNEL_RATIO = 1e4
_MAX_AMPLIFICATION = 1.75
# Weights that are in fp32 at once. Compensation pays for each column of each slab, so it takes larger ones.
_SEARCH_SLAB = 1 << 22
_COMPENSATION_SLAB = 1 << 25
# Experts are compensated together up to this many rows, or entries of their Hessians. A CPU's must fit its caches.
_CPU_BATCH = 1 << 12
_DEVICE_BATCH = 1 << 16


def is_searchable(format: Format) -> bool:
    """At 8 bits there is little to gain, and the symmetric elements promise absmax scales."""
    return format.bits < 8


def _importance(stats: InputStats | None) -> Tensor | None:
    if stats is None or stats.squares is None:
        return None
    # A channel that was quiet in a few rows may not be in the next.
    return stats.squares + stats.squares.median() * (2 / stats.rows)


def _hessian(stats: InputStats, pooled: InputStats | None) -> Tensor | None:
    assert stats.hessian is not None and stats.sums is not None
    rows, columns = stats.rows, len(stats.hessian)
    mean = stats.sums * (_MEAN_SHARE / rows) ** 0.5
    centred = torch.addr(stats.hessian, mean, mean, alpha=-1)
    if pooled is not None and pooled.hessian is not None:
        borrowed = min(_POOLED_ROWS * columns, pooled.rows - rows)
        centred += pooled.hessian * (stats.hessian.trace() / pooled.hessian.trace() * borrowed / rows)
        rows += borrowed
    # The fewer rows there are to a column, the more of their correlations is sampling noise.
    shrinkage = _MIN_SHRINKAGE + _SHRINKAGE_ROWS * columns / (_SHRINKAGE_ROWS * columns + rows)
    if (hessian := regularized(centred, min(shrinkage, 1))) is None:
        return None
    hessian.addr_(mean, mean)
    if stats.first_tokens is not None:
        first = stats.first_tokens / stats.sequences
        usual = (stats.hessian.diagonal().median() * columns / stats.rows).sqrt()
        clip = (_FIRST_TOKEN_CLIP * usual / first.norm()).nan_to_num().clamp(max=1)
        first *= (_FIRST_TOKEN_SHARE * rows) ** 0.5 * clip
        hessian.addr_(first, first)
    return hessian


def _feedback(stats: InputStats | None, format: Format, pooled: InputStats | None) -> Feedback | None:
    if stats is None or stats.hessian is None or stats.rows < MIN_ROWS or (hessian := _hessian(stats, pooled)) is None:
        return None
    diagonal = hessian.diagonal()
    clip = (_MAX_CHANNEL_RATIO * diagonal.median() / diagonal).clamp_(max=1).sqrt_()
    hessian.mul_(clip).mul_(clip[:, None])
    order, damping = falling_order(diagonal, chosen_group(format)), diagonal.median() / 100
    while (feedback := Feedback.from_hessian(hessian, order)) and feedback.amplification() > _MAX_AMPLIFICATION:
        diagonal += damping
        damping *= 4
    return feedback


def _slabs(matrices: Tensor, format: Format, size: int) -> tuple[Tensor, ...]:
    """Pieces of `[..., N, K]`, cut between rows that share no scale."""
    rows = format.block[0] if format.block else 1 if format.granularity == "channel" else matrices.shape[-2]
    return matrices.split(max(size // (rows * matrices.shape[-1]), 1) * rows, -2)


def _searched(
    matrix: Tensor, format: Format, importance: Tensor | None, global_scale: Tensor | None
) -> tuple[list[Packed], str]:
    slabs = [searched(slab, format, importance, global_scale) for slab in _slabs(matrix, format, _SEARCH_SLAB)]
    return slabs, "search" if importance is None else "weighted search"


def _compensated(
    matrices: Tensor, format: Format, feedback: Feedback, global_scale: Tensor | None, outputs: OutputHessian | None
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
    stats: list[InputStats] | None = None,
    importance: Tensor | None = None,
    *,
    outputs: OutputHessian | None = None,
    shares_inputs: bool = False,
    peak: float = 0,
) -> tuple[Packed, list[str]]:
    """Quantize a finite matrix `[N, K]` or stack `[E, N, K]`, given the statistics of each matrix's inputs or none.

    `importance` `[..., K]` guides the search where there are no statistics. `outputs` is for a lone matrix. With
    `shares_inputs`, a stack's matrices read the same features, so that each can learn from the others' rows. A global
    scale leaves room for weights as large as `peak`. Also returns how each matrix was quantized.
    """
    if stats and stats[0].rows >= MIN_ROWS:
        stored = corrected_weight(stored, stats[0])
    global_scale = None
    if format.has_global_scale:  # As in plain rounding, the largest weight gets the largest level and scale.
        largest = format.code_range[1] * torch.finfo(format.scale_dtype).max
        global_scale = (torch.stack(stored.aminmax()).abs().max().float().clamp(min=peak) / largest).clamp(min=1e-37)
    matrices = stored if stored.dim() == 3 else stored[None]
    if stored.dim() == 3 and format.granularity == "tensor":
        matrices, stats, importance = stored.flatten(0, 1)[None], None, None
    known: list[InputStats | None] = [*stats] if stats else [None] * len(matrices)
    pooled = None
    if shares_inputs and stats:
        pooled = InputStats()
        for each in stats:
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
    costs = map(_importance, known) if stats or importance is None else importance.reshape(-1, columns)
    done = [
        results.get(index) or _searched(matrix, format, each, global_scale)
        for index, (matrix, each) in enumerate(zip(matrices, costs, strict=True))
    ]
    return _joined([slab for slabs, _ in done for slab in slabs], stored.shape), [method for _, method in done]
