"""The contract suite through the backend's real wrappers: in the interpreter, or on the GPU."""

from dataclasses import replace

import pytest
import torch

from benchmarks.gpu.device import DEVICE, INTERPRETED
from qruntime.backend import Encoding, Format, Problem
from qruntime.testing import Case, cases, check
from qruntime_cuda.scaled_mm import why_not_scaled_mm
from tests.cuda.machine import backend, gpu

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32

# The suite's shapes are too small to split K, to fill the largest tiles, or to loop in quantize.
LARGER = [
    *(Case("linear", f"{e}-g64", 3, 40, 1600, BF16, bias=True) for e in ("uint4", "int7", "uint1", "nf4", "int8")),
    Case("linear", "uint3-g32", 20, 70, 1100, FP16, zero_point=True),
    Case("linear", "uint4", 2, 24, 1024, FP16),
    Case("linear", "mxfp4", 5, 33, 1056, FP16),
    Case("linear", "nvfp4", 1, 48, 1040, BF16),
    Case("linear", "int5-g48", 1, 20, 1030, FP32, bias=True),
    Case("linear", "int8", 2, 40, 2100, BF16, "int8", bias=True),
    Case("linear", "int8-g256", 17, 40, 1100, BF16, "int8-g128"),
    Case("linear", "fp8-b128x128", 3, 260, 1024, BF16, "fp8-g128"),
    Case("linear", "uint4-g64", 270, 150, 192, BF16, "int8-g64", bias=True),
    Case("linear", "int6-g16", 270, 150, 192, FP16),
    Case("linear", "fp8", 270, 150, 200, FP16, "fp8"),
    Case("linear", "int8", 2400, 300, 32, BF16, "int8"),
    Case("linear", "int4-g32", 1, 1, 1, BF16),
    Case("linear", "int8", 1, 1, 1, FP16, "int8"),
    Case("grouped_gemm", "int4-g32", 700, 40, 64, BF16, experts=3, routing="short", bias=True),
    Case("grouped_gemm", "int8", 50, 16, 32, BF16, "int8", experts=64, group_list_type=1),
    Case("moe", "uint4-g64", 3, 200, 128, BF16, experts=16, routing="short", activation="silu", bias=True),
    Case("moe", "fp8", 100, 72, 64, BF16, "fp8", experts=1, routing="short", activation="silu"),
    # One token splits K in both matmuls; many put x on the left, with one scale for gate and one for up, or with more.
    Case("moe", "uint4-g64", 1, 520, 1024, BF16, experts=2, routing="short", activation="silu", bias=True),
    Case("moe", "int8", 2, 12, 1100, FP16, "int8", experts=3, activation="gelu", bias=True),
    Case("moe", "fp8-b128x128", 40, 128, 256, BF16, "fp8-g128", experts=2, activation="silu"),
    Case("moe", "fp8-b128x128", 40, 72, 256, BF16, "fp8-g128", experts=2, activation="silu"),
    Case("grouped_gemm", "uint4-g64", 4, 24, 1088, BF16, "int8-g64", experts=3, routing="short", bias=True),
    # 4-bit weights on the 8-bit tensor cores.
    Case("linear", "uint4-g64", 3, 40, 2240, BF16, "int8-g64", bias=True),
    Case("linear", "uint4-g128", 20, 70, 1152, FP16, "int8", zero_point=True, scale_dtype=FP16),
    Case("linear", "uint4-g192", 2, 24, 1024, FP32, "int8-g128", "quantized", scale_dtype=FP32),
    Case("linear", "uint4", 70, 24, 256, BF16, "int8-tensor", "static"),
    Case("linear", "int4", 270, 150, 192, FP16, "int8", bias=True),
    Case("linear", "int4-b128x128", 3, 140, 320, BF16, "int8-g64"),
    Case("linear", "int4-g128", 3, 40, 1088, BF16, "fp8", bias=True),
    Case("linear", "uint4-g64", 20, 40, 192, FP16, "fp8-g128", "quantized"),
    Case("linear", "uint4-g128", 7, 24, 256, BF16, "fp8", hard_values=True),
    Case("linear", "uint4", 1, 8, 16448, BF16, "int8"),
    Case("quant_gmm", "int8", 300, 150, 160, experts=1, bias=True),
    Case("quantize", "int8", n=5, k=20000, dtype=BF16, hard_values=True),
    Case("quantize", "fp8-g17000", n=2, k=20000),
    Case("quantize", "fp8-tensor", n=40, k=300, dtype=FP16),
]
SCALED_MM = [
    Case("linear", "fp8-tensor", 5, 32, 64, FP32, "fp8-tensor"),
    Case("linear", "e5m2-tensor", 5, 32, 64, FP16, "fp8-tensor", "static", bias=True),
    Case("linear", "fp8-tensor", 5, 32, 64, BF16, "fp8", "quantized"),
    Case("linear", "fp8", 5, 32, 64, BF16, "fp8-tensor", bias=True),
    Case("linear", "fp8", 1, 32, 64, BF16, "fp8", plain=True),
    Case("linear", "fp8-b128x128", 8, 256, 512, BF16, "fp8-g128"),
    Case("linear", "fp8-b128x128", 1, 256, 512, BF16, "fp8-g128"),
]
# More slots than the router takes at a step.
MANY_TOKENS = pytest.param(
    Case("moe", "int8", 2100, 8, 16, FP16, "int8-tensor", experts=2, routing="short", activation="relu"),
    marks=[pytest.mark.full] * INTERPRETED,
)
# Programs of so many rows take the interpreter minutes. check_program.py has smaller ones.
SAMPLE = [case for case in cases() if not (INTERPRETED and case.op == "program")]
FULL = [pytest.param(case, marks=pytest.mark.full) for case in sorted(set(cases(full=True)) - set(SAMPLE), key=str)]
WITH_FP8 = [case for case in SAMPLE if any(name in str(case) for name in ("fp8", "e4m3fn-", "e5m2", "nvfp4"))]


def left_to_the_reference(case):
    format = Format.parse(case.format)
    as_for_inputs = format.bits == 8 and format.kind != "uint" and format.granularity not in ("block", "expert")
    return case.op == "conv" or case.scale_dtype == torch.int8 or (case.op == "quantize" and not as_for_inputs)


@pytest.mark.parametrize("case", [*SAMPLE, *LARGER, MANY_TOKENS, *FULL], ids=str)
def test_contract(case):
    outcome = check(case, backend())
    assert outcome.status == ("declined" if left_to_the_reference(case) else "passed"), outcome.detail


def scaled_mm_declines(case):
    """Which calls it takes depends on the GPU and on the build of torch. tests/cuda/test_host.py has the rules."""
    encoding, device = Encoding.default(Format.parse(case.format)), torch.empty(1, device=DEVICE).device
    inputs, bias = Format.parse(case.input_format), case.dtype if case.bias else None
    problem = Problem("linear", device, encoding, (case.n, case.k), case.dtype, case.dtype, inputs, bias_dtype=bias)
    return "ROCm" if gpu().is_amd else why_not_scaled_mm(problem, gpu())


@pytest.mark.parametrize("case", SCALED_MM, ids=str)
def test_scaled_mm_takes_what_fits_it_and_triton_the_rest(case):
    aligned, ragged = check(case, backend()), check(replace(case, n=case.n + 1), backend())
    assert (aligned.status, ragged.status) == ("passed", "passed"), (aligned.detail, ragged.detail)
    assert ragged.detail.startswith("triton_linear")
    if (reason := scaled_mm_declines(case)) and not (INTERPRETED and gpu().arch == 90):
        pytest.skip(f"Triton ran it correctly, since _scaled_mm declines: {reason}")
    assert aligned.detail == "scaled_mm"


@pytest.mark.skipif(not INTERPRETED, reason="a GPU runs its own architecture's code")
@pytest.mark.parametrize(
    ("arch", "case"),
    [
        pytest.param(arch, case, marks=[pytest.mark.full] * (index % 12 != 2 * turn or case.op == "moe"))
        for turn, arch in enumerate((80, 89, "gfx942", "gfx950", "gfx1100", "gfx1201"))
        for index, case in enumerate(WITH_FP8 + LARGER)
        if not left_to_the_reference(case)
    ],
    ids=str,
)
def test_other_gpus(arch, case):
    """They have other tiles and instructions, and do in software what sm_90 does with fp8 in hardware."""
    outcome = check(case, backend(arch))
    assert outcome.status == "passed", outcome.detail
