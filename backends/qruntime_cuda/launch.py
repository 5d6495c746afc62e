"""Launch cheaply and on the tensors' device, and compile for every batch size before the first one runs."""

import functools
import importlib
import os
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from qruntime.backend import Packed, Problem, Run
from qruntime_cuda.gpu import Gpu

Launch = Callable[[tuple[int, int], tuple[Tensor | None, ...], tuple[int, ...]], None]
"""Takes the grid, the tensors and the counts. The first tensor is never None; a meta one only compiles and loads."""

_INT32_MAX = 2**31 - 1
# Every bucket of rows holds one of these, even when the rows are spread over thousands of experts.
_SAMPLE_ROWS = tuple(1 << power for power in range(22))
_LOADING = threading.RLock()
"""Triton gives a kernel its launcher before it has loaded the binary, so a second thread could find no function."""


@functools.cache
def _triton_kernel(name: str) -> Any:
    """Imported on first use, so that listing the backends does not load Triton."""
    return getattr(importlib.import_module(f"qruntime_cuda.jit.{name}"), name)


def launcher(name: str, gpu: Gpu, *fixed: Any, **options: Any) -> Launch:
    """The kernel of `jit/<name>.py` on one GPU. Its arguments are tensors, then counts, then those fixed here.

    Triton inspects every argument of every launch to choose a compiled variant, which takes longer than a small
    matmul runs. But the kernels name their counts in `do_not_specialize`, and each tensor of a launcher must keep
    its dtype, or stay None. So all ordinary calls share one variant, and from the second go straight to it.
    """
    # Fused multiply-adds round differently from the reference, and Triton's default changes between releases.
    options = {"enable_fp_fusion": False, **options}
    is_amd = gpu.is_amd
    loaded: tuple[Any, ...] | None = None

    def launch(grid: tuple[int, int], tensors: tuple[Any, ...], counts: tuple[int, ...]) -> None:
        nonlocal loaded
        addresses, bits = [], 0
        for tensor in tensors:
            if tensor is None:
                addresses.append(0)
            else:
                addresses.append(address := tensor.data_ptr())
                bits |= address
        # Triton has other variants for odd addresses, for 64-bit counts, and on AMD for storage past 2 GiB.
        ordinary = not bits & 15 and sum(counts) <= _INT32_MAX and not (is_amd and _any_is_huge(tensors))
        if ordinary and loaded and addresses[0]:
            run, function, metadata, current_stream, device, knobs, _ = loaded
            enter, leave = knobs.launch_enter_hook, knobs.launch_exit_hook
            if not (getattr(enter, "calls", enter) or getattr(leave, "calls", leave)):  # No profiler is listening.
                stream = current_stream(device)
                run(grid[0], grid[1], 1, stream, function, metadata, None, None, None, *addresses, *counts, *fixed)
                return
        with _LOADING:
            arguments, only_compiles = (*tensors, *counts, *fixed), tensors[0].is_meta
            compiled = _triton_kernel(name).run(*arguments, grid=grid, warmup=only_compiles, **options)
            if compiled is not None and ordinary:  # The interpreter compiles nothing.
                loaded = _load(compiled)

    return launch


def _any_is_huge(tensors: tuple[Tensor | None, ...]) -> bool:
    return any(tensor is not None and tensor.untyped_storage().nbytes() > _INT32_MAX for tensor in tensors)


def _load(compiled: Any) -> tuple[Any, ...]:
    """What a launch needs, and the kernel itself, which unloads its binary when it is freed."""
    from triton import knobs, runtime

    driver, run = runtime.driver.active, compiled.run  # Asking for the launcher builds it and loads the binary.
    stream = (driver.get_current_stream, driver.get_current_device())
    return run, compiled.function, compiled.packed_metadata, *stream, knobs.runtime, compiled


def ceil_div(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)


def next_power_of_two(number: int) -> int:
    return 1 << (number - 1).bit_length()


def _on_meta(argument: Tensor | Packed | None) -> Tensor | Packed | None:
    if isinstance(argument, Packed):
        parts = tuple(torch.empty_like(part, device="meta") for part in argument.parts)
        return Packed(argument.encoding, argument.shape, parts)
    return None if argument is None else torch.empty_like(argument, device="meta")


def precompiled(run: Run) -> Run:
    """Make the first call compile what any number of rows would need. `run` counts the rows of its first argument."""
    pending = os.environ.get("QRUNTIME_CUDA_PRECOMPILE") != "0"

    def call(*arguments: Any) -> Any:
        nonlocal pending
        if pending:
            x, others = arguments[0], [_on_meta(argument) for argument in arguments[1:]]
            for rows in _SAMPLE_ROWS:
                run(torch.empty((rows, x.shape[-1]), dtype=x.dtype, device="meta"), *others)
            pending = False
        return run(*arguments)

    return call


def on_device(problem: Problem, run: Run) -> Run:
    """Triton launches on the current GPU, wherever the tensors are."""
    if problem.device.type != "cuda":
        return run
    index = problem.device.index

    def call(*arguments: Any) -> Any:
        if torch.cuda.current_device() == index:
            return run(*arguments)
        with torch.cuda.device(index):
            return run(*arguments)

    return call
