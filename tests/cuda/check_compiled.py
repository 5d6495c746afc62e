"""Compile each op as the launcher would, for each architecture, and hold the compiler's report to the design.

QRUNTIME_CUDA_ARCHS="100 120" picks other architectures.
"""

import os
import re
from dataclasses import dataclass
from typing import get_args

import pytest
import torch

from qruntime.backend import Encoding, Format, Problem
from qruntime_cuda.product import Product
from qruntime_cuda.tiles import Family, shipped_tiles
from tests.cuda.compiler import SHARED_BYTES, blank_weight, compiling
from tests.cuda.machine import backend_for, made_up_gpu

ARCHS = [int(arch) for arch in os.environ.get("QRUNTIME_CUDA_ARCHS", "80 89 90").split()]
BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
CPU = torch.device("cpu")
EVERY_BUCKET = (1, 64, 256, 4096)


@dataclass(frozen=True)
class Call:
    op: str
    format: str
    input_format: str | None = None
    dtype: torch.dtype = BF16
    rows: tuple[int, ...] = EVERY_BUCKET
    """For each expert, where there are experts."""
    n: int = 4096
    k: int = 4096
    scale_dtype: torch.dtype | None = None
    zero_point: bool = False
    main: bool = True
    """Whether it is one of the kernels that must not spill."""

    def __str__(self):
        words = (self.op, self.format, self.input_format, self.dtype, self.scale_dtype, f"{self.n}x{self.k}")
        return ",".join(str(word).removeprefix("torch.") for word in words if word) + ",zero_point" * self.zero_point


# Between them, these reach every tile of the shipped tables.
SAMPLE = [
    Call("linear", "uint4-g64"),
    Call("linear", "fp8"),
    Call("linear", "int8", "int8"),
    Call("linear", "fp8-b128x128", "fp8-g128"),
    Call("linear", "uint3-g7", dtype=FP32, n=37, k=203, rows=(1, 64, 256), main=False),
    Call("linear", "nf4", dtype=FP16, rows=(1,)),
    Call("linear", "nvfp4", "fp8-tensor", rows=(1,)),
    Call("grouped_gemm", "mxfp4", rows=(1,)),
    Call("moe", "uint4-g64", rows=(1,), n=768, k=2048),
    Call("moe", "fp8", "fp8", rows=(256,), n=768, k=2048),
    Call("quant_gmm", "int8", dtype=FP16, rows=(4096,)),
    Call("dequantize", "nf4"),
]
ELEMENTS = ["int2", "uint1", "int3", "int4", "uint5", "int6", "uint7", "int8", "uint8", "nf4", "mxfp4", "nvfp4", "e5m2"]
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
        for pair in (("int4-g128", None), ("int8", "int8"), ("fp8-b128x128", "fp8-g128"))
    ),
    Call("grouped_gemm", "int8", "int8"),
    Call("quant_gmm", "int8", dtype=torch.int8),
    *(Call("dequantize", format) for format in ("uint7-g7", "nvfp4", "fp8-b128x128")),
    *(Call("quantize", format, k=k) for format in ("int8", "fp8-g48", "float8_e5m2fnuz") for k in (14336, 50000)),
]


def launch_all(call, arch):
    """Bind the backend's Triton kernel for the call, and run it on blank tensors of each number of rows."""
    experts = 0 if call.op in ("linear", "quantize", "dequantize") else 64
    stack, inputs = (experts,) * bool(experts), call.input_format and Format.parse(call.input_format)
    options = {"scale_dtype": call.scale_dtype, "zero_point": call.zero_point}
    w = blank_weight(call.format, *stack, call.n * (2 if call.op == "moe" else 1), call.k, **options)
    down = blank_weight(call.format, *stack, call.k, call.n, **options)
    x_dtype = torch.int8 if call.op == "quant_gmm" else call.dtype
    extras = {"down_encoding": down.encoding, "down_shape": down.shape} if call.op == "moe" else {}
    encoding = Encoding.default(w.format) if call.op == "quantize" else w.encoding
    activation = {"moe": "silu", "quant_gmm": "gelu_tanh"}.get(call.op)
    problem = Problem(call.op, CPU, encoding, w.shape, x_dtype, call.dtype, inputs, activation=activation, **extras)
    run = next(kernel for kernel in backend_for(arch).kernels if kernel.name == f"triton_{call.op}").bind(problem)
    bias, groups = torch.empty(w.shape[:-1], dtype=BF16), torch.empty(experts, dtype=torch.int64)
    for rows in call.rows:
        x = torch.empty(max(rows * experts * 2 // 3, rows), call.k, dtype=x_dtype, device="meta")
        routing = (torch.empty(len(x), 1, dtype=torch.int64), torch.empty(len(x), 1))
        arguments = {
            "quantize": (x, None),
            "dequantize": (w,),
            "linear": (x, w, bias, None),
            "grouped_gemm": (x, w, bias, None, groups),
            "moe": (x, w, down, *routing, bias, None),
            "quant_gmm": (x, *w.parts, torch.empty(len(x)), bias.int(), groups),
        }
        run(*arguments[call.op])


@pytest.fixture(autouse=True)
def _only_the_rows_asked_for(monkeypatch):
    monkeypatch.setenv("QRUNTIME_CUDA_PRECOMPILE", "0")


def tensor_core_types(call, arch):
    formats = {call.format.partition("-")[0], (call.input_format or "").partition("-")[0]}
    if call.op == "quant_gmm" or (formats == {"int8"} and "g32" not in call.format):
        return "s8|i8"
    if formats <= {"fp8", "e5m2"} and arch >= 89:
        return "e4m3|f8f6f4"
    return {BF16: "bf16|kind::f16", FP16: "f16", FP32: "tf32"}[call.dtype]


@pytest.mark.parametrize("arch", ARCHS)
@pytest.mark.parametrize("call", [*SAMPLE, *(pytest.param(call, marks=pytest.mark.full) for call in FULL)], ids=str)
def test_compiles_within_the_hardware(call, arch):
    with compiling(arch) as reports:
        launch_all(call, arch)
    assert ("matmul" in {report.name for report in reports}) == ("quantize" not in call.op)
    for report in reports:
        assert report.shared <= SHARED_BYTES[arch], report
        assert not (call.main and report.spilled), report
        if report.name == "quantize":
            assert "div.rn.f32" in report.ptx and "div.full" not in report.ptx, report
        if report.name == "matmul":
            instruction = r"wgmma\.mma_async" if arch == 90 else r"(mma\.sync|tcgen05\.mma)"
            assert re.search(rf"{instruction}\S*({tensor_core_types(call, arch)})", report.ptx), report
            if call.main:
                assert "cp.async" in report.ptx, report
                assert not report.serialized, report


def test_the_sample_reaches_every_family_of_tiles():
    def family(call):
        w, inputs = blank_weight(call.format, call.n, call.k), call.input_format and Format.parse(call.input_format)
        return Product(
            Problem("linear", CPU, w.encoding, w.shape, call.dtype, call.dtype, inputs), made_up_gpu(90)
        ).family

    assert {family(call) for call in SAMPLE if call.op == "linear" and len(call.rows) > 2} == set(get_args(Family))


@pytest.mark.skipif(90 not in ARCHS, reason="sm_90 was not asked for")
def test_unpacking_4_bits_takes_under_4_instructions_a_weight():
    """At an H100's memory bandwidth there is time for about 5."""
    with compiling(90) as reports:
        launch_all(Call("linear", "uint4-g64", rows=(1,)), 90)
    tile = shipped_tiles(90, "packed")[0]
    assert reports[0].loop_instructions() * 32 * tile.warps / (tile.n * tile.k) < 4


def test_after_the_first_call_no_batch_size_compiles(monkeypatch):
    monkeypatch.delenv("QRUNTIME_CUDA_PRECOMPILE")
    with compiling(ARCHS[-1]) as reports:
        launch_all(Call("linear", "int8", "int8", rows=(3,)), ARCHS[-1])
        first = len(reports)
        monkeypatch.setenv("QRUNTIME_CUDA_PRECOMPILE", "0")
        launch_all(Call("linear", "int8", "int8", rows=(1, 16, 17, 48, 65, 256, 257, 100_000)), ARCHS[-1])
    assert len(reports) == first
