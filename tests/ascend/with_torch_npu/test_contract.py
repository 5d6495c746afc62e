import dataclasses
import itertools

import pytest
import torch

from qruntime import Format
from qruntime.backend import Encoding, Precision, Problem
from qruntime.testing import Case, cases, check
from qruntime.testing._bounds import assert_within
from qruntime.testing._oracle import rounded_input
from qruntime_ascend.moe import RoutedMoe, _route
from tests.ascend import vendor_models

PRODUCTS = ("linear", "grouped_gemm", "moe")


def in_held_formats():
    """Most of the suite's formats have no kernel here, so its shapes and options are run again in those that have."""
    formats = itertools.cycle(
        f"{element}-{granularity}"
        for granularity in ("channel", "tensor", "expert", "g32", "g64", "g128", "b16x32")
        for element in ("int8", "uint4", "int4", "uint8")
    )
    for case in cases(full=True):
        if case.op in PRODUCTS and not case.plain:
            format = next(formats)
            yield dataclasses.replace(case, format=format, zero_point=case.zero_point and format.startswith("uint"))
            if case.input_format in ("int8", "int8-tensor"):
                yield dataclasses.replace(case, format="int8", zero_point=False)


CASES = list(dict.fromkeys([*cases(), *cases(full=True), *in_held_formats()]))


def is_supported(case):
    """The table in docs/ascend.md."""
    format = Format.parse(case.format)
    if case.op not in PRODUCTS:
        by_row = format.granularity in ("channel", "tensor", "group")
        return case.op == "quant_gmm" or (case.op == "quantize" and format.element == "int8" and by_row)
    if format.element not in ("int8", "uint8", "int4", "uint4"):
        return False
    input_format = case.input_format and Format.parse(case.input_format)
    has_16_bits = case.dtype != torch.float32
    if input_format:
        has_16_bits = has_16_bits or case.out_dtype not in (None, torch.float32)
    for inner in (case.k, case.n) if case.op == "moe" else (case.k,):
        group, input_group = ((f.group_size or inner) < inner if f else None for f in (format, input_format))
        if group and (format.group_size % 32 or (format.bits == 8 and case.experts > 1)):
            return False
        is_integer = input_format and format.element == input_format.element == "int8" and not (group or input_group)
        if not (has_16_bits or is_integer):
            return False
    return True


@pytest.mark.parametrize("op", ["quantize", "dequantize", *PRODUCTS, "quant_gmm"])
def test_kernels_meet_the_contract_and_decline_only_what_is_documented(backend, op):
    wrong = []
    for case in (case for case in CASES if case.op == op):
        vendor_models.calls.clear()
        outcome = check(case, backend)
        if outcome.status != ("passed" if is_supported(case) else "declined"):
            wrong.append(f"{case}: {outcome}")
        elif outcome.status == "passed" and not any(
            "matmul" in name or op == "quantize" for name in vendor_models.calls
        ):
            wrong.append(f"{case}: no vendor op ran")
    assert not wrong, f"{len(wrong)} cases, the first:\n" + "\n".join(wrong[:5])


# 16-bit values often fall on ties, and fp32 results hide nothing.
QUANTIZING = [
    *(Case("quantize", format, n=70, k=576, dtype=torch.bfloat16) for format in ("int8", "int8-g32")),
    Case("linear", "int8", 300, 48, 576, torch.bfloat16, "int8", out_dtype=torch.float32),
    Case("grouped_gemm", "int8", 300, 48, 576, torch.bfloat16, "int8", experts=3, out_dtype=torch.float32),
]


@pytest.mark.parametrize("kernel", vendor_models.DYNAMIC_QUANT_KERNELS)
@pytest.mark.parametrize("case", QUANTIZING, ids=str)
def test_each_of_the_vendors_quantizers_passes_only_because_it_is_declared(backend, monkeypatch, kernel, case):
    monkeypatch.setattr(vendor_models, "dynamic_quant_kernel", kernel)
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
    assert_within(values, rounded_input(x, int8, None, RoutedMoe().precision(problem)))
    with pytest.raises(AssertionError, match="values are wrong"):
        assert_within(values, rounded_input(x, int8, None, Precision()))
