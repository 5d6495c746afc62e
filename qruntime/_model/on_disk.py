"""Embedding tables that stay on disk. They are ordinary tensors over mapped files, so a lookup reads only its rows."""

import contextlib
import math
import mmap
import os
import sys
import tempfile
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import IO, Any

import torch
from torch import Tensor

from qruntime._ops.convert import has_own_scales
from qruntime._quant.packed import Packed, Shape
from qruntime._quant.slicing import Slice
from qruntime._tensor.contents import Contents
from qruntime._tensor.qtensor import QTensor

LEAST_BYTES = 10**9
_PIECE_VALUES = 1 << 23
# A write stays in the process. Without MAP_NORESERVE, Linux refuses such a mapping if it is larger than the memory.
_PRIVATE: Any = {"flags": mmap.MAP_PRIVATE | 0x4000} if sys.platform == "linux" else {"access": mmap.ACCESS_COPY}
_MAPPED: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()


def mapped(file: IO[bytes], start: int, shape: Shape, dtype: torch.dtype) -> Tensor:
    """The values at `start` in the file, which may then be closed or deleted."""
    skipped, count = start % mmap.ALLOCATIONGRANULARITY, math.prod(shape)
    memory = mmap.mmap(file.fileno(), skipped + count * dtype.itemsize, offset=start - skipped, **_PRIVATE)
    tensor = torch.frombuffer(memory, dtype=dtype, count=count, offset=skipped).view(shape)
    _MAPPED.add(tensor.untyped_storage())
    return tensor


def is_on_disk(tensor: Tensor) -> bool:
    values = tensor._contents.packed.parts[0] if isinstance(tensor, QTensor) else tensor
    return type(values) in (Tensor, torch.nn.Parameter) and not values.is_sparse and values.untyped_storage() in _MAPPED


def pieces_of(shape: Shape) -> Iterator[Slice]:
    step = max(_PIECE_VALUES // shape[1], 1)
    return (Slice(0, start, min(start + step, shape[0])) for start in range(0, shape[0], step))


def spilled(pieces: Iterable[Sequence[Tensor]]) -> list[Tensor]:
    """Joins the rows of each piece's tensors in temporary files, which last as long as the results."""
    # /tmp is often in memory.
    folder = "/var/tmp" if "TMPDIR" not in os.environ and os.access("/var/tmp", os.W_OK) else tempfile.gettempdir()
    files: list[IO[bytes]] = []
    rows = 0
    with contextlib.ExitStack() as stack:
        for piece in pieces:
            try:
                files = files or [stack.enter_context(tempfile.TemporaryFile(dir=folder)) for _ in piece]
                for file, part in zip(files, piece, strict=True):
                    file.write(part.contiguous().view(torch.uint8).numpy().data)
                    file.flush()
            except OSError as error:
                cause = f"cannot keep a large embedding table in {folder} ({error.strerror})"
                raise OSError(error.errno, f"{cause}; set TMPDIR to another disk") from error
            rows += len(piece[0])
        return [mapped(file, 0, (rows, *x.shape[1:]), x.dtype) for file, x in zip(files, piece, strict=True)]


def has_whole_rows(packed: Packed) -> bool:
    """Whether each row has its own share of every part."""
    return has_own_scales(packed) and all(part.shape[:1] == packed.shape[:1] for part in packed.parts)


def spilled_codes(shape: Shape, read: Callable[[Slice], Packed]) -> Packed | None:
    """None for a table that is small, or whose rows share scales. The result is canonical, as `read` must be."""
    sample = read(Slice(0, 0, min(shape[0], 2)))
    size = sum(part.nbytes for part in sample.parts) * shape[0] // sample.shape[0]
    if size < LEAST_BYTES or not has_whole_rows(sample):
        return None
    return Packed(sample.encoding, shape, tuple(spilled(read(piece).parts for piece in pieces_of(shape))))


def as_table(packed: Packed, dtype: torch.dtype) -> QTensor:
    """Unlike `wrap`, it leaves the codes where they are, in the canonical layout."""
    return QTensor(Contents(packed), dtype)
