"""Time quantized matmuls beside torch's float one, on random weights. Downloads nothing."""

import argparse
import math
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from tqdm.auto import tqdm

import qruntime as qr
from qruntime._cli.common import add_device_arguments, device_and_dtype, positive_int, table
from qruntime._model.schemes import parse_scheme
from qruntime._quant.elements import dtype_name

_SCHEMES = ("w4a8", "w4a16", "w8a8", "w8a16")
_ROUNDS = 5
# Decoding reads its weights from memory, so few-row matmuls rotate through more bytes than a cache holds.
_COLD_BYTES = 192 << 20
_DECODE_ROWS = 32
_MAX_COPIES = 64
_MAX_ELEMENTS = 1 << 30


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--scheme", action="append", help=f"may be repeated (default: {', '.join(_SCHEMES)})")
    parser.add_argument("--rows", type=positive_int, nargs="+", default=[1, 16, 256], help="(default: 1 16 256)")
    parser.add_argument(
        "--shape", type=positive_int, nargs=2, default=[4096, 4096], metavar=("N", "K"), help="(default: 4096 4096)"
    )
    add_device_arguments(parser)


def _milliseconds(matmul: Callable[[torch.Tensor], torch.Tensor], w: torch.Tensor, rows: int) -> float:
    copies = min(math.ceil(_COLD_BYTES / w.nbytes), _MAX_COPIES) if rows <= _DECODE_ROWS else 1
    weights = [w.clone() for _ in range(copies)]
    best = math.inf
    for _ in range(_ROUNDS):
        start = time.perf_counter()
        for weight in weights:
            y = matmul(weight)
        y[0, 0].item()  # Waits for the device.
        best = min(best, time.perf_counter() - start)
    return best / copies * 1e3


@torch.inference_mode()
def run(arguments: argparse.Namespace) -> dict[str, Any]:
    device, dtype = device_and_dtype(arguments)
    schemes = {name: parse_scheme(name) for name in arguments.scheme or _SCHEMES}
    n, k = arguments.shape
    if max(n * k, max(arguments.rows) * max(n, k)) > _MAX_ELEMENTS:
        raise ValueError(f"the weight, input and output may each have at most {_MAX_ELEMENTS} elements")
    generator = torch.Generator().manual_seed(0)
    w = (torch.randn(n, k, generator=generator) / k**0.5).to(device, dtype)
    quantized = {name: qr.quantize(w, scheme.weights) for name, scheme in schemes.items()}
    results = []
    for rows in tqdm(arguments.rows, "timing", unit="size", leave=False, disable=None):
        x = torch.randn(rows, k, generator=generator).to(device, dtype)
        exact, float_ms = F.linear(x, w).float(), _milliseconds(partial(F.linear, x), w, rows)
        for name, q in quantized.items():
            matmul = partial(qr.linear, x, input_format=schemes[name].inputs)
            chosen, ms = qr.explain(x, q, input_format=schemes[name].inputs), _milliseconds(matmul, q, rows)
            results.append(
                {
                    "scheme": name,
                    "rows": rows,
                    "backend": chosen.backend,
                    "kernel": chosen.kernel,
                    "ms": ms,
                    "float_ms": float_ms,
                    "speedup": float_ms / ms,
                    "weight_gb_per_second": q.nbytes / ms / 1e6,
                    "error": ((matmul(q).float() - exact).norm() / exact.norm()).item(),
                }
            )
    setting = {"device": str(device), "dtype": dtype_name(dtype), "threads": torch.get_num_threads()}
    return setting | {"shape": [n, k], "results": results}


def show(result: dict[str, Any]) -> str:
    line = "{scheme}|{rows}|{ms:.3f}|{float_ms:.3f}|{speedup:.1f}x|{weight_gb_per_second:.1f}|{error:.4f}"
    rows = [[*line.format(**r).split("|"), f"{r['backend']}: {r['kernel']}"] for r in result["results"]]
    header = ("scheme", "rows", "ms", "torch ms", "speedup", "GB/s", "error", "kernel")
    title = "{shape[0]} x {shape[1]} weights, {dtype} inputs, {device}, {threads} threads".format(**result)
    return f"{title}\n\n{table(header, rows)}"
