"""grouped_gemm, quant_gmm and moe. Routing stays on the device, and no launch depends on where the tokens go."""

from dataclasses import replace

import torch
from torch import Tensor

from qruntime.backend import Packed, Precision, Problem, Run
from qruntime_cuda.gpu import Gpu
from qruntime_cuda.launch import launch
from qruntime_cuda.product import Product, add_slices
from qruntime_cuda.specs import Routes

MOST_EXPERTS = 2047
"""Each program searches the whole group list, in registers."""


def bind_grouped_gemm(problem: Problem, gpu: Gpu) -> Run:
    product = Product(problem, gpu)

    def grouped_gemm(x: Tensor, w: Packed, bias: Tensor | None, x_scale: Tensor | None, group_list: Tensor) -> Tensor:
        return product(x, w.parts, bias, x_scale, Routes(group_list, product.experts))

    return grouped_gemm


def bind_quant_gmm(problem: Problem, gpu: Gpu) -> Run:
    product = Product(problem, gpu)

    def quant_gmm(
        x: Tensor, weight: Tensor, scale: Tensor, x_scale: Tensor | None, bias: Tensor | None, group_list: Tensor
    ) -> Tensor:
        return product(x, (weight, scale), bias, x_scale, Routes(group_list, product.experts))

    return quant_gmm


def moe_products(problem: Problem, gpu: Gpu) -> tuple[Product, Product]:
    assert problem.down_encoding is not None and problem.down_shape is not None
    first = replace(problem, group_list_type=1)
    # One expert's share could overflow fp16 where the sum does not.
    share_dtype = torch.bfloat16 if problem.x_dtype == torch.bfloat16 else torch.float32
    second = replace(
        first, encoding=problem.down_encoding, shape=problem.down_shape, activation=None, out_dtype=share_dtype
    )
    return Product(first, gpu, "gate_up"), Product(second, gpu, "down")


def moe_precision(problem: Problem, gpu: Gpu) -> Precision:
    first, second = (product.precision for product in moe_products(problem, gpu))
    coarser = max(first, second, key=lambda precision: precision.sums)
    return replace(coarser, operands=max(first.operands, second.operands, torch.finfo(problem.x_dtype).eps / 2))


def bind_moe(problem: Problem, gpu: Gpu) -> Run:
    first, second = moe_products(problem, gpu)
    experts = first.experts

    def moe(
        x: Tensor,
        gate_up: Packed,
        down: Packed,
        ids: Tensor,
        weights: Tensor,
        gate_up_bias: Tensor | None,
        down_bias: Tensor | None,
    ) -> Tensor:
        tokens, top_k = x.shape[0], ids.shape[1]
        count = tokens * top_k
        slots = torch.empty(count, dtype=torch.int32, device=x.device)
        sizes = torch.empty(experts, dtype=torch.int64, device=x.device)
        block = 512 if count <= 1024 else 4096
        launch("route", (experts + 1,), slots, sizes, ids, count, experts, block, num_warps=8)
        routes = Routes(sizes, experts, slots, weights, top_k)
        hidden = first(x, gate_up.parts, gate_up_bias, None, routes)
        shares = second(hidden, down.parts, down_bias, None, routes)
        return add_slices(shares.view(tokens, top_k, -1), 1, problem.out_dtype)

    return moe
