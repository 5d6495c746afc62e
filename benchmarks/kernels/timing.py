"""Time several contenders on one matmul, in turns within one process."""

import math
import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch

warnings.filterwarnings("ignore", message=".*deprecated")


@dataclass(frozen=True)
class Case:
    rows: int
    bits: float
    ours: Callable
    peers: dict[str, Callable]
    n: int = 4096
    k: int = 4096
    experts: int = 0
    top_k: int = 4


@dataclass(frozen=True)
class Result:
    seconds: float
    error: float


def lacks_vnni() -> bool:
    flags = Path("/proc/cpuinfo").read_text()
    return "avx2" in flags and "vnni" not in flags


def cache_bytes() -> int:
    sizes = Path("/sys/devices/system/cpu/cpu0/cache").glob("index*/size")
    return max((int(size.read_text().strip().rstrip("K")) << 10 for size in sizes), default=64 << 20)


def cold_bytes() -> int:
    return min(max(2 * cache_bytes(), 128 << 20), 600 << 20)


def fastest_of(calls: dict[str, Callable], rounds: int = 7) -> dict[str, float]:
    best = dict.fromkeys(calls, math.inf)
    for _ in range(rounds):
        for name, call in calls.items():
            time.sleep(0.05)  # lets the previous contender's thread pool stop spinning
            for _ in range(2):
                start = time.perf_counter()
                call()
                best[name] = min(best[name], time.perf_counter() - start)
    return best


@torch.inference_mode()
def measure(case: Case, rounds: int = 7) -> tuple[dict[str, Result], float]:
    """Each contender's time for one matmul, and the time to merely read the weights it needs."""
    torch.manual_seed(0)
    x = torch.randn(case.rows, case.k)
    if case.experts:
        w = torch.randn(case.experts, case.n, case.k) / 50
        ids = torch.rand(case.rows, case.experts).topk(case.top_k).indices
        routed, touched = (ids,), len(ids.unique())
        exact = torch.einsum("mk,enk->men", x, w).take_along_dim(ids[..., None], 1)
    else:
        w = torch.randn(case.n, case.k) / 50
        routed, touched, exact = (), 1, x @ w.T
    read = touched * case.n * case.k * case.bits / 8

    calls, copies, errors = {}, {}, {}
    for name, build in ({"qruntime": case.ours} | case.peers).items():
        size = read * ({"torch fp32": 32, "torch bf16": 16}.get(name, case.bits) / case.bits)
        copies[name] = math.ceil(cold_bytes() / size) if case.rows <= 32 else 1
        try:
            calls[name] = build(w, x, copies[name], *routed)
        except (ImportError, RuntimeError) as error:
            if name == "qruntime" and not isinstance(error, ImportError):
                raise
            print(f"  left out {name}: {error}")
            continue
        errors[name] = ((calls[name]().float() - exact).norm() / exact.norm()).item()

    stream = torch.ones(cold_bytes() // 4096 // 4, 4096)
    vector = torch.ones(4096)
    best = fastest_of(calls | {"sum": stream.sum, "mv": lambda: stream @ vector}, rounds)
    limit = min(best["sum"], best["mv"]) / stream.nbytes * read
    return {name: Result(best[name] / copies[name], errors[name]) for name in calls}, limit
