"""The backend that the checks use: the installed one on a GPU, and otherwise the same code on a made-up GPU."""

import functools
import os

import torch

from benchmarks.gpu.device import DEVICE, INTERPRETED
from qruntime_cuda.gpu import Gpu, installed_gpu
from qruntime_cuda.kernels import make_backend


def parse_arch(name):
    return int(name) if name.isdecimal() else name


REHEARSED_ARCH = parse_arch(os.environ.get("QRUNTIME_CUDA_REHEARSE_AS", "90"))


def made_up_gpu(arch):
    return Gpu(f"a made-up {arch}", arch, multiprocessors=132, cuda_version=(13, 0) if isinstance(arch, int) else ())


def gpu():
    """The one that `backend()` runs on."""
    return made_up_gpu(REHEARSED_ARCH) if INTERPRETED else installed_gpu(torch.empty(1, device=DEVICE).device)


@functools.cache
def backend_for(arch):
    """The real kernels and wrappers, on CPU tensors."""
    return make_backend(lambda device: made_up_gpu(arch), device_type="cpu")


def backend(interpreted_arch=REHEARSED_ARCH):
    if not INTERPRETED:
        return "cuda"
    from tests.cuda import interpreter, scaled_mm_model

    interpreter.repair()
    torch._scaled_mm = scaled_mm_model.scaled_mm
    return backend_for(interpreted_arch)
