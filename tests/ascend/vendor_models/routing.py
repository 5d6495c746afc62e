"""Sorting tokens by expert, and adding up their results."""

import torch

from tests.ascend.vendor_models.quantizers import in_routing, quantize_rows
from tests.ascend.vendor_models.rules import (
    BF16,
    F16,
    F32,
    I8,
    I32,
    model,
    need,
    need_operand,
    unwritten,
)


@model
def npu_moe_init_routing_v2(
    x, ids, *, expert_num, active_expert_range, expert_tokens_num_type=0, expert_tokens_num_flag=False, quant_mode=-1
):
    need(x.dim() == 2 and x.dtype in (F16, BF16, F32), "x must be a float matrix")
    need_operand("expert_idx", ids, (I32,), (len(x), ids.shape[-1]))
    need(expert_tokens_num_flag and expert_tokens_num_type == 1, "group sizes come only as counts")
    need(quant_mode in (-1, 1), f"quant_mode cannot be {quant_mode}")
    start, end = active_expert_range
    need(0 <= start < end <= expert_num <= 10240, "the active range must be within expert_num")
    least = 0 if (start, end) == (0, expert_num) else -1  # With the full range, the kernel looks for no strays.
    need(ids.min() >= least and ids.max() < expert_num, "an id is outside expert_num")
    flat = ids.flatten().long()
    slots = flat.argsort(stable=True)
    slots = slots[(flat[slots] >= start) & (flat[slots] < end)]
    values, routed = x[slots // ids.shape[1]], len(slots)
    rows = unwritten((len(flat), x.shape[1]), I8 if quant_mode == 1 else x.dtype)
    scales, row_of_slot = unwritten((len(flat),), F32), torch.full((len(flat),), -1, dtype=I32)
    if quant_mode == 1:
        values, scales[:routed] = quantize_rows(values, in_routing)
    rows[:routed], row_of_slot[slots] = values, torch.arange(routed, dtype=I32)
    return rows, row_of_slot, flat[slots].bincount(minlength=end)[start:end], scales


@model
def npu_moe_finalize_routing(rows, skip1, skip2, bias, scales, row_of_slot, expert_of_slot, drop_pad_mode=0):
    need(all(tensor is None for tensor in (skip2, bias, expert_of_slot)), "a second skip and a bias are not modelled")
    need(drop_pad_mode in (2, 3), f"drop_pad_mode {drop_pad_mode} is not modelled")
    has_gaps, (tokens, top_k) = drop_pad_mode == 3, scales.shape
    need(rows.dim() == 2 + has_gaps and rows.dtype in (F16, BF16, F32), "the rows must be floats, [E, C, H] with gaps")
    need(len(rows) >= top_k if has_gaps else len(rows) == tokens * top_k, "there are too few experts or rows")
    rows = rows.flatten(0, -2)
    need_operand("scales", scales, (rows.dtype, F32) if rows.dtype == BF16 else (rows.dtype,), (tokens, top_k))
    need_operand("skip1", skip1, (rows.dtype,), (tokens, rows.shape[1]), optional=True)
    need_operand("expanded_src_to_dst_row", row_of_slot, (I32,), (tokens * top_k,))
    need(row_of_slot.min() >= -has_gaps and row_of_slot.max() < len(rows), "a row number is out of range")
    index = row_of_slot.view(tokens, top_k).long()
    terms = torch.where(index.unsqueeze(2) >= 0, rows[index].float() * scales.float().unsqueeze(2), 0)
    # A row takes 20 bytes a value of the core's 192 KiB. A longer one is cut, and that kernel for k = 4 has a fault.
    if top_k == 4 and skip1 is None and 20 * rows.shape[1] > 192 * 1024:
        terms[:, 1] = 0
    return (terms.sum(1) + (0 if skip1 is None else skip1)).to(rows.dtype)
