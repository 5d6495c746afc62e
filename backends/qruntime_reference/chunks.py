"""Walk a large tensor a few rows at a time, so that its float copy never exists whole."""

import itertools
import math
from collections.abc import Iterator

from qruntime.backend import Format, Shape

CHUNK_ELEMENTS = 1 << 20

Index = tuple[slice, ...]


def chunks(format: Format, shape: Shape) -> Iterator[tuple[Index, Index]]:
    """Yield an index into a tensor's leading axes, and the index of those rows' scales. Blocks are never split."""
    size = math.prod(shape)
    # A compiled graph cannot loop over a size that is symbolic.
    if len(shape) == 1 or not isinstance(size, int) or size <= CHUNK_ELEMENTS:
        yield (), ()
        return
    # Cut along the first axis whose slices fit, and go through the axes before it one index at a time.
    axis = next((a for a in range(len(shape) - 2) if math.prod(shape[a + 1 :]) <= CHUNK_ELEMENTS), len(shape) - 2)
    unit = format.block[0] if format.block and axis == len(shape) - 2 else 1
    step = max(CHUNK_ELEMENTS // math.prod(shape[axis + 1 :]) // unit, 1) * unit
    grid = format.scale_shape(shape)
    for *outer, start in itertools.product(*map(range, shape[:axis]), range(0, shape[axis], step)):
        leading = tuple(slice(i, i + 1) for i in outer)
        scales = (*leading, slice(start // unit, (start + step) // unit))
        yield (
            (*leading, slice(start, start + step)),
            tuple(s if n > 1 else slice(None) for s, n in zip(scales, grid, strict=False)),
        )
