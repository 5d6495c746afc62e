"""Quantize one weight as well as what is known of its inputs allows."""

import torch
from torch import Tensor

from qruntime._accuracy.compensate import Feedback, compensated_levels
from qruntime._accuracy.moments import Moments
from qruntime._accuracy.search import search_grid
from qruntime._quant.format import Format
from qruntime._quant.packed import Packed

# With fewer rows than this, a matrix's statistics say nothing about how its inputs vary together.
MIN_ROWS = 32
_MIN_SHRINKAGE = 0.04
# Attention rests on a sequence's first token, so an error there reaches every other. It counts as this share of all
# the rows, unless it is already more than _LOUD times the usual size.
_FIRST_TOKEN_SHARE = 0.2
_LOUD = 10
# Weights that are in fp32 at once. Compensation pays for each column of each slab, so it takes larger ones.
_SEARCH_SLAB = 1 << 21
_COMPENSATION_SLAB = 1 << 25


def is_searchable(format: Format) -> bool:
    """At 8 bits there is little to gain, and the symmetric elements promise absmax scales."""
    return format.bits < 8


def _importance(moments: Moments | None) -> Tensor | None:
    if moments is None or moments.squares is None:
        return None
    # A channel that was quiet in a few rows may not be in the next.
    return moments.squares + moments.squares.median() * (2 / moments.rows)


def _feedback(moments: Moments | None) -> Feedback | None:
    if moments is None or moments.products is None or moments.rows < MIN_ROWS:
        return None
    columns, first = len(moments.products), None
    if moments.firsts is not None:
        first = moments.firsts / moments.sequences
        usual = (moments.products.diagonal().median() * columns / moments.rows).sqrt()
        first *= (_FIRST_TOKEN_SHARE * moments.rows) ** 0.5 * (_LOUD * usual / first.norm()).nan_to_num().clamp(max=1)
    # The fewer rows there are to a column, the more of their correlations is chance.
    shrinkage = _MIN_SHRINKAGE + 1.5 * columns / (1.5 * columns + moments.rows)
    return Feedback.from_moment(moments.products, min(shrinkage, 1), first)


def _fit_matrix(
    matrix: Tensor, format: Format, moments: Moments | None, global_scale: Tensor | None
) -> tuple[list[Packed], str]:
    feedback = _feedback(moments)
    importance = _importance(moments) if feedback is None else feedback.importance
    rows = format.block[0] if format.block else 1 if format.granularity == "channel" else len(matrix)
    slab_size = _SEARCH_SLAB if feedback is None else _COMPENSATION_SLAB
    slabs = []
    for slab in matrix.split(max(slab_size // (rows * matrix.shape[1]), 1) * rows):
        slab = slab.float()
        grid = search_grid(slab, format, importance, global_scale)
        levels = grid.nearest_levels(slab) if feedback is None else compensated_levels(slab, grid, feedback)
        slabs.append(grid.pack(levels))
    return slabs, "gptq" if feedback else "search" if importance is None else "weighted search"


def _joined(slabs: list[Packed], shape: torch.Size) -> Packed:
    encoding, parts = slabs[0].encoding, []
    for index, (size, dtype) in enumerate(encoding.canonical_parts(tuple(shape)).values()):
        pieces = [slab.parts[index] for slab in slabs]
        is_shared = size == ()
        joined = pieces[0] if is_shared else torch.cat([piece.view(-1).view(torch.uint8) for piece in pieces])
        parts.append(joined.view(dtype).view(size))
    return Packed(encoding, tuple(shape), tuple(parts))


def fit(
    stored: Tensor, format: Format, moments: list[Moments] | None = None, *, peak: float = 0
) -> tuple[Packed, list[str]]:
    """Quantize a finite matrix `[N, K]` or stack `[E, N, K]`, given the moments of each matrix's inputs or none.

    A global scale leaves room for weights as large as `peak`. Also returns how each matrix was quantized.
    """
    global_scale = None
    if format.has_global_scale:  # As in plain rounding, the largest weight gets the largest level and scale.
        largest = format.code_range[1] * torch.finfo(format.scale_dtype).max
        global_scale = (torch.stack(stored.aminmax()).abs().max().float().clamp(min=peak) / largest).clamp(min=1e-37)
    if stored.dim() == 3 and format.granularity == "tensor":
        matrices, moments = [stored.flatten(0, 1)], None
    else:
        matrices = list(stored) if stored.dim() == 3 else [stored]
    slabs, methods = [], []
    for index, matrix in enumerate(matrices):
        packed, method = _fit_matrix(matrix, format, moments[index] if moments else None, global_scale)
        slabs += packed
        methods.append(method)
    return _joined(slabs, stored.shape), methods
