"""The speed of one instruction set over another, on a weight that stays in cache.

python benchmarks/kernels/instruction_sets.py amx avx512vnni
"""

import argparse
import functools

import torch
from timing import fastest_of

import qruntime as qr
from qruntime.backend import Backend
from qruntime_cpu.backend import make_backend

FORMATS = [
    ("int8", "int8"),
    ("int4-g128", "int8-g128"),
    ("uint4-g64", "int8-g64"),
    ("int4-g32", "int8-g32"),
    ("int8", None),
    ("int4-g128", None),
    ("uint4-g64", None),
]
ROWS = (12, 16, 64, 256)
SIZE = 2048


def multiply(backend: Backend, x: torch.Tensor, w: qr.QTensor, inputs: str | None) -> None:
    with qr.use_backend(backend):
        for _ in range(1024 // len(x)):
            qr.linear(x, w, input_format=inputs)


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs=2, metavar="ISA")
    backends = {name: make_backend(name) for name in parser.parse_args().names}
    if any(backend.note != name for name, backend in backends.items()):
        parser.error("this processor does not have both")
    print(f"{'weights':10} {'inputs':10}", *(f"{rows:6}" for rows in ROWS), "rows")
    for weights, inputs in FORMATS:
        w, ratios = qr.quantize(torch.randn(SIZE, SIZE), weights), []
        for rows in ROWS:
            x = torch.randn(rows, SIZE)
            calls = {name: functools.partial(multiply, backend, x, w, inputs) for name, backend in backends.items()}
            first, second = fastest_of(calls).values()
            ratios.append(second / first)
        print(f"{weights:10} {inputs or 'float':10}", *(f"{ratio:5.2f}x" for ratio in ratios), flush=True)


if __name__ == "__main__":
    main()
