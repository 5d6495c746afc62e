"""The host's share of an eager call, with no GPU: `python -m benchmarks.gpu.launch_cost`.

It times qruntime, torch's allocations on the CPU and Triton's real launcher. A real driver adds its own time.
"""

import functools
import time
from collections.abc import Callable

import torch
import triton

import qruntime as qr
from benchmarks.gpu.stand_in_driver import stand_in
from qruntime_cuda.gpu import Gpu
from qruntime_cuda.kernels import make_backend


def _microseconds(call: Callable[[], object]) -> float:
    start = time.thread_time()
    for _ in range(100):
        call()
    return (time.thread_time() - start) * 1e4


def _listen(metadata: object) -> None:
    """While a profiler listens, launches take Triton's own path."""


def main() -> None:
    driver, hooks = stand_in(), triton.knobs.runtime.launch_exit_hook
    shapes = ((512, 2048), (16, 512, 2048), (16, 2048, 256))
    with qr.use_backend(make_backend(lambda device: Gpu("stand-in", 90, 132, (13, 0)), "cpu")), torch.no_grad():
        w, gate_up, down = (qr.quantize(torch.randn(shape), "uint4-g64") for shape in shapes)
        x, routing = torch.randn(1, 2048).bfloat16(), (torch.tensor([[3, 7]]), torch.ones(1, 2))
        calls = {
            "linear, w4a16": functools.partial(qr.linear, x, w),
            "linear, w4a8": functools.partial(qr.linear, x, w, input_format="int8-g64"),
            "moe, w4a16": functools.partial(qr.moe, x, gate_up, down, *routing),
        }
        for name, call in calls.items():
            with driver.recording() as launches:
                call()
            direct, inspected = [], []
            for _ in range(20):
                direct.append(_microseconds(call))
                hooks.add(_listen)
                inspected.append(_microseconds(call))
                hooks.remove(_listen)
            print(
                f"{name}: {len(launches)} launches, {min(direct):.1f} us; through Triton's JIT {min(inspected):.1f} us"
            )


if __name__ == "__main__":
    main()
