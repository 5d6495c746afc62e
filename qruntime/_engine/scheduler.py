"""Continuous batching: each step decodes a token for every running sequence, and reads pieces of the new prompts."""

import bisect
import collections
import itertools
import time
from dataclasses import dataclass, field

from torch import Tensor

from qruntime._engine.draft_models import Draft
from qruntime._engine.drafting import MAX_DRAFT, Drafter
from qruntime._engine.prefix_cache import PrefixCache, shared_length
from qruntime._engine.request import Request
from qruntime._engine.runner import ModelRunner
from qruntime._engine.sampling import argmax_rows
from qruntime._engine.sequence import Sequence
from qruntime._program import PAGE, Past, Span

MAX_RUNNING = 64
_PREFILL_BESIDE_DECODING = 256  # Rows in a step. More would make the running answers stutter.
_WORTH_WAITING_FOR = 32  # Tokens in common with a prompt that is still being read.
# Before a prompt's end. The next request tends to part from it near there: a template rewrites the last turn, or
# another question follows the same text.
_SNAPSHOT_DISTANCES = (1, 16, 64, 256, 1024, 4096)


@dataclass
class _Work:
    """One sequence's share of a step."""

    sequence: Sequence
    tokens: int
    """How many of its unread tokens."""
    draft: Draft | None = None
    drafted: list[int] = field(default_factory=list)

    def span(self) -> Span:
        sequence, drafted = self.sequence, len(self.drafted)
        return Span(sequence.past, self.tokens + drafted, (self.tokens == sequence.unread) + drafted, drafted)


class Scheduler:
    def __init__(self, runner: ModelRunner, drafter: Drafter | None, budget: int) -> None:
        """`budget` is in bytes, for all KV pages and recurrent states, those of the prefix cache too."""
        self.runner, self.drafter, self.budget = runner, drafter, budget
        self._draft_model = drafter.model if drafter else None
        self._runners = [runner, self._draft_model.runner] if self._draft_model else [runner]
        self.cache = PrefixCache(runner.store)
        self.waiting: collections.deque[Sequence] = collections.deque()
        self.running: list[Sequence] = []
        """The oldest comes first."""
        self.capacity = bisect.bisect(range(1, 1 << 30), budget, key=self.bytes_for_sequence)
        """The most tokens of one sequence that fit the budget."""

    def bytes_in_use(self) -> int:
        """On a GPU or an NPU, two models with the same states have one store."""
        return sum([store.bytes_in_use() for store in {runner.store for runner in self._runners}])

    def bytes_for_sequence(self, length: int) -> int:
        return sum(runner.bytes_for_sequence(length) for runner in self._runners)

    def add(self, request: Request) -> None:
        self.waiting.append(Sequence(request, self.runner.store.empty, self.drafter is not None))

    def step(self) -> None:
        for sequence in (*self.running, *itertools.islice(self.waiting, 4 * MAX_RUNNING)):
            if sequence.request.is_cancelled:
                sequence.request.finish("cancelled")
        self.retire()
        self._admit()
        if not (work := self._plan()):
            return
        try:
            self._make_room(work)
            self._add_drafts(work)
            self._run(work)
        except Exception as error:  # Such as a lack of memory. No past has changed, so the others can go on.
            for item in work:
                item.sequence.request.finish("error", error)
        self.retire()

    def retire(self) -> None:
        """Let go of the sequences that have finished. Only those that nobody abandoned enter the prefix cache."""
        for sequence in [each for each in self.running if each.request.finish_reason]:
            self.running.remove(sequence)
            for prefix in sequence.prefixes() if sequence.request.finish_reason in ("stop", "length") else ():
                self.cache.add(prefix)
            sequence.reset(self.runner.store.empty)
        for sequence in [s for s in itertools.islice(self.waiting, 4 * MAX_RUNNING) if s.request.finish_reason]:
            self.waiting.remove(sequence)

    def _admit(self) -> None:
        """In order of arrival, for as long as all would fit the budget even if they shared nothing."""
        if not self.waiting or len(self.running) == MAX_RUNNING:
            return
        needed = sum(self.bytes_for_sequence(len(sequence.tokens) + PAGE) for sequence in self.running)
        for sequence in list(itertools.islice(self.waiting, MAX_RUNNING)):
            own = self.bytes_for_sequence(len(sequence.tokens) + PAGE)
            if len(self.running) == MAX_RUNNING or (self.running and needed + own > self.budget):
                return
            if self._start(sequence):
                self.waiting.remove(sequence)
                self.running.append(sequence)
                needed += own

    def _start(self, sequence: Sequence) -> bool:
        """From the longest prefix that has been computed. False if a running sequence will soon have a longer one."""
        runner, request = self.runner, sequence.request
        key = sequence.key[:-1]  # The last token has to run, for its logits.
        sequence.rope_length = runner.rope_length(len(request.prompt), len(sequence.tokens))
        alike = [other for other in self.running if other.rope_length == sequence.rope_length]
        for other in alike:
            if other.unread > 1 and (shared := shared_length(key, other.key)) >= other.past.length + _WORTH_WAITING_FOR:
                other.snapshot_lengths.update([shared] if runner.forgets else [])
                return False
        prefix, length, shared = self.cache.find(key, sequence.rope_length, (p for o in alike for p in o.prefixes()))
        if prefix is not None:
            draft_past = self._draft_model.resumed(prefix.draft_past, length) if self._draft_model else None
            sequence.reset(runner.store.truncated(prefix.past, length), draft_past)
        if runner.forgets:
            wanted = [len(request.prompt) - distance for distance in _SNAPSHOT_DISTANCES]
            wanted += [shared] if shared >= length + _WORTH_WAITING_FOR else []
            sequence.snapshot_lengths = {each for each in wanted if each > length}
        if not request.tokens:
            request.cached_tokens = length
        return True

    def _plan(self) -> list[_Work]:
        work = [_Work(sequence, 1) for sequence in self.running if sequence.unread == 1]
        if len(work) == len(self.running):
            return work
        rows = self.runner.model.chunk_rows - len(work)
        rows = min(rows, _PREFILL_BESIDE_DECODING) if work else rows
        # The shortest first, so that a long prompt does not hold up the others.
        for sequence in sorted((each for each in self.running if each.unread > 1), key=lambda each: each.unread):
            start = sequence.past.length
            if tokens := min(sequence.unread, rows, *(length - start for length in sequence.snapshot_lengths)):
                work.append(_Work(sequence, tokens))
                rows -= tokens
        return work

    def _fits(self, work: list[_Work]) -> bool:
        """Whether the step stays within the budget, once the prefix cache has given up what it must."""
        needed = 0
        for item in work:
            sequence, drafted = item.sequence, len(item.drafted)
            end = sequence.past.length + item.tokens
            needed += self.runner.bytes_for_step(sequence.past.length, end + drafted, drafted)
            if self._draft_model is not None and item.draft is None:
                read = sequence.draft_past.length if sequence.draft_past else 0
                needed += self._draft_model.runner.bytes_for_step(read, end + MAX_DRAFT)
        while self.bytes_in_use() + needed > self.budget:
            if not self.cache.evict():
                return False
        return True

    def _make_room(self, work: list[_Work]) -> None:
        """Snapshots go first, and then the newest sequence waits again. It later computes the same bits anew."""
        while not self._fits(work):
            if holder := next((sequence for sequence in self.running if sequence.snapshots), None):
                holder.snapshots.clear()
            elif len(self.running) > 1:
                self._preempt(newest := self.running[-1])
                work[:] = [item for item in work if item.sequence is not newest]
            else:
                return

    def _preempt(self, sequence: Sequence) -> None:
        self.running.remove(sequence)
        sequence.reset(self.runner.store.empty)
        self.waiting.appendleft(sequence)

    def _add_drafts(self, work: list[_Work]) -> None:
        """Beside a prefill, a row costs as much as the token that it might gain."""
        if self.drafter is None or not all(item.sequence.unread == 1 and item.sequence.request.tokens for item in work):
            return
        sequences = [item.sequence for item in work]
        for item, draft in zip(work, self.drafter.propose(sequences, list(map(self._limit, sequences))), strict=True):
            item.draft, item.drafted = draft, draft.tokens
        if any(item.drafted for item in work) and not self._fits(work):
            for item in work:
                item.drafted = []

    def _limit(self, sequence: Sequence) -> int:
        """The longest draft that neither passes the answer's end, nor a length at which the RoPE changes."""
        request, length = sequence.request, len(sequence.tokens)
        limit = min(MAX_DRAFT, request.max_new_tokens - len(request.tokens) - 1)
        while limit and self.runner.rope_length(len(request.prompt), length + limit) != sequence.rope_length:
            limit -= 1
        return limit

    def _run(self, work: list[_Work]) -> None:
        if not work:
            return
        spans, tokens = [item.span() for item in work], []
        for item in work:
            start = item.sequence.past.length
            tokens += item.sequence.tokens[start : start + item.tokens] + item.drafted
        model, started = self._draft_model, time.perf_counter()
        reads_hidden = model is not None and model.reads_hidden
        logits, pasts, hidden = self.runner.run(spans, tokens, [i.sequence.rope_length for i in work], reads_hidden)
        likeliest = argmax_rows(logits)  # On an accelerator, this is what waits for the step.
        if self.drafter is not None and work[0].draft is not None:
            self.drafter.record_step(len(work), len(tokens), time.perf_counter() - started)
        row = kept = 0
        for item, span, past in zip(work, spans, pasts, strict=True):
            chosen = self._choose(item, logits, likeliest, range(kept, kept + span.kept))
            added = item.tokens + max(len(chosen) - 1, 0)
            self._advance(item, past, span.past.length + added, chosen)
            if model is not None and hidden is not None:
                model.read(item.sequence, hidden[row : row + added])
            self._follow_rope(item.sequence)
            row, kept = row + span.tokens, kept + span.kept

    @staticmethod
    def _choose(item: _Work, logits: Tensor, likeliest: list[int], rows: range) -> list[int]:
        """A token from each row, up to the first that is not the one that was drafted."""
        sequence, request, chosen = item.sequence, item.sequence.request, []
        try:
            for row, drafted in itertools.zip_longest(rows, item.drafted):
                token = likeliest[row] if request.sampler.is_argmax else request.sampler.choose(logits[row : row + 1])
                chosen.append(token)
                sequence.append(token)
                request.emit(token)
                if token != drafted or request.finish_reason:
                    break
        except Exception as error:
            request.finish("error", error)
        return chosen

    def _advance(self, item: _Work, past: Past, length: int, chosen: list[int]) -> None:
        sequence = item.sequence
        sequence.past = self.runner.store.truncated(past, length) if item.drafted else past
        if length in sequence.snapshot_lengths:
            sequence.snapshot_lengths.remove(length)
            sequence.snapshots.append(sequence.past)
        if self.drafter is not None and item.draft is not None and chosen:
            self.drafter.learn(item.draft, chosen)
            sequence.request.drafted_tokens += len(item.drafted)
            sequence.request.accepted_tokens += len(chosen) - 1

    def _follow_rope(self, sequence: Sequence) -> None:
        """Once longrope changes its frequencies, the sequence is read again, as transformers does for Phi-3."""
        rope_length = self.runner.rope_length(len(sequence.request.prompt), len(sequence.tokens))
        if rope_length != sequence.rope_length and not sequence.request.finish_reason:
            self._preempt(sequence)
