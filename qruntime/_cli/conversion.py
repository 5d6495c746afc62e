"""The flags that say how a model is converted, for every subcommand that converts one."""

import argparse
import codecs
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from qruntime._cli.common import positive_int
from qruntime._model.recipe import METHODS

WINDOW = 512
# Bounds how much of a huge file is read. Real text takes about 4 bytes a token.
_MAX_BYTES_PER_TOKEN = 64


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


def read_text(path: Path, max_bytes: int) -> str:
    """The start of a UTF-8 file, or a UTF-16 or UTF-32 one with its byte order mark, with any line endings."""
    try:
        with path.open("rb") as file:
            data = file.read(max_bytes)
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error.strerror}") from None
    encoding = "utf-8-sig"
    if data.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        encoding = "utf-32"
    elif data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        encoding = "utf-16"
    try:
        text = codecs.getincrementaldecoder(encoding)().decode(data, final=len(data) < max_bytes)
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 text: {error.reason} at byte {error.start}") from None
    if "\0" in text:
        raise ValueError(f"{path} is not text: it holds NUL bytes")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def text_windows(path: Path, tokenizer: Any, count: int, length: int = WINDOW) -> list[Tensor]:
    """The first `count` windows of a file, each `[1, length]`. The last may be shorter."""
    length = min(length, tokenizer.model_max_length)
    text = read_text(path, count * length * _MAX_BYTES_PER_TOKEN)
    ids = tokenizer(text, verbose=False)["input_ids"][: count * length] if text.strip() else []
    if len(ids) < 2:
        raise ValueError(f"{path} is empty, or holds fewer than 2 tokens")
    return [window for window in torch.tensor([ids]).split(length, 1) if window.shape[1] > 1]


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
