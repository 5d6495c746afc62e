"""`qruntime serve` beside llama-server, one after the other, through the `openai` client.

    python -m benchmarks.serving users LLAMA_SERVER TEXT_FILE
    python -m benchmarks.serving drafts LLAMA_SERVER PROMPTS_FILE

`users` has eight users of SmolLM2-135M hold three turns each, about pieces of the text, after one long system prompt.
`drafts` has one user of SmolLM2-1.7B, with SmolLM2-135M as the draft model. Its JSON file has a list of prompts for
each kind of task. It needs the bench extra.
"""

import argparse
import functools
import json
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import openai

from benchmarks import zoo
from benchmarks.servers import SERVE, running

USERS = 8
QUESTIONS = ("Write a long essay about this.", "Now retell it as a long story.", "Now write a long letter about it.")


class Answer(NamedTuple):
    text: str
    tokens: int
    wait: float
    """Seconds until the first piece."""
    seconds: float
    """From there to the last."""


def ask(client: openai.OpenAI, model: str, messages: list[dict[str, str]], tokens: int) -> Answer:
    options = {"max_tokens": tokens, "temperature": 0, "stream": True, "stream_options": {"include_usage": True}}
    start, times, text = time.perf_counter(), [], ""
    for chunk in client.chat.completions.create(model=model, messages=messages, **options):
        if chunk.choices and chunk.choices[0].delta.content:
            times.append(time.perf_counter())
            text += chunk.choices[0].delta.content
    return Answer(text, chunk.usage.completion_tokens, times[0] - start, times[-1] - times[0])


def converse(client: openai.OpenAI, model: str, text: str, user: int) -> list[Answer]:
    messages, answers = [{"role": "system", "content": text[:2000]}], []
    for turn, question in enumerate(QUESTIONS):
        own = text[2000 + 500 * user :][: 200 + 40 * user] * (turn == 0)
        messages.append({"role": "user", "content": f"{own}\n{question}"})
        answers.append(ask(client, model, messages, 64))
        messages.append({"role": "assistant", "content": answers[-1].text})
    return answers


def users(llama_server: str, text: str) -> None:
    peer = [llama_server, "--model", zoo.q4_0("smol"), "--parallel", USERS, "--ctx-size", 1536 * USERS]
    commands = {f"llama-server, flash {flash}": [*peer, "--flash-attn", flash] for flash in ("on", "off")}
    for label, command in (commands | {"qruntime": [*SERVE, zoo.folder("smol"), "--scheme", "w4a8"]}).items():
        with running(*command) as (client, model), ThreadPoolExecutor(USERS) as pool:
            start = time.perf_counter()
            conversations = pool.map(functools.partial(converse, client, model, text), range(USERS))
            answers = [answer for turns in conversations for answer in turns]
            rate = sum(answer.tokens for answer in answers) / (time.perf_counter() - start)
        wait = statistics.median(answer.wait for answer in answers)
        print(f"{label:24} {rate:7.1f} tokens a second, first token after {wait:.2f} s", flush=True)


def drafts(llama_server: str, text: str) -> None:
    peer = [llama_server, "--model", zoo.q4_0("smol-1.7b"), "--parallel", 1, "--ctx-size", 1024]
    drafted = ["--spec-type", "draft-simple", "--model-draft", zoo.q4_0("smol"), "--spec-draft-n-max"]
    ours = [*SERVE, zoo.folder("smol-1.7b"), "--method", "round"]
    commands = {
        "llama-server": peer,
        "llama-server, n-grams": [*peer, "--spec-type", "ngram-simple"],
        "llama-server, 3 drafted": [*peer, *drafted, 3],
        "llama-server, 7 drafted": [*peer, *drafted, 7, "--spec-draft-p-min", 0.5],
        "qruntime, no drafts": [*ours, "--draft", "none"],
        "qruntime": ours,
        "qruntime, draft model": [*ours, "--draft", zoo.folder("smol")],
    }
    for label, command in commands.items():
        with running(*command) as (client, model):
            for kind, prompts in json.loads(text).items():
                answers = [ask(client, model, [{"role": "user", "content": prompt}], 96) for prompt in prompts]
                rate = sum(answer.tokens - 1 for answer in answers) / sum(answer.seconds for answer in answers)
                print(f"{label:28} {kind:8} {rate:6.1f} tokens a second", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("case", choices=("users", "drafts"))
    parser.add_argument("llama_server", help="the program")
    parser.add_argument("file", type=Path)
    arguments = parser.parse_args()
    {"users": users, "drafts": drafts}[arguments.case](arguments.llama_server, arguments.file.read_text("utf-8"))
