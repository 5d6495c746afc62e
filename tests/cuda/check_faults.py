"""The interpreter's checks can fail: break the kernels' source on purpose, and the contract must go red."""

import inspect

import pytest
import torch

from qruntime.testing import Case, check
from qruntime_cuda.jit import codes, matmul, quantize, row_tiles, scales, sums
from tests.cuda.machine import backend

LINEAR = Case("linear", "uint3-g32", 3, 37, 203, torch.float32)
W4A8 = Case("linear", "uint4-g64", 3, 37, 256, torch.bfloat16, "int8-g64")
OUTSIDE, WRONG = "outside its arguments", "values are wrong"

FAULTS = {
    "store mask": (matmul.matmul, "inside[:, None] & live[None, :]", "live[None, :]", LINEAR, OUTSIDE),
    "load mask": (sums._load_x, "[:, None] < K", "[:, None] <= K", LINEAR, OUTSIDE),
    "scale index": (scales.load_groups, "k // C.group", "k // (2 * C.group)", LINEAR, WRONG),
    "plane index": (codes._plane_words, "wider_planes + first", "first", LINEAR, WRONG),
    "unwritten rows": (matmul.matmul, "m < end", "m < end - 1", LINEAR, WRONG),
    "expert index": (
        *(row_tiles.write_tiles, "experts, group, -1)", "experts, group // 2, -1)"),
        *(Case("grouped_gemm", "int8", 16, experts=3), WRONG),
    ),
    "order of x": (quantize.store_rounded, "32, 2, 16)", "32, 4, 8)", W4A8, WRONG),
    "run of a step": (sums._run_scales, "SKIPPED // S.x_scale_run", "0", W4A8, WRONG),
    "low bits of the sums of x": (sums.add_shifts, "range(3 - i)", "range(1)", W4A8, WRONG),
    "rounding": (
        quantize.store_rounded,
        "(scaled, -127.0)",
        "(scaled - 0.01, -127.0)",
        Case("quantize", "int8"),
        WRONG,
    ),
}


@pytest.mark.parametrize(("function", "right", "wrong", "case", "symptom"), FAULTS.values(), ids=FAULTS)
def test_a_fault_is_caught(monkeypatch, function, right, wrong, case, symptom):
    assert check(case, backend()).status == "passed"
    source = inspect.getsource(function.fn)
    assert source.count(right) == 1, "the kernel has changed: plant this fault in its new text"
    rewriter = function.rewriter
    broken = rewriter._transform_ast(source[source.index("def ") :].replace(right, wrong))
    monkeypatch.setitem(function.rewritten_fn, function.fn, rewriter._compile_and_exec(broken))
    outcome = check(case, backend())
    assert outcome.status == "failed"
    assert symptom in outcome.detail
