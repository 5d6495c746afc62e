"""grouped_gemm, quant_gmm and moe. Routing stays on the device, and no launch depends on where the tokens go."""

from collections.abc import Hashable
from dataclasses import replace

import torch
from torch import Tensor

from qruntime.backend import Packed, Precision, Problem, Run
from qruntime_cuda.gpu import Gpu
from qruntime_cuda.launch import launcher
from qruntime_cuda.matmul import Matmul, slice_adder
from qruntime_cuda.method import method_for
from qruntime_cuda.specs import Routes

_FEW_SLOTS = 1024
"""Up to this many are routed by the kernel with the smaller block."""


def _empty_tiles(matmul: Matmul, rows: int, like: Tensor) -> tuple[Tensor, int]:
    """A table for the routing kernel to fill, and the rows of each tile in it."""
    plan = matmul.plan((rows, matmul.K), 1, True)
    return like.new_empty(plan.counts[1], 3, dtype=torch.int32), plan.tile.m


class GroupTiler:
    """Turns a group list, of `counts` or else of running totals, into a matmul's table of row tiles."""

    def __init__(self, matmul: Matmul, counts: bool) -> None:
        self.matmul, self._launch = matmul, launcher("tile_groups", matmul.gpu, counts, 256)

    def __call__(self, group_list: Tensor, rows: int) -> Tensor:
        tiles, height = _empty_tiles(self.matmul, rows, group_list)
        self._launch((self.matmul.experts + 1, 1), (tiles, group_list), (rows, self.matmul.experts, height))
        return tiles


def bind_grouped_gemm(problem: Problem, gpu: Gpu) -> Run:
    matmul = Matmul(problem, gpu)
    tiler = GroupTiler(matmul, problem.group_list_type == 1)

    def grouped_gemm(x: Tensor, w: Packed, bias: Tensor | None, x_scale: Tensor | None, group_list: Tensor) -> Tensor:
        return matmul.run(x, w, bias, x_scale, Routes(tiler(group_list, x.shape[0])))

    return grouped_gemm


def bind_quant_gmm(problem: Problem, gpu: Gpu) -> Run:
    matmul = Matmul(problem, gpu)
    tiler = GroupTiler(matmul, problem.group_list_type == 1)

    def quant_gmm(
        x: Tensor, weight: Tensor, scale: Tensor, x_scale: Tensor | None, bias: Tensor | None, group_list: Tensor
    ) -> Tensor:
        w = Packed(problem.encoding, problem.shape, (weight, scale))
        return matmul.run(x, w, bias, x_scale, Routes(tiler(group_list, x.shape[0])))

    return quant_gmm


def _stages(problem: Problem) -> tuple[Problem, Problem]:
    assert problem.down_encoding is not None and problem.down_shape is not None
    # One expert's share could overflow fp16 where the sum does not.
    share_dtype = torch.bfloat16 if problem.x_dtype == torch.bfloat16 else torch.float32
    return problem, replace(
        problem, encoding=problem.down_encoding, shape=problem.down_shape, activation=None, out_dtype=share_dtype
    )


def moe_matmuls(problem: Problem, gpu: Gpu) -> tuple[Matmul, Matmul]:
    first, second = _stages(problem)
    return Matmul(first, gpu, "gate_up"), Matmul(second, gpu, "down")


def moe_precision(problem: Problem, gpu: Gpu) -> Precision:
    first, second = (method_for(stage, gpu).precision for stage in _stages(problem))
    coarser = max(first, second, key=lambda precision: precision.sums)
    return replace(coarser, operands=max(first.operands, second.operands, torch.finfo(problem.x_dtype).eps / 2))


def moe_variant(first: Matmul, second: Matmul, slots: int) -> Hashable:
    return slots <= _FEW_SLOTS, first.variant(slots), second.variant(slots)


class SlotSorter:
    """Sorts each token's choices by expert, and gives the routes of moe's two matmuls."""

    def __init__(self, first: Matmul, second: Matmul) -> None:
        self._first, self._second = first, second
        self._few, self._many = (launcher("route", first.gpu, block, num_warps=8) for block in (512, 4096))

    def __call__(self, x: Tensor, ids: Tensor, weights: Tensor) -> tuple[Routes, Routes]:
        count, experts = x.shape[0] * ids.shape[1], self._first.experts
        slots = x.new_empty(count, dtype=torch.int32)
        first_tiles, first_height = _empty_tiles(self._first, count, x)
        second_tiles, second_height = _empty_tiles(self._second, count, x)
        route = self._few if count <= _FEW_SLOTS else self._many
        route((experts + 1, 1), (slots, first_tiles, second_tiles, ids), (count, experts, first_height, second_height))
        return Routes(first_tiles, slots), Routes(second_tiles, slots, weights)


def bind_moe(problem: Problem, gpu: Gpu) -> Run:
    first, second = moe_matmuls(problem, gpu)
    sort = SlotSorter(first, second)
    add_shares = {dtype: slice_adder(second.N, gpu) for dtype in (torch.bfloat16, torch.float32)}

    def moe(
        x: Tensor,
        gate_up: Packed,
        down: Packed,
        ids: Tensor,
        weights: Tensor,
        gate_up_bias: Tensor | None,
        down_bias: Tensor | None,
    ) -> Tensor:
        tokens = x.shape[0]
        to_first, to_second = sort(x, ids, weights)
        hidden = first.run(x, gate_up, gate_up_bias, None, to_first, ids.shape[1])
        shares = second.run(hidden, down, down_bias, None, to_second)
        return add_shares[shares.dtype](torch.empty_like(x), shares, tokens, shares.numel() // x.numel())

    return moe
