"""Quantize a language model, or open a quantized one, and stream its answer to a prompt."""

import argparse
import contextlib
import sys
from typing import Any

import torch

from qruntime._cli.generation_flags import add_generation_arguments
from qruntime._cli.loading import ModelLoader
from qruntime._cli.terminal import AnswerPrinter, notice, read_input
from qruntime._generation import TextGenerator
from qruntime._model.report import format_bytes, parameter_bytes
from qruntime._ops.kernel_log import KernelLog
from qruntime._text.response_formats import REASONING

_DEFAULT_PROMPT = "What is the capital of France?"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--prompt", help=f"(default: what is piped in, or else {_DEFAULT_PROMPT!r})")
    parser.add_argument("--raw", action="store_true", help="continue the prompt as it is, with no chat template")
    parser.add_argument("--compile", action="store_true", help="where there is no native path, compile the step")
    add_generation_arguments(parser, max_new_tokens=128)


def _prompt(arguments: argparse.Namespace, generator: TextGenerator, is_chat: bool) -> list[int]:
    text = arguments.prompt
    if text is None and sys.stdin and not sys.stdin.isatty():
        with contextlib.suppress(OSError):  # Some launchers leave it unreadable.
            text = read_input(generator.most_characters)
            generator.check_characters(len(text))
            text = text.removesuffix("\n") or None
    if text == "":
        raise ValueError("the prompt is empty")
    text = text or _DEFAULT_PROMPT
    if not is_chat:
        if arguments.system is not None:
            raise ValueError("--system needs a chat template, so it cannot go with --raw or a model that has none")
        return generator.encode(text)
    opening = [] if arguments.system is None else [{"role": "system", "content": arguments.system}]
    return generator.encode([*opening, {"role": "user", "content": text}])


def _compile(generator: TextGenerator, prompt: list[int]) -> None:
    """Generate a few tokens of the same request first, so that compiling its step is not timed."""
    notice("compiling...")
    trial = generator.answer(prompt, "text", eos_token_id=None)
    trial.request.on_token = lambda _: len(trial.request.tokens) == 3
    generator.complete(trial)


def run(arguments: argparse.Namespace) -> dict[str, Any]:
    loader = ModelLoader(arguments)
    generator, model = loader.text_generator(), loader.stored.model
    is_chat = bool(generator.tokenizer.chat_template) and not arguments.raw
    generator.check_length(prompt := _prompt(arguments, generator, is_chat))
    loader.start_engine(generator)
    with KernelLog() as log, torch.no_grad():
        model(torch.tensor([prompt[:2]], device=model.device))
    if "generate" in vars(model):
        _compile(generator, prompt)
    answer = generator.answer(prompt, "chat" if is_chat else "text")
    answer.on_piece = None if arguments.json else AnswerPrinter()
    generator.complete(answer)
    print(end="" if arguments.json else "\n")
    return loader.describe() | {
        "text": answer.text(),
        "reasoning": answer.text(REASONING),
        "bytes_before": sum(parameter.numel() * parameter.dtype.itemsize for parameter in model.parameters()),
        "bytes_after": parameter_bytes(model),
        "kernels": log.as_records(),
        "prompt_tokens": len(prompt),
        "new_tokens": len(answer.request.tokens),
        "drafted_tokens": answer.request.drafted_tokens,
        "accepted_tokens": answer.request.accepted_tokens,
        "prompt_tokens_per_second": answer.request.prompt_tokens_per_second,
        "tokens_per_second": answer.request.tokens_per_second,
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
            *["drafts    {accepted_tokens} of {drafted_tokens} accepted".format(**result)]
            * bool(result["drafted_tokens"]),
        ]
    )
