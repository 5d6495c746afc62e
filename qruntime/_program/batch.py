"""What a program is told about one step, beside its inputs."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from qruntime._program.states import State

TOKENS = "tokens"
"""The rows that are the new tokens of every sequence, end to end, with no padding."""
KEPT = "kept"
"""The last few of each sequence's tokens: those that want an output, as `logits_to_keep` asks for."""
SEQUENCES = "sequences"
"""One row for each sequence, such as a pooled output."""
CONTEXT = "context"
"""The positions that each sequence's cross-attention sees."""

_FIXED = "exactly "


def fixed_rows(count: int) -> str:
    """The kind of rows of which a program always has so many, as it has pixels."""
    return f"{_FIXED}{count}"


def fixed_count(rows: str) -> int:
    """0 for any other kind."""
    return int(rows.removeprefix(_FIXED)) if rows.startswith(_FIXED) else 0


class HeldStates(Protocol):
    """What an op sees of a `Store`."""

    states: tuple[State, ...]
    memories: dict[State, Any]
    windows: tuple[int | None, ...]
    described: Any


class Context(NamedTuple):
    """The keys and values that a sequence's cross-attention sees. Another program wrote them, in a store of its own."""

    store: HeldStates
    table: tuple[int, ...]
    length: int


class Batch:
    """A ragged batch. Every sequence here has an item for each of its sequences."""

    __slots__ = ("contexts", "counts", "leases", "past", "sources", "store", "tables", "targets", "totals")

    def __init__(self, counts: Mapping[str, tuple[int, ...]], store: HeldStates | None = None) -> None:
        self.counts, self.store = counts, store
        """For each kind of rows, how many each sequence brings."""
        self.totals = {rows: sum(each) for rows, each in counts.items()}
        self.past: tuple[int, ...] = ()
        """How many tokens each sequence has in the store."""
        self.tables: tuple[tuple[tuple[int, ...], ...], ...] = ()
        """For each of the store's windows, the block tables: the page of each 64 positions, new ones included."""
        self.sources: tuple[int, ...] = ()
        """The slot that holds each sequence's recurrent states. Slot 0 holds zeros."""
        self.targets: tuple[int, ...] = ()
        """For each token, the slot that gets the recurrent states after it, or 0 for none."""
        self.leases: Sequence[object] = ()
        """Keeps those pages and slots from being handed out again."""
        self.contexts: Sequence[Context] = ()

    def attend_to(self, contexts: Sequence[Context]) -> None:
        self.contexts, self.counts = contexts, {**self.counts, CONTEXT: tuple([each.length for each in contexts])}

    def slices(self, rows: str) -> Iterator[slice]:
        start = 0
        for count in self.counts[rows]:
            yield slice(start, start := start + count)
