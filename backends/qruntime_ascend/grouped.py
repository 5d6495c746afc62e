"""`grouped_gemm` by `npu_grouped_matmul`. That leaves rows past the last group unwritten, so they may hold anything."""

import functools
from dataclasses import dataclass

import torch
from torch import Tensor

from qruntime.backend import Op, Packed, Precision, Problem, Run, group_ends
from qruntime_ascend import dense
from qruntime_ascend.codes import first_columns, pad_columns
from qruntime_ascend.inputs import bfloat16_rows, integer_rows, with_quantizer
from qruntime_ascend.layout import Storage, WeightOperands
from qruntime_ascend.limits import BFLOAT16, Chip, is_int4_pair, why_not_weight_only
from qruntime_ascend.nz import to_nd_with_warning

ONE_OUTPUT, SPLIT_ROWS = 3, 0  # The vendor's `split_item` and `group_type`.
TOTALS, COUNTS = 0, 1  # The values of `group_list_type`.


@dataclass
class Groups:
    """A group list that is known to be valid for this many rows."""

    group_list: Tensor
    group_list_type: int
    rows: int

    @staticmethod
    def clamped(group_list: Tensor, group_list_type: int, rows: int) -> "Groups":
        return Groups(group_ends(group_list, group_list_type, rows), TOTALS, rows)

    @property
    def is_single(self) -> bool:
        """The grouped matmul refuses one expert, so that goes to a dense matmul."""
        return self.group_list.shape[0] == 1

    @property
    def counted(self) -> "Groups":
        """The same groups as counts, for the operators that read nothing else."""
        if self.group_list_type == COUNTS:
            return self
        starts = torch.cat([self.group_list.new_zeros(1), self.group_list[:-1]])
        return Groups(self.group_list - starts, COUNTS, self.rows)

    @functools.cached_property
    def _ends(self) -> Tensor:
        """In int32: A2 and A3 leave `cumsum` of int64 to their AI CPU, as they do every `searchsorted`."""
        return self.group_list.int().cumsum(0, dtype=torch.int32) if self.group_list_type == COUNTS else self.group_list

    @functools.cached_property
    def _row_numbers(self) -> Tensor:
        return torch.arange(self.rows, dtype=self._ends.dtype, device=self._ends.device).unsqueeze(1)

    @functools.cached_property
    def _experts(self) -> Tensor:
        return (self._row_numbers >= self._ends[:-1]).sum(1, dtype=torch.int32)

    def for_each_row(self, by_expert: Tensor) -> Tensor:
        """`[E, N]` to `[M, N]`."""
        return by_expert.index_select(0, self._experts)

    def clear_unwritten(self, y: Tensor) -> Tensor:
        return torch.where(self._row_numbers < self._ends[-1], y, y.new_zeros(()))

    def matmul(
        self, x: Tensor, weight: Tensor, dtype: torch.dtype, act_type: int = 0, **operands: Tensor | None
    ) -> Tensor:
        """x `[M, K]` by weight `[E, K, N]`. `operands` are the vendor's optional ones, by the vendor's names."""
        y: Tensor = torch.ops.npu.npu_grouped_matmul.default(
            [x],
            [weight],
            **{name: [tensor] for name, tensor in operands.items() if tensor is not None},
            group_list=self.group_list,
            group_list_type=self.group_list_type,
            split_item=ONE_OUTPUT,
            group_type=SPLIT_ROWS,
            act_type=act_type,
            output_dtype=dtype,
        )[0]
        return y


def integer_matmul(
    x: Tensor, token_scale: Tensor, w: WeightOperands, bias: Tensor | None, groups: Groups, dtype: torch.dtype
) -> Tensor:
    """int8 by int8, or by int4, which gives no fp32."""
    if groups.is_single:
        return dense.integer_matmul(x, token_scale, w, None if bias is None else bias[0], dtype)
    if w.coded_scale is not None:
        y = groups.counted.matmul(
            x, w.codes, dtype, scale=w.coded_scale, bias=w.correction, per_token_scale=token_scale
        )
        y = first_columns(y, w.columns)
    elif dtype == torch.float32:
        assert w.wide_scale is not None
        y = groups.matmul(x, w.codes, torch.int32) * groups.for_each_row(w.wide_scale) * token_scale.unsqueeze(1)
    else:  # bf16 output takes only bf16 scales, and fp16 output only fp32 ones.
        scale = w.scale if dtype == torch.bfloat16 else w.wide_scale
        y = groups.matmul(x, w.codes, dtype, scale=scale, per_token_scale=token_scale)
    # The vendor's bias is an integer, added before the scales.
    return y if bias is None else (y + groups.for_each_row(bias)).to(dtype)


def weight_only_matmul(x: Tensor, w: WeightOperands, bias: Tensor | None, groups: Groups) -> Tensor:
    """x and the result are bf16."""
    if groups.is_single:
        return dense.weight_only_matmul(x, w, None if bias is None else bias[0])
    x = pad_columns(x, w.codes.shape[1])
    bias = None if bias is None else pad_columns(bias.float(), w.scale.shape[-1])
    codes = to_nd_with_warning(w.codes) if w.fits_nz else w.codes
    y = groups.matmul(x, codes, x.dtype, bias=bias, antiquant_scale=w.scale, antiquant_offset=w.offset)
    if w.group_offset is not None:  # An offset meets every input of its group, and so their sum.
        y = y + groups.matmul(x.unflatten(1, (-1, w.group)).sum(2), w.group_offset, x.dtype)
    return first_columns(y, w.columns)


class IntegerGroupedGemm(dense.IntegerLinear):
    name = "grouped_matmul_int8"
    op: Op = "grouped_gemm"

    def precision(self, problem: Problem) -> Precision:
        # bf16 output has bf16 scales, and a bias is added to a result that is rounded already.
        return with_quantizer(Precision(operands=torch.finfo(problem.out_dtype).eps / 2), problem)

    def matmul_dtype(self, problem: Problem) -> torch.dtype:
        return problem.out_dtype

    def bind(self, problem: Problem) -> Run:
        storage, format = Storage(problem.encoding, problem.shape), problem.input_format
        dtype = self.matmul_dtype(problem)
        assert format is not None

        def run(x: Tensor, w: Packed, bias: Tensor | None, input_scale: Tensor | None, group_list: Tensor) -> Tensor:
            groups = Groups.clamped(group_list, problem.group_list_type, x.shape[0])
            y = integer_matmul(*integer_rows(x, format, input_scale), storage.weight(w), bias, groups, dtype)
            return groups.clear_unwritten(y).to(problem.out_dtype)

        return run


class Int4GroupedGemm(IntegerGroupedGemm):
    name = "grouped_matmul_int4"

    def __init__(self, chip: Chip) -> None:
        self.chip = chip

    def offers(self, problem: Problem) -> bool:
        return is_int4_pair(problem.format, problem.shape, problem.input_format, self.chip)

    def why_not(self, problem: Problem) -> str | None:
        return why_not_weight_only(problem)

    def precision(self, problem: Problem) -> Precision:
        return with_quantizer(BFLOAT16, problem)

    def matmul_dtype(self, problem: Problem) -> torch.dtype:
        return torch.bfloat16


class WeightOnlyGroupedGemm(dense.WeightOnlyLinear):
    name = "grouped_matmul_weight_only"
    op: Op = "grouped_gemm"

    def bind(self, problem: Problem) -> Run:
        storage = Storage(problem.encoding, problem.shape)

        def run(x: Tensor, w: Packed, bias: Tensor | None, input_scale: Tensor | None, group_list: Tensor) -> Tensor:
            groups = Groups.clamped(group_list, problem.group_list_type, x.shape[0])
            y = weight_only_matmul(bfloat16_rows(x, problem.input_format, input_scale), storage.weight(w), bias, groups)
            return groups.clear_unwritten(y).to(problem.out_dtype)

        return run
