"""Talk with a language model, a line for each turn, until the input ends."""

import argparse
import sys
from typing import Any

from qruntime._cli.speaking import Opened, add_speaking_arguments, read_input, write
from qruntime._generation import Conversation


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_speaking_arguments(parser, max_new_tokens=1024)


def run(arguments: argparse.Namespace) -> dict[str, Any]:
    opened = Opened(arguments)
    conversation = Conversation(opened.speaker, arguments.system)
    report = opened.load()
    turns: list[dict[str, Any]] = []
    while True:
        if sys.stdin.isatty():
            print("\n> ", end="", file=sys.stderr, flush=True)
        line = read_input(opened.speaker.most_characters, by_line=True)
        if not line:
            return opened.describe(report) | {"turns": turns}
        if line.strip():
            turns.append(conversation.reply(line.strip(), None if arguments.json else write))


def show(result: dict[str, Any]) -> str:
    return ""
