"""A batch as kernels on a device see it. All that changes from one step to the next is in one int32 tensor."""

import array
import functools
import itertools
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from qruntime._ops.transfers import staged
from qruntime._program.batch import TOKENS, Batch
from qruntime._program.states import PAGE, State

T = TypeVar("T")

LONGEST_DRAFT = 16
"""A sequence that brings at most so many tokens is decoding, or checking a draft. One with more is in its prefill."""


class RowTables(NamedTuple):
    """The first five have an item for each token, and the rest for each token of a sequence that is decoding."""

    offsets: Tensor
    """How many of its sequence's tokens come before it in this step."""
    runs: Tensor
    """At a sequence's first token, how many it brings. 0 at the others."""
    sources: Tensor
    targets: Tensor
    """See `Batch`."""
    places: dict[int | None, Tensor]
    """By window: where its key and value go, as `page * PAGE + position in the page`."""
    decoding: Tensor
    """Its row."""
    lengths: Tensor
    """Its position, plus one."""
    pages: dict[int | None, Tensor]
    """By window: its block table, `[tokens, width]`. Where that has no page, it repeats the sequence's last."""


def table_width(batch: Batch, least: int) -> int:
    """A power of two, so that a sequence seldom outgrows it."""
    ends = (
        past + count for past, count in zip(batch.past, batch.counts[TOKENS], strict=True) if count <= LONGEST_DRAFT
    )
    return max(1 << ((max(ends, default=1) - 1) // PAGE).bit_length(), least)


class Step:
    """With `rows`, the batch is padded to so many tokens. Each of those is a new sequence in page 0 and slot 0."""

    def __init__(self, batch: Batch, device: torch.device, rows: int | None = None, width: int | None = None) -> None:
        self.batch, self.device, self.rows, self.width = batch, device, rows, width
        self.shared: dict[Hashable, Any] = {}

    def once(self, key: Hashable, compute: Callable[[], T]) -> T:
        """For what every layer needs alike, such as a mask."""
        if key not in self.shared:
            self.shared[key] = compute()
        result: T = self.shared[key]
        return result

    @property
    def phases(self) -> frozenset[bool]:
        """Has True if any sequence is decoding, and False if any is in its prefill."""
        return frozenset([count <= LONGEST_DRAFT for count in self.batch.counts[TOKENS] if count])

    def memory(self, state: State) -> Any:
        assert self.batch.store
        return self.batch.store.memories[state]

    def load(self, batch: Batch) -> None:
        """Becomes another batch of the same `rows` and `width`, at the same addresses."""
        self.batch = batch
        self.shared.clear()
        if "tables" in vars(self):
            self._numbers.copy_(self._staged(self._columns()), non_blocking=True)

    @functools.cached_property
    def tables(self) -> RowTables:
        assert self.batch.store
        columns, windows = self._columns(), self.batch.store.windows
        self._numbers = self._staged(columns).to(self.device, non_blocking=True)
        parts = self._numbers.split([len(column) + -len(column) % 4 for column in columns])
        offsets, runs, sources, targets, decoding, lengths, *rest = (
            part[: len(column)] for part, column in zip(parts, columns, strict=True)
        )
        pages = (table.view(len(lengths), len(table) // max(len(lengths), 1)) for table in rest[1::2])
        places = dict(zip(windows, rest[::2], strict=True))
        return RowTables(
            offsets, runs, sources, targets, places, decoding, lengths, dict(zip(windows, pages, strict=True))
        )

    def _staged(self, columns: list["array.array[int]"]) -> Tensor:
        """Each column starts on 16 bytes."""
        numbers = bytearray().join([column.tobytes() + bytes(-len(column) % 4 * 4) for column in columns])
        return staged(torch.frombuffer(numbers, dtype=torch.int32), self.device)

    def _columns(self) -> list["array.array[int]"]:
        batch, width = self.batch, self.width or table_width(self.batch, 1)
        columns = [array.array("i") for _ in range(6 + 2 * len(batch.tables))]
        offsets, runs, sources, targets, decoding, lengths, *by_window = columns
        for past, count, source, tables in self._sequences():
            positions, is_decoding = range(past, past + count), count <= LONGEST_DRAFT
            if is_decoding:
                decoding.extend(range(len(offsets), len(offsets) + count))
                lengths.extend(range(past + 1, past + count + 1))
            offsets.extend(range(count))
            runs.extend([count] + [0] * (count - 1))
            sources.extend([source] * count)
            for table, places, pages in zip(tables, by_window[::2], by_window[1::2], strict=True):
                places.extend([table[at // PAGE] * PAGE + at % PAGE for at in positions])
                if is_decoding:
                    gone, last = table.count(0), array.array("i", table[-1:])
                    pages.extend((last * gone + array.array("i", table[gone:]) + last * (width - len(table))) * count)
        for places in by_window[::2]:  # Ascend wants no two rows to share a place.
            padding = len(places) - batch.totals[TOKENS]
            places[len(places) - padding :] = array.array("i", range(padding))
        targets.extend([*batch.targets, *[0] * (len(offsets) - len(batch.targets))])
        return columns

    def _sequences(self) -> Iterator[tuple[int, int, int, Sequence[tuple[int, ...]]]]:
        """For each that brings tokens: its past, its count, its source, and its table for each window."""
        batch = self.batch
        for i, count in enumerate(batch.counts[TOKENS]):
            if count:
                yield batch.past[i], count, batch.sources[i] if batch.sources else 0, [each[i] for each in batch.tables]
        padding = self.rows - batch.totals[TOKENS] if self.rows else 0
        yield from itertools.repeat((0, 1, 0, [(0,)] * len(batch.tables)), padding)
