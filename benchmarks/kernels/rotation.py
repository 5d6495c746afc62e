"""What `rotate=True` adds to the time of a `w8a8` layer. The limit is 5%.

python benchmarks/kernels/rotation.py
"""

import copy
import statistics
import timeit
from functools import partial

import torch

import qruntime as qr

SHAPES = [(4096, 4096), (1536, 576), (576, 1536)]
ROWS = (1, 16, 256, 2048)


def added_share(plain: torch.nn.Module, rotated: torch.nn.Module, x: torch.Tensor) -> float:
    """The difference is smaller than the machine's drift, so this takes the median of many short pairs."""
    number = max(64 // len(x), 1)
    ratios = [
        timeit.timeit(partial(rotated, x), number=number) / timeit.timeit(partial(plain, x), number=number)
        for _ in range(101)
    ]
    return statistics.median(ratios) - 1


@torch.no_grad()
def main() -> None:
    print(f"{'N x K':12}", *(f"{rows:6}" for rows in ROWS), "rows")
    for n, k in SHAPES:
        plain = torch.nn.Sequential(torch.nn.Linear(k, n, bias=False))
        rotated = copy.deepcopy(plain)
        qr.quantize_model(plain, "w8a8", method="round")
        qr.quantize_model(rotated, "w8a8", method="round", rotate=True)
        shares = [added_share(plain, rotated, torch.randn(rows, k)) for rows in ROWS]
        print(f"{f'{n} x {k}':12}", *(f"{share:+6.1%}" for share in shares), flush=True)


if __name__ == "__main__":
    main()
