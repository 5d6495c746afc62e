"""Error compensation: round one column at a time, and let the other columns make up for its error.

The first sweep is GPTQ (Frantar et al., 2022). With small groups it runs on several candidate grids at once, and each
group keeps the one that cost it the least. Later sweeps round each column again, now knowing the errors of all the
others, and refit the grids. Every group stays in its place, so the result needs no permutation.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from qruntime._accuracy.feedback import Feedback
from qruntime._accuracy.grid import Grid, reciprocal, snap_, storable
from qruntime._accuracy.search import candidate_grids, search_grid
from qruntime._accuracy.zero_points import WithZeroPoints
from qruntime._quant.format import Format

# Errors reach the columns of their own batch one by one, and all other columns in one matmul.
_BATCH = 64
_CANDIDATE_BATCH = 16
_LATER_SWEEPS = 2


def chosen_group(format: Format) -> int | None:
    """The size of the groups, if their grids are chosen while compensating. Larger groups gain too little from that."""
    return format.group_size if format.granularity == "group" and 8 <= (format.group_size or 0) <= 128 else None


class _Parabola(NamedTuple):
    """What it saves to add `a * levels + b` steps to a group's values. Each field broadcasts to `[B, 1, N]`."""

    aa: Tensor
    ab: Tensor
    bb: Tensor
    ga: Tensor
    gb: Tensor

    @staticmethod
    def of(
        hessian: Tensor,
        levels: Tensor,
        slope: Tensor | None = None,
        errors: Tensor | None = None,
        work: Sequence[Tensor | None] = (None, None),
    ) -> "_Parabola":
        """Takes the cost's `slope` at the group's columns; or their `errors`, if no other columns count."""
        sums, pulled = hessian.sum(1, keepdim=True), torch.bmm(hessian, levels, out=work[0])
        if slope is not None:
            ga, gb = (slope * levels).sum(1, True), slope.sum(1, True)
        else:
            assert errors is not None
            ga, gb = torch.mul(pulled, errors, out=work[1]).sum(1, True), sums @ errors
        return _Parabola(pulled.mul_(levels).sum(1, True), sums @ levels, sums.sum(2, True), ga, gb)

    def best_a(self, format: Format) -> Tensor:
        aa, ab, bb, ga, gb = self
        a = (ga * bb - gb * ab) / (aa * bb - ab * ab) if format.kind == "uint" else ga / aa
        return a.nan_to_num_(0.0).clamp_(-0.5, 0.5)

    def best_b(self, a: Tensor) -> Tensor:
        return (self.gb - a * self.ab) / self.bb

    def gain(self, a: Tensor, b: Tensor) -> Tensor:
        return a * (2 * (self.ga - b * self.ab) - a * self.aa) + b * (2 * self.gb - b * self.bb)

    def greatest_gain(self, format: Format) -> Tensor:
        a = self.best_a(format)
        return self.gain(a, self.best_b(a) if format.kind == "uint" else torch.zeros_like(a))


class _Rounding:
    """B matrices as `[B, K, N]`, with their columns in the feedback's order. Grids are `[B, groups, N]`."""

    def __init__(self, weights: Tensor, format: Format, feedback: Feedback, global_scale: Tensor | None) -> None:
        self.format, self.feedback, self.global_scale = format, feedback, global_scale
        self.can_refit = not isinstance(format, WithZeroPoints)
        self.matrices = torch.arange(len(weights), device=weights.device)[:, None]
        self.exact = weights.mT.contiguous()[self.matrices, feedback.order]
        self.errors, self.levels = torch.zeros_like(self.exact), torch.empty_like(self.exact)
        columns, size = weights.shape[2], chosen_group(format) or _BATCH
        self.batches = [slice(start, min(start + size, columns)) for start in range(0, columns, size)]
        self.groups = feedback.order // (format.group_size or columns)
        shape = (len(weights), -(-columns // (format.group_size or columns)), weights.shape[1])
        self.steps, self.offsets = weights.new_empty(shape), weights.new_empty(shape)
        self.scratch = weights.new_empty(0)  # Fresh pages for each group would cost as much as its arithmetic.

    def _grid_at(self, columns: slice) -> tuple[Tensor, Tensor]:
        index = self.matrices, self.groups[:, columns]
        return self.steps[index], self.offsets[index]

    def _settle(self, batch: slice, step: Tensor, offset: Tensor) -> None:
        """Give a group, whose levels are known, its grid."""
        index = self.matrices, self.groups[:, batch.start, None]
        self.steps[index], self.offsets[index] = step, offset
        torch.addcmul(self.exact[:, batch] - offset, self.levels[:, batch], step, value=-1, out=self.errors[:, batch])

    def sweep(self, batch: slice, is_first: bool) -> None:
        """Round these columns on the grids that they have."""
        step, offset = self._grid_at(batch)
        exact, own = self.exact[:, batch] - offset, self.errors[:, batch]
        if is_first:
            shares, known = self.feedback.shares[:, batch], slice(batch.start)
        else:
            hessian, known = self.feedback.hessian[:, batch], slice(None)
            shares = hessian / hessian[:, :, batch].diagonal(dim1=1, dim2=2)[..., None]
            shares[:, :, batch].diagonal(dim1=1, dim2=2).zero_()
        near = shares[:, :, batch]
        wanted = torch.baddbmm(exact, shares[:, :, known], self.errors[:, known]).baddbmm_(near, own, alpha=-1)
        columns = (each.split(1, 1) for each in (wanted, own, exact, near, step, reciprocal(step)))
        for level, error, value, share, size, inverse in zip(*columns, strict=True):
            snap_(level.baddbmm_(share, own).mul_(inverse), self.format)
            torch.addcmul(value, level, size, value=-1, out=error)
        self.levels[:, batch] = wanted

    def choose(self, batch: slice, is_pruned: Tensor) -> None:
        """Round one group on each of C grids, and keep the best for each row. `is_pruned` is `[B, groups, N]`."""
        shares, costs = self.feedback.shares[:, batch, batch], self.feedback.costs[:, None, batch]
        is_pruned = is_pruned[self.matrices, self.groups[:, batch.start, None]]
        exact = self.exact[:, batch].masked_fill(is_pruned, 0)
        wanted = exact + self.feedback.correction(batch, self.errors).masked_fill_(is_pruned, 0)
        # A column that matters little is asked for large corrections, which must not stretch the grid.
        covered = torch.lerp(exact, wanted, (costs / costs.mean(2, keepdim=True)).clamp_(max=1).mT)
        steps, offsets = candidate_grids(covered, self.format, self.global_scale)  # [B, C, N]
        # In units of each candidate's step, as [B, size, C * N].
        errors, levels, *work = self.scratch.resize_(4, *wanted.shape[:2], steps[0].numel())
        by_candidate = errors.unflatten(2, steps.shape[1:])
        torch.sub(wanted[:, :, None], offsets[:, None], out=by_candidate).mul_(reciprocal(steps)[:, None])
        cost = torch.zeros_like(errors[:, :1])
        for start in range(0, wanted.shape[1], _CANDIDATE_BATCH):
            part = slice(start, start + _CANDIDATE_BATCH)
            own, near = errors[:, part], shares[:, part, part]
            misses = work[0][:, part].copy_(own).baddbmm_(shares[:, part, :start], errors[:, :start])
            columns = (each.split(1, 1) for each in (misses, own, levels[:, part], near))
            for index, (miss, error, level, share) in enumerate(zip(*columns, strict=True)):
                if index:
                    miss.baddbmm_(share[:, :, :index], own[:, :index])
                error.sub_(snap_(miss, self.format, out=level))
            cost.baddbmm_(costs[:, :, part], misses.sub_(levels[:, part]).square_())
        factor = shares + torch.eye(wanted.shape[1], dtype=shares.dtype, device=shares.device)
        hessian = (factor.mT * costs) @ factor  # Of this group's errors, once the later columns have made up for them.
        is_fine = self.can_refit and self.format.scale_dtype.itemsize > 1
        if is_fine:
            cost -= _Parabola.of(hessian, levels, errors=errors, work=work).greatest_gain(self.format)
        size = steps * reciprocal(steps.abs().amax(1, keepdim=True))
        best = (cost.view_as(steps) * size.square()).masked_fill_(size == 0, torch.inf).argmin(1, keepdim=True)

        def chosen(values: Tensor) -> Tensor:
            index = best[:, None].expand(-1, values.shape[1], -1, -1)
            return values.unflatten(2, steps.shape[1:]).gather(2, index)[:, :, 0]

        self.levels[:, batch] = chosen(levels)
        grid = steps.gather(1, best), offsets.gather(1, best)
        if is_fine:
            grid = self._moved(*grid, _Parabola.of(hessian, self.levels[:, batch], errors=chosen(errors)))
        self._settle(batch, *grid)

    def refit(self, batch: slice) -> None:
        """Give one group the step and offset that suit its levels best."""
        step, offset = self._grid_at(slice(batch.start, batch.start + 1))
        hessian = self.feedback.hessian[:, batch]
        slope = (hessian @ self.errors).mul_(reciprocal(step))
        self._settle(
            batch, *self._moved(step, offset, _Parabola.of(hessian[:, :, batch], self.levels[:, batch], slope))
        )

    def _moved(self, step: Tensor, offset: Tensor, parabola: _Parabola) -> tuple[Tensor, Tensor]:
        """The storable grid nearest to the parabola's lowest point, where that is better."""
        new_step = storable(step * (1 + parabola.best_a(self.format)), self.format, self.global_scale)
        a, new_offset = (new_step - step) * reciprocal(step), offset
        if self.format.kind == "uint":
            new_offset = (offset + step * parabola.best_b(a)).to(self.format.scale_dtype).float()
        is_better = parabola.gain(a, (new_offset - offset) * reciprocal(step)) > 0
        return new_step.where(is_better, step), new_offset.where(is_better, offset)

    def in_weight_order(self, values: Tensor) -> Tensor:
        return values[self.matrices, self.feedback.order.argsort(1)].mT


def compensate(
    weights: Tensor, format: Format, feedback: Feedback, global_scale: Tensor | None, originals: Tensor | None = None
) -> list[tuple[Grid, Tensor]]:
    """The grid and the levels for each of the fp32 matrices `[B, N, K]`.

    Groups that are all zeros stay so. If the weights have been corrected already, `originals` shows where those are.
    """
    rounding, group = _Rounding(weights, format, feedback, global_scale), chosen_group(format)
    if group:
        is_zero = (weights if originals is None else originals) == 0
        is_pruned = torch.stack([part.all(2) for part in is_zero.split(group, 2)], 1)
        for batch in rounding.batches:
            rounding.choose(batch, is_pruned)
    else:
        importance = feedback.costs.gather(1, feedback.order.argsort(1))
        grids = [
            search_grid(weight, format, each, global_scale) for weight, each in zip(weights, importance, strict=True)
        ]
        for index, grid in enumerate(grids):
            rounding.steps[index], rounding.offsets[index] = grid.per_group(weights.shape[1:])
        for batch in rounding.batches:
            rounding.sweep(batch, is_first=True)
    for batch in rounding.batches * _LATER_SWEEPS:
        rounding.sweep(batch, is_first=False)
        if group and rounding.can_refit:
            rounding.refit(batch)
    if group:
        pairs = zip(rounding.steps.mT.contiguous(), rounding.offsets.mT.contiguous(), strict=True)
        grids = [Grid(format, step, offset, global_scale) for step, offset in pairs]
    return list(zip(grids, rounding.in_weight_order(rounding.levels), strict=True))
