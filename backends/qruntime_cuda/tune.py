"""Time other tiles for one matmul on this GPU, and save the fastest for later processes. Nothing else ever tunes.

python -m qruntime_cuda.tune uint4-g64 8192x8192
python -m qruntime_cuda.tune fp8 128x1536x2048 --input-format fp8 --moe
"""

import argparse
import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import torch

from qruntime.backend import Encoding, Format, Packed, Problem, Shape
from qruntime_cuda.experts import GroupTiler, moe_matmuls
from qruntime_cuda.gpu import Gpu, installed_gpu
from qruntime_cuda.layout import Planes
from qruntime_cuda.matmul import Matmul
from qruntime_cuda.rounding import can_round_to
from qruntime_cuda.specs import Routes, Tile
from qruntime_cuda.tiles import BUCKETS, read_tuned_tiles, save_tuned_tiles, tuned_file

Timer = Callable[[Callable[[], object]], float]
"""Runs a call, and returns its time."""

_SIDES = (64, 128, 256)
_CHOICES = {"m": _SIDES, "n": _SIDES, "k": _SIDES, "warps": (4, 8), "stages": (2, 3, 4, 5), "waves": (0, 1, 2, 4, 8)}
_WORTHWHILE = 0.98
"""A smaller gain is likely noise."""


def _random_weight(matmul: Matmul) -> Packed:
    """Random codes, since zeros run faster than real data does."""
    problem = matmul.problem
    specs = list(problem.encoding.canonical_parts(problem.shape).values())
    if problem.format.bits < 8:
        specs = list(Planes(installed_gpu).part_specs(problem.encoding, problem.shape))
    (size, dtype), *grids = specs
    codes = torch.randint(0x78, (*size[:-1], size[-1] * dtype.itemsize), dtype=torch.uint8, device=problem.device)
    parts = (codes.view(dtype), *(torch.ones(size, dtype=dtype, device=problem.device) for size, dtype in grids))
    return Packed(problem.encoding, problem.shape, parts)


def _sample_call(matmul: Matmul, w: Packed, rows_each: int) -> Callable[[], object]:
    """With the tiles that the matmul has now."""
    device, experts = matmul.problem.device, matmul.experts
    rows, routes = rows_each, None
    if experts:
        rows = rows_each * experts * 2 // 3
        drawn = torch.randint(experts, (rows,), generator=torch.Generator().manual_seed(0))
        tiles = GroupTiler(matmul, counts=True)(drawn.bincount(minlength=experts).to(device), rows)
        routes = Routes(tiles, torch.randperm(rows, dtype=torch.int32, device=device), torch.ones(rows, device=device))
    x = torch.randn(rows, matmul.K, dtype=matmul.problem.x_dtype, device=device)
    return functools.partial(matmul.run, x, w, None, None, routes)


def fastest_tiles(
    matmul: Matmul, timer: Timer, sizes: Sequence[int] = (), fields: Sequence[str] = tuple(_CHOICES)
) -> tuple[Tile, ...]:
    """For each bucket of rows, vary one number of the tile at a time and keep what helps.

    With `sizes`, only the first buckets are tuned, each at its number of rows.
    """
    w, best = _random_weight(matmul), matmul.tiles
    for bucket, rows in enumerate(sizes or (*BUCKETS, 512 if matmul.experts else 4096)):
        matmul.use_tiles(best)
        shortest = timer(_sample_call(matmul, w, rows))
        for field in fields:
            for value in _CHOICES[field]:
                tiles = (*best[:bucket], replace(best[bucket], **{field: value}), *best[bucket + 1 :])
                if tiles == best or (field == "m" and value > rows):
                    continue
                matmul.use_tiles(tiles)
                if (time := timer(_sample_call(matmul, w, rows))) < _WORTHWHILE * shortest:
                    best, shortest = tiles, time
    matmul.use_tiles(best)
    return best


def matmuls_of(arguments: argparse.Namespace, device: torch.device, gpu: Gpu) -> Sequence[Matmul]:
    shape, dtype = arguments.shape, getattr(torch, arguments.dtype)
    encoding = Encoding.default(arguments.format)
    problem = Problem("linear", device, encoding, shape, dtype, dtype, arguments.input_format, group_list_type=1)
    if not arguments.moe:
        return [Matmul(replace(problem, op="grouped_gemm") if len(shape) == 3 else problem, gpu)]
    down_shape = (shape[0], shape[2], shape[1] // 2)
    return moe_matmuls(
        replace(problem, op="moe", activation="silu", down_encoding=encoding, down_shape=down_shape), gpu
    )


def _shape(text: str) -> Shape:
    sizes = text.split("x")
    if len(sizes) not in (2, 3) or not all(size.isdecimal() and int(size) for size in sizes):
        raise argparse.ArgumentTypeError(f"expected NxK or ExNxK, got {text!r}")
    return tuple(map(int, sizes))


def parse_arguments(words: Sequence[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m qruntime_cuda.tune", description=__doc__.partition("\n")[0])
    parser.add_argument("format", type=Format.parse, help="the weight's, such as uint4-g64")
    parser.add_argument("shape", type=_shape, help="NxK for linear, or ExNxK for grouped_gemm")
    parser.add_argument("--input-format", type=Format.parse, help="such as int8 or fp8-g128")
    parser.add_argument("--dtype", choices=("bfloat16", "float16", "float32"), default="bfloat16", help="x's")
    parser.add_argument("--moe", action="store_true", help="tune both matmuls of moe; the shape is gate_up's")
    arguments = parser.parse_args(words)
    if arguments.moe and (len(arguments.shape) != 3 or arguments.shape[1] % 2):
        parser.error("--moe needs gate_up's shape, Ex2IxH")
    if arguments.input_format and not can_round_to(arguments.input_format):
        parser.error("--input-format must be int8 or fp8, by token, group or tensor")
    return arguments


def gpu_time(call: Callable[[], object]) -> float:
    from triton import TritonError
    from triton.testing import do_bench

    try:
        return float(do_bench(call, return_mode="median"))  # It empties the L2 cache before each run.
    except TritonError:  # Too little shared memory, or too few registers.
        return math.inf


def main() -> None:
    arguments = parse_arguments()
    try:
        read_tuned_tiles()  # Saving must not replace a file that it could not read.
    except ValueError as error:
        raise SystemExit(str(error)) from None
    if not torch.cuda.is_available():
        raise SystemExit("tuning needs a GPU, and torch sees none")
    device = torch.device("cuda", torch.cuda.current_device())
    for matmul in matmuls_of(arguments, device, installed_gpu(device)):
        tiles = fastest_tiles(matmul, gpu_time)
        save_tuned_tiles(matmul.key, tiles)
        print(matmul.key, *tiles, sep="\n  ")
    print(f"saved in {tuned_file()}")


if __name__ == "__main__":
    main()
