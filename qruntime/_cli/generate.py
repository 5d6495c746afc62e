"""Quantize a language model, or open a quantized one, and stream its answer to a prompt."""

import argparse
import contextlib
import sys
from typing import Any

import torch

from qruntime._cli.speaking import Opened, add_speaking_arguments, read_input, write
from qruntime._generation import Speaker
from qruntime._model.report import format_bytes, parameter_bytes
from qruntime._ops.kernel_log import KernelLog

_DEFAULT_PROMPT = "What is the capital of France?"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--prompt", help=f"(default: what is piped in, or else {_DEFAULT_PROMPT!r})")
    parser.add_argument("--raw", action="store_true", help="continue the prompt as it is, with no chat template")
    parser.add_argument("--compile", action="store_true", help="where there is no native path, compile the step")
    add_speaking_arguments(parser, max_new_tokens=128)


def _prompt(arguments: argparse.Namespace, speaker: Speaker) -> torch.Tensor:
    text = arguments.prompt
    if text is None and sys.stdin and not sys.stdin.isatty():
        with contextlib.suppress(OSError):  # Some launchers leave it unreadable.
            text = read_input(speaker.most_characters).removesuffix("\n") or None
    if text == "":
        raise ValueError("the prompt is empty")
    text = text or _DEFAULT_PROMPT
    if arguments.raw or not speaker.tokenizer.chat_template:
        if arguments.system is not None:
            raise ValueError("--system needs a chat template, so it cannot go with --raw or a model that has none")
        return speaker.encode(text)
    opening = [] if arguments.system is None else [{"role": "system", "content": arguments.system}]
    return speaker.encode([*opening, {"role": "user", "content": text}])


def run(arguments: argparse.Namespace) -> dict[str, Any]:
    opened = Opened(arguments)
    speaker, model = opened.speaker, opened.speaker.model
    prompt = _prompt(arguments, speaker)
    speaker.room_after(prompt)
    report = opened.load(arguments.compile)
    with KernelLog() as log, torch.no_grad():
        model(prompt[:, :2].to(model.device))
    if report.path == "graph":
        print("compiling...", file=sys.stderr)
    speaker.warm_up(prompt if report.path == "graph" else prompt[:, :1])
    text, answer = speaker.answer(prompt, None if arguments.json else write)
    return opened.describe(report) | {
        "text": text,
        "bytes_before": sum(parameter.numel() * parameter.dtype.itemsize for parameter in model.parameters()),
        "bytes_after": parameter_bytes(model),
        "kernels": log.as_records(),
        "prompt_tokens": prompt.shape[1],
        "new_tokens": len(answer.tokens),
        "prompt_tokens_per_second": answer.prompt_tokens_per_second,
        "tokens_per_second": answer.tokens_per_second,
    }


def show(result: dict[str, Any]) -> str:
    before, after = format_bytes(result["bytes_before"]), format_bytes(result["bytes_after"])
    decoding = f", decoding {result['tokens_per_second']:.1f}" if result["tokens_per_second"] else ""
    kernels = [
        f"{k['calls']} x {k['op']} on {k['backend']}: {k['kernel']} "
        f"({k['weights']} weights, {k['inputs'] or 'float'} inputs)"
        for k in result["kernels"]
    ]
    return "\n".join(
        [
            "",
            f"size      {before} -> {after}",
            f"path      {result['path']}" + (f": {result['reason']}" if result["reason"] else ""),
            "kernels   " + "\n          ".join(kernels or ["none"]),
            f"tokens/s  prompt {result['prompt_tokens_per_second']:.0f}{decoding}",
        ]
    )
