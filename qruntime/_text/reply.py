"""An answer's tokens, one at a time, as its content, its reasoning and its tool calls."""

import json
from collections.abc import Collection, Iterable, Mapping
from typing import Any, NamedTuple

from qruntime._text.detokenizer import Detokenizer, Vocabulary
from qruntime._text.endings import StopFilter
from qruntime._text.response_formats import CONTENT, REASONING, ROLES, TOOL_CALLS


class Piece(NamedTuple):
    kind: str
    """`CONTENT`, `REASONING` or `TOOL_CALLS`."""
    text: str
    """Of a tool call, its arguments as JSON."""
    name: str = ""
    """Of the tool."""


def tool_calls(value: Any) -> list[Piece]:
    """From one call or a list of them, as templates and models spell them. Raises ValueError for anything else."""
    calls = []
    for call in value if isinstance(value, list) and value else [value]:
        call = call.get("function", call) if isinstance(call, dict) else None
        if not isinstance(call, dict):
            raise ValueError("this is no tool call")
        arguments = call.get("arguments", call.get("parameters", {}))
        arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
        if not (isinstance(arguments, dict) and isinstance(call.get("name"), str)):
            raise ValueError("this is no tool call")
        text = json.dumps(arguments, ensure_ascii=False, allow_nan=False)
        # Half of a surrogate pair has no UTF-8, so it stays the escape that the model wrote.
        calls.append(
            Piece(TOOL_CALLS, *(each.encode(errors="backslashreplace").decode() for each in (text, call["name"])))
        )
    return calls


class Reply:
    """For one answer. With no `parser`, all of it is content. Stop strings are looked for only in the content."""

    def __init__(
        self,
        vocabulary: Vocabulary,
        ends: Collection[int] = (),
        stops: Iterable[str] = (),
        parser: Any = None,
        markers: Mapping[int, str] | None = None,
    ) -> None:
        self._detokenizer, self._ends, self._stops = Detokenizer(vocabulary, markers), ends, StopFilter(stops)
        self._parser, self._markers = parser, tuple((markers or {}).values())
        self._unparsed = ""
        """What the parser has taken and not yet given back. If it is no valid tool call, it becomes content."""
        self._space = ""
        """At the end of the reasoning so far. It is dropped if no more follows."""
        self._last_kind = CONTENT
        self.has_ended = False
        """Whether an end token or a stop string has come. Later tokens give nothing."""

    def feed(self, token: int) -> list[Piece]:
        if self.has_ended or token in self._ends:
            self.has_ended = True
            return []
        text = self._detokenizer.feed(token)
        if self._parser is None or not text:
            return self._content(text)
        self._unparsed += text
        return self._parse(lambda: self._parser.feed(text))

    def finish(self) -> list[Piece]:
        """What was still held back. A tool call that the token limit has cut off is given as the text that it is."""
        pieces = []
        if self._parser is not None and self._stops.found is None:
            pieces = self._parse(lambda: self._parser.finalize()[1], is_cut=not self.has_ended)
        rest = self._stops.flush()
        return [*pieces, Piece(CONTENT, rest)] if rest else pieces

    def _parse(self, step: Any, is_cut: bool = False) -> list[Piece]:
        pieces: list[Piece] = []
        try:
            for event in step():
                kind = ROLES.get(event["field"])
                if kind == TOOL_CALLS and event["type"] == "region_close":
                    pieces += tool_calls(None if is_cut else event["value"])
                    self._unparsed, self._last_kind = "", kind
                elif kind != TOOL_CALLS and event["type"] == "region_chunk":
                    text = event["text"]
                    self._unparsed = self._unparsed.partition(text)[2]
                    if not (is_cut and text.startswith(self._markers)):  # That is the start of a header.
                        pieces += self._content(text) if kind == CONTENT else self._reasoning(text) if kind else []
                elif kind == REASONING:
                    self._last_kind = "" if event["type"] == "region_open" else kind
                    self._unparsed = "" if event["type"] == "region_close" else self._unparsed
        except (KeyError, RecursionError, ValueError):
            self._parser = None
            pieces += self._content(self._unparsed)
        return pieces

    def _unmarked(self, text: str) -> str:
        for marker in self._markers:
            text = text.replace(marker, "")
        return text

    def _content(self, text: str) -> list[Piece]:
        """The space after reasoning or a tool call only sets them apart."""
        text = self._unmarked(text)
        if not (text := text if self._last_kind == CONTENT else text.lstrip()):
            return []
        self._last_kind, text = CONTENT, self._stops.feed(text)
        self.has_ended |= self._stops.found is not None
        return [Piece(CONTENT, text)] if text else []

    def _reasoning(self, text: str) -> list[Piece]:
        text = self._unmarked(text)
        text = self._space + text if self._last_kind == REASONING else text.lstrip()
        shown = text.rstrip()
        self._space = text[len(shown) :]
        self._last_kind = REASONING if shown else self._last_kind
        return [Piece(REASONING, shown)] if shown else []
