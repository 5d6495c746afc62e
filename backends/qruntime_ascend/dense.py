"""`linear` by `npu_quant_matmul` (int8 by int8) and `npu_weight_quant_batchmatmul` (bf16 by int8 or int4)."""

from collections.abc import Callable

import torch
from torch import Tensor

from qruntime.backend import Kernel, Op, Packed, Precision, Problem, Run
from qruntime_ascend.codes import first_columns, pad_columns
from qruntime_ascend.inputs import bfloat16_rows, integer_rows, is_float_or_int8, with_quantizer
from qruntime_ascend.layout import Storage, WeightOperands
from qruntime_ascend.limits import BFLOAT16, MAX_SIDE, is_integer_pair, why_not_weight, why_not_weight_only

_SLICE_COLUMNS = MAX_SIDE // 512 * 512


def _in_slices(matmul: Callable[..., Tensor], codes: Tensor, *by_column: Tensor | None) -> Tensor:
    """Run `matmul(codes, *by_column)` within the limit on N, which the output heads of large vocabularies pass."""
    if codes.shape[1] <= MAX_SIDE:
        return matmul(codes, *by_column)
    results = []
    for start in range(0, codes.shape[1], _SLICE_COLUMNS):
        columns = slice(start, start + _SLICE_COLUMNS)
        # Each slice of a matrix stays the transpose of a contiguous one.
        operands = (t if t is None else t[columns] if t.dim() == 1 else t.T[columns].T for t in (codes, *by_column))
        results.append(matmul(*operands))
    return torch.cat(results, dim=1)


def integer_matmul(
    x: Tensor, token_scale: Tensor, w: WeightOperands, bias: Tensor | None, dtype: torch.dtype
) -> Tensor:
    def matmul(codes: Tensor, scale: Tensor, bias: Tensor | None) -> Tensor:
        if dtype != torch.float32:
            y: Tensor = torch.ops.npu.npu_quant_matmul(
                x, codes, scale, pertoken_scale=token_scale, bias=bias, output_dtype=dtype
            )
            return y
        # There is no fp32 output, but there are the unscaled sums.
        y = torch.ops.npu.npu_quant_matmul(x, codes, scale, output_dtype=torch.int32) * scale * token_scale.unsqueeze(1)
        return y if bias is None else y + bias

    return _in_slices(matmul, w.codes, w.wide_scale, bias if bias is None or bias.dtype == dtype else bias.float())


def weight_only_matmul(x: Tensor, w: WeightOperands, bias: Tensor | None) -> Tensor:
    """x and the result are bf16."""

    def matmul(codes: Tensor, scale: Tensor, offset: Tensor | None, bias: Tensor | None) -> Tensor:
        y: Tensor = torch.ops.npu.npu_weight_quant_batchmatmul(x, codes, scale, offset, None, None, bias, w.group)
        return y

    bias = None if bias is None else pad_columns(bias.float(), w.scale.shape[-1])
    return first_columns(_in_slices(matmul, w.codes, w.scale, w.offset, bias), w.columns)


class IntegerLinear(Kernel):
    name = "quant_matmul"
    op: Op = "linear"

    def offers(self, problem: Problem) -> bool:
        return is_integer_pair(problem.format, problem.shape[-1], problem.input_format)

    def why_not(self, problem: Problem) -> str | None:
        return why_not_weight(problem.format, problem.shape)

    def precision(self, problem: Problem) -> Precision:
        return with_quantizer(Precision(), problem)

    def bind(self, problem: Problem) -> Run:
        storage, format = Storage(problem.encoding, problem.shape), problem.input_format
        assert format is not None

        def run(x: Tensor, w: Packed, bias: Tensor | None, input_scale: Tensor | None) -> Tensor:
            return integer_matmul(*integer_rows(x, format, input_scale), storage.weight(w), bias, problem.out_dtype)

        return run


class WeightOnlyLinear(Kernel):
    name = "weight_quant_batchmatmul"
    op: Op = "linear"

    def offers(self, problem: Problem) -> bool:
        return is_float_or_int8(problem.input_format)

    def why_not(self, problem: Problem) -> str | None:
        return why_not_weight_only(problem)

    def precision(self, problem: Problem) -> Precision:
        return with_quantizer(BFLOAT16, problem)

    def bind(self, problem: Problem) -> Run:
        storage = Storage(problem.encoding, problem.shape)

        def run(x: Tensor, w: Packed, bias: Tensor | None, input_scale: Tensor | None) -> Tensor:
            rows = bfloat16_rows(x, problem.input_format, input_scale)
            return weight_only_matmul(rows, storage.weight(w), bias).to(problem.out_dtype)

        return run
