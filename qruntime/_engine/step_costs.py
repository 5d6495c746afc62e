"""What a decoding step costs for each number of rows, as measured while the engine runs."""

import itertools
import math

_USUAL_ROW_COST = 0.12  # Of a step with one row.
_LEARNING_RATE, _LARGEST_ERROR, _FORGETTING = 0.2, 0.2, 0.002


class StepCosts:
    """It learns from the ratio of each step's time to that of the step before.

    So a longer context, or another program on the machine, which slow all steps alike, do not mislead it.
    """

    def __init__(self, most_rows: int) -> None:
        usual = [math.log1p(_USUAL_ROW_COST * max(rows - 1, 0)) for rows in range(most_rows + 1)]
        self._usual = [0.0, *(b - a for a, b in itertools.pairwise(usual))]
        self._increments = list(self._usual)
        """What each further row adds to the logarithm of a step's time."""
        self._last = 0, 0, 0.0
        self.plain_seconds = 0.0
        """The last step's time, had it checked no drafts."""

    def increment(self, rows: int) -> float:
        return self._increments[rows]

    def observe(self, sequences: int, rows: int, seconds: float) -> None:
        (last_sequences, last_rows, last_seconds), self._last = self._last, (sequences, rows, seconds)
        increments = self._increments
        if sequences == last_sequences and rows != last_rows and seconds > 0 and last_seconds > 0:
            between = range(min(rows, last_rows) + 1, max(rows, last_rows) + 1)
            measured = math.log(seconds / last_seconds) * (1 if rows > last_rows else -1)
            error = measured - sum(increments[between.start : between.stop])
            change = _LEARNING_RATE * max(-_LARGEST_ERROR, min(error, _LARGEST_ERROR)) / len(between)
            for row in between:
                increments[row] = max(increments[row] + change, 0.0)
        if rows + 1 < len(increments):  # A row that once seemed dear is tried again in the end.
            increments[rows + 1] += _FORGETTING * (self._usual[rows + 1] - increments[rows + 1])
        self.plain_seconds = seconds / math.exp(sum(increments[sequences + 1 : rows + 1]))
