"""The kernels' Python side. Each call allocates its result, and does the rest in one native call."""

import functools
import math

import torch
from torch import Tensor

from qruntime.backend import CANONICAL, Kernel, Op, Packed, Precision, Problem, Run
from qruntime_cpu import _native
from qruntime_cpu.describe import CPU, activation_number, allocate, dtype_number, encoding_fields, input_fields


class NativeKernel(Kernel):
    def __init__(self, op: Op, isa: str, kernels: "_native.Kernels") -> None:
        self.op = op
        self.name = f"{op}_{isa}"
        self.kernels = kernels

    def why_not(self, problem: Problem) -> str | None:
        return None


class Quantize(NativeKernel):
    def bind(self, problem: Problem) -> Run:
        encoding, shape = problem.encoding, problem.shape
        fields, specs = encoding_fields(encoding, shape), encoding.canonical_parts(shape).values()
        x_type = dtype_number(problem.x_dtype)

        def run(x: Tensor, scale: Tensor | None) -> Packed:
            data, new_scale, *others = allocate(specs)
            parts = (data, new_scale if scale is None else scale, *others)
            _native.quantize(self.kernels, x, x_type, fields, parts, scale is not None)
            return Packed(encoding, shape, parts)

        return run


class Dequantize(NativeKernel):
    def bind(self, problem: Problem) -> Run:
        shape, dtype = problem.shape, problem.out_dtype
        fields, rows, out_type = encoding_fields(problem.encoding, shape), math.prod(shape[:-1]), dtype_number(dtype)

        def run(w: Packed) -> Tensor:
            out = torch.empty(shape, dtype=dtype, device=CPU)
            _native.dequantize(self.kernels, fields, w.parts, 0, 0, rows, out, out_type)
            return out

        return run


def is_weight_only_bf16(problem: Problem) -> bool:
    return problem.x_dtype == problem.out_dtype == torch.bfloat16 and problem.input_format is None


class MatmulKernel(NativeKernel):
    def why_not(self, problem: Problem) -> str | None:
        for encoding in (problem.encoding, problem.down_encoding):
            if encoding and encoding.format.bits < 8 and encoding.layout == CANONICAL:
                return f"{encoding.format} weights must be packed for the CPU"
        return None

    def precision(self, problem: Problem) -> Precision:
        return Precision(operands=2.0**-8) if self.uses_bf16(problem) else Precision()

    def uses_bf16(self, problem: Problem) -> bool:
        """Whether many rows meet weights that are rounded to bf16, in the processor's bf16 dot product."""
        return is_weight_only_bf16(problem) and _native.multiplies_bf16(self.kernels)


class NativeMatmul(MatmulKernel):
    """linear and grouped_gemm."""

    ignores_shapes = rotates = True

    def bind(self, problem: Problem) -> Run:
        (width, depth), dtype = problem.shape[-2:], problem.out_dtype
        plan = _native.plan_matmul(
            self.kernels,
            encoding_fields(problem.encoding, problem.shape),
            input_fields(problem.x_dtype, problem.input_format, depth, problem.rotation, self.uses_bf16(problem)),
            dtype_number(problem.bias_dtype),
            dtype_number(dtype),
            problem.group_list_type,
        )
        matmul, empty_like = _native.matmul, torch.empty_like
        # Allocating is the largest part of a small call, and copying a description is the cheapest way to do it.
        one_row = functools.cache(lambda rank: torch.empty((1,) * (rank - 1) + (width,), dtype=dtype, device=CPU))

        def run(
            x: Tensor, w: Packed, bias: Tensor | None, input_scale: Tensor | None, group_list: Tensor | None = None
        ) -> Tensor:
            rows = x.numel() // depth
            out = empty_like(one_row(x.dim())) if rows == 1 else x.new_empty(*x.shape[:-1], width, dtype=dtype)
            matmul(plan, rows, x, w.parts, bias, input_scale, group_list, out)
            return out

        return run


class Moe(MatmulKernel):
    rotates = True

    def offers(self, problem: Problem) -> bool:
        # One scale for all routed rows needs all of them at once, so the core composes that from grouped_gemm.
        return problem.input_format is None or problem.input_format.granularity != "tensor"

    def bind(self, problem: Problem) -> Run:
        assert problem.down_encoding and problem.down_shape
        (_, hidden, inner), dtype = problem.down_shape, problem.out_dtype
        plan = _native.plan_moe(
            self.kernels,
            encoding_fields(problem.encoding, problem.shape),
            input_fields(problem.x_dtype, problem.input_format, hidden, problem.rotation, self.uses_bf16(problem)),
            encoding_fields(problem.down_encoding, problem.down_shape),
            input_fields(torch.float32, problem.input_format, inner, problem.down_rotation, self.uses_bf16(problem)),
            activation_number(problem.activation),
            dtype_number(problem.bias_dtype),
            dtype_number(dtype),
        )

        def run(
            x: Tensor,
            gate_up: Packed,
            down: Packed,
            ids: Tensor,
            weights: Tensor,
            gate_up_bias: Tensor | None,
            down_bias: Tensor | None,
        ) -> Tensor:
            tokens, top_k = ids.shape
            out = torch.empty(tokens, hidden, dtype=dtype, device=CPU)
            _native.moe(plan, gate_up.parts, gate_up_bias, down.parts, down_bias, x, tokens, top_k, ids, weights, out)
            return out

        return run


class QuantGmm(NativeKernel):
    def bind(self, problem: Problem) -> Run:
        (experts, depth, width), dtype = problem.shape, problem.out_dtype
        activation, out_type = activation_number(problem.activation), dtype_number(dtype)

        def run(
            x: Tensor, weight: Tensor, scale: Tensor, token_scale: Tensor | None, bias: Tensor | None, groups: Tensor
        ) -> Tensor:
            rows = x.shape[0]
            out = torch.empty(rows, width, dtype=dtype, device=CPU)
            operands = (x, weight, rows, depth, width, scale, token_scale, bias)
            _native.quant_gmm(
                self.kernels, *operands, activation, out, out_type, groups, experts, problem.group_list_type
            )
            return out

        return run
