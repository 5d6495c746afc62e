"""Launch on the tensors' device, and compile for every batch size before the first one runs."""

import functools
import importlib
import os
from typing import Any

import torch
from torch import Tensor

from qruntime.backend import Packed, Problem, Run

# Every bucket of rows holds one of these, even when the rows are spread over thousands of experts.
_SAMPLE_ROWS = tuple(1 << power for power in range(22))


@functools.cache
def _triton_kernel(name: str) -> Any:
    """Imported on first use, so that listing the backends does not load Triton."""
    return getattr(importlib.import_module(f"qruntime_cuda.jit.{name}"), name)


def launch(name: str, grid: tuple[int, ...], result: Tensor, *arguments: Any, **options: Any) -> None:
    """Run the kernel of `jit/<name>.py`. With meta tensors, compile and load it instead."""
    kernel = _triton_kernel(name)
    if not result.is_meta:
        kernel[grid](result, *arguments, **options)
    elif compiled := kernel.warmup(result, *arguments, grid=grid, **options):
        compiled[(1, 1, 1)]  # Asking for a launcher builds it and loads the binary.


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

    def call(x: Tensor, *rest: Any) -> Any:
        nonlocal pending
        if pending:
            others = [_on_meta(argument) for argument in rest]
            for rows in _SAMPLE_ROWS:
                run(torch.empty((rows, x.shape[1]), dtype=x.dtype, device="meta"), *others)
            pending = False
        return run(x, *rest)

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
