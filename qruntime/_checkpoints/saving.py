"""`save`."""

import contextlib
import copy
import json
import os
import re
import tempfile
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from torch import nn
from tqdm.auto import tqdm

from qruntime._checkpoints import own_format
from qruntime._checkpoints.compressed_tensors_export import check_exportable, compressed_tensors_contents
from qruntime._checkpoints.files.atomic import last_complete, staged
from qruntime._checkpoints.files.gguf_paths import has_gguf_name, split_names
from qruntime._checkpoints.files.source import INDEX_SUFFIX, Source
from qruntime._checkpoints.files.tensor_files import write_file
from qruntime._checkpoints.files.text import read_json
from qruntime._checkpoints.mtp import mtp_bundles
from qruntime._checkpoints.opening import find_origin, open_tokenizer
from qruntime._checkpoints.origin import UnknownTokenizer, check_not_resized, local_origin, origin_of
from qruntime._checkpoints.replacing import LICENCE_FILES, OldWeights, manifest, plan_small_files
from qruntime._checkpoints.tokenizers import PROCESSOR_FILES, TOKENIZER_FILES, Files, names_in, read_files, write_files
from qruntime._errors import CheckpointError
from qruntime._model.added_bias import added_bias_names
from qruntime._model.hf_libraries import library_of
from qruntime._model.recipe import Recipe
from qruntime._tensor.qtensor import QTensor

FORMATS = ("qruntime", "compressed-tensors", "gguf")
_USUAL_SHARD_SIZE = 5 * 10**9
_UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "ki": 2**10, "mi": 2**20, "gi": 2**30}


def parse_size(size: int | str) -> int:
    found = re.fullmatch(r"(\d+(?:\.\d+)?) *([kmg]i?|)b?", str(size).strip().lower())
    if not found or (count := int(float(found[1]) * _UNITS[found[2]])) < 1:
        raise ValueError(f"a shard size is a positive number of bytes, or a string such as '500MB', got {size!r}")
    return count


def choose_format(path: Path, format: str | None) -> str:
    """A path that ends in .gguf means GGUF. Earlier releases made folders of such names, and those may be saved to."""
    means_gguf = has_gguf_name(path) and not path.is_dir()
    if format not in (None, *FORMATS):
        raise ValueError(f"unknown checkpoint format {format!r}: expected qruntime, compressed-tensors or gguf")
    if means_gguf and format not in (None, "gguf"):
        raise ValueError(f"{path} names a GGUF file, but the format {format} makes a folder; change one of them")
    format = format or ("gguf" if has_gguf_name(path) else "qruntime")
    if format == "gguf" and path.is_dir():
        raise IsADirectoryError(f"{path} is a folder; name the GGUF file to write")
    return format


def has_quantized_weights(model: nn.Module) -> bool:
    return any(isinstance(tensor, QTensor) for tensor in (*model.parameters(), *model.buffers()))


def refuse_disk_offload(model: nn.Module) -> None:
    """diffusers leaves memory that was never written in the place of the weights that it has put on the disk."""
    for name, module in model.named_modules():
        hooks = getattr(vars(module).get("_diffusers_hook"), "hooks", {}).values()
        if any(getattr(getattr(hook, "group", None), "offload_to_disk_path", None) for hook in hooks):
            raise ValueError(f"{name or 'the model'} is offloaded to the disk, so it has no values; save it earlier")


def _shards(bundles: list[own_format.Bundle], limit: int) -> list[list[own_format.Bundle]]:
    shards: list[list[own_format.Bundle]] = [[]]
    size = 0
    for bundle in bundles:
        if shards[-1] and size + bundle.nbytes > limit:
            shards.append([])
            size = 0
        shards[-1].append(bundle)
        size += bundle.nbytes
    return shards


def _contents(model: nn.Module, format: str) -> tuple[list[own_format.Bundle], dict[str, str], dict[str, Any] | None]:
    """The tensors, the headers' metadata, and the quantization config."""
    if format == "compressed-tensors":
        bundles, config = compressed_tensors_contents(model)
        return bundles, {"format": "pt"}, config
    config = own_format.quantization_config(model)
    # Either library opens a float model by itself, unless it has added biases.
    is_needed = config["formats"] or added_bias_names(model) or not library_of(model)
    return own_format.bundles(model), own_format.header_metadata(model), config if is_needed else None


def _configs(model: Any, quantization: dict[str, Any] | None, base: dict[str, Any]) -> Files:
    """config.json, and generation_config.json if there is one. A plain module's config only adds to `base`."""
    files = {}
    library = library_of(model)
    if library == "transformers":
        config = copy.deepcopy(model.config)
        config.architectures, config.dtype = [type(model).__name__], model.dtype
        for key in config.sub_configs:
            vars(getattr(config, key) or config).pop("quantization_config", None)
        base = json.loads(config.to_json_string())
        if model.can_generate():
            text = model.generation_config.to_json_string(keys_to_pop=["compile_config"])
            files["generation_config.json"] = text.encode()
    elif library == "diffusers":
        base = json.loads(model.to_json_string())
    values = {key: value for key, value in base.items() if key not in ("quantization_config", "transformers_weights")}
    if quantization is not None:
        values["quantization_config"] = quantization
    return files | {"config.json": (json.dumps(values, indent=2, sort_keys=True) + "\n").encode()}


def _write_weights(shards: list[list[own_format.Bundle]], metadata: dict[str, str], folder: Path, stem: str) -> None:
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


def _copied_files(folder: Path, pattern: re.Pattern[str]) -> Files:
    """A link in a stranger's checkpoint must not carry one of the user's private files into the new one."""

    def leads_out(file: Path) -> bool:
        return not file.resolve().is_relative_to(folder.resolve()) and file.resolve().name != file.name

    if not leads_out(folder / "config.json"):  # In a cache such as the hub's, every file is a link to a hash.
        for file in filter(leads_out, (folder / name for name in names_in(folder, pattern))):
            raise CheckpointError(f"{file} is a link to {file.resolve()}, outside the checkpoint; replace or delete it")
    return read_files(folder, pattern)


def _companions(origin: Path | None, tokenizer: Path | None) -> Files:
    """The licences and the processor of the model's origin, and the tokenizer. For a GGUF file that has to be made."""
    files = {}
    if origin is not None and origin.is_dir():
        files = _copied_files(origin, re.compile(f"{LICENCE_FILES.pattern}|{PROCESSOR_FILES.pattern}"))
    if tokenizer is None or tokenizer.is_dir():
        return files | (_copied_files(tokenizer, TOKENIZER_FILES) if tokenizer else {})
    with tempfile.TemporaryDirectory() as folder:
        try:
            open_tokenizer(tokenizer).save_pretrained(folder, save_jinja_files=False)
        except CheckpointError as error:
            warnings.warn(f"the model is saved without a tokenizer: {error}", stacklevel=2)
        return files | read_files(Path(folder))


def _plan_folder(
    model: nn.Module, folder: Path, format: str, files: Files, is_quantized: bool, is_tokenizer_given: bool
) -> tuple[Files, set[str]]:
    """The small files to write, and the names of all that they and the weights replace."""
    origin, old = local_origin(model), OldWeights(folder)
    is_source = origin is not None and origin.samefile(folder)
    weights = old.replaced(format, is_quantized, is_source)
    files, others = plan_small_files(old, files, is_source, is_tokenizer_given)
    return files, weights | others


def _base_config(model: nn.Module, folder: Path) -> dict[str, Any]:
    """A plain module has no config, so one that the user keeps in the folder is theirs and stays."""
    return {} if library_of(model) else read_json(folder / "config.json") or {}


def _save_folder(
    model: nn.Module, folder: Path, format: str, limit: int, origin: Path | None, companions: Files, is_given: bool
) -> None:
    bundles, metadata, quantization = _contents(model, format)
    bundles += mtp_bundles(model, origin) if format == "qruntime" else []
    obsolete: set[str] = set()
    with staged(folder, obsolete.__contains__) as new:
        files = companions | _configs(model, quantization, _base_config(model, folder))
        files, replaced = _plan_folder(model, folder, format, files, has_quantized_weights(model), is_given)
        obsolete.update(replaced)
        write_files(new, files)
        stem = "diffusion_pytorch_model" if library_of(model) == "diffusers" else "model"
        _write_weights(_shards(bundles, limit), metadata | manifest(files), new, stem)


def check_recipe(model: nn.Module, recipe: Recipe) -> None:
    """Before a conversion, refuse the schemes that its output format cannot hold."""
    if recipe.output_format == "gguf":
        from qruntime._checkpoints.gguf.export import Export

        Export.check_formats(each.weights for each in (recipe.scheme, *recipe.overrides.values()))
    elif recipe.output_format == "compressed-tensors":
        check_exportable(model, recipe)


def check_save(model: nn.Module, path: Path, origin: Path, recipe: Recipe) -> None:
    """Before a conversion, refuse what could then not be written, or not be written there."""
    check_recipe(model, recipe)
    if (format := recipe.output_format) == "gguf":
        from qruntime._checkpoints.gguf.export import Export, replaced_files

        Export(model, origin, origin)
        replaced_files(last_complete(path), is_quantized=True)
    elif path.is_dir():
        with warnings.catch_warnings(action="ignore"):  # The save itself gives them.
            files = _companions(origin, origin) | _configs(model, None, {})
        _plan_folder(model, last_complete(path), format, files, is_quantized=True, is_tokenizer_given=True)


def save_with(
    model: nn.Module,
    path: Path,
    format: str,
    limit: int | None,
    origin: Path | None,
    tokenizer: Path | None,
    is_tokenizer_given: bool = True,
) -> Path:
    """`origin` and `tokenizer` are each a folder or a GGUF file. Returns what to load.

    A tokenizer that nobody asked for gives way to the user's own version of it, if the folder has one.
    """
    if format == "gguf":
        from qruntime._checkpoints.gguf.export import Export

        return Export(model, origin, tokenizer).write(path, limit)
    companions = _companions(origin, tokenizer)
    _save_folder(model, path, format, limit or _USUAL_SHARD_SIZE, origin, companions, is_tokenizer_given)
    return path


def written_bytes(path: Path) -> int:
    """The size of the weights' files, from what `save_with` returned."""
    files = Source(path).file_metadata if path.is_dir() else map(path.with_name, split_names(path.name))
    return sum(file.stat().st_size for file in files)


@contextlib.contextmanager
def _on_disk(tokenizer: Any) -> Iterator[Path]:
    """The folder or the GGUF file of a tokenizer that the user gave."""
    if isinstance(tokenizer, str | os.PathLike):
        origin = find_origin(tokenizer)
        if origin.is_dir() and not names_in(origin, TOKENIZER_FILES):
            raise CheckpointError(f"{tokenizer} has no tokenizer files")
        yield origin
        return
    if not hasattr(tokenizer, "save_pretrained"):
        raise TypeError(f"tokenizer must be a tokenizer, a processor or a path; got {type(tokenizer).__name__}")
    with tempfile.TemporaryDirectory() as folder:
        tokenizer.save_pretrained(folder)
        yield Path(folder)


def _own_tokenizer(model: nn.Module, format: str) -> tuple[Path | None, Path | None]:
    """The model's origin, and the same again if the tokenizer there is still the model's."""
    origin = None
    try:
        if (origin := origin_of(model)) is not None:
            check_not_resized(model, origin)
        return origin, origin
    except (FileNotFoundError, UnknownTokenizer) as error:
        cause = f"{error}; give it as qruntime.save(..., tokenizer=tokenizer)"
        if format != "gguf":  # A folder can be given its tokenizer afterwards, as many programs do.
            warnings.warn(f"the model is saved without its tokenizer: {cause}", stacklevel=4)
        elif isinstance(error, UnknownTokenizer):
            raise CheckpointError(f"the model's tokenizer is not known: {cause}") from None
        return origin, None


def save_model(model: nn.Module, path: Path, format: str, limit: int | None, tokenizer: Any) -> None:
    """`tokenizer` is as in `qruntime.save`."""
    if tokenizer is None:
        save_with(model, path, format, limit, *_own_tokenizer(model, format), is_tokenizer_given=False)
        return
    origin = None
    with contextlib.suppress(FileNotFoundError, UnknownTokenizer):
        origin = origin_of(model)
    with _on_disk(tokenizer) as given:
        save_with(model, path, format, limit, origin, given)
