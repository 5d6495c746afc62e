"""The first half of an expert in as few operators as the weight allows: matmul, SwiGLU, and int8 quantization.

In a graph the fused matmul is an op of our own. torch-npu's Meta function has no result for int4 with groups, its
converter leaves int4 as int32, and only at run time can a weight be asked whether it is in the NZ format.
"""

import torch
from torch import Tensor

from qruntime_ascend import nz
from qruntime_ascend.grouped import COUNTS, Groups, integer_matmul
from qruntime_ascend.host import holds_data
from qruntime_ascend.layout import WeightOperands
from qruntime_ascend.limits import Chip

Rows = tuple[Tensor, Tensor]
"""int8 codes, and an fp32 scale for each row."""

# On I, which is half of the matmul's N.
_WIDTH_MULTIPLE, _MAX_FUSED_WIDTH, _MAX_DEQUANT_WIDTH = 64, 5120, 10496
_DYNAMIC = 1  # The `quant_mode` of `npu_dequant_swiglu_quant`.


def _in_two(x: Tensor, token_scale: Tensor, codes: Tensor, scale: Tensor, counts: Tensor) -> Rows:
    sums = Groups(counts, COUNTS, x.shape[0]).matmul(x, codes, torch.int32)
    hidden: Rows = torch.ops.npu.npu_dequant_swiglu_quant(
        sums,
        weight_scale=scale,
        activation_scale=token_scale,
        group_index=counts,
        activate_left=True,
        quant_mode=_DYNAMIC,
    )
    return hidden


def _in_one(
    x: Tensor,
    token_scale: Tensor,
    codes: Tensor,
    scale: Tensor,
    correction: Tensor | None,
    counts: Tensor,
    needs_nz: bool,
    needs_dtype: bool = False,
) -> Rows:
    """`scale` is `[E, N]`, or `[E, groups, N]`. int4 codes come with a `correction`."""
    if needs_nz and not nz.is_nz(codes):
        return _in_two(x, token_scale, codes, scale, counts)
    int4 = {} if correction is None else {"weight_assist_matrix": [correction], "dequant_mode": scale.dim() - 2}
    dtype = {"dequant_dtype": torch.float32} if needs_dtype else {}
    hidden: Rows = torch.ops.npu.npu_grouped_matmul_swiglu_quant_v2(
        x, [codes], [scale], token_scale, counts, group_list_type=COUNTS, **int4, **dtype
    )
    return hidden


_in_one_node = torch.library.custom_op("qruntime_ascend::grouped_swiglu", _in_one, mutates_args=())


@_in_one_node.register_fake
def _shapes(x: Tensor, token_scale: Tensor, codes: Tensor, scale: Tensor, *rest: object) -> Rows:
    return x.new_empty(x.shape[0], scale.shape[-1] // 2), token_scale.new_empty(x.shape[0])


def quantized_swiglu(x: Tensor, token_scale: Tensor, w: WeightOperands, groups: Groups, chip: Chip) -> Rows:
    """From `[M, H]` to `[M, I]`. Rows past the last group hold anything."""
    width, is_eager = w.columns // 2, holds_data(x)
    if not groups.is_single and width % _WIDTH_MULTIPLE == 0:
        counts, in_one = groups.counted.group_list, _in_one if is_eager else _in_one_node
        if w.coded_scale is not None and chip.fuses_int4 and width <= _MAX_FUSED_WIDTH:
            scale = w.coded_scale if w.group else w.coded_scale.squeeze(1)
            return in_one(x, token_scale, w.codes, scale, w.correction, counts, False)
        if w.wide_scale is not None and width <= _MAX_DEQUANT_WIDTH:
            # GE would convert a plain weight on every step, so a graph fuses only where weights get tiles.
            if w.fits_nz and width <= _MAX_FUSED_WIDTH and (is_eager or chip.fuses_plain_int8 or nz.is_allowed()):
                rules = not chip.fuses_plain_int8, chip.needs_dequant_dtype
                return in_one(x, token_scale, w.codes, w.wide_scale, None, counts, *rules)
            return _in_two(x, token_scale, w.codes, w.wide_scale, counts)
    gate_up = integer_matmul(x, token_scale, w, None, groups, torch.bfloat16)
    hidden: Rows = torch.ops.npu.npu_dynamic_quant(torch.ops.npu.npu_swiglu(gate_up))
    return hidden
