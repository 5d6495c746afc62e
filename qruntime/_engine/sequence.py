"""A request as the scheduler holds it."""

from torch import Tensor

from qruntime._engine.ngrams import NgramLookup
from qruntime._engine.prefix_cache import Prefix, key_of
from qruntime._engine.request import Request
from qruntime._program import Past


class Sequence:
    def __init__(self, request: Request, empty: Past, has_drafts: bool) -> None:
        self.request, self.tokens, self.key = request, list(request.prompt), key_of(request.prompt)
        self.ngrams = NgramLookup(self.key) if has_drafts else None
        self.rope_length = 0
        self.reset(empty)

    def reset(self, past: Past, draft_past: Past | None = None) -> None:
        self.past = past
        """It always holds a start of `tokens`, and never a draft that has yet to be accepted."""
        self.snapshots: list[Past] = []
        """Earlier pasts, where the model cannot go back from a later one."""
        self.snapshot_lengths: set[int] = set()
        """Those that are still to be taken."""
        self.draft_past = draft_past
        self.unread_hidden: list[Tensor] = []
        """The last hidden states, which the MTP head has yet to read."""

    @property
    def unread(self) -> int:
        """1 while it decodes."""
        return len(self.tokens) - self.past.length

    def append(self, token: int) -> None:
        self.tokens.append(token)
        self.key += chr(token)
        if self.ngrams is not None:
            self.ngrams.advance(self.key)

    def prefixes(self) -> list[Prefix]:
        pasts = (past for past in (*self.snapshots, self.past) if past.length)
        return [Prefix(self.key[: past.length], past, self.rope_length, self.draft_past) for past in pasts]
