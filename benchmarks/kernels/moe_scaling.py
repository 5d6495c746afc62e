"""How `qr.moe` grows with the number of tokens, and with the number of experts.

python benchmarks/kernels/moe_scaling.py      # reads peak memory from /proc, so Linux only
"""

import ctypes
import re
from collections.abc import Callable
from pathlib import Path

import torch
from timing import fastest_of

import qruntime as qr

HIDDEN, INNER, TOP_K = 1024, 512, 8  # Granite 3.1 1B


def stack(experts: int, rows: int, columns: int) -> qr.QTensor:
    return qr.quantize((torch.randn(rows, columns) / 50).bfloat16().expand(experts, -1, -1), "uint4-g64")


def layer(experts: int) -> Callable[..., Callable[[], None]]:
    """A function from a number of tokens to a call. Several layers take turns, so the weights are not in cache."""
    first = stack(experts, 2 * INNER, HIDDEN), stack(experts, HIDDEN, INNER)
    layers = [first, *([q.clone() for q in first] for _ in range(320 // experts - 1))]

    def call_with(tokens: int, calls: int = 1) -> Callable[[], None]:
        x = torch.randn(tokens, HIDDEN)
        routes = [torch.rand(tokens, experts).topk(TOP_K) for _ in range(calls)]

        def run() -> None:
            for index, (weights, ids) in enumerate(routes):
                qr.moe(x, *layers[index % len(layers)], ids, weights, input_format="int8-g64")

        return run

    return call_with


def peak_growth(call: Callable[[], None]) -> float:
    """MiB by which the call raises resident memory at its peak, its result included."""

    def status(field: str) -> int:
        return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])

    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    before = status("VmRSS")
    call()
    return (status("VmHWM") - before) / 1024


@torch.inference_mode()
def main() -> None:
    call_with = layer(32)
    calls = {tokens: call_with(tokens) for tokens in (256, 640, 1280, 2560)}
    for tokens, seconds in fastest_of(calls, rounds=3).items():
        memory = peak_growth(calls[tokens])
        print(
            f"{tokens:5} tokens  {seconds * 1e3:7.1f} ms  {seconds / tokens * 1e6:5.1f} us a token  {memory:5.1f} MiB"
        )
    calls = {experts: layer(experts)(1, calls=100) for experts in (16, 160)}
    for experts, seconds in fastest_of(calls).items():
        print(f"1 token, {experts:3} experts  {seconds / 100 * 1e6:5.0f} us")


if __name__ == "__main__":
    main()
