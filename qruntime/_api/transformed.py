"""What a weight's transform adds to a matmul: one step before the kernel, and one after.

Autograd and compilers see both as torch's own operators.
"""

from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from qruntime._dispatch.interface import Problem, Run
from qruntime._dispatch.selection import rotating_kernel
from qruntime._ops.groups import expert_of_each, float_grouped_gemm
from qruntime._ops.matmuls import matmul_kernel
from qruntime._quant.transform import Transform
from qruntime._tensor.qtensor import QTensor


def moved_input(transform: Transform, x: Tensor, ends: Tensor | None = None) -> Tensor:
    """x scaled, permuted and rotated. For a stack, `ends` are the running totals of each expert's rows."""
    if not transform.moves_inputs:
        return x
    x = x.dequantize() if isinstance(x, QTensor) else x
    if ends is None or (transform.channel_scale is None and transform.permutation is None):
        moved = transform.moved(x)
    else:  # Each row gets the transform of its expert.
        experts = expert_of_each(x.shape[0], ends)
        own = Transform(transform.channel_scale, transform.permutation, transform.rotation).map(lambda t: t[experts])
        moved = own.moved(x.unsqueeze(1)).squeeze(1)
    return moved if x.is_cpu else moved.to(x.dtype)  # Accelerators' kernels are tuned for 16 bits.


def rotated_matmul(problem: Problem, rotation: int) -> Run:
    """For the shortcuts: the matmul that rotates x first, inside the kernel where that can."""
    if not rotation:
        return matmul_kernel(problem)
    if run := rotating_kernel(problem, rotation):
        return run
    transform = Transform(rotation=rotation)
    matmul = matmul_kernel(replace(problem, x_dtype=torch.float32) if problem.device.type == "cpu" else problem)

    def rotate_and_multiply(x: Tensor, *rest: Any) -> Tensor:
        return matmul(moved_input(transform, x), *rest)

    return rotate_and_multiply


def plus_low_rank(transform: Transform, y: Tensor, x: Tensor, ends: Tensor | None = None) -> Tensor:
    """`y + x @ down.T @ up.T`, where x is neither transformed nor quantized."""
    if transform.up is None or transform.down is None:
        return y
    dtype = torch.promote_types(x.dtype, y.dtype)
    x = x.dequantize(dtype) if isinstance(x, QTensor) else x.to(dtype)
    down, up = transform.down.to(dtype), transform.up.to(dtype)
    if ends is None:
        return y + F.linear(F.linear(x, down), up).to(y.dtype)
    return y + float_grouped_gemm(float_grouped_gemm(x, down, ends), up, ends).to(y.dtype)
