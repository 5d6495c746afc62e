"""Put the kernels of one instruction set together as a backend."""

from qruntime.backend import Backend
from qruntime_cpu import _native
from qruntime_cpu.conv import Conv
from qruntime_cpu.executor import NativeExecutor
from qruntime_cpu.handoff import Bf16Linear
from qruntime_cpu.kernels import Dequantize, Moe, NativeMatmul, QuantGmm, Quantize
from qruntime_cpu.layout import Panels
from qruntime_cpu.threads import borrow_torch_threads

_WITHOUT_VNNI = "This processor has no VNNI, so 8-bit sums are slow: choose the preset w7a8 over w8a8."
_PANELS = Panels()


def make_backend(cap: str = "", bf16_handoff: bool = False) -> Backend:
    """Use the best instruction set that the processor has, up to `cap`. An unknown name raises ValueError."""
    isa, native = _native.choose_kernels(cap)
    kernels = [
        *([Bf16Linear(isa, native)] if bf16_handoff else []),
        NativeMatmul("linear", isa, native),
        NativeMatmul("grouped_gemm", isa, native),
        Moe("moe", isa, native),
        QuantGmm("quant_gmm", isa, native),
        Conv("conv", isa, native),
        Quantize("quantize", isa, native),
        Dequantize("dequantize", isa, native),
    ]
    note = isa if borrow_torch_threads() else f"{isa}, on one thread: this build of torch does not share its threads"
    return Backend(
        "cpu",
        api_version=1,
        device_type="cpu",
        kernels=kernels,
        layouts=[_PANELS],
        note=note,
        advice=_WITHOUT_VNNI if isa in ("avx2", "avx512") else "",
        sub_scales=True,
        executor=NativeExecutor(isa, native),
        compile_options={"options": {"size_asserts": False}},
    )
