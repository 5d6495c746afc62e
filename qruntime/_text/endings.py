"""The tokens and strings that end an answer."""

from collections.abc import Iterable
from typing import Any


def _as_list(value: Any) -> list[Any]:
    return [] if value is None else [value] if isinstance(value, int | str) else list(value)


def end_tokens(model: Any, tokenizer: Any) -> frozenset[int]:
    """A fine-tuned model's generation config often names only the base model's, so the tokenizer's counts too."""
    named = _as_list(model.generation_config.eos_token_id)
    named = named or _as_list(getattr(model.config.get_text_config(), "eos_token_id", None))
    return frozenset(index for index in (*named, *_as_list(tokenizer.eos_token_id)) if index >= 0)


def stop_strings(model: Any, given: Iterable[str] = ()) -> list[str]:
    """The user's, and those of the generation config."""
    return list(dict.fromkeys(filter(None, (*given, *_as_list(model.generation_config.stop_strings)))))


class _Search:
    """Knuth, Morris and Pratt's search for one string, in a text that comes in pieces."""

    def __init__(self, stop: str) -> None:
        self.stop, self.matched = stop, 0
        self._borders = [0]
        """For each start of the string, the longest shorter start that also ends it."""
        for letter in stop[1:]:
            self._borders.append(self._step(self._borders[-1], letter))

    def _step(self, matched: int, letter: str) -> int:
        while matched and self.stop[matched] != letter:
            matched = self._borders[matched - 1]
        return matched + (self.stop[matched] == letter)

    def find(self, piece: str) -> int | None:
        """Where the string starts, if it ends in this piece. That is negative if it began in an earlier one."""
        for end, letter in enumerate(piece, 1):
            self.matched = self._step(self.matched, letter)
            if self.matched == len(self.stop):
                return end - len(self.stop)
        return None


class StopFilter:
    """Passes text on up to the first stop string, and holds back only what may be the start of one."""

    def __init__(self, stops: Iterable[str]) -> None:
        self._searches = [_Search(stop) for stop in stops if stop]
        # The text that is held is `stop[:length]`. It is never copied, so a long stop string costs no more per token.
        self._held = 0, ""
        self.found: str | None = None

    def feed(self, piece: str) -> str:
        if self.found is not None:
            return ""
        length, stop = self._held
        if found := [(at, each.stop) for each in self._searches if (at := each.find(piece)) is not None]:
            (end, self.found), self._held = min(found), (0, "")
        else:
            longest = max(self._searches, key=lambda each: each.matched, default=None)
            self._held = (longest.matched, longest.stop) if longest else (0, "")
            end = len(piece) - self._held[0]
        return stop[: length + min(end, 0)] + piece[: max(end, 0)]

    def flush(self) -> str:
        """At the end of the text, what was held turns out to be no stop string."""
        (length, stop), self._held = self._held, (0, "")
        return stop[:length]
