"""Tokens, one at a time, as whole characters up to a stop string.

A tokenizer's own `decode` does not serve. It strips the first token's space, voids a run of bytes whose end is cut off,
and takes the accents of an added token for bytes.
"""

import codecs
import re
from collections.abc import Collection, Iterable
from typing import Any

from qruntime._text.endings import StopFilter

_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")
# A byte-level vocabulary spells a printable Latin-1 byte as itself, and the others, in order, from U+0100 on.
_PRINTABLE = (*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100))
_BYTES = {chr(byte): byte for byte in _PRINTABLE}
_BYTES |= {chr(0x100 + at): byte for at, byte in enumerate(sorted({*range(256)} - {*_PRINTABLE}))}


class Vocabulary:
    """The bytes that each token adds to a text. Make one for a tokenizer, and share it between answers and threads."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._decoder = getattr(getattr(tokenizer, "backend_tokenizer", None), "decoder", None)
        added = getattr(tokenizer, "added_tokens_decoder", {})
        self._added = {index: token.content for index, token in added.items()}
        special = {*tokenizer.all_special_ids, *(index for index, token in added.items() if token.special)}
        self._is_byte_level = self._join(["a", "Ġ", "Ã", "©"]) == "a é"
        self._has_byte_tokens = self._join(["a", "<0xC3>", "<0xA9>"]) == "aé"
        # Some vocabularies mark their byte tokens as special.
        self._special = {index for index in special if self._byte_of(self._added.get(index, "")) is None}

    def _join(self, tokens: list[str]) -> str:
        if self._decoder is not None:
            return str(self._decoder.decode(tokens))
        try:
            return str(self._tokenizer.convert_tokens_to_string(tokens))
        except KeyError:  # A tokenizer in Python may take only its own tokens.
            return ""

    def _byte_of(self, token: str) -> bytes | None:
        found = _BYTE_TOKEN.fullmatch(token) if self._has_byte_tokens else None
        return bytes.fromhex(found[1]) if found else None

    def token(self, index: int) -> str | None:
        """None for one that prints nothing: a special token, or a row that only pads the embedding."""
        if index in self._special:
            return None
        try:
            token: str | None = self._tokenizer.convert_ids_to_tokens(index)
        except (IndexError, KeyError):
            return None
        return token

    def spell(self, index: int, token: str, previous: str) -> bytes:
        """Whether a token begins with a space may depend on the one before it."""
        if (byte := self._byte_of(token)) is not None:
            return byte
        if not self._is_byte_level:
            before = ["a"] if self._byte_of(previous) is not None else ["a", previous]
            return self._join([*before, token])[len(self._join(before)) :].encode()
        if index in self._added:
            return token.encode()
        if not self._join([token]):  # A GGUF file's unused token.
            return b""
        return bytes(map(_BYTES.__getitem__, token)) if _BYTES.keys() >= set(token) else token.encode()


class Detokenizer:
    """For one answer. Each token takes time in proportion to its own text and to the number of stop strings."""

    def __init__(self, vocabulary: Vocabulary, ends: Collection[int] = (), stops: Iterable[str] = ()) -> None:
        self._vocabulary, self._ends, self._stops = vocabulary, ends, StopFilter(stops)
        self._characters = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._previous = "a"  # Any word, so that the first token keeps its space.
        self.has_ended = False
        """Whether an end token or a stop string has come. Later tokens give no text."""

    def feed(self, index: int) -> str:
        """The text that this token makes certain, which may be none."""
        if self.has_ended or index in self._ends:
            self.has_ended = True
            return ""
        if (token := self._vocabulary.token(index)) is None:
            return ""
        data, self._previous = self._vocabulary.spell(index, token, self._previous), token
        text = self._stops.feed(self._characters.decode(data))
        self.has_ended = self._stops.found is not None
        return text

    def finish(self) -> str:
        """The text that was still held back. A character whose last bytes never came is left out."""
        return self._stops.flush()
