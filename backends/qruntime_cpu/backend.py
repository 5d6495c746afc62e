"""Put the kernels of one instruction set together as a backend."""

import ctypes
import functools

import torch

from qruntime.backend import Backend
from qruntime_cpu import _native
from qruntime_cpu.blocks import Blocks
from qruntime_cpu.conv import Conv
from qruntime_cpu.handoff import Bf16Linear
from qruntime_cpu.kernels import Dequantize, Moe, Product, QuantGmm, Quantize
from qruntime_cpu.layout import Panels

_PANELS = Panels()


@functools.cache
def _borrow_torch_threads() -> bool:
    """Run on torch's own pool: a second one would fight it for the cores, and ignore `torch.set_num_threads`."""
    try:
        library = ctypes.CDLL(torch._C.__file__)  # Lookups go on to the libraries that it has loaded.
        functions = library.torch_parallel_for, library.torch_get_num_threads
    except (OSError, AttributeError):
        return False
    _native.use_threads(*(ctypes.cast(function, ctypes.c_void_p).value or 0 for function in functions))
    return True


def make_backend(cap: str = "", bf16_handoff: bool = False) -> Backend:
    """Use the best instruction set that the processor has, up to `cap`. An unknown name raises ValueError."""
    isa, native = _native.choose_kernels(cap)
    kernels = [
        *([Bf16Linear(isa, native)] if bf16_handoff else []),
        Product("linear", isa, native),
        Product("grouped_gemm", isa, native),
        Moe("moe", isa, native),
        QuantGmm("quant_gmm", isa, native),
        Conv("conv", isa, native),
        Quantize("quantize", isa, native),
        Dequantize("dequantize", isa, native),
    ]
    note = isa if _borrow_torch_threads() else f"{isa}, on one thread: this torch does not export torch_parallel_for"
    return Backend(
        "cpu",
        api_version=1,
        device_type="cpu",
        kernels=kernels,
        layouts=[_PANELS],
        note=note,
        blocks=Blocks(isa, native),
        compile_options={"options": {"size_asserts": False}},
    )
