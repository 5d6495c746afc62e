"""Norms, RoPE and routers."""

import torch

from tests.ascend.vendor_models.quantizers import by_division, quantize_rows
from tests.ascend.vendor_models.rules import BF16, F16, F32, I8, I32, model, need, need_operand, unwritten

FLOATS = (F16, BF16, F32)


def _normalized(x, gamma, epsilon):
    """In fp32, and the inverse of each root."""
    need(x.dtype in FLOATS and 2 <= x.dim() <= 8 and x.numel(), "x must be floats on 2 to 8 axes, and not empty")
    need_operand("gamma", gamma, (x.dtype,), (x.shape[-1],))
    inverse = (x.float().square().mean(-1, keepdim=True) + epsilon).rsqrt()
    return x * inverse * gamma, inverse


@model
def npu_rms_norm(x, gamma, epsilon=1e-6):
    y, inverse = _normalized(x, gamma, epsilon)
    return y.to(x.dtype), inverse


@model
def npu_add_rms_norm(x1, x2, gamma, epsilon=1e-6):
    need_operand("x2", x2, (x1.dtype,), tuple(x1.shape))
    y, inverse = _normalized(x1 + x2, gamma, epsilon)
    return y.to(x1.dtype), inverse, x1 + x2


@model
def npu_add_rms_norm_dynamic_quant(x1, x2, gamma, *, epsilon=1e-6, output_mask=None):
    need(x1.dtype in (F16, BF16) and output_mask == [True, False], "only one result of 16-bit inputs is modelled")
    need_operand("x2", x2, (x1.dtype,), tuple(x1.shape))
    codes, scales = quantize_rows(_normalized(x1 + x2, gamma, epsilon)[0], by_division)
    return codes, unwritten((0,), I8), x1 + x2, scales, unwritten((0,), F32)


def _turned(x, cos, sin):
    need(
        x.dim() == 4 and x.dtype in FLOATS and x.numel() and x.is_contiguous(), "x must be [B, S, N, D], and not empty"
    )
    for name, factors in (("cos", cos), ("sin", sin)):
        need_operand(name, factors, (x.dtype,), (*x.shape[:2], 1, x.shape[3]))
    first, second = x.float().chunk(2, 3)
    return (x.float() * cos + torch.cat([-second, first], 3) * sin).to(x.dtype)


@model
def npu_rotary_mul(x, cos, sin):
    need(x.shape[-1] % 2 == 0 and x.shape[-1] < 896 and max(x.shape[0], x.shape[-2]) < 1000, "B, N or D is too large")
    return _turned(x, cos, sin)


@model
def npu_apply_rotary_pos_emb(query, key, cos, sin):
    """It overwrites both, though its schema does not say so."""
    need(query.shape[-1] in (64, 128), "D must be 64 or 128")
    need((query.shape[2] + key.shape[2]) * 2560 + 2048 <= 192 * 1024, "a token's heads do not fit a core")
    return query.copy_(_turned(query, cos, sin)), key.copy_(_turned(key, cos, sin))


@model
def npu_moe_gating_top_k_softmax_v2(x, *, k=1, renorm=0):
    need(x.dim() == 2 and x.dtype in FLOATS and x.numel(), "x must be a float matrix")
    need(0 < k <= min(x.shape[1], 1024) and renorm in (0, 1), "k or renorm is out of range")
    ids = x.argsort(dim=1, descending=True, stable=True)[:, :k]
    weights = x.float().gather(1, ids).softmax(1) if renorm else x.float().softmax(1).gather(1, ids)
    return weights.to(x.dtype), ids.to(I32).contiguous(), unwritten((0,), F32)


@model
def npu_moe_gating_top_k(
    x, k, *, bias=None, k_group=1, group_count=1, group_select_mode=0, norm_type=0, routed_scaling_factor=1.0, eps=1e-20
):
    need(x.dim() == 2 and x.dtype in FLOATS and x.numel(), "x must be a float matrix")
    need(norm_type == group_select_mode == 1, "only sigmoid scores, with each group's best two, are modelled")
    need_operand("bias", bias, (x.dtype,), (x.shape[1],), optional=True)
    members, rest = divmod(x.shape[1], group_count)
    need(not rest and members > 2 and -(-members // 32) * 32 * group_count <= 2048, "the groups do not fit")
    need(1 <= k_group <= group_count and 1 <= k <= members * k_group, "k or k_group is out of range")
    scores = x.float().sigmoid()
    ranks = (scores if bias is None else scores + bias).view(len(x), group_count, members)
    places = ranks.topk(2).values.sum(2).argsort(descending=True, stable=True).argsort()
    ids = ranks.masked_fill(places.unsqueeze(2) >= k_group, -torch.inf).flatten(1).topk(k).indices
    weights = scores.gather(1, ids)
    weights = weights / (weights.sum(1, keepdim=True) + eps) * routed_scaling_factor
    return weights.to(x.dtype), ids.to(I32), unwritten(x.shape, F32)
