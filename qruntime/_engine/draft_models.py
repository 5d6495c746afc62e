"""Drafts from a model: a small one with the same tokenizer, or the checkpoint's own multi-token prediction head."""

import itertools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from qruntime._engine.runner import ModelRunner, StepOutput
from qruntime._engine.sampling import argmax_rows
from qruntime._engine.sequence import Sequence
from qruntime._optimize.language_model import LanguageModel
from qruntime._program import Past, Span

_MOST_UNREAD_HIDDEN = 32


class Draft:
    """The tokens that are proposed for one sequence, for one step."""

    def __init__(self, sequence: Sequence, limit: int) -> None:
        self.sequence, self._limit = sequence, limit
        self.tokens: list[int] = []
        self.chances: list[float] = []
        """That each token is accepted, along with all before it."""
        self.chance = 1.0
        self.guessed: list[int] = []
        """The first tokens, if they are a draft model's. Each has a level of confidence, and the past that gave it."""
        self.levels: list[int] = []
        self.pasts: list[Past] = []
        self.hidden: Tensor | None = None
        """The MTP head's last output."""

    @property
    def is_open(self) -> bool:
        return len(self.tokens) < self._limit

    def close(self) -> None:
        self._limit = 0

    def add(self, token: int, chance: float) -> None:
        self.chance *= chance
        self.tokens.append(token)
        self.chances.append(self.chance)


class DraftModel:
    """It reads a sequence only once it is asked to draft for it."""

    reads_hidden = False
    _lag = 0
    """Its row `i` takes the token `i + lag`."""

    def __init__(self, model: LanguageModel, vocabulary: int, context: int) -> None:
        """`vocabulary` is the target's, which may be padded otherwise."""
        self.runner, self._vocabulary, self._context = ModelRunner(model), vocabulary, context

    def resumed(self, past: Past | None, length: int) -> Past | None:
        """From the past of another sequence, which has the same first `length` tokens."""
        store, length = self.runner.store, min(max(length - self._lag, 0), past.length if past else 0)
        return store.truncated(past, length) if past and store.can_truncate(past, length) else None

    def _past(self, draft: Draft) -> Past:
        return draft.pasts[-1] if draft.pasts else draft.sequence.draft_past or self.runner.store.empty

    def unread(self, draft: Draft) -> int:
        return len(draft.sequence.tokens) + len(draft.tokens) - self._lag - self._past(draft).length

    def can_extend(self, draft: Draft) -> bool:
        return len(draft.sequence.tokens) + len(draft.tokens) < self._context

    def guess(self, drafts: list[Draft]) -> list[tuple[int, float]]:
        """The likeliest next token of each draft, and its probability."""
        spans = [Span(self._past(draft), self.unread(draft)) for draft in drafts]
        tokens = [
            token
            for draft, span in zip(drafts, spans, strict=True)
            for token in draft.tokens[-1:] or draft.sequence.tokens[-span.tokens :]
        ]
        step = self._run(drafts, spans, tokens)
        logits = step.logits[:, : self._vocabulary]
        best, confidences = argmax_rows(logits), logits.softmax(1).amax(1).nan_to_num(0.0).tolist()
        for draft, past, token in zip(drafts, step.pasts, best, strict=True):
            draft.pasts.append(past)
            draft.guessed.append(token)
        return list(zip(best, confidences, strict=True))

    def _run(self, drafts: list[Draft], spans: list[Span], tokens: list[int]) -> StepOutput:
        known = [min(token, self.runner.model.vocabulary - 1) for token in tokens]
        return self.runner.run(spans, known, [self._rope_length(draft.sequence) for draft in drafts])

    def _rope_length(self, sequence: Sequence) -> int:
        return self.runner.rope_length(len(sequence.request.prompt), len(sequence.tokens))

    def settle(self, draft: Draft, chosen: list[int]) -> None:
        """Keep what it has read of the tokens that were accepted. The last token that was chosen stays unread."""
        if draft.pasts:
            draft.sequence.draft_past = draft.pasts[: len(chosen)][-1]

    def read(self, sequence: Sequence, hidden: Tensor) -> None:
        """Takes the target's hidden states of the tokens that a step has added to the sequence's past."""


class MtpHead(DraftModel):
    """One more decoder layer. From a position's last hidden state and the next token, it predicts the one after.

    For a longer draft, its own output stands in for the target's hidden state.
    """

    reads_hidden = True
    _lag = 1

    def __init__(self, layer: Any, embedding: Any, model: LanguageModel, context: int) -> None:
        """`layer` is transformers' `MtpLayer`, and `model` the program of its block with the target's head."""
        super().__init__(model, model.vocabulary, context)
        self._layer, self._embedding = layer, embedding

    def _joined(self, tokens: list[int], hidden: Tensor) -> Tensor:
        layer, model = self._layer, self.runner.model
        embedded = self._embedding(torch.tensor(tokens, device=model.device))
        parts = [layer.enorm(embedded), layer.hnorm(hidden.to(model.dtype))]
        is_reversed = getattr(layer.config, "mtp_hidden_states_first", False)
        joined: Tensor = layer.eh_proj(torch.cat(parts[::-1] if is_reversed else parts, 1))
        return joined.float()

    @staticmethod
    def _unread_hidden(sequence: Sequence) -> Tensor:
        """Zeros stand in for those of a prefix that came from the cache without them."""
        hidden = torch.cat(sequence.unread_hidden)
        read = sequence.draft_past.length if sequence.draft_past else 0
        return F.pad(hidden, (0, 0, sequence.past.length - read - len(hidden), 0))

    def can_extend(self, draft: Draft) -> bool:
        return bool(draft.sequence.unread_hidden) and super().can_extend(draft)

    def _run(self, drafts: list[Draft], spans: list[Span], tokens: list[int]) -> StepOutput:
        hidden = torch.cat([self._unread_hidden(d.sequence) if d.hidden is None else d.hidden for d in drafts])
        lengths = [self._rope_length(draft.sequence) for draft in drafts]
        step = self.runner.run(spans, self._joined(tokens, hidden), lengths, with_hidden=True)
        assert step.hidden is not None
        for draft, end in zip(drafts, itertools.accumulate(span.tokens for span in spans), strict=True):
            draft.hidden = step.hidden[end - 1 : end]
        return step

    def settle(self, draft: Draft, chosen: list[int]) -> None:
        """The accepted tokens are read again, with the target's hidden states in place of its own."""
        if draft.pasts:
            draft.sequence.draft_past, draft.sequence.unread_hidden = draft.pasts[0], []

    def read(self, sequence: Sequence, hidden: Tensor) -> None:
        sequence.unread_hidden.append(hidden)
        past = sequence.draft_past or self.runner.store.empty
        rows = sequence.past.length - past.length - 1  # The last is left for the next draft, which needs its logits.
        if rows >= (1 if sequence.request.finish_reason else _MOST_UNREAD_HIDDEN):
            hidden, tokens = self._unread_hidden(sequence), sequence.tokens[past.length + 1 : sequence.past.length]
            step = self.runner.run(
                [Span(past, rows, 0)], self._joined(tokens, hidden[:-1]), [self._rope_length(sequence)]
            )
            sequence.draft_past, sequence.unread_hidden = step.pasts[0], [hidden[-1:].clone()]
