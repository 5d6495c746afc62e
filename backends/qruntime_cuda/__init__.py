"""The CUDA backend: Triton kernels and `torch._scaled_mm`, for NVIDIA GPUs from sm_80. docs/cuda.md is the guide."""

from importlib.util import find_spec

import torch

from qruntime.backend import Backend, Unavailable, hookimpl

NOTE = "interpreted and compiled, but not yet run on a GPU"


def _what_is_missing() -> str | None:
    if torch.version.cuda is None:
        return "this build of torch has no CUDA"
    # Unlike is_available(), this asks NVML and leaves CUDA uninitialised, so the process can still fork.
    if torch.cuda.device_count() == 0:
        return "no NVIDIA GPU is visible"
    if find_spec("triton") is None:
        return "triton is not installed: pip install 'qruntime[cuda]'"
    return None


@hookimpl
def qruntime_backend() -> Backend | Unavailable:
    if reason := _what_is_missing():
        return Unavailable("cuda", reason, device_type="cuda", note=NOTE)
    from qruntime_cuda.kernels import make_backend

    return make_backend(note=NOTE)
