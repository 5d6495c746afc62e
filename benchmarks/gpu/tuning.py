"""Sweep the tiles for one row, at the shapes of Qwen3-8B and Qwen3-30B-A3B. Nothing is saved."""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch

from benchmarks.gpu.device import DEVICE, INTERPRETED
from qruntime_cuda import tune
from qruntime_cuda.gpu import Gpu

# A program multiplies by q, k and v in one launch, and by gate and up in another.
_SHAPES = {
    "qkv": "uint4-g64 6144x4096",
    "o": "uint4-g64 4096x4096",
    "gate-up": "uint4-g64 24576x4096",
    "down": "uint4-g64 4096x12288",
    "head": "int8 151936x4096",
    "experts": "uint4-g64 128x1536x2048 --moe",
}
SHAPES = (
    {"tune-tiny": "uint4-g64 64x128"} if INTERPRETED else {f"tune-{name}": words for name, words in _SHAPES.items()}
)


def sweep(words: str, gpu: Gpu, timer: tune.Timer) -> dict[str, Any]:
    """`words` are the arguments of `python -m qruntime_cuda.tune`."""
    times, found = list[float](), {}

    def noted(call: Callable[[], object]) -> float:
        times.append(timer(call))
        return times[-1]

    for matmul in tune.matmuls_of(tune.parse_arguments(words.split()), torch.empty(0, device=DEVICE).device, gpu):
        times.clear()
        shipped, (best, *_) = matmul.tiles[0], tune.fastest_tiles(matmul, noted, sizes=(1,), fields=("waves", "n"))
        tiles = {"shipped": dataclasses.asdict(shipped), "best": dataclasses.asdict(best)}
        found[matmul.key] = tiles | {"shipped_us": 1e3 * times[0], "least_us": 1e3 * min(times)}
    return {} if INTERPRETED else {"tuned": found}
