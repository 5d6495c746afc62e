"""Tile shapes by architecture, kind of matmul and number of rows: the shipped table, and a user's tuned ones."""

import dataclasses
import json
import os
import tempfile
import warnings
from pathlib import Path
from typing import Literal

from qruntime_cuda.gpu import Gpu
from qruntime_cuda.specs import Tile

Family = Literal["packed", "bytes", "int8", "rescaled", "nibbles", "rescaled nibbles", "general"]
"""16-bit x by weights of under 8 bits, or of 8; 8 bits by 8, summed in int32 or rescaled on the way; the same two for
8-bit x by 4-bit weights; fp32 x or odd groups."""

BUCKETS = (16, 64, 256)
"""The most rows that each of a family's tiles takes, except the last."""

# Chosen from the compiler's report, not from timings: shared memory fits, nothing spills, and with few rows several
# programs fit on each multiprocessor. Each is (m, n, k, warps, stages, waves).
_Table = dict[Family, tuple[tuple[int, ...], ...]]
_GENERAL = ((16, 64, 32, 4, 3, 4), (32, 64, 32, 4, 3, 2), (64, 64, 32, 4, 3), (64, 64, 32, 4, 3))
# Triton waits for an integer `wgmma` at every step, so those tiles fit twice: one program runs while the other waits.
_HOPPER: _Table = {
    "packed": ((16, 128, 128, 4, 4, 4), (64, 128, 128, 8, 4, 2), (128, 128, 64, 8, 4, 1), (256, 128, 64, 8, 4)),
    "bytes": ((16, 128, 128, 4, 4, 3), (64, 128, 128, 8, 3, 2), (128, 128, 64, 8, 4, 1), (256, 128, 64, 8, 4)),
    "int8": ((16, 64, 128, 4, 5, 4), (64, 64, 128, 4, 4, 2), (128, 128, 128, 8, 4, 1), (128, 128, 128, 4, 3)),
    "rescaled": ((16, 64, 128, 4, 5, 4), (64, 64, 128, 4, 4, 2), (128, 128, 128, 8, 4, 1), (128, 128, 128, 8, 4)),
    "nibbles": ((16, 128, 128, 4, 4, 4), (64, 128, 128, 4, 4, 2), (128, 128, 128, 4, 4, 2), (128, 128, 128, 4, 4)),
    "rescaled nibbles": ((16, 128, 128, 4, 4, 4), *[(64, 128, 128, 4, 5, 2)] * 3),
    "general": _GENERAL,
}
_AMPERE: _Table = {
    "packed": ((16, 64, 128, 4, 4, 4), (64, 64, 64, 4, 4, 2), (128, 128, 64, 8, 4, 1), (128, 128, 64, 8, 4)),
    "bytes": ((16, 64, 128, 4, 4, 4), (64, 64, 64, 4, 4, 2), (128, 128, 32, 8, 5, 1), (128, 128, 32, 8, 5)),
    "int8": ((16, 64, 128, 4, 4, 4), (64, 64, 128, 4, 4, 2), (128, 128, 128, 8, 4, 1), (128, 256, 64, 8, 4)),
    "rescaled": ((16, 64, 128, 4, 4, 4), (64, 64, 128, 4, 4, 2), (64, 128, 128, 8, 4, 1), (64, 128, 128, 8, 4)),
    "nibbles": ((16, 128, 128, 4, 4, 4), (64, 128, 128, 8, 4, 2), (128, 128, 128, 8, 4, 1), (128, 128, 128, 8, 4)),
    "rescaled nibbles": ((16, 128, 128, 4, 4, 4), *[(64, 128, 128, 8, 4, 1)] * 3),
    "general": _GENERAL,
}
# For every other NVIDIA GPU: within the 99 KiB of shared memory of sm_86, sm_89 and sm_120.
_COMPACT: _Table = _AMPERE | {
    "packed": ((16, 64, 128, 4, 4, 4), (64, 64, 64, 4, 4, 2), (128, 128, 64, 8, 3, 1), (128, 128, 64, 8, 3)),
    "bytes": ((16, 64, 128, 4, 3, 4), (64, 64, 64, 4, 4, 2), (128, 128, 32, 8, 5, 1), (128, 128, 32, 8, 5)),
    "int8": ((16, 64, 128, 4, 4, 4), (64, 64, 128, 4, 3, 2), (128, 128, 64, 8, 4, 1), (128, 128, 64, 8, 4)),
    "rescaled": ((16, 64, 128, 4, 4, 4), (64, 64, 128, 4, 3, 2), (64, 128, 128, 8, 3, 1), (64, 128, 128, 8, 3)),
}
# AMD's loads are fetched one step ahead, into 64 KiB. An Instinct's warp has 64 threads, and a Radeon's 32.
_INSTINCT_16_BITS = ((16, 64, 128, 4, 2, 4), (64, 64, 64, 4, 2, 2), (128, 128, 64, 8, 2, 1), (128, 128, 64, 8, 2))
_INSTINCT_8_BITS = ((16, 64, 128, 4, 2, 4), (64, 64, 128, 4, 2, 2), (128, 128, 128, 8, 2, 1), (128, 128, 128, 8, 2))
_RADEON_8_BITS = ((16, 64, 128, 4, 2, 4), (64, 64, 64, 8, 2, 2), (64, 128, 64, 8, 2, 1), (64, 128, 64, 8, 2))
_INSTINCT: _Table = dict.fromkeys(_HOPPER, _INSTINCT_8_BITS) | {
    "packed": _INSTINCT_16_BITS,
    "bytes": _INSTINCT_16_BITS,
    "general": ((16, 64, 32, 4, 2, 4), (32, 64, 32, 4, 2, 2), (64, 64, 32, 4, 2), (64, 64, 32, 4, 2)),
}
_RADEON: _Table = dict.fromkeys(_HOPPER, _RADEON_8_BITS) | {
    "packed": ((16, 64, 64, 4, 2, 4), (64, 64, 32, 4, 2, 2), (128, 64, 32, 4, 2, 1), (128, 64, 32, 4, 2)),
    "bytes": ((16, 64, 64, 4, 2, 4), (64, 64, 32, 4, 2, 2), (64, 128, 32, 8, 2, 1), (64, 128, 32, 8, 2)),
    "general": ((16, 64, 16, 4, 2, 4), (32, 64, 16, 8, 2, 2), (64, 64, 16, 8, 2), (64, 64, 16, 8, 2)),
}
_TABLES: dict[int | str, _Table] = {80: _AMPERE, 90: _HOPPER, "gfx942": _INSTINCT, "gfx950": _INSTINCT}


def shipped_tiles(gpu: Gpu, family: Family) -> tuple[Tile, ...]:
    table = _TABLES.get(gpu.arch, _RADEON if gpu.is_rdna else _COMPACT)
    return tuple(Tile(*numbers) for numbers in table[family])


def tuned_file() -> Path:
    cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(os.environ.get("QRUNTIME_CUDA_TILES") or Path(cache, "qruntime", "cuda-tiles.json"))


def _checked(tiles: list[dict[str, int]]) -> tuple[Tile, ...]:
    found = tuple(Tile(**fields) for fields in tiles)
    if len(found) != len(BUCKETS) + 1:
        raise ValueError(f"expected {len(BUCKETS) + 1} tiles for a matmul, got {len(found)}")
    for tile in found:
        sides_fit = {tile.m, tile.n, tile.k} <= {16, 32, 64, 128, 256}
        if not (sides_fit and tile.warps in (4, 8) and tile.stages in range(1, 9) and tile.waves in range(17)):
            raise ValueError(f"no kernel takes {tile}")
    return found


def read_tuned_tiles() -> dict[str, tuple[Tile, ...]]:
    """What `python -m qruntime_cuda.tune` has saved, by matmul: JSON in UTF-8. Any other file raises ValueError."""
    path = tuned_file()
    try:
        table = json.loads(path.read_text("utf-8-sig"))
        if not isinstance(table, dict):
            raise ValueError("expected an object, with a list of tiles for each matmul")
        return {key: _checked(tiles) for key, tiles in table.items()}
    except FileNotFoundError:
        return {}
    except (OSError, ValueError, TypeError) as error:
        raise ValueError(f"cannot read the tuned tiles in {path}: {error}") from error


def tiles_for(key: str, gpu: Gpu, family: Family) -> tuple[Tile, ...]:
    """Tuning affects only speed, so a damaged file stops no matmul."""
    try:
        tuned = read_tuned_tiles().get(key)
    except ValueError as error:
        warnings.warn(f"{error}; using the shipped ones", stacklevel=2)
        tuned = None
    return tuned or shipped_tiles(gpu, family)


def save_tuned_tiles(key: str, tiles: tuple[Tile, ...]) -> None:
    path = tuned_file()
    table = {name: list(map(dataclasses.asdict, row)) for name, row in (read_tuned_tiles() | {key: tiles}).items()}
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile("w", encoding="utf-8", dir=path.parent, delete=False) as file:
        json.dump(table, file, indent=1)
    os.replace(file.name, path)
