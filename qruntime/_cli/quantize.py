"""Quantize a transformers or diffusers model, or convert a quantized one, and save it."""

import argparse
import collections
import os
from pathlib import Path
from typing import Any

from qruntime._checkpoints.saving import parse_size, save_with
from qruntime._cli.common import DTYPES, device_and_dtype
from qruntime._cli.conversion_flags import add_conversion_arguments, conversion_options, refuse_conversion_flags
from qruntime._model.recipe import Recipe
from qruntime._model.report import format_bytes, parameter_bytes
from qruntime._model.schemes import parse_scheme
from qruntime._models import StoredModel
from qruntime._tensor.qtensor import QTensor


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", help="a folder or a hub id")
    add("--scheme", help="such as w4a8 or int4-g128; leave it out for a model that is already quantized")
    add("-o", "--output", type=Path, required=True, metavar="DIR", help="the folder to write")
    add("--format", choices=("qruntime", "compressed-tensors"), default="qruntime", help="the second is for vLLM")
    add("--max-shard-size", default="5GB", metavar="SIZE", help="of each file (default: 5GB)")
    add("--dtype", choices=DTYPES, help="of the activations and of what stays float (default: the model's)")
    add("--device", default="cpu", help="where to do the work: cpu, cuda, npu, ... (default: cpu)")
    add_conversion_arguments(parser)


def _check_output(output: Path) -> None:
    """Before the work, which may take long."""
    existing = next(path for path in (output, *output.absolute().parents) if path.exists())
    if not existing.is_dir():
        raise NotADirectoryError(f"cannot write to {output}: {existing} is a file")
    if not os.access(existing, os.W_OK | os.X_OK):
        raise PermissionError(f"cannot write to {output}: no permission for {existing}")


def run(arguments: argparse.Namespace) -> dict[str, Any]:
    output, limit = arguments.output.expanduser(), parse_size(arguments.max_shard_size)
    scheme = None if arguments.scheme is None else parse_scheme(arguments.scheme)
    device, _ = device_and_dtype(arguments)
    _check_output(output)
    stored = StoredModel(arguments.model, DTYPES.get(arguments.dtype), device)
    source = stored.source
    if output.exists() and output.samefile(source.folder):
        raise ValueError(f"{output} is the model's own folder, and writing there would destroy it; choose another")
    notes: tuple[str, ...] = ()
    if stored.is_quantized:
        refuse_conversion_flags(arguments)
        stored.load()
    elif scheme is None:
        raise ValueError(f"{arguments.model} is not quantized; say how to with --scheme, such as --scheme w4a8")
    else:
        notes = stored.load_converting(Recipe(scheme, **conversion_options(arguments, stored))).notes
    save_with(stored.model, output, arguments.format, limit, source.folder)
    weights = [weight for weight in stored.model.parameters() if isinstance(weight, QTensor)]
    return {
        "model": arguments.model,
        "output": str(output),
        "format": arguments.format,
        "weights": dict(collections.Counter(weight.format.name for weight in weights)),
        "bytes_before": sum(tensor.nbytes for tensor in source.tensors.values()),
        "bytes_after": parameter_bytes(stored.model),
        "notes": list(notes),
    }


def show(result: dict[str, Any]) -> str:
    weights = ", ".join(f"{count} in {format}" for format, count in result["weights"].items()) or "none"
    sizes = f"{format_bytes(result['bytes_before'])} -> {format_bytes(result['bytes_after'])}"
    return "\n".join([*result["notes"], f"wrote {result['output']} ({sizes}); quantized weights: {weights}"])
