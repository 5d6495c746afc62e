"""The time to quantize and pack a billion bf16 weights with plain rounding, and to dequantize them.

python benchmarks/kernels/conversion.py [FORMAT ...]
"""

import sys
import time

import torch

import qruntime as qr

FORMATS = ("uint4-g64", "int4-g32", "uint3-g64", "int8", "fp8-b128x128", "nf4", "mxfp4", "nvfp4")
SIDE, MATRICES = 4096, 60


@torch.inference_mode()
def main() -> None:
    sources = [torch.randn(SIDE, SIDE, dtype=torch.bfloat16) for _ in range(4)]  # Together, larger than the cache.
    for format in sys.argv[1:] or FORMATS:
        start = time.perf_counter()
        model = [qr.quantize(sources[index % len(sources)], format) for index in range(MATRICES)]
        middle = time.perf_counter()
        for q in model:
            q.dequantize()
        print(
            f"{format:14} quantize {middle - start:5.2f} s  dequantize {time.perf_counter() - middle:5.2f} s",
            flush=True,
        )


if __name__ == "__main__":
    main()
