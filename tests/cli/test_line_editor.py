"""The prompt of `chat`, with the bytes that a terminal would send and get."""

import io

from prompt_toolkit.application import create_app_session
from prompt_toolkit.data_structures import Size
from prompt_toolkit.input import create_pipe_input
from prompt_toolkit.output.vt100 import Vt100_Output

from qruntime._cli import line_editor

LEFT, ALT_ENTER, CTRL_C, CTRL_D = "\x1b[D", "\x1b\r", "\x03", "\x04"


def typed(monkeypatch, keys):
    """The messages, and what was drawn."""
    screen = io.StringIO()
    monkeypatch.setattr(line_editor, "create_output", lambda _: Vt100_Output(screen, lambda: Size(24, 80), "xterm"))
    with create_pipe_input() as keyboard, create_app_session(keyboard):
        keyboard.send_text(keys + CTRL_D)
        return list(line_editor.typed_messages()), screen.getvalue()


def test_the_empty_prompt_is_drawn_with_its_space(monkeypatch):
    messages, screen = typed(monkeypatch, "")
    assert not messages and screen.index(">") == screen.index("> ")


def test_edits_pastes_and_several_lines(monkeypatch):
    keys = f'ac{LEFT}b\rlost{CTRL_C}a{ALT_ENTER}b\r"""c\rd"""\r\x1b[200~e\r\nf\x1b[201~\r'
    assert typed(monkeypatch, keys)[0] == ["abc", "a\nb", "c\nd", "e\nf"]
