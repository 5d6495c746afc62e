"""Tile shapes by architecture, kind of product and number of rows: the shipped table, and a user's tuned ones."""

import dataclasses
import json
import os
import tempfile
import warnings
from pathlib import Path
from typing import Literal

from qruntime_cuda.specs import Tile

Family = Literal["packed", "bytes", "int8", "rescaled", "general"]
"""16-bit x by weights of under 8 bits, or of 8; int8 summed in int32; other 8-bit pairs; fp32 x or odd groups."""

BUCKETS = (16, 64, 256)
"""The most rows that each of a family's tiles takes, except the last."""

# Chosen from the compiler's report, not from timings: shared memory fits, nothing spills, and with few rows several
# programs fit on each multiprocessor. Each is (m, n, k, warps, stages, waves).
_Table = dict[Family, tuple[tuple[int, ...], ...]]
_GENERAL = ((16, 64, 32, 4, 3, 4), (32, 64, 32, 4, 3, 2), (64, 64, 32, 4, 3), (64, 64, 32, 4, 3))
_HOPPER: _Table = {
    "packed": ((16, 128, 128, 4, 4, 4), (64, 128, 128, 8, 4, 2), (128, 128, 64, 8, 4, 1), (256, 128, 64, 8, 4)),
    "bytes": ((16, 64, 128, 4, 4, 4), (64, 128, 128, 8, 3, 2), (128, 128, 64, 8, 4, 1), (256, 128, 64, 8, 4)),
    "int8": ((16, 64, 128, 4, 5, 4), (64, 64, 128, 4, 4, 2), (128, 128, 128, 8, 4, 1), (256, 128, 128, 8, 4)),
    "rescaled": ((16, 64, 128, 4, 5, 4), (64, 64, 128, 4, 4, 2), (128, 128, 128, 8, 4, 1), (128, 128, 128, 8, 4)),
    "general": _GENERAL,
}
_AMPERE: _Table = {
    "packed": ((16, 64, 128, 4, 4, 4), (64, 64, 64, 4, 4, 2), (128, 128, 64, 8, 4, 1), (128, 128, 64, 8, 4)),
    "bytes": ((16, 64, 128, 4, 4, 4), (64, 64, 64, 4, 4, 2), (128, 128, 32, 8, 5, 1), (128, 128, 32, 8, 5)),
    "int8": ((16, 64, 128, 4, 4, 4), (64, 64, 128, 4, 4, 2), (128, 128, 128, 8, 4, 1), (128, 256, 64, 8, 4)),
    "rescaled": ((16, 64, 128, 4, 4, 4), (64, 64, 128, 4, 4, 2), (64, 128, 128, 8, 4, 1), (64, 128, 128, 8, 4)),
    "general": _GENERAL,
}
# For every other GPU: within the 99 KiB of shared memory of sm_86, sm_89 and sm_120.
_COMPACT: _Table = {
    "packed": ((16, 64, 128, 4, 4, 4), (64, 64, 64, 4, 4, 2), (128, 128, 64, 8, 3, 1), (128, 128, 64, 8, 3)),
    "bytes": ((16, 64, 128, 4, 3, 4), (64, 64, 64, 4, 4, 2), (128, 128, 32, 8, 5, 1), (128, 128, 32, 8, 5)),
    "int8": ((16, 64, 128, 4, 4, 4), (64, 64, 128, 4, 3, 2), (128, 128, 64, 8, 4, 1), (128, 128, 64, 8, 4)),
    "rescaled": ((16, 64, 128, 4, 4, 4), (64, 64, 128, 4, 3, 2), (64, 128, 128, 8, 3, 1), (64, 128, 128, 8, 3)),
    "general": _GENERAL,
}
_TABLES = {80: _AMPERE, 90: _HOPPER}


def shipped_tiles(arch: int, family: Family) -> tuple[Tile, ...]:
    return tuple(Tile(*numbers) for numbers in _TABLES.get(arch, _COMPACT)[family])


def tuned_file() -> Path:
    cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(os.environ.get("QRUNTIME_CUDA_TILES") or Path(cache, "qruntime", "cuda-tiles.json"))


def _checked(tiles: list[dict[str, int]]) -> tuple[Tile, ...]:
    found = tuple(Tile(**fields) for fields in tiles)
    if len(found) != len(BUCKETS) + 1:
        raise ValueError(f"expected {len(BUCKETS) + 1} tiles for a product, got {len(found)}")
    for tile in found:
        sides_fit = {tile.m, tile.n} <= {16, 32, 64, 128, 256} and tile.k in (32, 64, 128, 256)
        if not (sides_fit and tile.warps in (4, 8) and tile.stages in range(1, 9) and tile.waves in range(17)):
            raise ValueError(f"no kernel takes {tile}")
    return found


def tuned_tiles() -> dict[str, tuple[Tile, ...]]:
    """What `python -m qruntime_cuda.tune` has saved, by product."""
    path = tuned_file()
    try:
        return {key: _checked(tiles) for key, tiles in json.loads(path.read_text("utf-8-sig")).items()}
    except FileNotFoundError:
        return {}
    except (OSError, ValueError, TypeError, AttributeError) as error:
        warnings.warn(f"ignoring the tuned tiles in {path}: {error}", stacklevel=2)
        return {}


def save_tuned_tiles(key: str, tiles: tuple[Tile, ...]) -> None:
    path = tuned_file()
    table = {name: list(map(dataclasses.asdict, row)) for name, row in (tuned_tiles() | {key: tiles}).items()}
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile("w", dir=path.parent, delete=False) as file:
        json.dump(table, file, indent=1)
    os.replace(file.name, path)
