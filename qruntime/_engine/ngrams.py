"""Drafts from the text itself: what followed the longest earlier match of its end."""

from collections.abc import Iterator, Sequence

# How often such a guess is right, by the length of the match. Each request starts from these, and learns its own.
_USUAL_RATES = (0.0, 0.15, 0.3, 0.45, 0.55, 0.65, 0.7, 0.75, 0.8, 0.8, 0.85, 0.85, 0.9)
_LONGEST = len(_USUAL_RATES) - 1


class HitRates:
    """How often guesses of each kind were right, lately."""

    _PRIOR_WEIGHT, _MEMORY = 4.0, 0.97

    def __init__(self, priors: Sequence[float]) -> None:
        self._priors, self._hits, self._tries = priors, [0.0] * len(priors), [0.0] * len(priors)

    def __getitem__(self, kind: int) -> float:
        return (self._hits[kind] + self._PRIOR_WEIGHT * self._priors[kind]) / (self._tries[kind] + self._PRIOR_WEIGHT)

    def record(self, kind: int, is_hit: bool) -> None:
        self.fade(kind, self._MEMORY)
        self._hits[kind] += is_hit
        self._tries[kind] += 1

    def fade(self, kind: int, factor: float) -> None:
        """Toward the prior."""
        self._hits[kind] *= factor
        self._tries[kind] *= factor


def _longest_match(key: str) -> tuple[int, int]:
    """Its length, and the position after its latest occurrence."""
    length, end = 0, len(key) - 1
    while length < _LONGEST and (start := key.rfind(key[-length - 1 :], 0, end)) >= 0:
        length += 1
        end = start + length
    return length, end


class NgramLookup:
    """For one sequence, whose tokens are the characters of a key. It learns from every token, drafted or not."""

    def __init__(self, key: str) -> None:
        self._rates, self._key, self._match = HitRates(_USUAL_RATES), key, _longest_match(key)

    def advance(self, key: str) -> None:
        """The key has grown by one token."""
        length, end = self._match
        is_hit = length > 0 and key[end] == key[-1]
        if length:
            self._rates.record(length, is_hit)
        self._key, self._match = key, (_LONGEST, end + 1) if is_hit and length == _LONGEST else _longest_match(key)

    def guesses(self, drafted: Sequence[int]) -> Iterator[tuple[int, float]]:
        """The tokens after those that are drafted already, each with its chance if all before it were right."""
        key = self._key + "".join(map(chr, drafted))
        length, end = _longest_match(key) if drafted else self._match
        period, count = len(key) - end, 0
        while length:
            yield ord(key[end + count % period]), self._rates[min(length + count, _LONGEST)]
            count += 1
