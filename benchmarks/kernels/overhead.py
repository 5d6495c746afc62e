"""What a tiny call costs, beside `F.linear` on the same shapes. The limit is three times as much.

python benchmarks/kernels/overhead.py
"""

import math
import timeit

import torch
import torch.nn.functional as F

import qruntime as qr


def main() -> None:
    x, w = torch.randn(1, 128), torch.randn(16, 128)
    q, codes, scale = qr.quantize(w, "uint4-g64"), (w * 20).to(torch.int8), torch.full((16,), 0.05)
    calls = {
        "F.linear": lambda: F.linear(x, w),
        "qr.linear, float inputs": lambda: qr.linear(x, q),
        "qr.linear, int8 inputs": lambda: qr.linear(x, q, input_format="int8-g64"),
        "qr.linear, a plain weight": lambda: qr.linear(x, codes, scale),
    }
    for mode in (torch.enable_grad, torch.inference_mode):
        print(mode.__name__)
        best = dict.fromkeys(calls, math.inf)
        with mode():
            for _ in range(20):
                for name, call in calls.items():
                    best[name] = min(best[name], timeit.timeit(call, number=1000) / 1000)
        for name, seconds in best.items():
            print(f"  {name:26} {seconds * 1e6:5.2f} us  {seconds / best['F.linear']:4.2f}x")


if __name__ == "__main__":
    main()
