"""Choose the drafted tokens that a step checks: those that raise the expected tokens a second, and no more.

Time is counted in plain steps, which decode the same sequences with no drafts.
"""

import math
import time
from collections import abc

from qruntime._engine.draft_models import Draft, DraftModel
from qruntime._engine.ngrams import HitRates
from qruntime._engine.sequence import Sequence
from qruntime._engine.step_costs import StepCosts

MAX_DRAFT = 15
MAX_ROWS = 96
"""Of a step with drafts."""
_LEAST_CHANCE = 0.1
_LEAST_GAIN = 1.02  # The estimates are rough, so a draft must promise at least this.
_CONFIDENCE_LEVELS = 10
_ANY = _CONFIDENCE_LEVELS  # The kind under which all of a draft model's guesses are counted too.
_PREFILL_ROWS_PER_STEP = 8  # A model reads about so many tokens of a prompt in the time of one decoding step.
_USUAL_ANSWER = 64  # How many more tokens an answer is expected to have, beyond as many again as it has.
_IDLE_FADING = 0.997


class Drafter:
    def __init__(self, model: DraftModel | None) -> None:
        self.model, self._costs = model, StepCosts(MAX_ROWS)
        self._rates = HitRates([*((level + 1.5) / (_CONFIDENCE_LEVELS + 1.5) for level in range(_ANY)), 0.6])
        self._model_cost = 0.15
        """Of one step of the draft model."""

    def propose(self, sequences: abc.Sequence[Sequence], limits: abc.Sequence[int]) -> list[Draft]:
        drafts = [Draft(sequence, limit) for sequence, limit in zip(sequences, limits, strict=True)]
        spent = self._extend_by_model(self.model, drafts) if self.model else 0.0
        for draft in drafts:
            self._extend_by_ngrams(draft)
        chances = sorted(((c, i) for i, draft in enumerate(drafts) for c in draft.chances), reverse=True)
        counts = [0] * len(drafts)
        for _, index in chances[: self._best(len(drafts), [chance for chance, _ in chances], spent)[1]]:
            counts[index] += 1
        for draft, count in zip(drafts, counts, strict=True):
            del draft.tokens[count:]
        return drafts

    def _best(self, sequences: int, chances: list[float], spent: float) -> tuple[float, int]:
        """The most tokens for each unit of time, and how many of these falling chances to check for that."""
        best, count = sequences / (1 + spent) * _LEAST_GAIN, 0
        tokens, log_cost = float(sequences), 0.0
        for rows, chance in enumerate(chances[: max(MAX_ROWS - sequences, 0)], sequences + 1):
            tokens, log_cost = tokens + chance, log_cost + self._costs.increment(rows)
            if (rate := tokens / (math.exp(log_cost) + spent)) > best:
                best, count = rate, rows - sequences
        return best, count

    @staticmethod
    def _extend_by_ngrams(draft: Draft, least_first: float = 0.0) -> bool:
        """Whether it did, which closes the draft."""
        if not draft.is_open or draft.sequence.ngrams is None:
            return False
        before = len(draft.tokens)
        for token, chance in draft.sequence.ngrams.guesses(draft.tokens):
            if not draft.is_open or draft.chance * chance < _LEAST_CHANCE or chance < least_first:
                break
            draft.add(token, chance)
            least_first = 0.0
        if is_extended := len(draft.tokens) > before:
            draft.close()
        return is_extended

    def _extend_by_model(self, model: DraftModel, drafts: list[Draft]) -> float:
        """A token for each draft at a time, for as long as another is expected to pay. Returns the time spent."""
        spent, usual = 0.0, self._rates[_ANY]
        while True:
            unsure = [d for d in drafts if d.is_open and not self._extend_by_ngrams(d, usual) and model.can_extend(d)]
            known = [chance for draft in drafts for chance in draft.chances]
            hoped = sorted((*known, *(draft.chance * usual for draft in unsure)), reverse=True)
            cost = self._model_cost * (1 + sum(self._catching_up(model, draft) for draft in unsure))
            now = self._best(len(drafts), sorted(known, reverse=True), spent)[0]
            if not unsure or self._best(len(drafts), hoped, spent + cost)[0] <= now:
                break
            is_timed, start = all(model.unread(draft) <= 2 for draft in unsure), time.perf_counter()
            for draft, (token, confidence) in zip(unsure, model.guess(unsure), strict=True):
                draft.levels.append(min(int(confidence * _CONFIDENCE_LEVELS), _CONFIDENCE_LEVELS - 1))
                draft.add(token, self._rates[draft.levels[-1]])
            if is_timed and self._costs.plain_seconds:
                measured = (time.perf_counter() - start) / self._costs.plain_seconds
                self._model_cost += 0.2 * (min(measured, 2 * self._model_cost) - self._model_cost)
            spent += self._model_cost
        if not spent and unsure and len(drafts) == 1:  # What was measured grows stale, so that it is tried again.
            self._rates.fade(_ANY, _IDLE_FADING)
            self._model_cost *= _IDLE_FADING**0.25
        return spent

    @staticmethod
    def _catching_up(model: DraftModel, draft: Draft) -> float:
        """The draft model's steps to read what it has not, spread over the tokens that are likely still to come."""
        request = draft.sequence.request
        coming = min(request.max_new_tokens - len(request.tokens), len(request.tokens) + _USUAL_ANSWER)
        return (model.unread(draft) - 1) / _PREFILL_ROWS_PER_STEP / coming

    def record_step(self, sequences: int, rows: int, seconds: float) -> None:
        self._costs.observe(sequences, rows, seconds)

    def learn(self, draft: Draft, chosen: list[int]) -> None:
        """`chosen` are the tokens that the step gave the sequence."""
        for level, guess, token in zip(draft.levels, draft.guessed, chosen, strict=False):
            self._rates.record(level, guess == token)
            self._rates.record(_ANY, guess == token)
        if self.model is not None:
            self.model.settle(draft, chosen)
