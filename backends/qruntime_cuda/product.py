"""Plan one product: how x is prepared, where the scales apply, and the tile and grid for each number of rows."""

import bisect
from dataclasses import dataclass, replace
from typing import Literal

import torch
from torch import Tensor

from qruntime.backend import Precision, Problem
from qruntime_cuda.gpu import Gpu
from qruntime_cuda.launch import ceil_div, launch, next_power_of_two
from qruntime_cuda.rounding import Quantizer
from qruntime_cuda.specs import Routes, Steps, Tile
from qruntime_cuda.tiles import BUCKETS, Family, shipped_tiles, tuned_tiles
from qruntime_cuda.weights import WeightReader, group_size

LONGEST_INT32_SUM = 2**17 - 1
"""A product of two int8 reaches 2**14."""
FP8_PRECISION = Precision(sums=2.0**-13, sum_length=128)
"""fp8 tensor cores keep about 14 bits of a sum, and truncate."""

_TENSOR_CORE_SUMS = 2.0**-23  # fp32, truncated.
_THREE_TF32_PRODUCTS = 2.0**-21
_RESCALE_STEP = 128
_FEWEST_COLUMNS_IN_A_SPLIT = 512
_MOST_SPLITS = 16


def why_not_in_bytes(problem: Problem, gpu: Gpu) -> str | None:
    """Why x and the weight cannot meet on the 8-bit tensor cores. Then x is rounded through its format instead."""
    weight, inputs, columns = problem.format, problem.input_format, problem.shape[-1]
    if inputs is None or weight.bits != 8 or weight.kind != inputs.kind:
        return f"8-bit tensor cores take int8 by int8 or fp8 by fp8, got {inputs} by {weight}"
    for format in (weight, inputs):
        if format.kind == "float8" and not gpu.reads_float8(format.element):
            return f"sm_{gpu.arch} cannot multiply {format.element}"
        if group_size(format, columns) % _RESCALE_STEP:
            return f"rescaling 8-bit sums pays only for groups that are multiples of {_RESCALE_STEP}, got {format}"
    return None


def add_slices(parts: Tensor, axis: Literal[0, 1], dtype: torch.dtype) -> Tensor:
    """Sum `[slices, M, N]` over axis 0, or `[M, slices, N]` over axis 1."""
    slices, rows, columns = parts.shape[axis], parts.shape[1 - axis], parts.shape[2]
    y = torch.empty((rows, columns), dtype=dtype, device=parts.device)
    steps, block = (1, slices) if axis else (rows, 1), 1024
    launch("add_slices", (rows * ceil_div(columns, block),), y, parts, columns, slices, *steps, 8, block)
    return y


@dataclass(frozen=True)
class Plan:
    """The launch for one bucket of rows."""

    tile: Tile
    steps: Steps
    splits: int
    steps_per_split: int


class Product:
    """A linear, grouped_gemm or quant_gmm problem, or as `stage` one of moe's two, on the `matmul` kernel."""

    def __init__(self, problem: Problem, gpu: Gpu, stage: Literal["gate_up", "down"] | None = None) -> None:
        k_major, inputs = problem.op == "quant_gmm", problem.input_format
        shape = (problem.shape[0], problem.shape[2], problem.shape[1]) if k_major else problem.shape
        self.problem, self.gpu, self.stage = problem, gpu, stage
        self.experts = shape[0] if len(shape) == 3 else 0
        self.N, self.K = shape[-2:]
        self.in_bytes = k_major or why_not_in_bytes(problem, gpu) is None
        self.reader = WeightReader(problem.encoding, shape, gpu, problem.x_dtype, k_major)
        self.quantizer = None
        if inputs and not problem.x_is_quantized:
            self.quantizer = Quantizer(inputs, self.K, gpu, problem.static_scale, keep_float=not self.in_bytes)
        self.x_group = group_size(inputs, self.K) if inputs and self.in_bytes else 0
        self.x_scale_stride = ceil_div(self.K, self.x_group or self.K)
        if inputs and inputs.granularity == "tensor":
            self.x_scale_stride = 0
        self.scaling, self.family = self._scaling_and_family()
        sizes = "x".join(map(str, shape))
        self.key = f"{gpu.name}/{stage or problem.op}/{problem.format}/{sizes}/{problem.x_dtype}/{inputs}"
        tiles = tuned_tiles().get(self.key) or shipped_tiles(gpu.arch, self.family)
        self.plans = [self.plan(bucket, tile) for bucket, tile in enumerate(tiles)]

    def _scaling_and_family(self) -> tuple[Literal["result", "weights", "sums"], Family]:
        coding = self.reader.coding
        if self.in_bytes:
            in_int32 = coding.kind == "int" and not coding.group and not self.x_group and self.K <= LONGEST_INT32_SUM
            if self.problem.op == "quant_gmm":  # Its weights turn in registers, so it needs the smaller tiles too.
                return "result", "rescaled"
            return ("result", "int8") if in_int32 else ("sums", "rescaled")
        # Without wgmma, x is in registers too, and zero points would spill them in the longer steps.
        short_steps = coding.bits == 8 or (coding.shift == "zero_point" and self.gpu.arch != 90)
        family: Family = "bytes" if short_steps else "packed"
        if self.problem.x_dtype == torch.float32 or coding.group % 16 or self.K % 16:
            family = "general"
        return "weights" if coding.group or coding.shift else "result", family

    @property
    def precision(self) -> Precision:
        if self.in_bytes:
            return FP8_PRECISION if self.reader.coding.kind == "float8" else Precision()
        if self.problem.x_dtype == torch.float32:
            return Precision(_THREE_TF32_PRODUCTS, _TENSOR_CORE_SUMS)
        if self.scaling == "weights" or self.reader.coding.kind == "table" or self.quantizer:
            return Precision(torch.finfo(self.problem.x_dtype).eps / 2, _TENSOR_CORE_SUMS)
        return Precision(sums=_TENSOR_CORE_SUMS)

    def plan(self, bucket: int, tile: Tile) -> Plan:
        if self.scaling == "sums":
            tile = replace(tile, k=min(tile.k, _RESCALE_STEP))
        # Triton copies scales ahead of time only if each thread gets 4 bytes, so a few are fetched several times.
        copies = 4 * 32 * tile.warps // (tile.n * self.problem.encoding.scale_dtype.itemsize)
        steps = Steps(
            self.scaling,
            scale_run=self.reader.scale_run(tile.k // max(copies, 1)),
            x_group=self.x_group,
            ragged_k=self.K % tile.k != 0,
            expert_block=next_power_of_two(self.experts + 1) if self.experts else 0,
            counts=self.problem.group_list_type == 1,
            stage=self.stage,
            activation=self.problem.activation,
        )
        splits, all_steps = 1, ceil_div(self.K, tile.k)
        if bucket < len(BUCKETS) and not self.experts:
            programs = ceil_div(BUCKETS[bucket], tile.m) * ceil_div(self.N, tile.n)
            wanted = tile.waves * self.gpu.multiprocessors // programs
            splits = max(min(wanted, self.K // _FEWEST_COLUMNS_IN_A_SPLIT, _MOST_SPLITS), 1)
        steps_per_split = ceil_div(all_steps, splits)
        return Plan(tile, steps, ceil_div(all_steps, steps_per_split), steps_per_split)

    def bucket(self, rows: int) -> int:
        """Routing is uneven, so an expert is expected to get half as many again as its share."""
        return bisect.bisect_left(BUCKETS, min(rows, 3 * rows // (2 * self.experts)) if self.experts else rows)

    def __call__(
        self,
        x: Tensor,
        parts: tuple[Tensor, ...],
        bias: Tensor | None,
        x_scale: Tensor | None,
        routes: Routes | None = None,
    ) -> Tensor:
        if self.quantizer:
            x, x_scale = self.quantizer(x, x_scale)
        rows, columns = x.shape[0], self.N
        if routes and self.stage == "gate_up":
            rows, columns = rows * routes.top_k, columns // 2
        plan, dtype = self.plans[self.bucket(rows)], self.problem.out_dtype
        tile, splits = plan.tile, plan.splits
        # At worst every group, and the rows past the last, ends in a tile of one row.
        row_tiles = (rows + min(self.experts + 1, rows) * (tile.m - 1)) // tile.m
        if splits > 1:
            y = torch.empty((splits, rows, columns), dtype=torch.float32, device=x.device)
        else:
            y = torch.empty((rows, columns), dtype=dtype, device=x.device)
        launch(
            "matmul",
            (row_tiles * ceil_div(self.N, tile.n), splits),
            *(y, x, x_scale if self.in_bytes else None, self.x_scale_stride, self.reader.arguments(parts), bias),
            *(routes, rows, row_tiles, plan.steps_per_split, self.reader.coding, plan.steps),
            *(tile.m, tile.n, tile.k, tile.stages),
            num_warps=tile.warps,
            num_stages=tile.stages,
            enable_fp_fusion=True,
        )
        return add_slices(y, 0, dtype) if splits > 1 else y
