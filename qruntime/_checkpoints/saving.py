"""`save`."""

import contextlib
import copy
import json
import os
import re
import shutil
import tempfile
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from torch import nn
from tqdm.auto import tqdm

from qruntime._checkpoints import native
from qruntime._checkpoints.compressed_tensors_export import compressed_tensors_contents
from qruntime._checkpoints.files.atomic import staged
from qruntime._checkpoints.files.source import INDEX_SUFFIX, locate
from qruntime._checkpoints.files.tensor_files import write_file
from qruntime._checkpoints.files.text import read_json
from qruntime._checkpoints.opening import open_tokenizer
from qruntime._checkpoints.tokenizers import TOKENIZER_FILES
from qruntime._errors import CheckpointError
from qruntime._model.hosts import host_of
from qruntime._quant.format import Format
from qruntime._torch_internals import unwrapped

# A checkpoint's own files. The hosts keep variants side by side, such as `model.fp16.safetensors`.
_CHECKPOINT_FILE = re.compile(
    r"(?:model|diffusion_pytorch_model)(\.[\w.-]+?)??(?:-\d+-of-\d+)?\.safetensors(?:\.index(\.[\w.-]+)?\.json)?"
    r"|quantize_config\.json|quanto_qmap\.json"
)
_COMPANIONS = re.compile(rf"{TOKENIZER_FILES.pattern}|(LICEN[CS]E|NOTICE)[\w.-]*")
_USUAL_SHARD_SIZE = 5 * 10**9
_UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "ki": 2**10, "mi": 2**20, "gi": 2**30}


def parse_size(size: int | str) -> int:
    found = re.fullmatch(r"(\d+(?:\.\d+)?) *([kmg]i?|)b?", str(size).strip().lower())
    if not found or (count := int(float(found[1]) * _UNITS[found[2]])) < 1:
        raise ValueError(f"a shard size is a positive number of bytes, or a string such as '500MB', got {size!r}")
    return count


def _variant(name: str) -> str | None:
    """Empty for a file of the usual checkpoint, and None for one that is of no checkpoint."""
    found = _CHECKPOINT_FILE.fullmatch(name)
    return (found[1] or found[2] or "") if found else None


def is_superseded(name: str, written: Iterable[str]) -> bool:
    """Whether a file is of a previous checkpoint, and would be taken for part of the one that was just written."""
    return (variant := _variant(name)) is not None and variant in map(_variant, written)


def _shards(bundles: list[native.Bundle], limit: int) -> list[list[native.Bundle]]:
    shards: list[list[native.Bundle]] = [[]]
    size = 0
    for bundle in bundles:
        if shards[-1] and size + bundle.nbytes > limit:
            shards.append([])
            size = 0
        shards[-1].append(bundle)
        size += bundle.nbytes
    return shards


def _contents(model: nn.Module, format: str) -> tuple[list[native.Bundle], dict[str, str], dict[str, Any] | None]:
    """The tensors, the headers' metadata, and the quantization config."""
    if format == "compressed-tensors":
        bundles, config = compressed_tensors_contents(model)
        return bundles, {"format": "pt"}, config
    if format != "qruntime":
        raise ValueError(f"unknown checkpoint format {format!r}: expected qruntime, compressed-tensors or gguf")
    config = native.quantization_config(model)
    # Either library opens a float model by itself, unless it has added biases.
    is_needed = config["formats"] or config["format_version"] > 1 or not host_of(model)
    return native.bundles(model), native.header_metadata(model), config if is_needed else None


def _write_configs(model: Any, folder: Path, quantization: dict[str, Any] | None, base: dict[str, Any]) -> None:
    """config.json, and generation_config.json if there is one. A plain module's config only adds to `base`."""
    host = host_of(model)
    if host == "transformers":
        config = copy.deepcopy(model.config)
        config.architectures, config.dtype = [type(model).__name__], model.dtype
        for key in config.sub_configs:
            vars(getattr(config, key) or config).pop("quantization_config", None)
        base = json.loads(config.to_json_string())
        if model.can_generate():
            model.generation_config.to_json_file(folder / "generation_config.json", keys_to_pop=["compile_config"])
    elif host == "diffusers":
        base = json.loads(model.to_json_string())
    values = {key: value for key, value in base.items() if key not in ("quantization_config", "transformers_weights")}
    if quantization is not None:
        values["quantization_config"] = quantization
    (folder / "config.json").write_text(json.dumps(values, indent=2, sort_keys=True) + "\n", encoding="utf-8")


def _write_weights(shards: list[list[native.Bundle]], metadata: dict[str, str], folder: Path, stem: str) -> None:
    weight_map: dict[str, str] = {}
    for number, shard in enumerate(shards, 1):
        name = f"{stem}.safetensors" if len(shards) == 1 else f"{stem}-{number:05}-of-{len(shards):05}.safetensors"
        specs = {key: spec for bundle in shard for key, spec in bundle.specs.items()}
        with tqdm(shard, f"writing {name}", unit="weight", delay=2, leave=False, disable=None) as progress:
            write_file(folder / name, specs, (item for bundle in progress for item in bundle.make().items()), metadata)
        weight_map |= dict.fromkeys(specs, name)
    if len(shards) > 1:
        size = sum(bundle.nbytes for shard in shards for bundle in shard)
        index = {"metadata": {"total_size": size}, "weight_map": weight_map}
        (folder / f"{stem}.safetensors{INDEX_SUFFIX}").write_text(json.dumps(index, indent=2) + "\n", encoding="utf-8")


@contextlib.contextmanager
def _companions(origin: Path | None) -> Iterator[list[Path]]:
    """The files of the tokenizer and the licence. For a GGUF file they have to be made."""
    if origin is None or origin.is_dir():
        yield [f for f in origin.iterdir() if f.is_file() and _COMPANIONS.fullmatch(f.name)] if origin else []
        return
    with tempfile.TemporaryDirectory() as folder:
        try:
            open_tokenizer(origin).save_pretrained(folder, save_jinja_files=False)
        except CheckpointError as error:
            warnings.warn(f"the model is saved without a tokenizer: {error}", stacklevel=2)
        yield list(Path(folder).iterdir())


def _save_folder(model: nn.Module, folder: Path, format: str, limit: int, companions: list[Path]) -> None:
    bundles, metadata, quantization = _contents(model, format)

    def is_obsolete(name: str) -> bool:
        brings_tokenizer = any(TOKENIZER_FILES.fullmatch(file.name) for file in companions)
        return _variant(name) == "" or bool(brings_tokenizer and TOKENIZER_FILES.fullmatch(name))

    with staged(folder, is_obsolete) as new:
        # A plain module has no config, so one that the user keeps in the folder is theirs and stays.
        base = {} if host_of(model) else read_json(folder / "config.json") or {}
        _write_configs(model, new, quantization, base)
        stem = "diffusion_pytorch_model" if host_of(model) == "diffusers" else "model"
        _write_weights(_shards(bundles, limit), metadata, new, stem)
        for file in companions:
            shutil.copyfile(file, new / file.name)


def check_gguf(model: nn.Module, origin: Path, formats: Iterable[Format]) -> None:
    """Before a conversion to these formats, refuse what could then not be written."""
    from qruntime._checkpoints.gguf.export import Export

    Export.check_formats(formats)
    Export(model, origin)


def save_with(model: nn.Module, path: Path, format: str, max_shard_size: int | str | None, origin: Path | None) -> Path:
    """The tokenizer of the folder or GGUF file `origin` arrives together with the weights. Returns what to load."""
    model, limit = unwrapped(model), None if max_shard_size is None else parse_size(max_shard_size)
    if format == "gguf":
        from qruntime._checkpoints.gguf.export import Export

        return Export(model, origin).write(path, limit)
    with _companions(origin) as companions:
        _save_folder(model, path, format, limit or _USUAL_SHARD_SIZE, companions)
    return path


def _origin_of(model: nn.Module) -> Path | None:
    """Where a transformers model was loaded from, if that can still be found."""
    with contextlib.suppress(CheckpointError):
        if name := getattr(model, "name_or_path", None):
            return locate(name, with_weights=False)
    return None


def save(
    model: nn.Module,
    folder: str | os.PathLike[str],
    *,
    format: str = "qruntime",
    max_shard_size: int | str | None = None,
) -> None:
    """Write a model as safetensors and JSON, or as a GGUF file, the same on every backend.

    A checkpoint already in the folder is replaced only once the new one is complete. Other files stay.

    Args:
        model: Any module. A transformers or diffusers model is saved with its config, so `load` can rebuild it.
        folder: Created if need be. For GGUF, the file.
        format: "qruntime"; "compressed-tensors" for vLLM; or "gguf" for llama.cpp, with the tokenizer that is found at
            `model.name_or_path`.
        max_shard_size: In bytes, or such as "500MB". A larger weight gets a file to itself. By default it is 5GB, and
            a GGUF file is not split.
    """
    origin = _origin_of(unwrapped(model)) if format == "gguf" else None
    save_with(model, Path(folder).expanduser(), format, max_shard_size, origin)
