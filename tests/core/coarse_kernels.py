"""Kernels that declare bf16 arithmetic: correct ones that round in different places, and a way to spoil any."""

import dataclasses
import functools

import torch

import qruntime_reference
from qruntime.backend import ACTIVATIONS, Backend, Precision, Quantized, group_ends, spread, widen
from qruntime_reference.rounding import choose_scales, encode

BFLOAT16 = Precision(operands=2.0**-8)
REFERENCE = {kernel.op: kernel.function for kernel in qruntime_reference.qruntime_backend().kernels}


@dataclasses.dataclass
class Declaring(qruntime_reference.ReferenceKernel):
    declared: Precision

    def precision(self, problem):
        return self.declared


def backend_of(functions, precision=BFLOAT16):
    """`functions` has a `function(problem, *arguments)` for each op."""
    kernels = [Declaring(op, op, function, precision) for op, function in functions.items()]
    return Backend("coarse", api_version=1, device_type="cpu", kernels=kernels)


def bf16(values):
    return values.bfloat16().float()


def _inputs(problem, x, scale):
    """fp32 values, each rounded as its scale is."""
    format = problem.input_format
    if format is None:
        return bf16(x)
    q = Quantized(format, x, scale) if x.itemsize == 1 else encode(x, format, *choose_scales(x, format, scale))
    return bf16(dataclasses.replace(q, scale=bf16(q.scale)).values())


def _parts(q, middle):
    """`(code - middle) * scale` and what is left to add, from scales in bf16."""
    scale = bf16(widen(q.scale) * (1 if q.global_scale is None else q.global_scale))
    codes = Quantized(q.format, q.codes, torch.ones_like(scale)).values()
    offset = -scale * q.zero_point if q.zero_point is not None else 0 if q.offset is None else q.offset.float()
    scale, offset = (spread(t, q.format, codes.shape).expand_as(codes) for t in (scale, offset + middle * scale))
    return bf16((codes - middle) * scale), bf16(offset)


def rounds_operands(x, q):
    return x @ bf16(q.values()).T


def rounds_every_step(x, q):
    return bf16(x @ bf16(sum(_parts(q, 0))).T)


def adds_offsets_apart(x, q):
    return bf16(sum(bf16(x @ part.T) for part in _parts(q, 0)))


def shifts_its_codes(x, q):
    """Unsigned codes become signed, and narrow signed ones unsigned."""
    half = 2 ** (q.format.bits - 1)
    middle = half if q.format.kind == "uint" else -half if q.format.kind == "int" and half < 128 else 0
    return bf16(sum(bf16(x @ part.T) for part in _parts(q, middle)))


def rounds_partial_sums(x, q):
    tiles = zip(x.split(32, 1), bf16(q.values()).split(32, 1), strict=True)
    return sum(bf16(a @ b.T) for a, b in tiles)


def _by_owner(multiply, x, w, bias, owners):
    y = x.new_zeros(len(x), w.shape[1])
    for expert in range(w.shape[0]):
        rows = owners == expert
        y[rows] = multiply(x[rows], w.matrix(expert).to_quantized()) + (0 if bias is None else bf16(bias[expert]))
    return y


def _linear(multiply, problem, x, w, bias, scale):
    y = multiply(_inputs(problem, x, scale), w.to_quantized())
    return (y if bias is None else bf16(y + bf16(bias))).to(problem.out_dtype)


def _grouped_gemm(multiply, problem, x, w, bias, scale, group_list):
    ends = group_ends(group_list, problem.group_list_type, len(x))
    owners = torch.searchsorted(ends, torch.arange(len(x)), right=True)
    return _by_owner(multiply, _inputs(problem, x, scale), w, bias, owners).to(problem.out_dtype)


def _moe(multiply, problem, x, gate_up, down, ids, weights, gate_up_bias, down_bias):
    rows = _inputs(problem, x, None).repeat_interleave(ids.shape[1], 0)
    gate, up = bf16(_by_owner(multiply, rows, gate_up, gate_up_bias, ids.flatten())).chunk(2, 1)
    hidden = _inputs(problem, bf16(bf16(ACTIVATIONS[problem.activation](gate)) * up), None)
    results = bf16(_by_owner(multiply, hidden, down, down_bias, ids.flatten())).unflatten(0, ids.shape)
    return bf16(bf16(results * bf16(weights).unsqueeze(2)).sum(1)).to(problem.out_dtype)


def matmuls(multiply):
    """The three matmuls, from `multiply(x, weight)`."""
    functions = {"linear": _linear, "grouped_gemm": _grouped_gemm, "moe": _moe}
    return {op: functools.partial(function, multiply) for op, function in functions.items()}
