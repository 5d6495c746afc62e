"""What `generate` and `chat` read and print. Only an answer's content goes to standard output."""

import contextlib
import io
import sys
from collections.abc import Iterator

from qruntime._errors import printable
from qruntime._text.reply import Piece
from qruntime._text.response_formats import CONTENT, REASONING

_DIM, _PLAIN, _ERASE_LINE = "\x1b[2m", "\x1b[0m", "\r\x1b[K"


def _aside(text: str) -> None:
    text = printable(text)
    print(f"{_DIM}{text}{_PLAIN}" if sys.stderr.isatty() else text, end="", file=sys.stderr, flush=True)


def notice(text: str) -> None:
    _aside(f"{text}\n")


@contextlib.contextmanager
def status(text: str) -> Iterator[None]:
    """On a terminal, a line that shows until the work is done, or until a progress bar takes its place."""
    if is_shown := sys.stderr.isatty():
        _aside(f"{text}...")
        print("\r", end="", file=sys.stderr, flush=True)
    try:
        yield
    finally:
        print(_ERASE_LINE * is_shown, end="", file=sys.stderr, flush=True)


class AnswerPrinter:
    def __init__(self) -> None:
        self._kind = CONTENT

    def __call__(self, piece: Piece) -> None:
        if piece.kind != self._kind:
            _aside("Thinking...\n" if piece.kind == REASONING else "\n...done thinking.\n\n")
        self._kind = piece.kind
        if piece.kind == REASONING:
            _aside(piece.text)
        else:
            print(printable(piece.text), end="", flush=True)


def read_input(limit: int, by_line: bool = False) -> str:
    """At most one character past the limit, from standard input. What is piped in is UTF-8."""
    if isinstance(sys.stdin, io.TextIOWrapper) and not sys.stdin.isatty() and sys.stdin.encoding != "utf-8-sig":
        sys.stdin.reconfigure(encoding="utf-8-sig", errors="strict", newline=None)
    try:
        return sys.stdin.readline(limit + 1) if by_line else sys.stdin.read(limit + 1)
    except UnicodeDecodeError as error:
        raise ValueError(f"standard input is not UTF-8 text ({error.reason})") from None
