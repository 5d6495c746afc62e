import dataclasses
import functools
import itertools

import pytest
import torch

from qruntime import Format
from qruntime.backend import Encoding, Precision, Problem
from qruntime.testing import Case, cases, check
from qruntime.testing._bounds import assert_within
from qruntime.testing._oracle import rounded_input
from qruntime_ascend import make_backend
from qruntime_ascend.layout import PlainLayout
from qruntime_ascend.limits import ASCEND_950, ATLAS_A2, for_release
from qruntime_ascend.moe import RoutedMoe, _route
from tests.ascend import vendor_models

MATMULS = ("linear", "grouped_gemm", "moe")


def in_held_formats():
    """Most of the suite's formats have no kernel here, so its shapes and options are run again in those that have."""
    formats = itertools.cycle(
        f"{element}-{granularity}"
        for granularity in ("channel", "tensor", "expert", "g32", "g64", "g128", "b16x32")
        for element in ("int8", "uint4", "int4", "uint8")
    )
    for case in cases(full=True):
        if case.op in MATMULS and not case.plain and case.scale_dtype != torch.int8:
            format = next(formats)
            yield dataclasses.replace(case, format=format, zero_point=case.zero_point and format.startswith("uint"))
            if case.input_format in ("int8", "int8-tensor"):
                yield dataclasses.replace(case, format="int8", zero_point=False)


CASES = list(dict.fromkeys([*cases(), *cases(full=True), *in_held_formats()]))


def is_supported(case):
    """The table in docs/ascend.md."""
    format = Format.parse(case.format)
    if case.op not in MATMULS:
        by_row = format.granularity in ("channel", "tensor", "group")
        return case.op == "quant_gmm" or (case.op == "quantize" and format.element == "int8" and by_row)
    # A weight's sub-scales are multiplied out when it reaches the device, so no kernel takes them.
    if format.kind not in ("int", "uint") or case.scale_dtype == torch.int8:
        return False
    input_format = case.input_format and Format.parse(case.input_format)
    has_16_bits = case.dtype != torch.float32
    if input_format:
        has_16_bits = has_16_bits or case.out_dtype not in (None, torch.float32)
    for inner in (case.k, case.n) if case.op == "moe" else (case.k,):
        group, input_group = ((f.group_size or inner) < inner if f else None for f in (format, input_format))
        if group and (format.group_size % 32 or (format.bits > 4 and case.experts > 1)):
            return False
        is_int8 = format.kind == "int" and format.bits > 4
        is_integer = input_format and is_int8 and input_format.element == "int8" and not (group or input_group)
        if not (has_16_bits or is_integer):
            return False
    return True


@pytest.mark.parametrize("machine", ["A2", *(pytest.param(m, marks=pytest.mark.full) for m in ("A2 with NZ", "950"))])
@pytest.mark.parametrize("op", ["quantize", "dequantize", *MATMULS, "quant_gmm"])
def test_kernels_meet_the_contract_and_decline_only_what_is_documented(backend, machine, op):
    # What is declined is the same on every machine, so the quick run checks only a sample of that.
    wrong, sample = [], set(cases() if machine == "A2" else CASES)
    for case in (case for case in CASES if case.op == op and (case in sample or is_supported(case))):
        vendor_models.calls.clear()
        outcome = check(case, backend)
        if outcome.status != ("passed" if is_supported(case) else "declined"):
            wrong.append(f"{case}: {outcome}")
        elif outcome.status == "passed" and not any(
            "matmul" in name or op == "quantize" for name in vendor_models.calls
        ):
            wrong.append(f"{case}: no vendor op ran")
    assert not wrong, f"{len(wrong)} cases, the first:\n" + "\n".join(wrong[:5])


def on_native_paths():
    """Whole tiles and groups, which the suite's ragged sizes seldom are. Then the groups that the 950 lacks."""
    for op, bias, (format, input_format, n) in itertools.product(
        MATMULS,
        (False, True),
        [
            *(("int8", input_format, 64) for input_format in ("int8", None)),
            ("int8-tensor", "int8", 96),
            ("int4", "int8", 64),
            ("int4", "int8", 37),
            ("int4-g256", "int8", 512),
            ("int4-g96", None, 100),
            ("uint4-b8x96", None, 100),
            ("int3", "int8", 64),
            ("uint2-g32", None, 37),
            ("int6", "int8", 64),
        ],
    ):
        # moe's exact operands give a gate K weights of one sign. Past 256 of them, int8 by int4 rounds their sum.
        k = 512 if format == "int4-g256" and op != "moe" else 256
        dtype = torch.float16 if bias else torch.bfloat16
        experts = {} if op == "linear" else {"experts": 3, "routing": "short"}
        yield Case(op, format, 7, n, k, dtype, input_format, bias=bias, **experts)


GROUPED_BYTES = [
    Case("linear", format, 3, 37, 203, torch.bfloat16) for format in ("int8-g32", "uint8-g64", "int8-b16x32")
]


@pytest.mark.parametrize("machine", ["A2", "A2 with NZ", "950"])
def test_each_machines_own_paths_meet_the_contract(backend):
    for case in (*on_native_paths(), *GROUPED_BYTES):
        outcome = check(case, backend)
        assert outcome.status == "passed", f"{case}: {outcome}"


@pytest.mark.parametrize(("machine", "fault"), [("A2", "values are wrong"), ("950", "must be transposed")])
def test_scales_that_are_not_transposed_with_their_weight_fail(backend, fault):
    """That is how "ascend-nd" holds them, so kernels must get such a weight in the other layout."""
    for case in GROUPED_BYTES:
        outcome = check(case, dataclasses.replace(backend, layouts=(PlainLayout(),)))
        assert outcome.status == "failed" and fault in outcome.detail


@pytest.mark.parametrize("machine", ["950"])
def test_groups_that_are_not_split_fail_on_the_950(backend):
    case = Case("grouped_gemm", "int4-g96", dtype=torch.bfloat16, experts=3)
    assert "no groups of this size" in check(case, dataclasses.replace(backend, layouts=(PlainLayout(),))).detail


@pytest.mark.parametrize(("release", "version"), [("7.3.0", "2.9.0"), ("26.0", "2.10.0.post2")])
def test_int4_experts_are_not_fused_on_older_releases(backend, monkeypatch, release, version):
    monkeypatch.setattr(vendor_models.rules, "release", release)
    case = Case("moe", "int4", 7, 64, 256, torch.bfloat16, "int8", experts=3)
    assert release in check(case, backend).detail
    assert check(case, make_backend("cpu", for_release(ATLAS_A2, version))).status == "passed"


@pytest.mark.parametrize("machine", ["950"])
def test_the_950_is_told_the_dtype_that_older_schemas_leave_at_zero(backend, monkeypatch):
    name, case = (
        "npu_grouped_matmul_swiglu_quant_v2",
        Case("moe", "int8", 7, 64, 256, torch.bfloat16, "int8", experts=3),
    )
    monkeypatch.setattr(torch.ops.npu, name, functools.partial(getattr(torch.ops.npu, name), dequant_dtype=0))
    assert check(case, backend).status == "passed"
    silent = make_backend("cpu", dataclasses.replace(ASCEND_950, needs_dequant_dtype=False))
    assert "0 is uint8" in check(case, silent).detail


# 16-bit values often fall on ties, and fp32 results hide nothing.
QUANTIZING = [
    *(Case("quantize", format, n=70, k=576, dtype=torch.bfloat16) for format in ("int8", "int8-g32")),
    Case("linear", "int8", 300, 48, 576, torch.bfloat16, "int8", out_dtype=torch.float32),
    Case("grouped_gemm", "int8", 300, 48, 576, torch.bfloat16, "int8", experts=3, out_dtype=torch.float32),
]


@pytest.mark.parametrize("kernel", vendor_models.quantizers.DYNAMIC_QUANT_KERNELS)
@pytest.mark.parametrize("case", QUANTIZING, ids=str)
def test_each_of_the_vendors_quantizers_passes_only_because_it_is_declared(backend, monkeypatch, kernel, case):
    monkeypatch.setattr(vendor_models.quantizers, "dynamic_quant_kernel", kernel)
    assert check(case, backend).status == "passed"
    for ours in backend.kernels:
        monkeypatch.setattr(ours, "precision", lambda problem: Precision())
    assert "values are wrong" in check(case, backend).detail


def test_routing_rounds_within_what_moe_declares(calls):
    x, ids = torch.randn(200, 576, dtype=torch.bfloat16), torch.zeros(200, 1, dtype=torch.int64)
    x[::2, 0] = 127 / 16  # The scale is then 1 / 16, and many values are ties.
    codes, scales, _, _ = _route(x, ids, 1, quant_mode=1)
    int8 = Format("int8")
    problem = Problem("moe", x.device, Encoding.default(int8), (1, 2, 576), x.dtype, x.dtype, int8)
    values = codes.double() * scales.unsqueeze(1)
    assert_within(values, rounded_input(x, int8, None, RoutedMoe(ATLAS_A2).precision(problem)))
    with pytest.raises(AssertionError, match="values are wrong"):
        assert_within(values, rounded_input(x, int8, None, Precision()))
