import dataclasses
import itertools

import pytest
import torch

from qruntime import Format
from qruntime.testing import cases, check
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
