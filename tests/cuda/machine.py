"""Where the checks and benchmarks run: on the GPU, or with TRITON_INTERPRET=1 on the CPU as a stand-in for one."""

import functools
import os

import torch

from qruntime_cuda.gpu import Gpu
from qruntime_cuda.kernels import make_backend

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
DEVICE = "cpu" if INTERPRETED else "cuda"


def made_up_gpu(arch):
    return Gpu(f"a made-up sm_{arch}", arch, multiprocessors=132, cuda_version=(13, 0))


@functools.cache
def backend_for(arch):
    """The real kernels and wrappers, on CPU tensors."""
    return make_backend(lambda device: made_up_gpu(arch), device_type="cpu")


@functools.cache
def backend(interpreted_arch=90):
    if not INTERPRETED:
        return "cuda"
    from tests.cuda import interpreter, scaled_mm_model

    interpreter.repair()
    torch._scaled_mm = scaled_mm_model.scaled_mm
    return backend_for(interpreted_arch)


def capture(call):
    """A function that replays `call` from a CUDA graph and returns its result. The interpreter just calls again."""
    call()
    if INTERPRETED:
        return call
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = call()

    def replay():
        graph.replay()
        return result

    return replay


def device_is_lost():
    """After a fault such as an illegal address, every later CUDA call in the process fails too."""
    try:
        torch.ones(1, device=DEVICE).item()
    except RuntimeError:
        return True
    return False
