"""The prompt of `chat` in a terminal. Its history lasts for the session, and is never written to a file."""

import sys
from collections.abc import Iterator
from typing import Any

from prompt_toolkit import PromptSession
from prompt_toolkit.key_binding import KeyBindings
from prompt_toolkit.output import create_output

from qruntime._cli.terminal import notice

_QUOTES = '"""'
# Without a colour, the space would be drawn as a move of the cursor, and a script that waits for "> " would hang.
_PROMPT: Any = [("bold fg:ansidefault", "> ")]


def _key_bindings() -> KeyBindings:
    keys = KeyBindings()

    @keys.add("enter")
    def send(event: Any) -> None:
        text = event.current_buffer.text.strip()
        if text.startswith(_QUOTES) and not text[len(_QUOTES) :].endswith(_QUOTES):
            event.current_buffer.insert_text("\n")
        else:
            event.current_buffer.validate_and_handle()

    @keys.add("escape", "enter")
    def break_line(event: Any) -> None:
        event.current_buffer.insert_text("\n")

    return keys


def typed_messages() -> Iterator[str]:
    """Yields messages until Ctrl-D. A paste of many lines is one message."""
    output: Any = create_output(sys.stderr)
    output.enable_cpr = False  # Only menus need the cursor's position, and some terminals never tell it.
    session: PromptSession[str] = PromptSession(
        _PROMPT, multiline=True, prompt_continuation=". ", key_bindings=_key_bindings(), output=output
    )
    while True:
        print(file=sys.stderr)
        try:
            text = session.prompt().strip()
        except KeyboardInterrupt:
            notice("Ctrl-D or /bye ends the chat.")
            continue
        except EOFError:
            return
        is_quoted = len(text) >= 2 * len(_QUOTES) and text.startswith(_QUOTES) and text.endswith(_QUOTES)
        yield text[len(_QUOTES) : -len(_QUOTES)] if is_quoted else text
