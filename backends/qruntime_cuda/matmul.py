"""Plan and launch one matmul: how x is prepared, and the tile and grid for each number of rows."""

import bisect
import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import torch
from torch import Tensor

from qruntime.backend import Packed, Problem, Shape
from qruntime_cuda.gpu import Gpu
from qruntime_cuda.launch import Launch, ceil_div, launcher
from qruntime_cuda.method import method_for
from qruntime_cuda.rounding import Form, Quantizer
from qruntime_cuda.specs import JoinedSizes, Routes, Steps, Tile
from qruntime_cuda.tiles import BUCKETS, tiles_for
from qruntime_cuda.weights import WeightReader, group_size

_FEWEST_COLUMNS_IN_A_SPLIT = 512
_MOST_SPLITS = 16


@dataclass(frozen=True, slots=True)
class MatmulLaunch:
    """The launch for one shape of x."""

    matmul: Launch
    grid: tuple[int, int]
    """Tiles, and splits of K."""
    counts: tuple[int, int, int, int]
    """Rows, row tiles, steps in a split, and top_k."""
    tile: Tile
    shape: Shape
    dtype: torch.dtype
    """Of what `matmul` writes."""
    summed_shape: Shape | None = None
    """Of the result, if that has splits to sum."""


def slice_adder(columns: int, gpu: Gpu, activation: str | None = None) -> Callable[[Tensor, Tensor, int, int], Tensor]:
    """Sums parts `[M, slices, N]` into y `[M, N]`; or with an activation, sums `[M, slices, 2N]` and gates it."""
    block, early = 1024, gpu.has_sm(90)  # It starts as the matmul's last programs end, and waits for them itself.
    options = {"launch_pdl": True} if early else {}
    launch = launcher("add_slices", gpu, columns, activation, early, 8, block, **options)
    blocks = ceil_div(columns, block)

    def add_slices(y: Tensor, parts: Tensor, rows: int, slices: int) -> Tensor:
        launch((rows * blocks, 1), (y, parts), (slices,))
        return y

    return add_slices


class Matmul:
    """A linear, grouped_gemm or quant_gmm problem, or as `stage` one of moe's two, on the `matmul` kernel."""

    kernel = "matmul"

    def __init__(self, problem: Problem, gpu: Gpu, stage: Literal["gate_up", "down"] | None = None) -> None:
        k_major, inputs = problem.op == "quant_gmm", problem.input_format
        shape = (problem.shape[0], problem.shape[2], problem.shape[1]) if k_major else problem.shape
        self.problem, self.gpu, self.stage = problem, gpu, stage
        self.experts = shape[0] if len(shape) == 3 else 0
        self.N, self.K = shape[-2:]
        self.method = method = method_for(problem, gpu)
        self.reader = WeightReader(problem.encoding, shape, gpu, problem.x_dtype, k_major)
        nibbles = method.in_bytes and problem.format.bits == 4
        self.shift_run = method.run if nibbles and self.reader.coding.shift else 0
        self.quantizer = None
        if inputs and (nibbles or not problem.x_is_quantized):
            form: Form = "interleaved" if nibbles else "operand" if method.in_bytes else "values"
            self.quantizer = Quantizer(inputs, self.K, gpu, problem.static_scale, form, self.shift_run)
        self.x_group = group_size(inputs, self.K) if inputs and method.in_bytes else 0
        self.x_scale_stride = ceil_div(self.K, self.x_group or self.K)
        if inputs and inputs.granularity == "tensor":
            self.x_scale_stride = 0
        gates = stage == "gate_up"
        self.columns = self.N // 2 if gates else self.N
        self._add_slices = slice_adder(self.columns, gpu, problem.activation if gates else None)
        sizes = "x".join(map(str, shape))
        self.key = f"{gpu.name}/{stage or problem.op}/{problem.format}/{sizes}/{problem.x_dtype}/{inputs}"
        self.key += "/in bytes" * nibbles  # Tiles that were tuned for the 16-bit matmul do not suit this one.
        self.use_tiles(tiles_for(self.key, gpu, method.family))

    def use_tiles(self, tiles: tuple[Tile, ...]) -> None:
        """One for each bucket of rows."""
        self.tiles = tiles
        self._matmul = functools.cache(self._make_launcher)
        self.plan = functools.lru_cache(maxsize=256)(self._make_plan)

    def bucket(self, rows: int) -> int:
        """Routing is uneven, so an expert is expected to get half as many again as its share."""
        return bisect.bisect_left(BUCKETS, min(rows, 3 * rows // (2 * self.experts)) if self.experts else rows)

    def _steps(self, tile: Tile, partial: bool) -> Steps:
        method, coding = self.method, self.reader.coding
        # Triton copies scales ahead of time only if each thread gets 4 bytes, so a few are fetched several times.
        copies = 4 * 32 * tile.warps // (tile.n * self.problem.encoding.scale_dtype.itemsize)
        scale_run = self.reader.scale_run(tile.k // max(copies, 1))
        side = tile.n // 2 if self.stage == "gate_up" else tile.n
        one_scale = coding.rows_per_scale % side == 0 and (self.stage != "gate_up" or self.columns % side == 0)
        # Where the weight need not pass through registers, a thread's sums can lie in two rows of x, with two scales.
        as_stored = method.in_bytes and coding.bits == 8 and self.problem.op != "quant_gmm"
        pays = tile.m >= 64 and (self.gpu.arch == 90 or self.x_group > 0) and (one_scale or not coding.group)
        return Steps(
            method.scaling,
            scale_run=scale_run,
            sums_run=min(method.run, tile.k),
            x_scale_run=min(method.run, tile.k // max(32 * tile.warps // tile.m, 1)),
            x_group=self.x_group,
            shift_run=self.shift_run,
            code_unit=method.code_unit,
            int8_in_pairs=method.int8_in_pairs,
            ragged_k=self.K % tile.k != 0,
            one_weight_scale=one_scale,
            x_on_the_left=as_stored and pays,
            fp32_dot="bf16x6" if self.gpu.is_rdna else "ieee" if self.gpu.is_amd else "tf32x3",
            wgmma=self.gpu.arch == 90,
            partial=partial,
            stage=self.stage,
            activation=self.problem.activation,
        )

    def _weight_constants(self) -> tuple[object, ...]:
        return (self.reader.numbers,)

    def _make_launcher(self, tile: Tile, partial: bool, no_bias: bool) -> Launch:
        """A moe problem does not say which stack has a bias, so each answer gets a launcher."""
        fixed = (self.x_scale_stride, *self._weight_constants(), self.reader.coding, self._steps(tile, partial))
        options = {"num_warps": tile.warps, "num_stages": tile.stages, "enable_fp_fusion": True}
        return launcher(self.kernel, self.gpu, *fixed, tile.m, tile.n, tile.k, tile.stages, **options)

    def _column_tiles(self, tile: Tile) -> int:
        return ceil_div(self.N, tile.n)

    def _wanted_splits(self, rows: int, bucket: int, tile: Tile) -> int:
        """A stack splits only in the lower half of its first bucket.

        A split matmul is another kernel. That way rows that double, as `precompiled` tries them, meet both kinds.
        """
        if self.problem.op == "quant_gmm" or bucket == len(BUCKETS) or (self.experts and self.bucket(2 * rows) > 0):
            return 1
        busy_row_tiles = min(rows, self.experts) if self.experts else ceil_div(BUCKETS[bucket], tile.m)
        wanted = tile.waves * self.gpu.multiprocessors // (busy_row_tiles * self._column_tiles(tile))
        # moe sums the results of "down" in any case, so there a split costs less.
        fewest_columns = _FEWEST_COLUMNS_IN_A_SPLIT // (2 if self.stage == "down" else 1)
        return max(min(wanted, self.K // fewest_columns, _MOST_SPLITS), 1)

    def _make_plan(self, x_shape: Shape, top_k: int, no_bias: bool) -> MatmulLaunch:
        leading = (x_shape[0] * top_k, *x_shape[1:-1]) if len(x_shape) > 1 else ()
        rows = math.prod(leading)
        bucket = self.bucket(rows)
        tile = self.tiles[bucket]
        if self.method.scaling == "sums" and tile.m > 16:  # There are registers for one run's sums only.
            tile = replace(tile, k=min(tile.k, self.method.run))
        if self.method.in_bytes:  # 8-bit instructions take 32 columns, and no split may cut one of x's sums.
            tile = replace(tile, k=max(tile.k, 32, self.shift_run))
        # For a stack this is `first_tile` of jit/row_tiles.py, past the last group.
        row_tiles = min(rows, rows // tile.m + self.experts + 1) if self.experts else ceil_div(rows, tile.m)
        steps = ceil_div(self.K, tile.k)
        steps_per_split = ceil_div(steps, self._wanted_splits(rows, bucket, tile))
        splits = ceil_div(steps, steps_per_split)
        grid = (row_tiles * self._column_tiles(tile), splits)
        counts = (rows, row_tiles, steps_per_split, top_k)
        launch, shape = (self._matmul(tile, splits > 1, no_bias), grid, counts, tile), (*leading, self.columns)
        if splits == 1:
            return MatmulLaunch(*launch, shape, self.problem.out_dtype)
        return MatmulLaunch(*launch, (rows, splits, self.N), torch.float32, None if self.stage == "down" else shape)

    def variant(self, rows: int) -> tuple[Tile, bool]:
        """What tells this many rows' compiled kernel from the others: its tile, and whether it splits K."""
        plan = self.plan((rows, self.K), 1, True)
        return plan.tile, plan.grid[1] > 1

    def run(
        self,
        x: Tensor,
        w: Packed,
        bias: Tensor | None,
        x_scale: Tensor | None,
        routes: Routes | None = None,
        top_k: int = 1,
    ) -> Tensor:
        """x is `[..., K]`. gate_up uses each row `top_k` times, and down may return `[M, splits, N]`."""
        plan, x_sums = self.plan(x.shape, top_k, bias is None), None
        if self.quantizer:
            x, x_scale, x_sums = self.quantizer(x, x_scale)
        y = self.multiply(x, x_scale, x_sums, w, bias, routes, top_k)
        if plan.summed_shape is None:
            return y
        total = x.new_empty(size=plan.summed_shape, dtype=self.problem.out_dtype)
        return self._add_slices(total, y, plan.counts[0], plan.grid[1])

    def multiply(
        self,
        x: Tensor,
        x_scale: Tensor | None,
        x_sums: Tensor | None,
        w: Packed,
        bias: Tensor | None,
        routes: Routes | None = None,
        top_k: int = 1,
    ) -> Tensor:
        """The one launch, from what the `quantizer` gives. If it splits K, the result is fp32 `[M, splits, N]`."""
        plan = self.plan(x.shape, top_k, bias is None)
        y = x.new_empty(size=plan.shape, dtype=plan.dtype)
        inputs = (x, x_scale if self.method.in_bytes else None, x_sums)
        tensors = (y, *inputs, bias, *self.reader.tensors(w.parts), *(routes or (None, None, None)))
        plan.matmul(plan.grid, tensors, plan.counts)
        return y


class JoinedMatmul(Matmul):
    """Two or three matrices of one format, whose results lie side by side. The problem's N is the sum of `sizes`."""

    kernel = "joined_matmul"

    def __init__(self, problem: Problem, gpu: Gpu, sizes: tuple[int, ...]) -> None:
        super().__init__(problem, gpu)
        self.sizes = sizes
        self.reader = WeightReader(problem.encoding, (sizes[0], self.K), gpu, problem.x_dtype)

    def _weight_constants(self) -> tuple[object, ...]:
        return self.reader.numbers, JoinedSizes(*self.sizes)

    def _column_tiles(self, tile: Tile) -> int:
        return sum(ceil_div(size, tile.n) for size in self.sizes)

    def multiply_each(
        self,
        x: Tensor,
        x_scale: Tensor | None,
        x_sums: Tensor | None,
        weights: Sequence[Packed],
        biases: Sequence[Tensor | None],
    ) -> Tensor:
        plan = self.plan(x.shape, 1, biases[0] is None)
        y = x.new_empty(size=plan.shape, dtype=plan.dtype)
        each = [t for w, bias in zip(weights, biases, strict=True) for t in (bias, *self.reader.tensors(w.parts))]
        inputs = (x, x_scale if self.method.in_bytes else None, x_sums)
        plan.matmul(plan.grid, (y, *inputs, *each, *[None] * (12 - len(each))), plan.counts[:3])
        return y
