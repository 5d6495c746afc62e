"""Quantize a language model, or open a quantized one, and stream its answer to a prompt."""

import argparse
import contextlib
import sys
from typing import Any

import torch

from qruntime._cli import common
from qruntime._cli.compiling import compiled_decoding
from qruntime._cli.conversion_flags import add_conversion_arguments, conversion_options, refuse_conversion_flags
from qruntime._cli.decoding import KernelLog, generate
from qruntime._model.hosts import context_length
from qruntime._model.recipe import Recipe
from qruntime._model.report import format_bytes, parameter_bytes
from qruntime._model.schemes import parse_scheme
from qruntime._models import open_language_model

_DEFAULT_SCHEME = "w4a8"
_AS_WRITTEN = {"skip_special_tokens": True, "clean_up_tokenization_spaces": False}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a folder or a Hugging Face id, float or already quantized")
    parser.add_argument("--scheme", help=f"a preset or a format for a float model (default: {_DEFAULT_SCHEME})")
    parser.add_argument("--prompt", default="What is the capital of France?")
    parser.add_argument("--max-new-tokens", type=common.positive_int, default=128, metavar="N", help="(default: 128)")
    parser.add_argument("--raw", action="store_true", help="continue the prompt as it is, with no chat template")
    parser.add_argument("--compile", action="store_true", help="decode with torch.compile and a static cache")
    common.add_device_arguments(parser)
    add_conversion_arguments(parser)


def _encode(tokenizer: Any, text: str, raw: bool) -> torch.Tensor:
    if not text:
        raise ValueError("the prompt is empty")
    if raw or not tokenizer.chat_template:
        ids: torch.Tensor = tokenizer(text, return_tensors="pt").input_ids
    else:
        chat = [{"role": "user", "content": text}]
        ids = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt").input_ids
    if ids.numel() == 0:
        raise ValueError("the prompt gave no tokens; does the model's folder hold its tokenizer?")
    return ids


def _room_for_answer(model: Any, prompt_length: int) -> int:
    context = context_length(model) or sys.maxsize
    if prompt_length >= context:
        raise ValueError(f"the prompt has {prompt_length} tokens, and the model's context holds {context}")
    return context - prompt_length


def _float_bytes(model: torch.nn.Module) -> int:
    return sum(parameter.numel() * parameter.dtype.itemsize for parameter in model.parameters())


def run(arguments: argparse.Namespace) -> dict[str, Any]:
    device, dtype = common.device_and_dtype(arguments)
    scheme = parse_scheme(arguments.scheme or _DEFAULT_SCHEME)
    common.require_transformers()
    stored = open_language_model(arguments.model, dtype, device)
    model, was_float = stored.model, not stored.is_quantized
    if not was_float:
        refuse_conversion_flags(arguments)
    tokenizer = stored.tokenizer()
    prompt = _encode(tokenizer, arguments.prompt, arguments.raw).to(device)
    limit = min(arguments.max_new_tokens, _room_for_answer(model, prompt.shape[1]))
    if was_float:
        stored.load_converting(Recipe(scheme, **conversion_options(arguments, stored)))
    else:
        stored.load()

    with KernelLog() as log, torch.no_grad():
        model(prompt[:, :2])
    from transformers import TextStreamer

    streamer = None if arguments.json else TextStreamer(tokenizer, skip_prompt=True, **_AS_WRITTEN)
    settings = {"pad_token_id": tokenizer.pad_token_id or tokenizer.eos_token_id}
    with contextlib.ExitStack() as stack:
        if arguments.compile:
            settings |= stack.enter_context(compiled_decoding(model))
            print("compiling...", file=sys.stderr)
            # Ends early, yet makes a cache of the length that the real run will have.
            generate(model, prompt, limit, stopping_criteria=_after(prompt.shape[1] + 3), **settings)
        answer = generate(model, prompt, limit, streamer, **settings)
    return {
        "model": arguments.model,
        "scheme": str(scheme) if was_float else None,
        "text": tokenizer.decode(answer.tokens, **_AS_WRITTEN),
        "bytes_before": _float_bytes(model),
        "bytes_after": parameter_bytes(model),
        "kernels": log.as_records(),
        "prompt_tokens": prompt.shape[1],
        "new_tokens": len(answer.tokens),
        "prompt_tokens_per_second": answer.prompt_tokens_per_second,
        "tokens_per_second": answer.tokens_per_second,
    }


def _after(length: int) -> list[Any]:
    return [lambda ids, scores, **_: torch.full(ids.shape[:1], ids.shape[1] >= length, device=ids.device)]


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
            "kernels   " + "\n          ".join(kernels or ["none"]),
            f"tokens/s  prompt {result['prompt_tokens_per_second']:.0f}{decoding}",
        ]
    )
