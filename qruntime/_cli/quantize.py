"""Quantize a transformers or diffusers model, or convert a quantized one, and save it."""

import argparse
import collections
import dataclasses
import os
from pathlib import Path
from typing import Any

from qruntime._checkpoints.files.gguf_paths import splits_of
from qruntime._checkpoints.files.source import Source, local_path
from qruntime._checkpoints.pooling import record_pooling
from qruntime._checkpoints.saving import FORMATS, check_save, choose_format, parse_size, save_with, written_bytes
from qruntime._checkpoints.tokenizers import has_tokenizer
from qruntime._cli.common import DTYPES, device_and_dtype
from qruntime._cli.conversion_flags import add_conversion_arguments, conversion_options, refuse_conversion_flags
from qruntime._conversion.adapters import base_of, check_adapter, is_adapter_folder
from qruntime._frontend import StoredModel
from qruntime._model.recipe import Recipe
from qruntime._model.report import Distance, Report, format_bytes, parameter_bytes
from qruntime._model.schemes import AUTO, parse_scheme
from qruntime._tensor.qtensor import QTensor


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", help="a folder, a hub id or a GGUF file; or the folder of a peft adapter, to merge into its model")
    add("--base", metavar="MODEL", help="the model of that adapter (default: the one that its config names)")
    add("--scheme", help="such as w4a8 or int4-g128, for a model that is not quantized yet (default: auto)")
    add("-o", "--output", required=True, metavar="PATH", help="the folder, or the GGUF file, to write")
    add("--format", choices=FORMATS, help="for qruntime, vLLM or llama.cpp (default: gguf for a PATH.gguf)")
    add("--max-shard-size", metavar="SIZE", help="of each file (default: 5GB, and for GGUF no limit)")
    add("--dtype", choices=DTYPES, help="of the activations and of what stays float (default: the model's)")
    add("--device", default="cpu", help="where to do the work: cpu, cuda, npu, ... (default: cpu)")
    add_conversion_arguments(parser)


def _check_output(output: Path, format: str) -> None:
    """Before the work, which may take long."""
    folder = output.parent if format == "gguf" else output
    existing = next(path for path in (folder, *folder.absolute().parents) if path.exists())
    if not existing.is_dir():
        raise NotADirectoryError(f"cannot write to {output}: {existing} is a file")
    if not os.access(existing, os.W_OK | os.X_OK):
        raise PermissionError(f"cannot write to {output}: no permission for {existing}")


def _spare_the_model(output: Path, source: Source, is_gguf: bool) -> None:
    if output.exists() and output.samefile(source.origin if source.origin.is_dir() else source.path):
        kind = "folder" if output.is_dir() else "file"
        raise ValueError(f"{output} is the model's own {kind}, and writing there would destroy it; choose another")
    replaced = [file for file in (output, *(splits_of(output) if is_gguf else ())) if file.exists()]
    if any(file.samefile(own) for file in replaced for own in source.file_metadata):
        raise ValueError(f"writing {output} would destroy the model's own files; choose another name")


def _adapter(arguments: argparse.Namespace, output: Path) -> Path | None:
    if not is_adapter_folder(folder := local_path(arguments.model)):
        if arguments.base:
            raise ValueError(f"--base is for the folder of an adapter, which {arguments.model} is not")
        return None
    if output.exists() and output.samefile(folder):
        raise ValueError(f"{output} is the adapter's own folder; choose another")
    check_adapter(folder)
    return folder


def run(arguments: argparse.Namespace) -> dict[str, Any]:
    output = local_path(arguments.output)
    limit = None if arguments.max_shard_size is None else parse_size(arguments.max_shard_size)
    scheme = parse_scheme(arguments.scheme or AUTO)
    device, _ = device_and_dtype(arguments)
    format = choose_format(output, arguments.format)
    _check_output(output, format)
    adapter = _adapter(arguments, output)
    path = (arguments.base or base_of(adapter)) if adapter else arguments.model
    stored = StoredModel(path, DTYPES.get(arguments.dtype), device)
    source = stored.source
    _spare_the_model(output, source, is_gguf=format == "gguf")
    tokenizer = adapter if adapter and has_tokenizer(adapter) else source.origin
    if getattr(stored.model, "main_input_name", None) == "input_ids" and not stored.model.can_generate():
        record_pooling(path, source.origin, stored.model.config)
    report = Report((), 0, 0)
    if stored.is_quantized and not adapter:
        refuse_conversion_flags(arguments)
        stored.load()
    else:
        options = conversion_options(arguments, stored)
        recipe = Recipe(scheme, **options, output_format=format).for_model(stored.model, device)
        check_save(stored.model, output, source.origin, recipe)
        report = stored.load_with_adapter(adapter, recipe) if adapter else stored.load_converting(recipe)
    output = save_with(stored.model, output, format, limit, source.origin, tokenizer)
    weights = [weight for weight in stored.model.parameters() if isinstance(weight, QTensor)]
    return {
        "model": arguments.model,
        "output": str(output),
        "format": format,
        "weights": dict(collections.Counter(weight.format.name for weight in weights)),
        "bytes_before": sum(tensor.nbytes for tensor in source.tensors.values()),
        "bytes_after": parameter_bytes(stored.model),
        "bytes_written": written_bytes(output),
        "choice": report.choice or None,
        "notes": list(report.notes),
        "distance": report.distance and dataclasses.asdict(report.distance),
    }


def show(result: dict[str, Any]) -> str:
    weights = ", ".join(f"{count} in {format}" for format, count in result["weights"].items()) or "none"
    sizes = f"{format_bytes(result['bytes_before'])} -> {format_bytes(result['bytes_written'])}"
    distance = [f"the model has {Distance(**result['distance'])}"] if result["distance"] else []
    choice = [f"auto chose {result['choice']}"] if result["choice"] else []
    written = f"wrote {result['output']} ({sizes}); quantized weights: {weights}"
    return "\n".join([*choice, *result["notes"], *distance, written])
