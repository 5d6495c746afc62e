"""The range search: for each group, the scale and offset with the least importance-weighted squared error.

A candidate moves the two ends of a group's range by a fraction of a step. Its codes then get their best scale and
offset by least squares, so a few candidates do the work of a fine grid.
"""

import itertools
import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from qruntime._accuracy.grid import Grid, level_of_bin, reciprocal, snap_, storable
from qruntime._accuracy.zero_points import WithZeroPoints, search_zero_points
from qruntime._dispatch.registry import installed_backends
from qruntime._ops.registration import LIBRARY
from qruntime._quant.format import Format
from qruntime._quant.packed import Encoding, Packed

# Weights that are searched at once on a CPU, so that every candidate finds them in the cache.
_CPU_CHUNK = 1 << 18
_DEVICE_CHUNK = 1 << 24
# A channel that the statistics never saw active still keeps this share of the median importance.
_MIN_IMPORTANCE = 1e-3

_CANDIDATES = 32
_REACH = 1.05

Moves = list[tuple[float, float]]


def _may_flip(format: Format) -> bool:
    """iq4's levels are not symmetric, and its scales may be negative, so each group can face either way."""
    return format.element == "iq4"


def _flipping_moves(count: int) -> Moves:
    """Both signs of the step, from 0.8 to 1.14 times plain rounding's."""
    factors = [(-1) ** i * (0.8 + 0.34 * i / (count - 1)) for i in range(count)]
    return [((1 - factor) / 2,) * 2 for factor in factors]


def _moves(format: Format, count: int, outward: float, inward: float) -> Moves:
    """Moves of a range's lower and upper end, as shares of the range."""
    if format.kind == "uint":  # The R2 sequence, which covers a square evenly at any length.
        points = [((0.5 + 0.7548777 * i) % 1, (0.5 + 0.5698403 * i) % 1) for i in range(count)]
    else:
        points = [(i / (count - 1), i / (count - 1)) for i in range(count)]
    return [(a * (outward + inward) - outward, b * (outward + inward) - outward) for a, b in points]


def _rounds(format: Format, size: int) -> list[Moves]:
    """Each round starts from the best of the one before. More candidates than these gain under 2% of the error."""
    refit = [(0.0, 0.0)]
    if format.scale_dtype == torch.float8_e8m0fnu:  # Powers of two: twice the scale, the same, and half.
        return [[(-0.5, -0.5), *refit, (0.25, 0.25)]]
    if format.has_global_scale:  # nvfp4's largest value may be better off at level 4 than at 6.
        return [_moves(format, 10, 0.3, 0.12), refit]
    if _may_flip(format):
        return [_flipping_moves(12), refit]
    # The longer a group, the more steps its extremes lie beyond the bulk of its values.
    length = max(size / 64, 1)
    steps = length**0.5 if format.kind == "uint" else 3 * length**0.25
    reach = min(steps / (2**format.bits - 1), 0.4)
    closer = [[*refit, *_moves(format, 6, reach / 6, reach / 6)]] if size > 256 else []
    return [_moves(format, 8, reach / 3, reach), *closer, refit]


def _round_up(values: Tensor, dtype: torch.dtype) -> Tensor:
    """The least bf16 or fp32 number that is no less, as fp32."""
    if dtype == torch.float32:
        return values
    return ((values.view(torch.int32) + (values > 0) * 0xFFFF).int() & -0x10000).view(torch.float32)


def _full_range(low: Tensor, high: Tensor, format: Format, global_scale: Tensor | None) -> tuple[Tensor, Tensor]:
    """Plain rounding's step and offset."""
    (least, greatest), dtype = format.code_range, format.scale_dtype
    if format.kind == "uint":
        offset = -_round_up(-low, dtype)
        return _round_up((high - offset) / greatest, dtype), offset
    step = torch.maximum(high / greatest, low / max(least, -127)).abs()
    step = storable(step, format, global_scale) if dtype.itemsize == 1 else _round_up(step, dtype)
    return step, torch.zeros_like(low)


def candidate_grids(values: Tensor, format: Format, global_scale: Tensor | None) -> tuple[Tensor, Tensor]:
    """Steps and offsets `[B, candidates, N]` that are worth a try for groups `[B, size, N]`, as they can be stored."""
    low, high = values.amin(1, keepdim=True), values.amax(1, keepdim=True)
    if isinstance(format, WithZeroPoints):
        low, high = low.clamp(max=0), high.clamp(min=0)
    step, offset = _full_range(low, high, format, global_scale)
    if format.scale_dtype.itemsize == 1:
        moves = _rounds(format, values.shape[1])[0]
    elif _may_flip(format):
        moves = _flipping_moves(_CANDIDATES)
    else:
        count, reach = (_CANDIDATES, _REACH) if format.kind == "uint" else (_CANDIDATES // 2, 2.5)
        moves = _moves(format, count, 0, min(reach / (2**format.bits - 1), 0.3))
    below, above = step.new_tensor(moves).T[..., None]
    if format.kind == "uint":
        offset = (offset + step * below * format.code_range[1]).to(format.scale_dtype).float()
    steps = storable(step * (1 - below - above), format, global_scale)
    if isinstance(format, WithZeroPoints):
        offset = -format.zero_points(steps, offset) * steps
    return steps, offset.expand_as(steps)


class _Groups:
    """Some groups as `[groups, size, rows]`, which makes every sum over a group one matmul with the importance.

    The values are moved and scaled to lie within -1 and 1, so their squares neither overflow nor vanish.
    """

    def __init__(self, values: Tensor, importance: Tensor, format: Format, global_scale: Tensor | None) -> None:
        self.format, self.global_scale = format, global_scale
        self.importance = importance / importance.sum(2, keepdim=True)  # [groups, 1, size]
        self.low, self.high = values.amin(1, keepdim=True), values.amax(1, keepdim=True)
        self.is_asymmetric = format.kind == "uint"
        self.centre = self.importance @ values if self.is_asymmetric else torch.zeros_like(self.low)
        self.unit = torch.maximum(self.high - self.centre, self.centre - self.low).clamp(min=1e-37)
        self.values = (values - self.centre).div_(self.unit)
        self.work = torch.empty_like(self.values)

    def _storable(self, step: Tensor) -> Tensor:
        return storable(step, self.format, self.global_scale)

    def _levels(self, slope: Tensor, intercept: Tensor) -> Tensor:
        torch.mul(self.values, slope, out=self.work)
        return snap_(self.work.add_(intercept) if self.is_asymmetric else self.work, self.format)

    def _to_levels(self, step: Tensor, offset: Tensor) -> tuple[Tensor, Tensor]:
        """The slope and intercept that turn the normalized values into levels."""
        inverse = reciprocal(step)
        return self.unit * inverse, (self.centre - offset) * inverse

    def _error(self, step: Tensor, offset: Tensor) -> Tensor:
        miss = self._levels(*self._to_levels(step, offset)).mul_(step / self.unit).sub_(self.values)
        return self.importance @ miss.add_((offset - self.centre) / self.unit).square_()

    def _best_move(self, step: Tensor, offset: Tensor, moves: Moves) -> tuple[Tensor, Tensor]:
        below, above = step.new_tensor(moves).T[..., None, None, None]
        steps = self._storable(step * (1 - below - above))  # [moves, groups, 1, rows]
        offsets = offset + step * below * (self.format.code_range[1] if self.is_asymmetric else 0)
        mean, square, cross = (torch.zeros_like(steps) for _ in range(3))
        product = torch.empty_like(self.values)
        for index, (slope, intercept) in enumerate(zip(*self._to_levels(steps, offsets), strict=True)):
            levels = self._levels(slope, intercept)
            if self.is_asymmetric:
                levels -= torch.bmm(self.importance, levels, out=mean[index])
            torch.bmm(self.importance, torch.mul(levels, self.values, out=product), out=cross[index])
            torch.bmm(self.importance, levels.square_(), out=square[index])
        fitted = (cross / square).nan_to_num_(0.0, 0.0, 0.0)
        steps = self._storable(fitted.where(fitted * steps > 0, 0) * self.unit)  # A step keeps its move's sign.
        slopes = steps / self.unit
        # The error, less the values' own mean square, which all the candidates share.
        best = (slopes * (slopes * square - 2 * cross)).min(0, keepdim=True).indices
        step = steps.gather(0, best)[0]
        offset = self.centre - step * mean.gather(0, best)[0]
        return step, offset.to(self.format.scale_dtype).float() if self.is_asymmetric else offset

    def search(self, rounds: list[Moves]) -> tuple[Tensor, Tensor]:
        plain = step, offset = _full_range(self.low, self.high, self.format, self.global_scale)
        for moves in rounds:
            step, offset = self._best_move(step, offset, moves)
        is_better = self._error(step, offset) < self._error(*plain)
        return torch.where(is_better, step, plain[0]), torch.where(is_better, offset, plain[1])


def _block_shape(format: Format, shape: torch.Size) -> tuple[int, int]:
    rows, columns = format.block or (1 if format.granularity == "channel" else shape[0], shape[1])
    return min(rows, shape[0]), min(columns, shape[1])


def _floored(importance: Tensor | None, weight: Tensor) -> Tensor:
    """`[K]`, positive and at most about 1."""
    if importance is None or not importance.any():
        return torch.ones_like(weight[0], dtype=torch.float32)
    importance = importance / importance.max()
    return importance + _MIN_IMPORTANCE * importance.median().clamp(min=1e-6)


def search_grid(weight: Tensor, format: Format, importance: Tensor | None, global_scale: Tensor | None = None) -> Grid:
    """The grid for an fp32 matrix `[N, K]`. `importance` `[K]` is the cost of a squared error in each column."""
    rounds = _rounds(format, math.prod(_block_shape(format, weight.shape)))
    return _search_grid(weight, format, _floored(importance, weight), global_scale, rounds)


def _search_grid(
    weight: Tensor, format: Format, importance: Tensor, global_scale: Tensor | None, rounds: list[Moves]
) -> Grid:
    rows, columns = _block_shape(format, weight.shape)
    short_rows, short_columns = -weight.shape[0] % rows, -weight.shape[1] % columns
    importance = F.pad(importance, (0, short_columns)).view(-1, 1, columns).repeat(1, 1, rows)
    if short_rows or short_columns:  # Repeating the edge leaves the range of a partial block as it is.
        weight = F.pad(weight[None], (0, short_columns, 0, short_rows), mode="replicate")[0]
    blocks = weight.unflatten(1, (-1, columns)).unflatten(0, (-1, rows)).permute(2, 1, 3, 0)

    chunk = _CPU_CHUNK if weight.is_cpu else _DEVICE_CHUNK
    across = min(max(chunk // (rows * columns), 1), blocks.shape[3])
    down = max(chunk // (rows * columns * across), 1)
    step, offset = (weight.new_empty(blocks.shape[0], 1, blocks.shape[3]) for _ in range(2))
    for group in range(0, blocks.shape[0], down):
        for row in range(0, blocks.shape[3], across):
            part = (slice(group, group + down), ..., slice(row, row + across))
            values = blocks[part].contiguous().flatten(1, 2)
            if isinstance(format, WithZeroPoints):
                step[part], offset[part] = search_zero_points(values, importance[part[0]], format)
            else:
                step[part], offset[part] = _Groups(values, importance[part[0]], format, global_scale).search(rounds)
    return Grid(format, step[:, 0].T.contiguous(), offset[:, 0].T.contiguous(), global_scale)


def _search_in_torch(
    weight: Tensor, importance: Tensor, format: str, moves: Tensor, round_sizes: Sequence[int], _: Tensor | None
) -> list[Tensor]:
    weight, rounds = weight.float(), [each.tolist() for each in moves.split_with_sizes(round_sizes)]
    grid = _search_grid(weight, Format.parse(format), importance, None, rounds)
    return list(grid.pack(grid.nearest_levels(weight)).parts)


# From a matrix to its canonical parts. A backend may register a kernel for its device, as the CPU's does.
LIBRARY.define(
    "search_ranges(Tensor weight, Tensor importance, str format, Tensor moves, int[] round_sizes, "
    "Tensor? level_of_bin) -> Tensor[]"
)
LIBRARY.impl("search_ranges", _search_in_torch, "CompositeExplicitAutograd")


def searched(weight: Tensor, format: Format, importance: Tensor | None, global_scale: Tensor | None = None) -> Packed:
    """A float matrix `[N, K]` on the grid that `search_grid` finds."""
    has_plain_scales = format.granularity in ("group", "channel") and format.scale_dtype.itemsize > 1
    if not has_plain_scales or isinstance(format, WithZeroPoints):
        grid = search_grid(weight := weight.float(), format, importance, global_scale)
        return grid.pack(grid.nearest_levels(weight))
    installed_backends()  # They register their kernels when they are discovered.
    rounds = _rounds(format, _block_shape(format, weight.shape)[1])
    moves = torch.tensor([*itertools.chain(*rounds)], dtype=torch.float32, device="cpu")
    table = level_of_bin(format, weight.device) if format.table else None
    options = format.name, moves, [len(each) for each in rounds], table
    parts = torch.ops.qruntime.search_ranges(weight, _floored(importance, weight), *options)
    return Packed(Encoding.default(format), tuple(weight.shape), tuple(parts))
