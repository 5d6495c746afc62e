"""Where the benchmarks and checks run: on the GPU, or with TRITON_INTERPRET=1 on the CPU, as a rehearsal."""

import contextlib
import os
from collections.abc import Callable, Iterator
from typing import TypeVar

import torch

T = TypeVar("T")

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
DEVICE = "cpu" if INTERPRETED else "cuda"


def capture(call: Callable[[], T]) -> Callable[[], T]:
    """A function that replays `call` from a CUDA graph and returns its result. The interpreter just calls again."""
    if INTERPRETED:
        return call
    call()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = call()

    def replay() -> T:
        graph.replay()
        return result

    return replay


@contextlib.contextmanager
def no_host_sync() -> Iterator[None]:
    """Inside, a call that waits for the device raises RuntimeError."""
    if not INTERPRETED:
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        if not INTERPRETED:
            torch.cuda.set_sync_debug_mode("default")


def device_is_lost() -> bool:
    """After a fault such as an illegal address, every later CUDA call in the process fails too."""
    try:
        torch.ones(1, device=DEVICE).item()
    except RuntimeError:
        return True
    return False
