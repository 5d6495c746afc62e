"""What earlier requests have computed, for later ones that begin with the same tokens.

Pasts share their pages, so an entry costs only what no other entry or running sequence holds.
"""

import bisect
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from qruntime._program import Past, Store

MAX_ENTRIES = 64
"""So that a stream of unrelated requests soon stops adding to the memory, however large the budget is."""


def key_of(tokens: Iterable[int]) -> str:
    """One character for each token. Strings are compared and searched far faster than lists."""
    return "".join(map(chr, tokens))


def shared_length(a: str, b: str) -> int:
    lengths = range(1, min(len(a), len(b)) + 1)
    return bisect.bisect_left(lengths, True, key=lambda length: not a.startswith(b[:length]))


@dataclass(frozen=True, eq=False)
class Prefix:
    key: str
    """The tokens that `past` holds."""
    past: Past
    rope_length: int
    draft_past: Past | None
    """The draft model's, which may be shorter or longer."""


class Match(NamedTuple):
    prefix: Prefix | None
    length: int
    """How many of its tokens can be reused."""
    shared: int
    """The most tokens that any prefix has in common. A recurrent state or a window may not go back to there."""


class PrefixCache:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._entries: list[Prefix] = []
        """The least recently used comes first."""

    def __len__(self) -> int:
        return len(self._entries)

    def find(self, key: str, rope_length: int, running: Iterable[Prefix]) -> Match:
        best, length, most = None, 0, 0
        for prefix in (*reversed(self._entries), *running):
            shared = shared_length(key, prefix.key) if prefix.rope_length == rope_length else 0
            most = max(most, shared)
            if shared > length and self._store.can_truncate(prefix.past, shared):
                best, length = prefix, shared
        # A few shared tokens, such as a template's first, must not keep a long entry alive.
        if best is not None and 2 * length >= len(best.key) and best in self._entries:
            self._entries.remove(best)
            self._entries.append(best)
        return Match(best, length, most)

    def add(self, new: Prefix) -> None:
        new = next((old for old in self._entries if len(old.key) > len(new.key) and self._covers(old, new)), new)
        self._entries = [*(old for old in self._entries if not self._covers(new, old)), new][-MAX_ENTRIES:]

    def _covers(self, long: Prefix, short: Prefix) -> bool:
        is_start = long.rope_length == short.rope_length and long.key.startswith(short.key)
        return is_start and self._store.can_truncate(long.past, len(short.key))

    def evict(self) -> bool:
        """Drops the least recently used entry, if there is any."""
        if not self._entries:
            return False
        del self._entries[0]
        return True
