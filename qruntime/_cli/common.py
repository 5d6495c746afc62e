"""What several subcommands share: argument types and tables."""

import argparse
import contextlib
import gc
import importlib.util
from collections.abc import Iterator, Sequence
from typing import Any

import torch

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}


def positive_int(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a positive whole number, got {text!r}")
    return int(text)


def add_device_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", default="cpu", help="cpu, cuda, npu, ... (default: cpu)")
    parser.add_argument(
        "--dtype", choices=DTYPES, help="of the activations (default: float32 on the CPU, else bfloat16)"
    )


def add_optimize_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--no-optimize", action="store_true", help="run the model's own forward")


def device_and_dtype(arguments: argparse.Namespace) -> tuple[torch.device, torch.dtype]:
    try:
        device = torch.empty(0, device=arguments.device).device
    except (AssertionError, ImportError, RuntimeError) as error:
        raise ValueError(f"cannot use the device {arguments.device!r}: {str(error).splitlines()[0]}") from None
    if device.type == "cuda":  # It builds a plan for each length of the cache, and has given wrong results on a B200.
        torch.backends.cuda.enable_cudnn_sdp(False)
    return device, DTYPES[arguments.dtype or ("float32" if device.type == "cpu" else "bfloat16")]


def table(header: Sequence[str], rows: Sequence[Sequence[Any]]) -> str:
    cells = [[str(cell) for cell in row] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


@contextlib.contextmanager
def without_garbage_collection() -> Iterator[None]:
    """For large imports, which make a million lasting objects that the collector would walk again and again."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.unfreeze()  # The pair moves every object to the oldest generation, without a collection.
        if was_enabled:
            gc.enable()


def require_transformers() -> None:
    if importlib.util.find_spec("transformers") is None:
        raise ImportError('this command needs transformers: in the qruntime checkout, run pip install ".[hf]"')
