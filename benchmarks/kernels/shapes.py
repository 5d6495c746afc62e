"""Shapes from real models beside the square one, from one row to many, on one thread and on all.

    python benchmarks/kernels/shapes.py [WEIGHTS [INPUTS]]      # by default, the w4a8 preset

Each cell is billions of multiply-adds a second, and in brackets the gain over one thread.
"""

import argparse
import itertools
import math

import contenders as who
import torch
from timing import cold_bytes, fastest_of

import qruntime as qr

SHAPES = ((4096, 4096), (576, 1536), (1536, 576), (14336, 4096), (49152, 576))
ROWS = (1, 2, 4, 8, 64, 2048)
PASSES = 6


def rate(held: list[qr.QTensor], rows: int, input_format: str | None, threads: int) -> float:
    width, depth = held[0].shape
    # Many rows reuse one weight, often enough that waking the threads is not what gets timed.
    weights = held if rows <= 32 else held[:1] * math.ceil(4e9 / (rows * width * depth))
    x = torch.randn(rows, depth)
    torch.set_num_threads(threads)
    call = who.over(weights, lambda q: qr.linear(x, q, input_format=input_format))
    seconds = fastest_of({"": call}, rounds=1)[""]
    return rows * width * depth * len(weights) / seconds / 1e9


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("weights", nargs="?")
    parser.add_argument("inputs", nargs="?")
    arguments = parser.parse_args()
    weights, inputs = (arguments.weights, arguments.inputs) if arguments.weights else ("uint4-g64", "int8-g64")
    held = {}
    for shape in SHAPES:
        q = qr.quantize(torch.randn(shape), weights)
        held[shape] = [q.clone() for _ in range(math.ceil(cold_bytes() / q.nbytes))]
    threads = torch.get_num_threads()
    best = dict.fromkeys(itertools.product(SHAPES, ROWS, (1, threads)), 0.0)
    for _ in range(PASSES):  # Over the whole table, so that a busy moment cannot spoil one cell.
        for shape, rows, count in best:
            best[shape, rows, count] = max(best[shape, rows, count], rate(held[shape], rows, inputs, count))

    print("| N x K, by rows |", *(f"{rows} |" for rows in ROWS))
    print("|---" * (len(ROWS) + 1) + "|")
    for shape in SHAPES:
        pairs = [(best[shape, rows, threads], best[shape, rows, 1]) for rows in ROWS]
        print(f"| {shape[0]} x {shape[1]} |", *(f"{many:.0f} ({many / one:.1f}x) |" for many, one in pairs))


if __name__ == "__main__":
    main()
