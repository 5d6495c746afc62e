import dataclasses

import pytest
import torch

import qruntime as qr
from qruntime.testing import Case, cases, check
from qruntime_cpu.backend import make_backend
from qruntime_cpu.handoff import MIN_ROWS

OPS = ("quantize", "dequantize", "linear", "grouped_gemm", "moe", "quant_gmm", "conv", "program")
PAIRS = [
    ("uint4-g64", "int8-g64"),
    ("int4-g128", None),
    ("int8", "int8"),
    ("int8", None),
    ("uint6-g32", "int8"),
    ("mxfp4", "int8-g32"),
    ("uint3-g7", "int8-g24"),
    ("fp8-b128x128", "fp8-g128"),
]


def assert_all_pass(chosen, backend):
    """A case that any other backend would have run does not count as passed."""
    outcomes = {case: check(case, backend) for case in chosen}
    assert outcomes
    assert not [f"{case}: {o.status}, {o.detail}" for case, o in outcomes.items() if o.status != "passed"]
    return {outcome.detail for outcome in outcomes.values()}


@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize("full", [False, pytest.param(True, marks=pytest.mark.full)], ids=["sample", "all"])
def test_meets_the_contract_natively(backend, op, full):
    kernels = assert_all_pass([case for case in cases(full) if case.op == op], backend)
    assert kernels <= {f"{op}_{backend.note}", f"grouped_gemm_{backend.note}"}


@pytest.mark.parametrize(("format", "input_format"), PAIRS)
def test_every_row_count_around_the_change_of_kernel(backend, format, input_format):
    case = Case("linear", format, n=70, k=1100, input_format=input_format, bias=True)
    assert_all_pass([dataclasses.replace(case, rows=rows) for rows in (*range(1, 15), 17, 25, 300)], backend)


@pytest.mark.parametrize(
    ("input_format", "mode"), [("int8-tensor", "dynamic"), ("int8-g32", "static"), ("fp8", "quantized")]
)
def test_matmuls_with_more_rows_than_one_wave(backend, input_format, mode):
    case = Case("linear", "uint4-g32", 2500, 20, 72, input_format=input_format, input_mode=mode, bias=True)
    assert_all_pass([case, dataclasses.replace(case, op="grouped_gemm", experts=3, routing="short")], backend)


def test_moe_with_more_rows_than_one_wave(backend):
    case = Case("moe", "uint4-g64", 700, 40, 72, input_format="int8-g64", experts=3, bias=True)
    assert_all_pass([case, dataclasses.replace(case, routing="one expert")], backend)


@pytest.mark.parametrize("format", ["int4-g128", "uint4-g64", "int8", "nvfp4", "fp8-b128x128"])
def test_bf16_handoff(format):
    """Forced here, so that it is checked on processors that would not choose it. The widest weight takes two slices."""
    backend = make_backend(bf16_handoff=True)
    shapes = [(MIN_ROWS - 1, 130, 520), (MIN_ROWS, 130, 520), (MIN_ROWS + 3, 277, 8200)]
    chosen = [Case("linear", format, *shape, torch.bfloat16, bias=shape[0] > MIN_ROWS) for shape in shapes]
    assert assert_all_pass(chosen, backend) == {f"linear_{backend.note}_bf16"}


@pytest.mark.parametrize("format", ["int4-g128", "uint4-g64", "int8", "nvfp4", "fp8-b128x128"])
def test_many_bf16_rows(backend, format):
    dense = [Case("linear", format, rows, 130, 520, torch.bfloat16, bias=True) for rows in (16, 17, 35)]
    stacked = [Case(op, format, 70, 72, 136, torch.bfloat16, experts=3) for op in ("grouped_gemm", "moe")]
    assert_all_pass(dense + stacked, backend)


def test_the_bf16_dot_product_takes_many_rows_where_the_processor_has_it(backend):
    """It alone rounds the weights. These are 1 + 2^-9 and -1, so their sum shows which kernel ran."""
    codes = torch.tensor([1, 0, -1, 0], dtype=torch.int8).repeat_interleave(32).repeat(64, 1)
    w = qr.QTensor.from_codes(codes, torch.tensor([1 + 2**-9, 1]).repeat(64, 1), "int8-g64")
    with qr.use_backend(backend):
        y = qr.linear(torch.ones(40, 128, dtype=torch.bfloat16), w)
    has_it = backend.note == "avx512vnni" and torch.cpu._is_avx512_bf16_supported()
    assert y.unique().item() == (0 if has_it else 32 * 2**-9)


@pytest.mark.parametrize("size", [1e-38, 1e-30, 1.0, 1e30])
def test_few_float_rows_keep_their_digits_beside_an_outlier(backend, size):
    """Such rows go through the integer kernels, as four bytes for each value."""
    codes = torch.randint(-8, 8, (48, 512), dtype=torch.int8).index_fill(1, torch.tensor([7]), 0)
    w, x = qr.QTensor.from_codes(codes, torch.ones(48, 4), "int4-g128"), torch.randn(1, 512) * size
    x[0, 7] = 1e4 * size
    with qr.use_backend(backend):
        error = qr.linear(x, w).double() - x.double() @ codes.double().T
        assert torch.equal(qr.linear(torch.eye(512)[300:301], w)[0], codes[:, 300].float())
    # Each value is within 2**-30 of its run's largest, and the sums of 4 runs of 4 digits are added in fp32.
    allowed = 2**-30 * 1e4 * size + 16 * 2**-24 * x.double().abs()
    assert (error.abs() <= allowed @ codes.double().abs().T).all()
