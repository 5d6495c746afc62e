"""Use the Hessian of a layer's outputs too, so that rounding errors move to where they change the loss least.

This is the output side of YAQA (Tseng et al., 2025), with the rows in a few rounds and not one by one. Attention's
queries and keys gain the most, since the model sees only their dot products.
"""

import torch
from torch import Tensor

from qruntime._accuracy.feedback import Feedback, falling_order, regularized
from qruntime._accuracy.gptq import compensate
from qruntime._accuracy.grid import Grid
from qruntime._accuracy.statistics import OutputHessian
from qruntime._quant.format import Format

# Each round is one more pass over the columns, so a weight gets them by the share of its error that they should save.
_ROUNDS_BY_GAIN = ((0.2, 8), (0.1, 4))


def row_feedback(weight: Tensor, format: Format, outputs: OutputHessian) -> tuple[Feedback, int] | None:
    """For each block of rows, and the number of rounds. None where that would not pay, or rows share their scales."""
    if outputs.blocks is None or format.granularity not in ("group", "channel"):
        return None
    blocks, size, _ = outputs.blocks.shape
    noises = (weight / weight.abs().max()).square().mean(1).view(blocks, size)  # A row's error grows with its values.
    each = []
    for block, noise in zip(outputs.blocks, noises, strict=True):
        hessian = regularized(block, 0.15 + 0.85 * 4 * size / (4 * size + outputs.rows))
        found = None if hessian is None else Feedback.from_hessian(hessian, falling_order(hessian.diagonal() * noise))
        if found is None:
            return None
        each.append(found)
    feedback = Feedback.joined(each)
    noises = noises.gather(1, feedback.order) * outputs.blocks.amax((1, 2))[:, None] / outputs.blocks.max()
    gain = 1 - (feedback.costs * noises).sum() / (feedback.hessian.diagonal(dim1=1, dim2=2) * noises).sum()
    return next(((feedback, rounds) for least, rounds in _ROUNDS_BY_GAIN if gain > least), None)


def compensate_both_ways(
    weight: Tensor, format: Format, columns: Feedback, rows: Feedback, rounds: int, global_scale: Tensor | None
) -> tuple[Grid, Tensor]:
    """The grid and the levels for an fp32 matrix `[N, K]`."""
    blocks, size = rows.order.shape
    order = rows.order + size * torch.arange(blocks, device=weight.device)[:, None]
    errors, levels = weight.new_empty(blocks, size, weight.shape[1]), torch.empty_like(weight)
    steps, offsets = (weight.new_empty(format.scale_shape(weight.shape)) for _ in range(2))
    count = -(-size // rounds)
    for start in range(0, size, count):
        part = slice(start, start + count)
        index = order[:, part].flatten()
        exact = weight[index]
        wanted = exact + rows.correction(part, errors).flatten(0, 1)
        wanted.masked_fill_(~exact.any(1, keepdim=True), 0)
        [(grid, found)] = compensate(wanted[None], format, columns, global_scale, exact[None])
        steps[index], offsets[index], levels[index] = grid.step, grid.offset, found
        errors[:, part] = (exact - grid.values(found)).unflatten(0, (blocks, -1))
    return Grid(format, steps, offsets, global_scale), levels
