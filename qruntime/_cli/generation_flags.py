"""The flags that `generate`, `chat` and `serve` share: the model, its engine and its sampling."""

import argparse
import math
import sys
from collections.abc import Callable
from typing import Any

from qruntime._checkpoints.saving import parse_size
from qruntime._cli import common
from qruntime._cli.conversion_flags import add_conversion_arguments

_ALL_LAYERS = sys.maxsize
_SAMPLING = ("temperature", "top_k", "top_p", "min_p")


def _number(low: float, high: float = math.inf) -> Callable[[str], float]:
    def number(text: str) -> float:
        if not (math.isfinite(float(text)) and low <= float(text) <= high):
            raise argparse.ArgumentTypeError(f"expected a number from {low} to {high}, got {text!r}")
        return float(text)

    return number


def _top_k(text: str) -> int:
    return 0 if text == "0" else common.positive_int(text)


def _stop_string(text: str) -> str:
    if not text:
        raise argparse.ArgumentTypeError("a stop string cannot be empty")
    return text


def _size(text: str) -> int:
    try:
        return parse_size(text)
    except ValueError:
        raise argparse.ArgumentTypeError(f"expected a size such as 2GB, got {text!r}") from None


def add_generation_arguments(parser: argparse.ArgumentParser, max_new_tokens: int | None) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="a folder, a Hugging Face id or a GGUF file, float or already quantized")
    add("--scheme", help="for a float model: a preset such as w4a8, or a format such as int4-g128 (default: auto)")
    add("--system", metavar="TEXT", help="a system prompt")
    limit = f"(default: that of the model's generation config, or else {max_new_tokens or 'what the context holds'})"
    add("--max-new-tokens", type=common.positive_int, metavar="N", help=limit)
    parser.set_defaults(usual_max_new_tokens=max_new_tokens or sys.maxsize)
    add(
        "--stop",
        action="append",
        default=[],
        type=_stop_string,
        metavar="TEXT",
        help="end before this; may be repeated",
    )
    add("--threads", type=common.positive_int, metavar="N", help="for the CPU (default: torch's choice)")
    drafts = "auto drafts from n-grams and any MTP head; MODEL adds a small model with the same tokenizer"
    add("--draft", default="auto", metavar="auto|none|MODEL", help=f"{drafts} (default: auto)")
    budget = "the most memory for KV caches, such as 2GB (default: half of what is free)"
    add("--cache-size", type=_size, metavar="SIZE", help=budget)
    add("--cache-format", choices=["int8"], help="halve a program's cache of keys and values")
    on_host = "keep the experts of the first N layers, or of all, in host memory, and run them on the CPU"
    add("--cpu-experts", nargs="?", const=_ALL_LAYERS, type=common.positive_int, metavar="N", help=on_host)
    common.add_optimize_argument(parser)
    common.add_device_arguments(parser)
    add = parser.add_argument_group(
        "sampling", "These overrule the model's generation config. If neither samples, the likeliest token is taken."
    ).add_argument
    add("--temperature", type=_number(0), metavar="T", help="0 takes the likeliest token")
    add("--top-k", type=_top_k, metavar="K", help="0 sets no limit")
    add("--top-p", type=_number(0, 1), metavar="P")
    add("--min-p", type=_number(0, 1), metavar="P")
    add("--repetition-penalty", type=_number(0.01), metavar="FACTOR")
    add("--seed", type=int, metavar="N")
    add_conversion_arguments(parser)


def sampling_settings(arguments: argparse.Namespace) -> dict[str, Any]:
    given = {name: getattr(arguments, name) for name in _SAMPLING if getattr(arguments, name) is not None}
    if given.get("temperature") == 0 and len(given) > 1:
        raise ValueError("--temperature 0 takes the likeliest token; leave out --top-k, --top-p and --min-p")
    options: dict[str, Any] = {"do_sample": given.get("temperature") != 0, "num_beams": 1, **given} if given else {}
    return options | ({"repetition_penalty": arguments.repetition_penalty} if arguments.repetition_penalty else {})
