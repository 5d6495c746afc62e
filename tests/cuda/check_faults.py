"""The interpreter's checks can fail: break the kernels' source on purpose, and the contract must go red."""

import inspect

import pytest
import torch

from qruntime.testing import Case, check
from qruntime_cuda.jit import matmul, quantize, weights
from tests.cuda.machine import backend

LINEAR = Case("linear", "uint3-g32", 3, 37, 203, torch.float32)
OUTSIDE, WRONG = "outside its arguments", "values are wrong"

FAULTS = {
    "store mask": (matmul.matmul, "(column < width) & live[None, :]", "live[None, :]", LINEAR, OUTSIDE),
    "load mask": (matmul._load_x, "[:, None] < K", "[:, None] <= K", LINEAR, OUTSIDE),
    "scale index": (weights.load_groups, "k // C.group", "k // (2 * C.group)", LINEAR, WRONG),
    "plane index": (weights._plane_words, "wider_planes + first", "first", LINEAR, WRONG),
    "unwritten rows": (matmul.matmul, "m < end", "m < end - 1", LINEAR, WRONG),
    "expert index": (
        *(matmul._find_rows, "tl.where(found, index, 0)", "tl.where(found, index // 2, 0)"),
        *(Case("grouped_gemm", "int8", 16, experts=3), WRONG),
    ),
    "rounding": (
        quantize._store_rounded,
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
