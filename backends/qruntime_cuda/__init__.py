"""The CUDA backend: Triton kernels for NVIDIA GPUs from sm_80, and for AMD's on ROCm. docs/cuda.md is the guide."""

import os
import shutil
import sys
import sysconfig
from importlib.util import find_spec

import torch

from qruntime.backend import Backend, Unavailable, hookimpl

NOTE = "interpreted and compiled, but not yet run on a GPU"


def _what_triton_lacks() -> str | None:
    """Triton builds its launcher, a Python extension, on first use."""
    if sys.platform == "win32":  # That build of Triton brings its own compiler.
        return None
    if "CC" in os.environ:
        if not shutil.which(os.environ["CC"]):
            return f"Triton needs a C compiler, and CC={os.environ['CC']!r} names no program"
    elif not (shutil.which("gcc") or shutil.which("clang")):
        return "Triton needs a C compiler: install gcc or clang, or set CC"
    elif not os.path.exists(header := os.path.join(sysconfig.get_path("include"), "Python.h")):
        return f"Triton needs {header}: install Python's headers (python3-dev or python3-devel)"
    return None


def _what_is_missing() -> str | None:
    if not (torch.version.cuda or torch.version.hip):
        return "this build of torch has no CUDA or ROCm"
    # Unlike is_available(), this asks NVML or AMD SMI and leaves the GPU uninitialised, so the process can still fork.
    if torch.cuda.device_count() == 0:
        return f"no {'AMD' if torch.version.hip else 'NVIDIA'} GPU is visible"
    if find_spec("triton") is None:
        remedy = "it comes with torch's ROCm wheels" if torch.version.hip else "pip install triton"
        return f"triton is not installed: {remedy}"
    return _what_triton_lacks()


@hookimpl
def qruntime_backend() -> Backend | Unavailable:
    if reason := _what_is_missing():
        return Unavailable("cuda", reason, device_type="cuda", note=NOTE)
    from qruntime_cuda.kernels import make_backend

    return make_backend(note=f"on ROCm {torch.version.hip}; {NOTE}" if torch.version.hip else NOTE)
