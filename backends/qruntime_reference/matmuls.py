"""Every matmul is dequantize, then multiply in fp32."""

import itertools
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from qruntime._program.device import is_capturing
from qruntime.backend import ACTIVATIONS, Finish, Packed, Problem, Quantized, group_ends, sort_by_expert
from qruntime_reference.chunks import CHUNK_ELEMENTS, Index, chunks
from qruntime_reference.rounding import choose_scales, encode

# Products of two int8 values reach 2**14, so this many add up exactly in fp32.
_EXACT_FP32_TERMS = 1 << 10


def _piece(w: Packed, rows: Index, scales: Index) -> Packed:
    parts = [
        part if part.dim() == 0 else part[rows if name in ("data", "global_scale") else scales]
        for name, part in w.named_parts().items()
    ]
    return Packed(w.encoding, (*parts[0].shape[:-1], w.shape[-1]), tuple(parts))


def _float_chunks(w: Packed) -> Iterator[tuple[Index, Tensor]]:
    for rows, scales in chunks(w.format, w.shape):
        yield rows, _piece(w, rows, scales).to_quantized().values()


def _rounded_input(problem: Problem, x: Tensor, scale: Tensor | None = None) -> Tensor:
    format = problem.input_format
    if format is None:
        return x.float()
    if scale is not None and problem.x_is_quantized:
        return Quantized(format, x, scale).values()
    return encode(x, format, *choose_scales(x, format, scale)).values()


def _float_matmul(a: Tensor, b: Tensor) -> Tensor:
    with torch._C._DisableAutocast():
        return a @ b


def _matmul(x: Tensor, w: Packed, bias: Tensor | None) -> Tensor:
    y = torch.cat([_float_matmul(x, chunk.T) for _, chunk in _float_chunks(w)], dim=1)
    return y if bias is None else y + bias.float()


def _by_expert(x: Tensor, columns: int, ends: Tensor, matmul: Callable[[int, slice], Tensor]) -> Tensor:
    """fp32 `[M, columns]` with `matmul(expert, rows)` in each expert's rows, and zeros past the last."""
    y = x.new_zeros(x.shape[0], columns, dtype=torch.float32)
    if type(ends) is Tensor and not is_capturing(ends.device):  # Reading the ends waits for the device.
        for expert, (start, end) in enumerate(itertools.pairwise([0, *ends.tolist()])):
            if start < end:
                y[start:end] = matmul(expert, slice(start, end))
        return y
    # A trace or a captured graph has no ends to read, so there every expert takes every row.
    owners = torch.searchsorted(ends, torch.arange(x.shape[0], device=x.device), right=True).unsqueeze(1)
    for expert in range(len(ends)):
        y = torch.where(owners == expert, matmul(expert, slice(None)), y)
    return y


def _grouped_matmul(x: Tensor, w: Packed, bias: Tensor | None, ends: Tensor) -> Tensor:
    def matmul(expert: int, rows: slice) -> Tensor:
        return _matmul(x[rows], w.matrix(expert), None if bias is None else bias[expert])

    return _by_expert(x, w.shape[1], ends, matmul)


def dequantize(problem: Problem, w: Packed) -> Tensor:
    values = torch.empty(w.shape, dtype=problem.out_dtype, device=w.device)
    for rows, chunk in _float_chunks(w):
        values[rows] = chunk
    return values


def linear(problem: Problem, x: Tensor, w: Packed, bias: Tensor | None, input_scale: Tensor | None) -> Tensor:
    return _matmul(_rounded_input(problem, x, input_scale), w, bias).to(problem.out_dtype)


def grouped_gemm(
    problem: Problem, x: Tensor, w: Packed, bias: Tensor | None, input_scale: Tensor | None, group_list: Tensor
) -> Tensor:
    ends = group_ends(group_list, problem.group_list_type, x.shape[0])
    return _grouped_matmul(_rounded_input(problem, x, input_scale), w, bias, ends).to(problem.out_dtype)


def moe(
    problem: Problem,
    x: Tensor,
    gate_up: Packed,
    down: Packed,
    ids: Tensor,
    weights: Tensor,
    gate_up_bias: Tensor | None,
    down_bias: Tensor | None,
) -> Tensor:
    assert problem.activation is not None
    slots, ends = sort_by_expert(ids, experts=gate_up.shape[0])
    rows = _rounded_input(problem, x).index_select(0, slots // ids.shape[1])
    gate, up = _grouped_matmul(rows, gate_up, gate_up_bias, ends).chunk(2, dim=1)
    hidden = _rounded_input(problem, ACTIVATIONS[problem.activation](gate) * up)
    # Slots with an invalid id come last, past the groups, so their rows are zero.
    results = _grouped_matmul(hidden, down, down_bias, ends).index_select(0, slots.sort().indices)
    weights = torch.where((ids >= 0) & (ids < gate_up.shape[0]), weights, 0)
    return (results.view(*ids.shape, -1) * weights.unsqueeze(2)).sum(1).to(problem.out_dtype)


def conv(problem: Problem, x: Tensor, w: Packed, bias: Tensor | None, finish: Finish) -> Tensor:
    c = problem.convolution
    assert c is not None
    pixels = x.movedim(1, -1)
    rounded = _rounded_input(problem, pixels.reshape(-1, x.shape[1] // c.groups)).view(pixels.shape).movedim(-1, 1)
    weight = w.to_quantized().values().view(w.shape[0], *c.kernel, -1).movedim(-1, 1)
    geometry = (c.stride, c.padding, c.dilation, False, [0] * len(c.kernel), c.groups)
    with torch._C._DisableAutocast():
        y = torch.convolution(rounded, weight, None if bias is None else bias.float(), *geometry).movedim(1, -1)
    if finish.norm:
        scale, shift, mean, variance, epsilon = finish.norm
        y = (y - mean) * (variance.float() + epsilon).rsqrt() * (1 if scale is None else scale)
        y = y if shift is None else y + shift
    y = y if finish.residual is None else y + finish.residual.movedim(1, -1)
    y = (ACTIVATIONS[finish.activation](y) if finish.activation else y).to(problem.out_dtype)
    return y.contiguous().movedim(-1, 1) if finish.channels_last else y.movedim(-1, 1).contiguous()


def _integer_matmul(x: Tensor, weight: Tensor) -> Tensor:
    """The exact int64 `x @ weight`, from fp32 matmuls: integer matmul is missing on most devices."""
    step = max(min(_EXACT_FP32_TERMS, CHUNK_ELEMENTS // weight.shape[1]), 1)
    sums = x.new_zeros(x.shape[0], weight.shape[1], dtype=torch.int64)
    for columns, rows in zip(x.split(step, dim=1), weight.split(step), strict=True):
        sums += _float_matmul(columns.float(), rows.float()).long()
    return sums


def quant_gmm(
    problem: Problem,
    x: Tensor,
    weight: Tensor,
    scale: Tensor,
    per_token_scale: Tensor | None,
    bias: Tensor | None,
    group_list: Tensor,
) -> Tensor:
    def matmul(expert: int, rows: slice) -> Tensor:
        sums = _integer_matmul(x[rows], weight[expert]) + (0 if bias is None else bias[expert])
        return sums.float() * scale[expert] * (1 if per_token_scale is None else per_token_scale[rows, None])

    y = _by_expert(x, weight.shape[2], group_ends(group_list, problem.group_list_type, x.shape[0]), matmul)
    if problem.activation:
        y = ACTIVATIONS[problem.activation](y)
    if problem.out_dtype == torch.int8:
        y = y.nan_to_num(0.0).clamp(-128, 127).round()
    return y.to(problem.out_dtype)
