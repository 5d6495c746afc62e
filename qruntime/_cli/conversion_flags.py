"""The flags that say how a model is converted, for every subcommand that converts one."""

import argparse
from pathlib import Path
from typing import Any

from qruntime._cli.common import positive_int
from qruntime._conversion.text import WINDOW, text_windows
from qruntime._model.recipe import METHODS


def _override(text: str) -> tuple[str, str]:
    pattern, _, scheme = text.rpartition("=")
    if not (pattern and scheme):
        raise argparse.ArgumentTypeError(f"expected GLOB=SCHEME, such as '*.down_proj=int8', got {text!r}")
    return pattern, scheme


def add_conversion_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("conversion").add_argument
    add("--method", choices=METHODS, default="auto", help="auto is the most accurate, round the quickest")
    add("--calibration", type=Path, metavar="FILE", help="text like the model's real inputs, for better accuracy")
    add(
        "--calibration-windows",
        type=positive_int,
        default=32,
        metavar="N",
        help=f"how many windows of {WINDOW} tokens to take from the start of that file (default: 32)",
    )
    add("--input-format", metavar="FORMAT", help="for the layers' inputs, in place of the scheme's own")
    add("--static-inputs", action="store_true", help="fix the input scales; needs --calibration")
    add("--skip", action="append", default=[], metavar="GLOB", help="leave these modules in float; may be repeated")
    add(
        "--override",
        action="append",
        default=[],
        type=_override,
        metavar="GLOB=SCHEME",
        help="another scheme for these modules; may be repeated",
    )
    add("--bits-per-weight", type=float, metavar="BITS", help="a size budget, spent on the most sensitive layers")
    add("--embeddings", action="store_true", help="also convert embeddings that are not tied to the output head")


def conversion_options(arguments: argparse.Namespace, tokenizer: Any) -> dict[str, Any]:
    """Keywords for `quantize_model`. The tokenizer may be None unless `--calibration` was given."""
    path = arguments.calibration
    return {
        "method": arguments.method,
        "calibration": None if path is None else text_windows(path, tokenizer, arguments.calibration_windows),
        "input_format": arguments.input_format,
        "static_inputs": arguments.static_inputs,
        "skip": tuple(arguments.skip),
        "overrides": dict(arguments.override),
        "bits_per_weight": arguments.bits_per_weight,
        "embeddings": arguments.embeddings,
    }
