"""Shapes from real models beside the square one, from one row to many, on one thread and on all.

    python benchmarks/kernels/shapes.py [WEIGHTS [INPUTS]]      # by default, the w4a8 preset

Each cell is billions of multiply-adds a second, and in brackets the gain over one thread.
"""

import argparse
import math

import contenders as who
import torch
from timing import cold_bytes, fastest_of

import qruntime as qr

SHAPES = ((4096, 4096), (576, 1536), (1536, 576), (14336, 4096), (49152, 576))
ROWS = (1, 2, 4, 8, 64, 2048)


def cell(held: list[qr.QTensor], rows: int, input_format: str | None) -> str:
    width, depth = held[0].shape
    x, threads = torch.randn(rows, depth), torch.get_num_threads()
    weights = held if rows <= 32 else held[:1]
    call = who.over(weights, lambda q: qr.linear(x, q, input_format=input_format))
    seconds = {}
    for count in (1, threads):
        torch.set_num_threads(count)
        seconds[count] = fastest_of({"": call}, rounds=1 if rows * width * depth > 1e10 else 4)[""] / len(weights)
    return f"{rows * width * depth / seconds[threads] / 1e9:.0f} ({seconds[1] / seconds[threads]:.1f}x)"


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("weights", nargs="?")
    parser.add_argument("inputs", nargs="?")
    arguments = parser.parse_args()
    weights, inputs = (arguments.weights, arguments.inputs) if arguments.weights else ("uint4-g64", "int8-g64")
    print("| N x K, by rows |", *(f"{rows} |" for rows in ROWS))
    print("|---" * (len(ROWS) + 1) + "|")
    for shape in SHAPES:
        q = qr.quantize(torch.randn(shape), weights)
        held = [q.clone() for _ in range(math.ceil(cold_bytes() / q.nbytes))]
        print(f"| {shape[0]} x {shape[1]} |", *(f"{cell(held, rows, inputs)} |" for rows in ROWS), flush=True)


if __name__ == "__main__":
    main()
