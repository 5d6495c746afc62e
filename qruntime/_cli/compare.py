"""Quantize a language model in several ways, and show what each costs in accuracy and gains in size and speed."""

import argparse
import dataclasses
import importlib.util
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import qruntime as qr
from qruntime._accuracy.quality import quality
from qruntime._cli import common
from qruntime._cli.conversion_flags import add_conversion_arguments, conversion_options
from qruntime._comparison import own_text, predictions, sharing_weights, worst_layers
from qruntime._conversion.text import WINDOW, text_windows, window_length
from qruntime._generation import generate
from qruntime._model.recipe import Recipe
from qruntime._model.report import format_bytes, parameter_bytes
from qruntime._models import open_language_model
from qruntime._quant.elements import dtype_name

_SCHEMES = ("w8a8", "w4a8")
_PROMPT_TOKENS = 256
_NEW_TOKENS = 16
_OWN_TEXT_LENGTH = 128
_PLOT_SUFFIXES = (".png", ".svg", ".pdf")


def _count(text: str) -> int:
    return 0 if text == "0" else common.positive_int(text)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="a folder, a Hugging Face id or a GGUF file of a float language model")
    add("--scheme", action="append", help=f"a preset or a format; may be repeated (default: {', '.join(_SCHEMES)})")
    add("--text", type=Path, metavar="FILE", help="to measure on (default: text that the float model writes)")
    add("--windows", type=common.positive_int, default=4, metavar="N", help=f"of {WINDOW} tokens of it (default: 4)")
    add("--worst", type=_count, default=3, metavar="N", help="layers to name for each scheme (default: 3)")
    add("--no-speed", action="store_true", help="leave out the timings")
    add("--plot", type=Path, metavar="FILE", help="draw KL against size, as .png, .svg or .pdf; needs matplotlib")
    common.add_optimize_argument(parser)
    common.add_device_arguments(parser)
    add_conversion_arguments(parser)


def _check_plot(path: Path) -> None:
    if path.suffix.lower() not in _PLOT_SUFFIXES:
        raise ValueError(f"--plot must end in {', '.join(_PLOT_SUFFIXES)}, got {path}")
    if not path.parent.is_dir():
        raise FileNotFoundError(f"there is no folder {path.parent} for the plot")
    if importlib.util.find_spec("matplotlib") is None:
        raise ImportError("--plot needs matplotlib: pip install matplotlib")


def _plot(result: dict[str, Any], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(6.4, 4.2), layout="constrained")
    axes = figure.subplots()
    for row in result["results"]:
        point = row["bytes"] / 1e6, row["kl"]
        axes.plot(*point, "o", color="tab:blue")
        axes.annotate(row["scheme"], point, xytext=(6, 4), textcoords="offset points")
    axes.set(title=result["model"], xlabel="size (MB)", ylabel="KL divergence from float (nats a token)", yscale="log")
    axes.margins(0.2)
    axes.grid(alpha=0.3)
    figure.savefig(path)


def _speed(model: Any, window: Tensor) -> dict[str, float | None]:
    prompt = window[:, : max(min(_PROMPT_TOKENS, window.shape[1] - _NEW_TOKENS), 1)]
    runs = [generate(model, prompt, _NEW_TOKENS, min_new_tokens=_NEW_TOKENS, pad_token_id=0) for _ in range(2)]
    return {
        "prompt_tokens_per_second": max(run.prompt_tokens_per_second for run in runs),
        "tokens_per_second": max(run.tokens_per_second or 0 for run in runs),
    }


def run(arguments: argparse.Namespace) -> dict[str, Any]:
    device, dtype = common.device_and_dtype(arguments)
    if arguments.plot:
        _check_plot(arguments.plot)
    common.require_transformers()
    stored = open_language_model(arguments.model, dtype, device)
    if stored.is_quantized:
        raise ValueError(f"{arguments.model} is already quantized; compare starts from a float model")
    model, tokenizer = stored.model, stored.tokenizer()
    options, schemes = conversion_options(arguments, stored), list(dict.fromkeys(arguments.scheme or _SCHEMES))
    for scheme in schemes:
        Recipe(scheme, **options)  # Refuses a mistake before the long work.
    length = window_length(model)
    windows = text_windows(arguments.text, tokenizer, arguments.windows, length) if arguments.text else []
    if any(torch.equal(window, other) for window in windows for other in options["calibration"] or ()):
        raise ValueError("--text is the same text as --calibration, which would flatter the results")

    stored.load()
    if not windows:
        count = arguments.windows * WINDOW // _OWN_TEXT_LENGTH
        windows = own_text(model, tokenizer, count, min(length, _OWN_TEXT_LENGTH))
    windows = [window.to(device) for window in windows]
    reference = list(predictions(model, windows))

    def measured(name: str, candidate: Any, bits: float | None) -> dict[str, Any]:
        row = {"scheme": name, "bytes": parameter_bytes(candidate), "bits_per_weight": bits}
        # The float model stays as it is for the layers' measurements, and its predictions are its own forward's.
        runner = sharing_weights(candidate)
        row["path"] = "eager" if arguments.no_optimize else qr.optimize(runner).path
        predicted = reference if candidate is model else predictions(runner, windows)
        row |= dataclasses.asdict(quality(windows, predicted, reference))
        return row if arguments.no_speed else row | _speed(runner, windows[0])

    def converted(scheme: str) -> dict[str, Any]:
        candidate = sharing_weights(model)
        report = qr.quantize_model(candidate, scheme, **options)
        worst = worst_layers(model, candidate, windows[0], arguments.worst)
        return measured(scheme, candidate, report.bits_per_weight) | {
            "worst_layers": worst,
            "notes": list(report.notes),
        }

    result = {
        "model": arguments.model,
        "text": arguments.text and str(arguments.text),
        "tokens": sum(window.numel() for window in windows),
        "float": measured(dtype_name(dtype), model, 8 * dtype.itemsize),
        "results": [converted(scheme) for scheme in schemes],
    }
    if arguments.plot:
        _plot(result, arguments.plot)
    return result


def show(result: dict[str, Any]) -> str:
    columns = {"KL": "{kl:.4f}", "perplexity": "{perplexity:.2f}", "top-1": "{top1:.1%}"}
    if "tokens_per_second" in result["float"]:
        columns |= {
            "path": "{path}",
            "prompt tokens/s": "{prompt_tokens_per_second:.0f}",
            "decode tokens/s": "{tokens_per_second:.1f}",
        }
    rows = [
        [
            row["scheme"],
            format_bytes(row["bytes"]),
            f"{row['bits_per_weight']:.2f}" if row["bits_per_weight"] else "-",
            *(column.format(**row) for column in columns.values()),
        ]
        for row in (result["float"], *result["results"])
    ]
    parts = [
        f"{result['model']}, on {result['tokens']} tokens of {result['text'] or 'its own text'}",
        common.table(["scheme", "size", "bits", *columns], rows),
    ]
    worst = [[r["scheme"], w["name"], f"{w['share']:.1%}"] for r in result["results"] for w in r["worst_layers"]]
    if worst:
        parts.append(common.table(["scheme", "worst layers", "share of the weights' KL"], worst))
    notes = [f"{row['scheme']}: {note}" for row in result["results"] for note in row["notes"]]
    return "\n\n".join([*parts, "\n".join(notes)]).rstrip()
