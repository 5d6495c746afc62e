"""Talk with a language model. What is piped in gives a turn for each line."""

import argparse
import sys
from collections.abc import Iterator
from typing import Any

from qruntime._cli.generation_flags import add_generation_arguments
from qruntime._cli.loading import ModelLoader
from qruntime._cli.terminal import AnswerPrinter, notice, read_input
from qruntime._generation import Conversation
from qruntime._text.response_formats import REASONING

_HELP = '''/clear   forget the conversation
/bye     end the chat, as Ctrl-D does
Ctrl-C stops an answer. For several lines, paste them, press Alt-Enter, or put them between """ and """.'''


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_generation_arguments(parser, max_new_tokens=1024)


def _piped_lines(limit: int) -> Iterator[str]:
    """Of a line that is past the limit, only the start is kept, which is enough to refuse it."""
    while line := read_input(limit, by_line=True):
        rest = line
        while len(rest) > limit and not rest.endswith("\n"):
            rest = read_input(limit, by_line=True)
        yield line


def _turn(conversation: Conversation, text: str, is_shown: bool, is_typed: bool) -> dict[str, Any]:
    answer, dropped = conversation.ask(text)
    if dropped:
        notice(f"The context is full, so the oldest {'turn is' if dropped == 1 else f'{dropped} turns are'} dropped.")
    answer.on_piece, request = AnswerPrinter() if is_shown else None, answer.request
    try:
        conversation.generator.complete(answer)
    except KeyboardInterrupt:
        if not is_typed:
            raise
    print(end="\n" * is_shown, flush=True)
    if request.finish_reason == "length" and is_typed:
        is_full = len(request.tokens) < conversation.generator.max_new_tokens
        advice = "the context is full" if is_full else "see --max-new-tokens"
        notice(f"The answer was cut off after {len(request.tokens)} tokens; {advice}.")
    if request.tokens:
        conversation.record(text, answer, dropped)
    return {
        "prompt": text,
        "text": answer.text(),
        "reasoning": answer.text(REASONING),
        "prompt_tokens": len(request.prompt),
        "cached_tokens": request.cached_tokens,
        "new_tokens": len(request.tokens),
        "tokens_per_second": request.tokens_per_second,
    }


def run(arguments: argparse.Namespace) -> dict[str, Any]:
    loader = ModelLoader(arguments)
    conversation = Conversation(generator := loader.text_generator(), arguments.system)
    loader.start_engine(generator)
    if is_typed := sys.stdin.isatty():
        from qruntime._cli.line_editor import typed_messages

        notice("Type a message, or /help.")
    turns, is_complete = [], True
    for line in typed_messages() if is_typed else _piped_lines(generator.most_characters):
        try:
            generator.check_characters(len(line))
            if (text := line.strip()) in ("/bye", "/exit", "/quit"):
                break
            if text == "/clear":
                conversation.messages = []
                notice("The conversation is cleared.")
            elif text in ("/help", "/?"):
                notice(_HELP)
            elif text:
                turns.append(_turn(conversation, text, not arguments.json, is_typed))
        except ValueError as error:  # The message is too long, or the template refuses it.
            notice(f"qruntime: error: {error}. That message is left out.")
            is_complete = is_typed
        except KeyboardInterrupt:
            if not is_typed:
                raise
    return loader.describe() | {"turns": turns, "ok": is_complete}


def show(result: dict[str, Any]) -> str:
    return ""
