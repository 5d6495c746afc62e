"""CPU models of the vendor's operators on Atlas A2 and A3, written from torch-npu's and CANN's documentation.

The quantizers follow CANN's kernels: ops-nn's `quant/dynamic_quant` and ops-transformer's `moe/moe_init_routing_v3`.

The models stand behind the real `npu::` schemas. Each refuses what the documentation excludes, and fills what it
leaves undefined with NaN or junk. Their numbers are ours: no NPU has confirmed them.
"""

import collections
import itertools

import torch
import torch.nn.functional as F

F16, BF16, F32 = torch.float16, torch.bfloat16, torch.float32
I8, I32, I64 = torch.int8, torch.int32, torch.int64
MAX_SIDE = 65535
JUNK = 77

calls = collections.Counter()
_MODELS = {}
_DTYPES = {1: I8, 3: I32, 5: F16, 6: F32, 12: torch.qint8, 15: BF16}  # The schemas carry dtypes as numbers.
_BIAS_DTYPES = {F16: F16, BF16: F32}
_ACTIVATIONS = {
    0: lambda y: y,
    1: F.relu,
    2: lambda y: F.gelu(y, approximate="tanh"),
    4: lambda y: y * torch.sigmoid(1.702 * y),
    5: F.silu,
}


class RefusedError(RuntimeError):
    pass


def _need(condition, what):
    if not condition:
        raise RefusedError(what)


def _need_operand(name, tensor, dtypes, *shapes, optional=False):
    if tensor is None:
        return _need(optional, f"{name} is required")
    _need(tensor.dtype in dtypes, f"{name} cannot be {tensor.dtype}")
    _need(tuple(tensor.shape) in shapes, f"{name} cannot have the shape {tuple(tensor.shape)}")
    _need(tensor.is_contiguous(), f"{name} must be contiguous")


def _model(function):
    """An argument that a model does not name is not modelled, so passing it is a TypeError."""

    def counted(*arguments, **options):
        calls[function.__name__] += 1
        return function(*arguments, **options)

    _MODELS[function.__name__] = counted
    return function


def install():
    """The registration lasts as long as the library that this returns."""
    library = torch.library.Library("npu", "IMPL")
    for name, function in _MODELS.items():
        library.impl(name, function, "CPU")
    return library


def _unwritten(shape, dtype):
    return torch.full(shape, torch.nan if dtype.is_floating_point else JUNK, dtype=dtype)


def _weight_values(x, weight, rank):
    """Check a product's operands, and unpack int4: 8 two's-complement values to a word, the first lowest."""
    _need(x.dim() == 2 and x.is_contiguous(), "x must be a contiguous matrix")
    _need(weight.dim() == rank, f"the weight must have {rank} axes")
    _need(x.numel() and weight.numel(), "empty tensors are refused")
    _need(weight.is_contiguous() or (weight.dtype != I32 and weight.mT.is_contiguous()), "the weight is strided")
    if weight.dtype == I32:
        nibbles = (weight.unsqueeze(-1) >> torch.arange(0, 32, 4)).flatten(-2) & 15
        weight = torch.where(nibbles > 7, nibbles - 16, nibbles)
    _need(x.shape[1] == weight.shape[-2], "x and the weight disagree on K")
    _need(max(weight.shape[-2:]) <= MAX_SIDE, f"K and N must be at most {MAX_SIDE}")
    return weight


def _integer_sums(x, weight, bias):
    return (x.double() @ weight.double()).long().add(0 if bias is None else bias).to(I32)


def _antiquant_product(x, codes, scale, offset, bias, group):
    """The weight is rounded to x's dtype at each step, which is the coarsest reading of the formula."""
    inner, columns = codes.shape
    rows = torch.arange(inner) // (group or inner)
    weight = codes.to(x.dtype) + (0 if offset is None else offset.view(-1, columns)[rows])
    return x.float() @ (weight * scale.view(-1, columns)[rows]).float() + (0 if bias is None else bias)


def _in_general(x, absmax):
    factor = torch.full_like(absmax, 127) / absmax
    return (x * factor).round(), 1 / factor


def _in_many_rows(x, absmax):
    return _in_general(x, absmax)[0], absmax * (1 / 127)


def _on_the_950(x, absmax):
    scale = absmax * (1 / 127)
    return (x / scale).round(), scale


def _in_routing(x, absmax):
    """Long rows are truncated to fp16, and then rounded with ties away from zero. Short ones have ties go to even."""
    scale = absmax / 127
    truncated = ((x / scale).view(I32) & -(1 << 13)).view(F32)  # fp16 has 13 bits fewer.
    return (truncated + 0.5 * truncated.sign()).trunc(), scale


# `npu_dynamic_quant` has a kernel for each chip and kind of shape. None of them follows qruntime's rule to the bit.
DYNAMIC_QUANT_KERNELS = (_in_general, _in_many_rows, _on_the_950)
dynamic_quant_kernel = _in_general


def _quantize_rows(x, kernel):
    """Nothing is promised of the codes where the quotient is NaN, as in a row of zeros."""
    codes, scale = kernel(x.float(), x.float().abs().amax(-1, keepdim=True))
    return codes.clamp(-128, 127).nan_to_num(JUNK).to(I8), scale.squeeze(-1)


@_model
def npu_dynamic_quant(x):
    _need(x.dtype in (F16, BF16), f"x cannot be {x.dtype}")
    _need(x.dim() >= 2 and x.numel(), "x needs two axes, and values")
    return _quantize_rows(x, dynamic_quant_kernel)


@_model
def npu_quantize(x, scales, zero_points, dtype, axis=1, div_mode=True):
    _need(div_mode and zero_points is None and _DTYPES[dtype] == torch.qint8, "only x / scales to qint8 is modelled")
    _need(x.dtype in (F16, BF16, F32), f"x cannot be {x.dtype}")
    _need_operand("scales", scales, (BF16,) if x.dtype == BF16 else (F32,), (1,), (x.shape[axis],))
    quotient = (x.float().movedim(axis, -1) / scales).movedim(-1, axis)
    return quotient.round().clamp(-128, 127).nan_to_num(JUNK).to(I8).contiguous()


@_model
def npu_quant_matmul(x1, x2, scale, *, pertoken_scale=None, bias=None, output_dtype=1):
    _need(x1.dtype == x2.dtype == I8, "x1 and x2 must be int8")
    weight, dtype = _weight_values(x1, x2, 2), _DTYPES[output_dtype]
    rows, columns = len(x1), weight.shape[1]
    _need(dtype in (BF16, F16, I32), f"{dtype} output is not modelled, or not offered")
    _need(dtype != F16 or pertoken_scale is not None, "in graph mode, fp16 output needs per-token or encoded scales")
    _need(dtype != I32 or pertoken_scale is None, "int32 output takes no per-token scale")
    _need_operand("scale", scale, (F32,) if dtype == F16 else (F32, BF16), (1,), (columns,))
    _need_operand("pertoken_scale", pertoken_scale, (F32,), (rows,), optional=True)
    _need_operand("bias", bias, (I32,) if dtype == I32 else (I32, F32, dtype), (columns,), optional=True)
    is_late = bias is not None and bias.dtype != I32
    sums = _integer_sums(x1, weight, None if is_late else bias)
    if dtype == I32:
        return sums
    y = sums.float() * scale.float() * (1 if pertoken_scale is None else pertoken_scale.unsqueeze(1))
    return (y + bias if is_late else y).to(dtype)


@_model
def npu_weight_quant_batchmatmul(
    x, weight, scale, offset=None, quant_scale=None, quant_offset=None, bias=None, group=0
):
    _need(quant_scale is None and quant_offset is None, "int8 output is not modelled")
    _need(x.dtype in (F16, BF16) and weight.dtype in (I8, I32), f"cannot multiply {x.dtype} by {weight.dtype}")
    codes = _weight_values(x, weight, 2)
    inner, columns = codes.shape
    _need(group == 0 or (group % 32 == 0 and 32 <= group < inner), f"the group size cannot be {group}")
    shapes = [(-(-inner // group), columns)] if group else [(columns,), (1, columns)]
    _need_operand("antiquant_scale", scale, (x.dtype,), *shapes)
    _need_operand("antiquant_offset", offset, (x.dtype,), tuple(scale.shape), optional=True)
    _need_operand("bias", bias, (_BIAS_DTYPES[x.dtype],), (columns,), (1, columns), optional=True)
    return _antiquant_product(x, codes, scale, offset, bias, group).to(x.dtype)


def _grouped_int8(x, weight, dtype, act_type, bias=None, scale=None, per_token_scale=None):
    experts, _, columns = weight.shape
    _need(dtype in (BF16, F16, I32), f"{dtype} output is not modelled, or not offered")
    _need(act_type in _ACTIVATIONS, f"act_type cannot be {act_type}")
    _need(not act_type or per_token_scale is not None, "an activation needs per-token scales")
    _need_operand("bias", bias, (I32,), (experts, columns), optional=True)
    if dtype == I32:
        _need(scale is None and per_token_scale is None, "int32 output takes no scales")
    else:
        _need_operand("scale", scale, (BF16 if dtype == BF16 else F32,), (experts, columns))
        _need_operand("per_token_scale", per_token_scale, (F32,), (len(x),), optional=True)

    def product(expert, rows):
        sums = _integer_sums(x[rows], weight[expert], None if bias is None else bias[expert])
        if dtype == I32:
            return sums
        y = sums.float() * scale[expert].float() * (1 if per_token_scale is None else per_token_scale[rows, None])
        return _ACTIVATIONS[act_type](y)

    return product


def _grouped_antiquant(x, codes, is_int4, bias=None, antiquant_scale=None, antiquant_offset=None):
    experts, inner, columns = codes.shape
    _need(antiquant_scale is not None, "antiquant_scale is required")
    groups = antiquant_scale.shape[1] if antiquant_scale.dim() == 3 else 0
    _need(not groups or (is_int4 and inner % groups == 0), "only int4 has groups, and they must divide K")
    shape = (experts, groups, columns) if groups else (experts, columns)
    _need_operand("antiquant_scale", antiquant_scale, (x.dtype,), shape)
    _need_operand("antiquant_offset", antiquant_offset, (x.dtype,), shape)
    _need(not groups or not antiquant_offset.any(), "asymmetric int4 is per channel only")
    _need_operand("bias", bias, (_BIAS_DTYPES[x.dtype],), (experts, columns), optional=True)

    def product(expert, rows):
        operands = (antiquant_scale[expert], antiquant_offset[expert], None if bias is None else bias[expert])
        return _antiquant_product(x[rows], codes[expert], *operands, groups and inner // groups)

    return product


@_model
def npu_grouped_matmul(
    xs, weights, *, group_list, split_item=0, group_type=None, group_list_type=0, act_type=0, output_dtype=None, **lists
):
    _need(split_item in (2, 3) and group_type == 0, "only one output, grouped by rows, is modelled")
    _need(all(len(tensors) == 1 for tensors in (xs, weights, *lists.values())), "each list must hold one tensor")
    x, weight, operands = xs[0], weights[0], {name: tensors[0] for name, tensors in lists.items()}
    codes, dtype = _weight_values(x, weight, 3), x.dtype if output_dtype is None else _DTYPES[output_dtype]
    _need(2 <= len(codes) <= 1024, "there must be from 2 to 1024 groups")
    _need_operand("group_list", group_list, (I64,), (len(codes),))
    _need(group_list_type in (0, 1), f"group_list_type {group_list_type} is not modelled")
    ends = [0, *(group_list.cumsum(0) if group_list_type else group_list).tolist()]
    _need(ends == sorted(ends) and ends[-1] <= len(x), "group_list is negative, decreases or passes M")
    if x.dtype == I8:
        _need(weight.dtype == I8, "int8 by int4 is not modelled")
        product = _grouped_int8(x, codes, dtype, act_type, **operands)
    else:
        _need(x.dtype in (F16, BF16) and dtype == x.dtype, f"{x.dtype} input cannot give {dtype}")
        _need(not act_type, "only int8 by int8 takes an activation")
        if weight.dtype in (I8, I32):
            product = _grouped_antiquant(x, codes, weight.dtype == I32, **operands)
        else:
            _need(weight.dtype == x.dtype and not operands, "a float weight has x's dtype, and no scales")
            product = lambda expert, rows: x[rows].float() @ weight[expert].float()  # noqa: E731
    y = _unwritten((len(x), codes.shape[2]), dtype)
    for expert, (start, end) in enumerate(itertools.pairwise(ends)):
        if start < end:
            y[start:end] = product(expert, slice(start, end))
    return [y]


@_model
def npu_swiglu(x):
    _need(x.dtype in (F16, BF16, F32) and x.shape[-1] % 2 == 0, "x must be float, with an even last size")
    gate, up = x.float().chunk(2, -1)
    return (F.silu(gate) * up).to(x.dtype)


@_model
def npu_moe_init_routing_v2(
    x, ids, *, expert_num, active_expert_range, expert_tokens_num_type=0, expert_tokens_num_flag=False, quant_mode=-1
):
    _need(x.dim() == 2 and x.dtype in (F16, BF16, F32), "x must be a float matrix")
    _need_operand("expert_idx", ids, (I32,), (len(x), ids.shape[-1]))
    _need(expert_tokens_num_flag and expert_tokens_num_type == 1, "group sizes come only as counts")
    _need(quant_mode in (-1, 1), f"quant_mode cannot be {quant_mode}")
    start, end = active_expert_range
    _need(0 <= start < end <= expert_num <= 10240, "the active range must be within expert_num")
    _need(ids.min() >= 0 and ids.max() < expert_num, "an id is outside expert_num")
    flat = ids.flatten().long()
    slots = flat.argsort(stable=True)
    slots = slots[(flat[slots] >= start) & (flat[slots] < end)]
    values, routed = x[slots // ids.shape[1]], len(slots)
    rows = _unwritten((len(flat), x.shape[1]), I8 if quant_mode == 1 else x.dtype)
    scales, row_of_slot = _unwritten((len(flat),), F32), torch.full((len(flat),), -1, dtype=I32)
    if quant_mode == 1:
        values, scales[:routed] = _quantize_rows(values, _in_routing)
    rows[:routed], row_of_slot[slots] = values, torch.arange(routed, dtype=I32)
    return rows, row_of_slot, flat.bincount(minlength=expert_num)[start:end], scales


@_model
def npu_moe_finalize_routing(rows, skip1, skip2, bias, scales, row_of_slot, expert_of_slot, drop_pad_mode=0):
    _need(all(tensor is None for tensor in (skip1, skip2, bias, expert_of_slot)), "skips and a bias are not modelled")
    _need(rows.dim() == 2 and rows.dtype in (F16, BF16, F32), "the rows must be a float matrix")
    tokens, top_k = scales.shape
    _need_operand("scales", scales, (rows.dtype,), (len(rows) // top_k, top_k))
    _need_operand("expanded_src_to_dst_row", row_of_slot, (I32,), (len(rows),))
    _need(row_of_slot.min() >= 0 and row_of_slot.max() < len(rows), "a row number is out of range")
    _need(drop_pad_mode in (0, 2), f"drop_pad_mode {drop_pad_mode} is not modelled")
    index = row_of_slot.view(tokens, top_k) if drop_pad_mode == 2 else row_of_slot.view(top_k, tokens).T
    return (rows[index.long()].float() * scales.float().unsqueeze(2)).sum(1).to(rows.dtype)
