"""Write the support tables of docs/backends.md by asking the kernels, which needs none of their hardware.

With --check, only say whether the page is current.
"""

import argparse
import dataclasses
import re
import sys
from pathlib import Path

import torch

import qruntime as qr
import qruntime_ascend
import qruntime_cpu.backend
import qruntime_cuda.kernels
from qruntime._dispatch.selection import describe
from qruntime._quant.elements import ELEMENTS
from qruntime.backend import Backend, Encoding, Format, Op, Problem
from qruntime_cuda.gpu import Gpu

PAGE = Path(__file__).resolve().parents[1] / "docs" / "backends.md"
TABLES = re.compile(r"(?<=<!-- make support-table -->\n).*(?=<!-- end of the support tables -->)", re.DOTALL)
EXPERTS, HIDDEN, INTERMEDIATE = 8, 4096, 2048

INTEGERS = ("int8", "int8-g128", "uint8", "int4-g128", "uint4-g64", "int4-g16", "uint1-g64", "int3-g64", "uint6-g64")
TABLE_ELEMENTS = [name for name, element in ELEMENTS.items() if element.table]
PAIRS = (
    *((weights, None) for weights in (*INTEGERS, "fp8", "fp8-b128x128", "e5m2", *TABLE_ELEMENTS)),
    ("int8", "int8"),
    ("int4-g128", "int8-g128"),
    ("uint4-g64", "int8-g64"),
    ("int3-g64", "int8-g64"),
    ("fp8", "fp8"),
    ("fp8-b128x128", "fp8-g128"),
)


def cuda() -> Backend:
    """On the oldest GPU that it supports, and without `scaled_mm`, which decides by a trial on the device."""
    backend = qruntime_cuda.kernels.make_backend(lambda device: Gpu("A100", 80, 108, (13, 0)), "meta")
    return dataclasses.replace(backend, kernels=[kernel for kernel in backend.kernels if kernel.name != "scaled_mm"])


def cell(backend: Backend, op: Op, weights: str, inputs: str | None) -> str:
    encoding, dtype = Encoding.default(Format.parse(weights)), torch.bfloat16
    shape, experts = (HIDDEN, HIDDEN), {}
    if op == "moe":
        shape = (EXPERTS, 2 * INTERMEDIATE, HIDDEN)
        experts = {"activation": "silu", "down_encoding": encoding, "down_shape": (EXPERTS, HIDDEN, INTERMEDIATE)}
    device, input_format = torch.device(backend.device_type), Format.parse(inputs) if inputs else None
    try:
        with qr.use_backend(backend):
            chosen = describe(Problem(op, device, encoding, shape, dtype, dtype, input_format, **experts))
    except qr.BackendError:
        return "no"
    if chosen.backend != backend.name:
        return "no"
    return f"`{chosen.kernel.removesuffix('_scalar')}`" + (" (rounded)" if chosen.rounds_input else "")


def table(op: Op, backends: dict[str, Backend]) -> str:
    """Weights that get the same answers share a row."""
    rows: dict[tuple[str, ...], list[str]] = {}
    for weights, inputs in PAIRS:
        cells = (cell(backend, op, weights, inputs) for backend in backends.values())
        rows.setdefault((f"`{inputs}`" if inputs else "float", *cells), []).append(f"`{weights}`")
    lines = [(f"`{op}` weights", "Inputs", *backends), ("---",) * (len(backends) + 2)]
    lines += [(", ".join(weights), *cells) for cells, weights in rows.items()]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true")
    check = parser.parse_args().check
    backends = {
        "cpu": qruntime_cpu.backend.make_backend("scalar"),  # The one instruction set that every machine has.
        "cuda": cuda(),
        "ascend": qruntime_ascend.make_backend("meta"),
    }
    old = PAGE.read_text()
    new, count = TABLES.subn(f"\n{table('linear', backends)}\n{table('moe', backends)}\n", old)
    if count != 1:
        sys.exit(f"{PAGE} has lost the comments that mark its support tables")
    if not check:
        PAGE.write_text(new)
    elif new != old:
        sys.exit(f"the support tables in {PAGE} are out of date: run `make support-table`")


if __name__ == "__main__":
    main()
