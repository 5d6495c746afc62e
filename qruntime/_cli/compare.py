"""Quantize a model in several ways, and show what each costs in accuracy and gains in size and speed."""

import argparse
import importlib.util
from pathlib import Path
from typing import Any

import torch

import qruntime as qr
from qruntime._cli import common
from qruntime._cli.conversion_flags import add_conversion_arguments, conversion_options
from qruntime._comparison import OutputTrial, TextTrial, worst_layers
from qruntime._conversion.media import media_files, media_inputs, noise_inputs, reads_media
from qruntime._conversion.samples import calibration_samples, can_probe, probe_samples, tensors_in, token_call
from qruntime._conversion.self_calibration import with_answers, write
from qruntime._conversion.text import WINDOW, text_windows, window_length
from qruntime._frontend import StoredModel
from qruntime._model.hf_libraries import is_causal_language_model
from qruntime._model.recipe import Recipe
from qruntime._model.report import format_bytes, parameter_bytes
from qruntime._optimize.replacement import replicate
from qruntime._quant.elements import dtype_name

# For a model that is no language model, auto is w8a8.
_SCHEMES, _OTHER_SCHEMES = ("w8a8", "auto"), ("w8a8", "w4a8")
_OWN_TEXT_LENGTH = 128
_PLOT_SUFFIXES = (".png", ".svg", ".pdf")
# Each is shown if the model has it.
_COLUMNS = {
    "error": ("error", ".1%"),
    "kl": ("KL", ".4f"),
    "perplexity": ("perplexity", ".2f"),
    "top1": ("top-1", ".1%"),
    "path": ("path", ""),
    "prompt_tokens_per_second": ("prompt tokens/s", ".0f"),
    "tokens_per_second": ("decode tokens/s", ".1f"),
    "inputs_per_second": ("inputs/s", ".1f"),
}


def _count(text: str) -> int:
    return 0 if text == "0" else common.positive_int(text)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="a folder, a Hugging Face id or a GGUF file of a float model")
    add("--scheme", action="append", help="a preset or a format; may be repeated (default: one of 8 bits and one of 4)")
    add("--text", type=Path, metavar="FILE", help="to measure on (default: the model's own, or random tokens)")
    add("--windows", type=common.positive_int, default=4, metavar="N", help=f"of {WINDOW} tokens of it (default: 4)")
    add("--inputs", type=Path, metavar="PATH", help="a folder of images or sounds to measure on (default: noise)")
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
    key, label = "kl", "KL divergence from float (nats)"
    if result["float"]["kl"] is None:
        key, label = "error", "relative error of the output"
    for row in result["results"]:
        point = row["bytes"] / 1e6, row[key]
        axes.plot(*point, "o", color="tab:blue")
        axes.annotate(row["scheme"], point, xytext=(6, 4), textcoords="offset points")
    axes.set(title=result["model"], xlabel="size (MB)", ylabel=label, yscale="log")
    axes.margins(0.2)
    axes.grid(alpha=0.3)
    figure.savefig(path)


def _given_inputs(arguments: argparse.Namespace, stored: StoredModel) -> list[Any]:
    """Windows of tokens, or keywords for each file. Empty if none were given."""
    model, name = stored.model, type(stored.model).__name__
    if reads_media(model):
        if arguments.text:
            raise ValueError(f"a {name} reads no text; give it files with --inputs")
        files = media_files(arguments.inputs, model) if arguments.inputs else []
        return media_inputs(files, model, stored.processor()) if files else []
    if not can_probe(model):
        raise ValueError(f"{arguments.model} is a {name}; compare takes transformers' models of text, images or speech")
    if arguments.inputs:
        raise ValueError(f"a {name} reads text; give it some with --text")
    if not arguments.text:
        return []
    return text_windows(arguments.text, stored.tokenizer(), arguments.windows, window_length(model))


def _refuse_overlap(given: list[Any], calibration: Any) -> None:
    known = [tensors_in(item)[0] for item in calibration] if isinstance(calibration, list) else []
    if any(torch.equal(tensors_in(item)[0], other) for item in given for other in known):
        raise ValueError("--calibration has the same text or files as are measured on, which would flatter the results")


def _trial(model: Any, given: list[Any], windows: int) -> tuple[TextTrial | OutputTrial, str]:
    """Also says what it runs on, if that was not given."""
    if is_causal_language_model(model):
        count = windows * WINDOW // _OWN_TEXT_LENGTH
        return TextTrial(model, given or write(model, count, _OWN_TEXT_LENGTH, seed=1)), "its own text"
    if reads_media(model):
        samples = with_answers(model, calibration_samples(model, given or noise_inputs(model, windows)))
        return OutputTrial(model, samples), "noise, which says little about real inputs (see --inputs)"
    samples = [token_call(model, window) for window in given]
    samples = samples or [probe_samples(model, WINDOW, seed)[0] for seed in range(1, windows + 1)]
    return OutputTrial(model, samples), "random tokens"


def run(arguments: argparse.Namespace) -> dict[str, Any]:
    device, dtype = common.device_and_dtype(arguments)
    if arguments.plot:
        _check_plot(arguments.plot)
    common.require_transformers()
    stored = StoredModel(arguments.model, dtype, device)
    if stored.is_quantized:
        raise ValueError(f"{arguments.model} is already quantized; compare starts from a float model")
    model, given = stored.model, _given_inputs(arguments, stored)
    usual = _SCHEMES if is_causal_language_model(model) else _OTHER_SCHEMES
    options, schemes = conversion_options(arguments, stored), list(dict.fromkeys(arguments.scheme or usual))
    for scheme in schemes:
        Recipe(scheme, **options)  # Refuses a mistake before the long work.
    _refuse_overlap(given, options["calibration"])
    stored.load()
    trial, made_up = _trial(model, given, arguments.windows)

    def measured(name: str, candidate: Any, bits: float | None) -> dict[str, Any]:
        row = {"scheme": name, "bytes": parameter_bytes(candidate), "bits_per_weight": bits}
        runner = replicate(candidate)  # The float model stays as it is for the layers' measurements.
        row["path"] = "eager" if arguments.no_optimize else qr.optimize(runner).path
        row |= trial.accuracy(None if candidate is model else runner)
        return row if arguments.no_speed else row | trial.speed(runner)

    def converted(scheme: str) -> dict[str, Any]:
        candidate = replicate(model)
        report = qr.quantize_model(candidate, scheme, **options)
        worst = worst_layers(model, candidate, trial.first, arguments.worst)
        return measured(scheme, candidate, report.bits_per_weight) | {
            "worst_layers": worst,
            "notes": list(report.notes),
        }

    size = (
        {"tokens": sum(w.numel() for w in trial.windows)}
        if isinstance(trial, TextTrial)
        else {"inputs": len(trial.samples)}
    )
    result = {
        "model": arguments.model,
        "text": arguments.text and str(arguments.text),
        "source": str(arguments.text or arguments.inputs or made_up),
        **size,
        "float": measured(dtype_name(dtype), model, 8 * dtype.itemsize),
        "results": [converted(scheme) for scheme in schemes],
    }
    if arguments.plot:
        _plot(result, arguments.plot)
    return result


def show(result: dict[str, Any]) -> str:
    columns = {key: column for key, column in _COLUMNS.items() if result["float"].get(key) is not None}
    if not any(key.endswith("per_second") for key in columns):
        del columns["path"]
    rows = [
        [
            row["scheme"],
            format_bytes(row["bytes"]),
            f"{row['bits_per_weight']:.2f}" if row["bits_per_weight"] else "-",
            *(format(row[key], style) for key, (_, style) in columns.items()),
        ]
        for row in (result["float"], *result["results"])
    ]
    unit = "tokens" if "tokens" in result else "inputs"
    parts = [
        f"{result['model']}, on {result[unit]} {unit} of {result['source']}",
        common.table(["scheme", "size", "bits", *(title for title, _ in columns.values())], rows),
    ]
    worst = [[r["scheme"], w["name"], f"{w['share']:.1%}"] for r in result["results"] for w in r["worst_layers"]]
    if worst:
        parts.append(common.table(["scheme", "worst layers", "share of the weights' loss"], worst))
    notes = [f"{row['scheme']}: {note}" for row in result["results"] for note in row["notes"]]
    return "\n\n".join([*parts, "\n".join(notes)]).rstrip()
