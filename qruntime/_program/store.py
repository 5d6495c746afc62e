"""KV pages and recurrent states, and the sequences that share them.

A `Past` never changes: a step gives a new one. So a copy is free, and a step that fails or is interrupted leaves
nothing behind. Python's reference counts hand a page or a slot back as soon as no past holds it.
"""

import functools
import operator
import threading
import weakref
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import torch

from qruntime._program.batch import KEPT, TOKENS, Batch, Context
from qruntime._program.states import PAGE, PagedState, State, StateMemory

Allocate = Callable[[State, int, torch.dtype, torch.device], StateMemory]


class _Lease:
    """A page or a slot, which is in use for as long as this lives."""

    __slots__ = ("__weakref__", "claims", "number")

    def __init__(self, number: int) -> None:
        self.number = number
        self.claims: list[weakref.ref[_Claim]] = []


class _Claim:
    """A past's hold on the first `filled` positions of a page."""

    __slots__ = ("__weakref__", "filled", "page")

    def __init__(self, page: _Lease, filled: int) -> None:
        self.page, self.filled = page, filled
        page.claims = [*(ref for ref in page.claims if ref()), weakref.ref(self)]

    def may_append(self) -> bool:
        """Whether no other past holds the positions after these."""
        return all(other.filled <= self.filled for ref in self.page.claims if (other := ref()))


class _Receipt(weakref.ref[_Lease]):
    __slots__ = ("number",)
    number: int


class _Pool:
    """Hands out the pages or the slots of some states. Number 0 is never handed out."""

    def __init__(self, states: list[State]) -> None:
        self.states, self.capacity = states, 1
        self.receipts: dict[int, _Receipt] = {}
        self.returned: list[_Receipt] = []

    @property
    def used(self) -> int:
        return len(self.receipts) - len(self.returned)

    def take(self) -> _Lease:
        lease = _Lease(self.returned.pop().number if self.returned else len(self.receipts) + 1)
        # The callback is not Python code, so it cannot swallow a Ctrl-C as a `__del__` could.
        receipt = self.receipts[lease.number] = _Receipt(lease, self.returned.append)
        receipt.number = lease.number
        return lease


class Past:
    """The tokens of one sequence that a store holds."""

    __slots__ = ("claims", "length", "resumed_at", "slots", "tables")

    def __init__(
        self,
        length: int,
        claims: tuple[tuple[_Claim | None, ...], ...],
        tables: tuple[tuple[int, ...], ...],
        slots: Mapping[int, _Lease],
        resumed_at: int = 0,
    ) -> None:
        self.length = length
        self.resumed_at = resumed_at
        """Its windows lack what had left them at this length, since it was filled from elsewhere."""
        self.claims, self.tables = claims, tables
        """For each of the store's windows, each page. Those that have left the window are None and 0."""
        self.slots = slots
        """The recurrent states, by the length at which they were saved."""

    def slot(self, length: int) -> int:
        return self.slots[length].number if length else 0


class Span(NamedTuple):
    """One sequence's share of a step."""

    past: Past
    tokens: int
    kept: int = 1
    """How many of the last tokens get an output."""
    rollback: int = 0
    """By how many of the new tokens the result can be truncated. Each costs a copy of the recurrent states."""
    keeps_all: bool = False
    """Whether the result also keeps earlier recurrent states, and the pages that leave a window."""
    context: Context | None = None


def first_seen(window: int | None, position: int) -> int:
    return max(position - window + 1, 0) if window else 0


class Store:
    """The states of one program. Hold `lock` while it is planned for, run on or read, since it moves as it grows."""

    def __init__(self, dtypes: Mapping[State, torch.dtype], device: torch.device, allocate: Allocate) -> None:
        """`dtypes` has every state of the program, in its order."""
        self.dtypes, self.device, self.allocate = dtypes, device, allocate
        self.lock: AbstractContextManager[object] = threading.RLock()
        self.states = states = tuple(dtypes)
        caches = [state for state in states if isinstance(state, PagedState)]
        self.windows = tuple(dict.fromkeys(cache.window for cache in caches))
        """KV caches with the same window share their block tables."""
        self._pages = [_Pool([cache for cache in caches if cache.window == window]) for window in self.windows]
        self._slots = _Pool([state for state in states if not isinstance(state, PagedState)])
        self.memories: dict[State, Any] = {}
        self.described: Any = None
        """For the executor to keep its description of the memory in. It becomes None whenever that moves."""
        self.empty = Past(0, ((),) * len(self.windows), ((),) * len(self.windows), {})

    @property
    def is_recurrent(self) -> bool:
        return bool(self._slots.states)

    def reserve(self, pages: Callable[[int | None], int], slots: int = 0) -> None:
        """Make room for so many more pages of each window, and slots. Nothing moves until those are used up."""
        for window, pool in zip(self.windows, self._pages, strict=True):
            self._grow(pool, 1 + pool.used + pages(window))
        self._grow(self._slots, 1 + self._slots.used + slots)

    def bytes_in_use(self) -> int:
        return sum([pool.used * size for pool, size in self._item_bytes.items()])

    def bytes_for(self, pages: Callable[[int | None], int], slots: int = 0) -> int:
        """Of so many pages of each window, and slots."""
        return sum(map(operator.mul, (*map(pages, self.windows), slots), self._item_bytes.values()))

    @functools.cached_property
    def _item_bytes(self) -> dict[_Pool, int]:
        """Of one page or slot of each pool."""
        return {
            pool: sum(self.allocate(state, 1, self.dtypes[state], self.device).tensor.nbytes for state in pool.states)
            for pool in (*self._pages, self._slots)
        }

    def _grow(self, pool: _Pool, capacity: int) -> None:
        if capacity <= pool.capacity:
            return
        self.described = None
        with torch.inference_mode(False):  # A cache may outlive the mode that it was made in.
            for state in pool.states:
                new, old = self.allocate(state, capacity, self.dtypes[state], self.device), self.memories.get(state)
                if old is not None:
                    new.items[: len(pool.receipts) + 1] = old.items[: len(pool.receipts) + 1]
                elif pool is self._slots:
                    new.items[0] = 0
                self.memories[state] = new
        pool.capacity = capacity

    def _take(self, pool: _Pool, coming: int = 1) -> _Lease:
        if pool.used + 1 >= pool.capacity:
            self._grow(pool, pool.capacity + coming + max(pool.capacity // 4, 1 if pool is self._slots else 4))
        is_used, lease = bool(pool.returned), pool.take()
        if is_used:
            self.prepare_for_reuse(pool.states, lease.number)
        return lease

    def prepare_for_reuse(self, states: list[State], number: int) -> None:
        """For an executor whose kernels read what an earlier sequence left in a page."""

    def blank(self, length: int, resumed_at: int) -> Past:
        """A past for the caller to write: its recurrent states, and what the token at `resumed_at` sees onward."""
        claims = []
        for window, pool in zip(self.windows, self._pages, strict=True):
            first, end = first_seen(window, resumed_at) // PAGE, -(-length // PAGE)
            held = [_Claim(self._take(pool, end - i), min(length - i * PAGE, PAGE)) for i in range(first, end)]
            claims.append((*[None] * first, *held))
        tables = tuple(tuple(claim.page.number if claim else 0 for claim in held) for held in claims)
        slots = {length: self._take(self._slots)} if length and self._slots.states else {}
        return Past(length, tuple(claims), tables, slots, resumed_at)

    def plan(self, spans: Sequence[Span]) -> tuple[Batch, list[Past]]:
        """The batch for a step, and each sequence's past once that step has run."""
        for span in spans:
            if not 0 <= span.kept <= span.tokens:
                raise ValueError(f"cannot keep {span.kept} of {span.tokens} tokens")
        batch = Batch({TOKENS: tuple([s.tokens for s in spans]), KEPT: tuple([s.kept for s in spans])}, self)
        targets: list[int] = []
        whole = [self._extended(span.past, span.tokens, self._save_slots(span, targets)) for span in spans]
        batch.past = tuple([span.past.length for span in spans])
        batch.tables = tuple(zip(*[past.tables for past in whole], strict=True))
        batch.leases = (whole, spans)
        if spans and spans[0].context:
            batch.attend_to([span.context for span in spans if span.context])
        if self._slots.states:
            batch.sources, batch.targets = tuple([s.past.slot(s.past.length) for s in spans]), tuple(targets)
        if not any(self.windows):
            return batch, whole
        pairs = zip(spans, whole, strict=True)
        return batch, [past if s.keeps_all else self._slid(past, past.length - s.rollback) for s, past in pairs]

    def _save_slots(self, span: Span, targets: list[int]) -> Mapping[int, _Lease]:
        if not self._slots.states:
            return span.past.slots
        start, end = span.past.length, span.past.length + span.tokens
        slots = {at: slot for at, slot in span.past.slots.items() if span.keeps_all or at >= end - span.rollback}
        saved = range(max(end - span.rollback, start + 1), end + 1)
        slots |= {at: self._take(self._slots, end + 1 - at) for at in saved}
        targets += [0] * (span.tokens - len(saved)) + [slots[at].number for at in saved]
        return slots

    def _extended(self, past: Past, tokens: int, slots: Mapping[int, _Lease]) -> Past:
        """With pages for more tokens, which have yet to be written."""
        end, claims, tables = past.length + tokens, list(past.claims), list(past.tables)
        for group, pool in enumerate(self._pages if tokens else ()):
            index, held, table = past.length // PAGE, claims[group], tables[group]
            new: list[_Lease] = []
            if past.length % PAGE:
                tail = held[index]
                if tail and tail.may_append():
                    new.append(tail.page)
                else:
                    new.append(self._take(pool))
                    for state in pool.states if tail else ():
                        items = self.memories[state].items
                        items[new[0].number] = items[table[index]]
            while (missing := -(-end // PAGE) - index - len(new)) > 0:
                new.append(self._take(pool, missing))
            claims[group] = held[:index] + tuple(
                [_Claim(page, min(end - (index + i) * PAGE, PAGE)) for i, page in enumerate(new)]
            )
            tables[group] = table[:index] + tuple([page.number for page in new])
        return Past(end, tuple(claims), tuple(tables), slots, past.resumed_at)

    def _slid(self, past: Past, position: int) -> Past:
        """Without the pages that no token from `position` on sees."""
        claims, tables = list(past.claims), list(past.tables)
        for group, window in enumerate(self.windows):
            if (gone := first_seen(window, position) // PAGE) and tables[group][gone - 1]:
                claims[group], tables[group] = (None,) * gone + claims[group][gone:], (0,) * gone + tables[group][gone:]
        return Past(past.length, tuple(claims), tuple(tables), past.slots, past.resumed_at)

    def first_held(self, past: Past, window: int | None) -> int:
        return max(past.tables[self.windows.index(window)].count(0) * PAGE, first_seen(window, past.resumed_at))

    def can_truncate(self, past: Past, length: int) -> bool:
        has_pages = all(self.first_held(past, window) <= first_seen(window, length) for window in self.windows)
        has_state = length in past.slots or not self._slots.states
        return length == 0 or (0 < length <= past.length and has_pages and has_state)

    def truncated(self, past: Past, length: int) -> Past:
        """Its first `length` tokens, with no other recurrent state than theirs."""
        if not self.can_truncate(past, length):
            raise ValueError(f"cannot go back to {length} of {past.length} tokens: their state has been let go")
        pages, claims = -(-length // PAGE), []
        with self.lock:
            for held in past.claims:
                tail = held[pages - 1] if length % PAGE else None
                claims.append((*held[: pages - 1], _Claim(tail.page, length % PAGE)) if tail else held[:pages])
        slots = {length: past.slots[length]} if length in past.slots else {}
        tables = tuple(table[:pages] for table in past.tables)
        return Past(length, tuple(claims), tables, slots, min(past.resumed_at, length))
