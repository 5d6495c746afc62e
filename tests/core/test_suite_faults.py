"""The contract suite tells a wrong kernel from one that only rounds, where both declare bf16 arithmetic."""

import dataclasses
import functools

import pytest
import torch

import qruntime as qr
from qruntime.backend import Packed, Precision, Problem, Quantized, nearest_codes, spread
from qruntime.testing import Case, cases, check
from qruntime.testing import _oracle as oracle
from qruntime.testing._bounds import assert_result
from qruntime_reference.rounding import choose_scales
from tests.core import coarse_kernels as coarse
from tests.core.coarse_kernels import REFERENCE, backend_of

MATMULS = ("linear", "grouped_gemm", "moe")
full = functools.partial(pytest.param, marks=pytest.mark.full)


def outputs(case):
    return case.n * case.k if case.op == "dequantize" else case.rows * (case.k if case.op == "moe" else case.n)


def sample(*ops, everything=False):
    """Like the GPU's and NPU's, these backends take no sub-scales."""
    return [case for case in cases(everything) if case.op in ops and case.scale_dtype != torch.int8]


def with_status(status, chosen, backend):
    outcomes = {str(case): check(case, backend) for case in chosen}
    assert outcomes and all(o.status == "passed" or "values are wrong" in o.detail for o in outcomes.values())
    return {name: outcome.detail for name, outcome in outcomes.items() if outcome.status == status}


def changing_the_result(change):
    def spoiled(function, problem, *arguments):
        y = change(function(problem, *arguments).float())
        return (y if problem.out_dtype.is_floating_point else y.round().clamp(-128, 127)).to(problem.out_dtype)

    return spoiled


def without_the_last_column(function, problem, x, *arguments):
    x = x.clone()
    x.view(torch.uint8)[:, -x.itemsize :] = 0
    return function(problem, x, *arguments)


def noisy(y):
    return y * (1 + 0.03 * torch.randn(y.shape, generator=torch.Generator().manual_seed(0)))


FAULTS = {
    "zeros": changing_the_result(torch.zeros_like),
    "10% too large": changing_the_result(lambda y: y * 1.1),
    "3% too large": changing_the_result(lambda y: y * 1.03),
    "3% too small": changing_the_result(lambda y: y * 0.97),
    "3% of noise": changing_the_result(noisy),
    "one column short": without_the_last_column,
}


@pytest.mark.parametrize(
    ("fault", "op"),
    [
        (pytest.param if fault == "3% too large" or op == "moe" else full)(fault, op)
        for fault in FAULTS
        for op in ("dequantize", *MATMULS, "quant_gmm")
        if (fault, op) != ("one column short", "dequantize")
    ],
)
def test_a_fault_fails_nearly_every_case(fault, op):
    chosen = [case for case in sample(op) if outputs(case) >= 16]
    missed = with_status("passed", chosen, backend_of({op: functools.partial(FAULTS[fault], REFERENCE[op])}))
    assert len(missed) <= 0.05 * len(chosen), list(missed)


def test_a_fault_that_exact_operands_miss_shows_in_the_whole_result():
    def coarser_than_declared(x, q):
        """Scales of 4 bits, where those of exact operands have one."""
        fraction, exponent = q.scale.float().frexp()
        return coarse.rounds_operands(x, dataclasses.replace(q, scale=((fraction * 16).round() / 16).ldexp(exponent)))

    outcome = check(Case("linear", "int8", rows=16), backend_of(coarse.matmuls(coarser_than_declared)))
    assert outcome.status == "failed" and "as a whole" in outcome.detail


CORRECT = [
    coarse.rounds_operands,
    coarse.rounds_every_step,
    coarse.adds_offsets_apart,
    coarse.shifts_its_codes,
    coarse.rounds_partial_sums,
]


@pytest.mark.parametrize("multiply", CORRECT)
@pytest.mark.parametrize("everything", [False, full(True)], ids=["sample", "all"])
def test_a_kernel_that_only_rounds_passes(multiply, everything):
    chosen = sample(*MATMULS, everything=everything)
    chosen = chosen if everything or multiply is coarse.rounds_operands else chosen[CORRECT.index(multiply) :: 4]
    assert not with_status("failed", chosen, backend_of(coarse.matmuls(multiply)))


def test_a_kernel_may_round_x_before_it_quantizes():
    def grouped_gemm(problem, x, *arguments):
        return REFERENCE["grouped_gemm"](problem, x if problem.x_is_quantized else x.bfloat16(), *arguments)

    chosen = [case for case in sample("grouped_gemm") if case.input_format]
    assert not with_status("failed", chosen, backend_of({"grouped_gemm": grouped_gemm}))


def test_a_kernel_that_rounds_fails_if_it_declares_nothing():
    chosen = [case for case in sample("linear") if case.dtype == torch.float32][:20]
    assert not with_status("passed", chosen, backend_of(coarse.matmuls(coarse.rounds_every_step), Precision()))


def quantizer(scale_ulps=0, nudge=0.0):
    """int8, with scales that are too large by some steps of fp32, and a share of a step added before rounding."""

    def quantize(problem, x, static):
        format = problem.format
        scale, *_ = choose_scales(x, format, static)
        codes = nearest_codes(x.float() / spread(scale, format, x.shape) + nudge, format)
        return Packed.from_quantized(Quantized(format, codes, (scale.view(torch.int32) + scale_ulps).view(scale.dtype)))

    return quantize


LEEWAY = Precision(scale_ulps=2, tie_width=1 / 16)


@pytest.mark.parametrize(
    ("function", "precision", "mode", "status"),
    [
        (quantizer(scale_ulps=1), Precision(), "dynamic", "failed"),
        (quantizer(nudge=0.001), Precision(), "dynamic", "failed"),
        (quantizer(scale_ulps=2, nudge=1 / 16), LEEWAY, "dynamic", "passed"),
        (quantizer(scale_ulps=-2, nudge=-1 / 16), LEEWAY, "dynamic", "passed"),
        (quantizer(scale_ulps=3), LEEWAY, "dynamic", "failed"),
        (quantizer(nudge=1 / 14), LEEWAY, "dynamic", "failed"),
        (quantizer(nudge=1 / 16), LEEWAY, "static", "passed"),
        (quantizer(scale_ulps=1), LEEWAY, "static", "failed"),
    ],
)
def test_a_quantizer_is_allowed_just_what_it_declares(function, precision, mode, status):
    case = Case("quantize", "int8", input_mode=mode)
    assert with_status(status, [case], backend_of({"quantize": function}, precision))


@pytest.mark.parametrize("op", MATMULS)
@pytest.mark.parametrize("rounded_by", ["the kernel", "the core"])
@pytest.mark.parametrize(
    ("nudge", "precision", "status"),
    [(1 / 16, LEEWAY, "passed"), (1 / 16, Precision(), "failed"), (0.5, LEEWAY, "failed")],
)
def test_and_so_are_the_matmuls_behind_it(monkeypatch, op, rounded_by, nudge, precision, status):
    if rounded_by == "the kernel":
        monkeypatch.setattr("qruntime_reference.rounding.nearest_codes", lambda v, f: nearest_codes(v + nudge, f))
        backend = backend_of({op: REFERENCE[op]}, precision)
    else:
        backend = backend_of({"quantize": quantizer(nudge=nudge)}, precision)
        for kernel in backend_of({name: REFERENCE[name] for name in MATMULS[:2]}, Precision()).kernels:
            kernel.offers = lambda problem: problem.input_format is None
            backend.kernels.append(kernel)
    case = Case(op, "int8", rows=16, input_format="int8", experts=0 if op == "linear" else 3)
    assert with_status(status, [case], backend)


def test_one_call_of_a_bound_kernel_can_be_checked_without_a_case():
    x, w = torch.randn(4, 64), qr.quantize(torch.randn(16, 64), "int4-g32")
    values = Quantized(w.format, w.codes, w.scale)
    packed, precision = Packed.from_quantized(values), coarse.BFLOAT16
    problem = Problem("linear", x.device, packed.encoding, packed.shape, x.dtype, x.dtype)
    y = coarse.matmuls(coarse.rounds_operands)["linear"](problem, x, packed, None, None)
    expected = oracle.matmul(oracle.rounded_input(x, None, None, precision), oracle.weight(values), None, precision)
    assert_result(y, expected, x.dtype)
    with pytest.raises(AssertionError, match="values are wrong"):
        assert_result(y * 1.05, expected, x.dtype)
