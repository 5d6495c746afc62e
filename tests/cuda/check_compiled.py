"""Compile each op as the launcher would, for each architecture, and hold the compiler's report to the design.

QRUNTIME_CUDA_ARCHS="100 120" picks other architectures.
"""

import itertools
import os
import re
from dataclasses import replace
from typing import get_args

import pytest
import torch

from qruntime.backend import Format, Problem
from qruntime_cuda.jit import instructions
from qruntime_cuda.matmul import Matmul
from qruntime_cuda.method import method_for
from qruntime_cuda.tiles import Family
from tests.cuda import sass
from tests.cuda.calls import CPU, Call, launch_all
from tests.cuda.compiler import SHARED_BYTES, blank_weight, compiling
from tests.cuda.decoders import IS_OLDEST_TRITON, LAYERS, QWEN3_5, QWEN3_MOE, decoder
from tests.cuda.machine import made_up_gpu, parse_arch

ARCHS = list(map(parse_arch, os.environ.get("QRUNTIME_CUDA_ARCHS", "80 89 90 gfx942 gfx950 gfx1100 gfx1201").split()))
BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
on_sm_90 = pytest.mark.skipif(90 not in ARCHS, reason="sm_90 was not asked for")

# Between them, these reach every tile of the shipped tables.
SAMPLE = [
    Call("linear", "uint4-g64"),
    Call("linear", "fp8"),
    Call("linear", "int8", "int8"),
    Call("linear", "fp8-b128x128", "fp8-g128"),
    Call("linear", "uint4-g64", "int8-g64"),
    Call("linear", "int4", "int8"),
    Call("linear", "uint3-g7", dtype=FP32, n=37, k=203, rows=(1, 64, 256), main=False),
    Call("linear", "int8", rows=(1,)),
    Call("linear", "nf4", dtype=FP16, rows=(1,)),
    Call("linear", "int4-g128", "fp8", rows=(1,)),
    Call("linear", "nvfp4", "fp8-tensor", rows=(1,)),
    Call("grouped_gemm", "mxfp4", rows=(1,)),
    Call("moe", "uint4-g64", rows=(0,), n=768, k=2048),
    Call("moe", "fp8-b128x128", "fp8-g128", rows=(256,), n=768, k=2048),
    Call("quant_gmm", "int8", dtype=FP16, rows=(4096,)),
    Call("dequantize", "nf4"),
]
ELEMENTS = ["int2", "uint1", "int3", "int4", "uint5", "int6", "uint7", "int8", "uint8", "nf4", "mxfp4", "nvfp4", "e5m2"]
FLOAT8S = ["fp8", "e5m2", "float8_e4m3fnuz", "float8_e5m2fnuz"]
FULL = [
    *(
        Call("linear", f"{element}-g32", rows=(1, 4096))
        for element in [*ELEMENTS, "float8_e4m3fnuz", "float8_e5m2fnuz"]
    ),
    *(
        Call("linear", format, rows=(1, 4096))
        for format in ("int8", "int4", "uint4", "int4-g128", "nvfp4", "fp8-b128x128")
    ),
    *(Call("linear", format, dtype=FP16) for format in ("uint4-g64", "int8", "mxfp4")),
    *(Call("linear", format, dtype=FP32) for format in ("uint4-g64", "int8", "nf4")),
    Call("linear", "uint4-g128", dtype=FP16, scale_dtype=FP16, zero_point=True),
    Call("linear", "uint4-g64", "int8-g64", n=1536, k=576),
    Call("linear", "int8-g128", "int8-g128"),
    Call("linear", "fp8", "e5m2", n=4100),
    *(Call("linear", *pair, rows=(1, 4096)) for pair in itertools.product(("e5m2", "float8_e4m3fnuz"), FLOAT8S)),
    *(
        Call("linear", f"{element}-g16", scale_dtype=FP32, rows=(1, 4096))
        for element in ("uint2", "int3", "int6", "nf4")
    ),
    *(
        Call("linear", *pair)
        for pair in (("int4-g128", "int8"), ("uint4-g128", "fp8"), ("int4", "fp8"), ("uint4", "int8"))
    ),
    Call("linear", "uint4-g128", "int8-g128", dtype=FP16, scale_dtype=FP16, zero_point=True),
    # The most shared memory, the least alignment, and sizes that Triton turns into constants.
    Call("linear", "uint7-g16", dtype=FP16, scale_dtype=FP32, main=False),
    Call("linear", "uint8-g16", dtype=FP16, main=False),
    Call("linear", "uint8-g1", dtype=FP32, main=False),
    Call("linear", "int8", "int8", n=4099, k=4099, main=False),
    Call("linear", "fp8", "fp8-g128", n=4099, k=4099, main=False),
    Call("linear", "int4-g48", n=4099, k=4128, main=False),
    Call("moe", "uint4-g64", "int8-tensor", n=1, k=1, rows=(1,), main=False),
    *(
        Call("moe", *pair, n=768, k=2048)
        for pair in (("int4-g128", None), ("int8", "int8"), ("fp8-b128x128", "fp8-g128"), ("uint4-g64", "int8-g64"))
    ),
    Call("grouped_gemm", "int8", "int8"),
    Call("quant_gmm", "int8", dtype=torch.int8),
    *(Call("dequantize", format) for format in ("uint7-g7", "nvfp4", "fp8-b128x128")),
    *(Call("quantize", format, k=k) for format in ("int8", "fp8-g48", "float8_e5m2fnuz") for k in (14336, 50000)),
]


def compilations():
    """By default sm_90 gets the whole sample. The other GPUs take turns, at a call's rows and at the calls with one."""
    for turn, arch in enumerate(ARCHS):
        for index, call in enumerate(SAMPLE):
            for position, rows in enumerate(call.rows):
                by_default = arch == 90 or len(ARCHS) < 3 or position == (turn + index) % max(len(call.rows), 2)
                yield pytest.param(replace(call, rows=(rows,)), arch, marks=[pytest.mark.full] * (not by_default))
        yield from (pytest.param(call, arch, marks=pytest.mark.full) for call in FULL)


@pytest.fixture(autouse=True)
def _only_the_rows_asked_for(monkeypatch):
    monkeypatch.setenv("QRUNTIME_CUDA_PRECOMPILE", "0")


def multiplies_in_fp8(elements, arch):
    if arch == "gfx942":
        return elements <= {"fp8", "float8_e4m3fnuz", "float8_e5m2fnuz"}
    if arch == "gfx1201":
        return elements in ({"fp8"}, {"e5m2"})
    return elements <= {"fp8", "e5m2"} and arch not in (80, 86, "gfx1100")


def matmul_instruction(call, arch):
    """A pattern for the tensor-core instruction that docs/cuda.md promises."""
    element, _, groups = call.format.partition("-")
    inputs = (call.input_format or "").partition("-")[0]
    four_bits = element in ("int4", "uint4") and groups in ("", "g64", "g128") and call.k % 64 == 0
    if call.op == "quant_gmm" or (inputs == "int8" and (four_bits or element == "int8")):
        types = "s8|i8|iu8"
    elif multiplies_in_fp8({"fp8" if four_bits else element, inputs}, arch):
        types = "e4m3|e5m2|f8f6f4|fp8|bf8"
    else:
        types = {BF16: "bf16|kind::f16", FP16: "f16", FP32: "tf32|x[24]_?f32|_bf16"}[call.dtype]
    name = r"wgmma\.mma_async" if arch == 90 else r"(mma\.sync|tcgen05\.mma|v_mfma|v_wmma)"
    return rf"{name}\S*({types})"


@pytest.mark.parametrize(("call", "arch"), list(compilations()), ids=str)
def test_compiles_within_the_hardware(call, arch):
    with compiling(arch) as reports:
        launch_all(call, arch)
    assert ("matmul" in {report.name for report in reports}) == ("quantize" not in call.op)
    on_nvidia = isinstance(arch, int)
    for report in reports:
        assert report.shared <= SHARED_BYTES[arch], report
        assert not (call.main and report.spilled), report
        if report.name == "quantize":
            assert ("div.rn.f32" if on_nvidia else "v_div_fixup_f32") in report.text, report
            assert "div.full" not in report.text, report
        if report.name == "matmul":
            assert re.search(matmul_instruction(call, arch), report.text), report
            assert "cp.async" in report.text or not (call.main and on_nvidia), report
        if "wgmma" in report.text:
            assert not sass.early_writes(report.code), report
            assert not (call.main and report.serialized), report


def decode_steps():
    """By default each GPU compiles every kernel once, with one Triton. The other layers only vary those."""
    for arch in ARCHS:
        for layer in LAYERS:
            by_default = layer in (QWEN3_MOE, QWEN3_5) and IS_OLDEST_TRITON
            yield pytest.param(layer, arch, marks=[pytest.mark.full] * (not by_default))


@pytest.mark.parametrize(("layer", "arch"), list(decode_steps()), ids=str)
def test_a_decode_steps_kernels_compile_with_no_spill_and_no_race(layer, arch):
    with compiling(arch, leaving_out=("matmul", "route")) as reports, decoder(layer, arch) as step:
        step(rows=1, past=100)
    assert {report.name for report in reports} == {"row_ops", "joined_matmul", *layer.kernels}
    for report in reports:
        assert report.shared <= SHARED_BYTES[arch] and not report.spilled, report
        if "wgmma" in report.text:
            assert not sass.early_writes(report.code) and not report.serialized, report
        if report.name in ("joined_matmul", "paged_attention"):
            assert re.search(r"mma|v_mfma", report.text), report
            assert "cp.async" in report.text or not isinstance(arch, int), report


def test_the_sample_reaches_every_family_of_tiles():
    def family(call):
        w, inputs = blank_weight(call.format, call.n, call.k), call.input_format and Format.parse(call.input_format)
        problem = Problem("linear", CPU, w.encoding, w.shape, call.dtype, call.dtype, inputs)
        return method_for(problem, made_up_gpu(90)).family

    assert {family(call) for call in SAMPLE if call.op == "linear" and len(call.rows) > 2} == set(get_args(Family))


def compiled_for_sm_90(call, name="matmul"):
    with compiling(90) as reports:
        launch_all(call, 90)
    return [report for report in reports if report.name == name]


@on_sm_90
def test_without_the_guard_the_scan_finds_the_race_in_just_the_guarded_tritons(monkeypatch):
    steps = Matmul._steps
    monkeypatch.setattr(Matmul, "_steps", lambda *arguments: replace(steps(*arguments), wgmma=False))
    (report,) = compiled_for_sm_90(Call("linear", "uint4-g64", rows=(1,)))
    assert bool(sass.early_writes(report.code)) == instructions.WGMMA_RACES.value


@on_sm_90
@pytest.mark.parametrize(
    ("call", "most_instructions", "fewest_programs"),
    [
        # At an H100's memory bandwidth there is time for about 5 instructions at 4 bits, and 10 at 8.
        (Call("linear", "uint4-g64", rows=(1,)), 4, 3),
        (Call("linear", "uint4-g64", "int8-g64", rows=(1,)), 3, 4),
        (Call("linear", "int4", "int8", rows=(1,)), 1.5, 4),
        (Call("linear", "int8", rows=(1,)), 4, 2),
        (Call("linear", "fp8", rows=(1,)), 4.5, 2),
        (Call("linear", "int8", "int8", rows=(4096,)), 1.5, 2),
        (Call("linear", "int4", "int8", rows=(4096,)), 2, 2),
        (Call("linear", "uint4-g64", "int8-g64", rows=(4096,)), 6, 2),
        (Call("moe", "fp8-b128x128", "fp8-g128", rows=(256,), n=768, k=2048), 4, 1),
    ],
    ids=str,
)
def test_main_loops_stay_lean(call, most_instructions, fewest_programs):
    for report in compiled_for_sm_90(call):
        print(f"{call}: {report.instructions_a_weight:.2f} a weight, {report.resident_programs} resident")
        assert report.instructions_a_weight < most_instructions, report
        assert report.resident_programs >= fewest_programs, report


@on_sm_90
def test_programs_for_experts_search_for_nothing():
    def barriers_before_the_loop(report):
        return sum(one.name.startswith("BAR.SYNC") for one in report.code[: sass.main_loop(report.code).start])

    (matrix,) = compiled_for_sm_90(Call("linear", "uint4-g64", rows=(1,)))
    stacks = compiled_for_sm_90(Call("moe", "uint4-g64", rows=(0,), n=768, k=2048))
    assert [barriers_before_the_loop(report) for report in stacks] == [barriers_before_the_loop(matrix)] * 2


@on_sm_90
def test_a_kernel_that_starts_early_waits_before_it_touches_memory():
    for report in compiled_for_sm_90(Call("moe", "uint4-g64", rows=(0,), n=768, k=2048), "add_slices"):
        assert report.kernel.metadata.launch_pdl
        assert next(one.name for one in report.code if one.name.startswith(("ACQBULK", "LDG", "STG"))) == "ACQBULK"
