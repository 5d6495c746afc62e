"""Tokens, one at a time, as whole characters.

A tokenizer's own `decode` does not serve. It strips the first token's space, voids a run of bytes whose end is cut off,
and takes the accents of an added token for bytes.
"""

import codecs
import re
from collections.abc import Mapping
from typing import Any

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

    def special_tokens(self) -> dict[int, str]:
        return {index: text for index, text in self._added.items() if index in self._special}

    def bytes_of(self, index: int) -> bytes:
        """Of a token by itself. A special one is spelled out."""
        token = self.token(index)
        return self._added.get(index, "").encode() if token is None else self.spell(index, token, "a")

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
    """For one answer. A character whose last bytes never come is left out."""

    def __init__(self, vocabulary: Vocabulary, markers: Mapping[int, str] | None = None) -> None:
        """`markers` are special tokens that are spelled out all the same, for a parser."""
        self._vocabulary, self._markers = vocabulary, markers or {}
        self._characters = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._previous = "a"  # Any word, so that the first token keeps its space.

    def feed(self, index: int) -> str:
        """The text that this token completes, which may be none."""
        if index in self._markers:
            return self._characters.decode(self._markers[index].encode())
        if (token := self._vocabulary.token(index)) is None:
            return ""
        data, self._previous = self._vocabulary.spell(index, token, self._previous), token
        return self._characters.decode(data)
