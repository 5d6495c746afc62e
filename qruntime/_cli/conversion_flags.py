"""The flags that say how a model is converted, for every subcommand that converts one."""

import argparse
from pathlib import Path
from typing import Any

from qruntime._cli.common import positive_int
from qruntime._conversion.text import WINDOW, text_windows, window_length
from qruntime._frontend import StoredModel
from qruntime._model.hf_libraries import library_of
from qruntime._model.recipe import METHODS, SELF_CALIBRATION
from qruntime._model.schemes import parse_scheme


def _override(text: str) -> tuple[str, str]:
    pattern, _, scheme = text.rpartition("=")
    if not (pattern and scheme):
        raise argparse.ArgumentTypeError(f"expected GLOB=SCHEME, such as '*.down_proj=int8', got {text!r}")
    return pattern, scheme


def add_conversion_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("conversion").add_argument
    add("--method", choices=METHODS, default="auto", help="auto is the most accurate, round the quickest")
    add(
        "--calibration",
        metavar="PATH",
        help="for better accuracy: a text file, or a folder of images or sounds, like the model's real inputs; "
        f"or {SELF_CALIBRATION}, for a language model to write its own text",
    )
    add(
        "--calibration-windows",
        type=positive_int,
        default=32,
        metavar="N",
        help=f"how many windows to take from the start of that file, each of {WINDOW} tokens or the model's context "
        "if that is shorter; or how many files of that folder (default: 32)",
    )
    add("--input-format", metavar="FORMAT", help="for the layers' inputs, in place of the scheme's own")
    add("--static-inputs", action="store_true", help="fix the input scales; needs --calibration")
    add("--rotate", action="store_true", help="rotate weights and inputs in blocks, which makes w8a8 more accurate")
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
    add("--embeddings", action="store_true", help="give the scheme to embeddings that are not tied to the head")


def given_flags(arguments: argparse.Namespace) -> list[str]:
    """Those that ask for something other than their default."""
    add_conversion_arguments(parser := argparse.ArgumentParser())
    defaults = {"scheme": None, **vars(parser.parse_args([]))}
    return [f"--{name.replace('_', '-')}" for name, value in defaults.items() if getattr(arguments, name) != value]


def refuse_conversion_flags(arguments: argparse.Namespace) -> None:
    """For a model that is already quantized."""
    if given := given_flags(arguments):
        raise ValueError(f"{arguments.model} is already quantized; leave out {', '.join(given)}")


def _measures_inputs(arguments: argparse.Namespace) -> bool:
    """Whether anything but the choice of codes reads the calibration."""
    schemes = arguments.scheme if isinstance(arguments.scheme, list) else [arguments.scheme]
    schemes = [*filter(None, schemes), *(scheme for _, scheme in arguments.override)]
    is_static = arguments.static_inputs or any(parse_scheme(scheme).static_inputs for scheme in schemes)
    return is_static or arguments.bits_per_weight is not None


def _calibration(arguments: argparse.Namespace, stored: StoredModel) -> list[Any] | str | None:
    from qruntime._conversion.media import media_files, media_inputs, reads_media  # Deferred: only to convert.
    from qruntime._conversion.self_calibration import check_can_write

    if arguments.calibration in (None, SELF_CALIBRATION) and "--calibration-windows" in given_flags(arguments):
        raise ValueError("--calibration-windows needs --calibration with a file to take them from")
    if arguments.calibration is None:
        return None
    if arguments.method == "round" and not _measures_inputs(arguments):
        raise ValueError("--method round makes no use of --calibration; leave out one of them")
    model, path, count = stored.model, Path(arguments.calibration).expanduser(), arguments.calibration_windows
    if arguments.calibration == SELF_CALIBRATION:
        check_can_write(model)
        return SELF_CALIBRATION
    if reads_media(model):
        files = media_files(path, model)
        return media_inputs(files[:: max(len(files) // count, 1)][:count], model, stored.processor())
    if library_of(model) != "transformers" or model.main_input_name != "input_ids":
        raise ValueError(f"--calibration takes text, which a {type(model).__name__} does not read")
    windows = text_windows(path, stored.tokenizer(), count, window_length(model))
    if model.config.is_encoder_decoder:
        return [{"input_ids": window, "decoder_input_ids": window} for window in windows]
    return windows


def conversion_options(arguments: argparse.Namespace, stored: StoredModel) -> dict[str, Any]:
    """Keywords for `quantize_model`. A flag that would have no effect is refused."""
    return {
        "method": arguments.method,
        "calibration": _calibration(arguments, stored),
        "input_format": arguments.input_format,
        "static_inputs": arguments.static_inputs,
        "rotate": arguments.rotate,
        "skip": tuple(arguments.skip),
        "overrides": dict(arguments.override),
        "bits_per_weight": arguments.bits_per_weight,
        "embeddings": arguments.embeddings,
    }
