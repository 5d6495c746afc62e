"""What `generate` and `chat` share: their flags, and the way from those to a model that is ready to answer."""

import argparse
import io
import math
import sys
from typing import Any

import torch

from qruntime._cli import common
from qruntime._cli.conversion_flags import add_conversion_arguments, conversion_options, refuse_conversion_flags
from qruntime._errors import printable
from qruntime._frontend import offload_experts, open_language_model, optimize
from qruntime._generation import Speaker
from qruntime._model.offload import find_experts, layer_of
from qruntime._model.recipe import Recipe
from qruntime._model.schemes import parse_scheme
from qruntime._optimize.optimizing import Optimization
from qruntime._text.templates import start_worker

_DEFAULT_SCHEME = "w4a8"
_ALL_LAYERS = sys.maxsize
_SAMPLING = ("temperature", "top_k", "top_p", "min_p")


def _number(low: float, high: float = math.inf) -> Any:
    def number(text: str) -> float:
        if not (math.isfinite(float(text)) and low <= float(text) <= high):
            raise argparse.ArgumentTypeError(f"expected a number from {low} to {high}, got {text!r}")
        return float(text)

    return number


def _stop_string(text: str) -> str:
    if not text:
        raise argparse.ArgumentTypeError("a stop string cannot be empty")
    return text


def add_speaking_arguments(parser: argparse.ArgumentParser, max_new_tokens: int) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="a folder, a Hugging Face id or a GGUF file, float or already quantized")
    add("--scheme", help=f"a preset or a format for a float model (default: {_DEFAULT_SCHEME})")
    add("--system", metavar="TEXT", help="a system prompt")
    limit = f"(default: that of the model's generation config, or else {max_new_tokens})"
    add("--max-new-tokens", type=common.positive_int, metavar="N", help=limit)
    parser.set_defaults(usual_max_new_tokens=max_new_tokens)
    add(
        "--stop",
        action="append",
        default=[],
        type=_stop_string,
        metavar="TEXT",
        help="end before this; may be repeated",
    )
    add("--threads", type=common.positive_int, metavar="N", help="for the CPU (default: torch's choice)")
    add("--cache-format", choices=["int8"], help="halve the native path's cache of keys and values")
    on_host = "keep the experts of the first N layers, or of all, in host memory, and run them on the CPU"
    add("--cpu-experts", nargs="?", const=_ALL_LAYERS, type=common.positive_int, metavar="N", help=on_host)
    common.add_optimize_argument(parser)
    common.add_device_arguments(parser)
    add = parser.add_argument_group(
        "sampling", "These overrule the model's generation config. If neither samples, the likeliest token is taken."
    ).add_argument
    add("--temperature", type=_number(0), metavar="T", help="0 takes the likeliest token")
    add("--top-k", type=common.positive_int, metavar="K")
    add("--top-p", type=_number(0, 1), metavar="P")
    add("--min-p", type=_number(0, 1), metavar="P")
    add("--repetition-penalty", type=_number(0.01), metavar="FACTOR")
    add("--seed", type=int, metavar="N")
    add_conversion_arguments(parser)


def _sampling(arguments: argparse.Namespace) -> dict[str, Any]:
    given = {name: getattr(arguments, name) for name in _SAMPLING if getattr(arguments, name) is not None}
    if given.get("temperature") == 0 and len(given) > 1:
        raise ValueError("--temperature 0 takes the likeliest token; leave out --top-k, --top-p and --min-p")
    options: dict[str, Any] = {"do_sample": False} if given.get("temperature") == 0 else {"do_sample": True, **given}
    options = options | {"num_beams": 1} if given else {}
    return options | ({"repetition_penalty": arguments.repetition_penalty} if arguments.repetition_penalty else {})


class Opened:
    """A model that is built, so that a prompt can be refused before the long work of `load`."""

    def __init__(self, arguments: argparse.Namespace) -> None:
        self.arguments, (device, dtype) = arguments, common.device_and_dtype(arguments)
        self.scheme, options = parse_scheme(arguments.scheme or _DEFAULT_SCHEME), _sampling(arguments)
        if arguments.no_optimize and (arguments.cache_format or getattr(arguments, "compile", False)):
            raise ValueError("--no-optimize cannot go with --cache-format or --compile")
        if arguments.threads:
            torch.set_num_threads(arguments.threads)
        common.require_transformers()
        if not getattr(arguments, "raw", False):
            start_worker()
        self.stored = stored = open_language_model(arguments.model, dtype, device)
        if stored.is_quantized:
            refuse_conversion_flags(arguments)
        if arguments.cpu_experts:
            first = [name for name in find_experts(stored.model) if (layer_of(name) or 0) < arguments.cpu_experts]
            offload_experts(stored.model, first)
        most = arguments.max_new_tokens or stored.model.generation_config.max_new_tokens
        most = most or arguments.usual_max_new_tokens
        self.speaker = Speaker(stored.model, stored.tokenizer(), most, arguments.stop, **options)

    def load(self, compile: bool = False) -> Optimization:
        arguments, stored = self.arguments, self.stored
        if stored.is_quantized:
            stored.load()
        else:
            stored.load_converting(Recipe(self.scheme, **conversion_options(arguments, stored)))
        report = Optimization("eager", "--no-optimize was given")
        if not arguments.no_optimize:
            report = optimize(stored.model, cache_format=arguments.cache_format, compile=compile)
        if arguments.cache_format and report.path != "native":
            raise ValueError(f"--cache-format needs the native path, but {report.reason}")
        torch.seed() if arguments.seed is None else torch.manual_seed(arguments.seed)
        return report

    def describe(self, report: Optimization) -> dict[str, Any]:
        scheme = None if self.stored.is_quantized else str(self.scheme)
        return {"model": self.arguments.model, "scheme": scheme, "path": report.path, "reason": report.reason}


def read_input(limit: int, by_line: bool = False) -> str:
    """From standard input. What is piped in is UTF-8."""
    if isinstance(sys.stdin, io.TextIOWrapper) and not sys.stdin.isatty() and sys.stdin.encoding != "utf-8-sig":
        sys.stdin.reconfigure(encoding="utf-8-sig", errors="strict", newline=None)
    try:
        text = sys.stdin.readline(limit + 1) if by_line else sys.stdin.read(limit + 1)
    except UnicodeDecodeError as error:
        raise ValueError(f"standard input is not UTF-8 text ({error.reason})") from None
    if len(text) > limit:
        raise ValueError(f"the prompt has over {limit} characters, which is more than the model's context holds")
    return text


def write(text: str) -> None:
    print(printable(text), end="", flush=True)
