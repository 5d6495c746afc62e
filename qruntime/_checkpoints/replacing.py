"""Decide which of a folder's files a save may replace. Whatever else is in the way makes it raise FileExistsError.

Each weight file's header lists the other files of its save, with their hashes. One that has changed is the user's.
"""

import contextlib
import hashlib
import json
import os
import re
import tempfile
from collections.abc import Collection, Mapping
from pathlib import Path

from qruntime._checkpoints import own_format
from qruntime._checkpoints.files.source import INDEX_SUFFIX, NUMBERED_SHARD, Source, read_weight_map
from qruntime._checkpoints.files.tensor_files import read_header
from qruntime._checkpoints.files.text import parse_json, read_json
from qruntime._checkpoints.tokenizers import (
    CONFIG_FILES,
    MORE_TEMPLATES,
    PROCESSOR_FILES,
    TOKENIZER_FILES,
    Files,
    names_in,
    read_folder_tokenizer,
    write_files,
)
from qruntime._errors import CheckpointError

_MANIFEST_KEY = "qruntime_files"
# The libraries keep variants side by side, such as `model.fp16.safetensors`.
_WEIGHT_FILE = re.compile(
    r"(?:model|diffusion_pytorch_model)(?:\.([\w.-]+?))??(?:-\d+-of-\d+)?\.safetensors(?:\.index(?:\.([\w.-]+))?\.json)?"
)
_OTHER_WEIGHTS = re.compile(r".*\.safetensors|(diffusion_)?pytorch_model.*\.bin")
_CONFIGS = ("config.json", "generation_config.json")
_FOREIGN_CONFIGS = ("quantize_config.json", "quanto_qmap.json")
LICENCE_FILES = re.compile(r"(LICEN[CS]E|NOTICE)[\w.-]*")


def _hash(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def manifest(files: Mapping[str, bytes]) -> dict[str, str]:
    """For the metadata of each weight file."""
    return {_MANIFEST_KEY: json.dumps({name: _hash(content) for name, content in sorted(files.items())})}


def _in_the_way(file: Path, cause: str) -> FileExistsError:
    return FileExistsError(f"{file} {cause}; move it away, or save to another folder")


def _config(folder: Path) -> dict[str, object]:
    with contextlib.suppress(CheckpointError):
        return read_json(folder / "config.json") or {}
    return {}


def _quant_method(folder: Path) -> object:
    config = _config(folder).get("quantization_config")
    return config.get("quant_method") if isinstance(config, dict) else None


def _is_foreign_quantized(file: Path) -> bool:
    from qruntime._checkpoints.foreign.detect import find_reader  # Deferred: it imports every reader.

    try:
        return find_reader(Source(file)) is not None
    except CheckpointError as error:
        raise _in_the_way(file, f"cannot be told to be an earlier save ({error})") from None


class OldWeights:
    """The weight files of one variant that a folder already holds. It may have a whole file and shards at once."""

    def __init__(self, folder: Path, variant: str | None = None) -> None:
        self.folder = folder
        found = ((name, _WEIGHT_FILE.fullmatch(name)) for name in sorted(os.listdir(folder)))
        self.names = {name for name, match in found if match and (match[1] or match[2]) == (variant or None)}
        if folders := [name for name in self.names if (folder / name).is_dir()]:
            raise IsADirectoryError(f"{folder / folders[0]} is a folder, and is in the way of the checkpoint")
        self._sets: dict[object, set[str]] = {}
        """The files of each checkpoint."""
        for name in self.names:
            if not name.endswith(".json"):
                shard = NUMBERED_SHARD.fullmatch(name)
                self._sets.setdefault((shard[1], shard[3]) if shard else name, set()).add(name)
            elif name.endswith(INDEX_SUFFIX):  # Its shards may have any names.
                with contextlib.suppress(CheckpointError):
                    files = set(read_weight_map(folder / name).values())
                    self._sets[name] = {file.name for file in files if file.parent == folder and file.is_file()}
        self.hashes: dict[str, object] = {}
        """Of the other files of the same save."""
        self.has_manifest = False

    def _check(self, names: set[str], format: str, is_quantized: bool, is_source: bool) -> None:
        first, method = self.folder / min(names), _quant_method(self.folder)
        try:
            headers = [read_header(self.folder / name) for name in names]
        except CheckpointError as error:
            if method == own_format.METHOD and not isinstance(error.__cause__, OSError):  # A damaged save of ours.
                return
            raise _in_the_way(first, f"cannot be told to be an earlier save ({error})") from None
        has_records = any(own_format.has_records(tensors) for tensors, _ in headers)
        is_ours = has_records or all(own_format.VERSION_KEY in metadata for _, metadata in headers)
        if is_quantized and not (has_records or (not is_ours and _is_foreign_quantized(first))):
            raise _in_the_way(first, "holds float weights, which a quantized model never replaces")
        listed = headers[0][1].get(_MANIFEST_KEY)
        is_our_export = listed is not None or method == format == "compressed-tensors"
        if not (is_ours or is_our_export or is_source):
            raise _in_the_way(first, "is of another model, and qruntime did not save it")
        if listed is not None:
            self.hashes, self.has_manifest = self.hashes | parse_json(listed, first), True

    def replaced(self, format: str, is_quantized: bool, is_source: bool) -> set[str]:
        """All that a save must remove. `is_source` says that the model was loaded from this folder."""
        for names in filter(None, self._sets.values()):
            self._check(names, format, is_quantized, is_source)
        names = self.names.union(*self._sets.values())
        return names | {*_FOREIGN_CONFIGS} if names else names


def _extends(folder: Path, files: Files) -> bool:
    """Whether the folder's tokenizer has all the tokens of the one in `files`, under the same ids."""
    with tempfile.TemporaryDirectory() as scratch, contextlib.suppress(CheckpointError):
        write_files(Path(scratch), files)
        fewer, more = (read_folder_tokenizer(each).get_vocab() for each in (Path(scratch), folder))
        return bool(fewer.items() <= more.items())
    return False


def plan_small_files(
    old: OldWeights, files: Files, is_source: bool, is_tokenizer_given: bool
) -> tuple[Files, set[str]]:
    """Of the configs, tokenizer and licences in `files`: those to write, and the folder's entries that have to go."""
    folder, files = old.folder, dict(files)
    every = re.compile("|".join((TOKENIZER_FILES.pattern, LICENCE_FILES.pattern, *map(re.escape, _CONFIGS))))
    present = {name: (folder / name).read_bytes() for name in names_in(folder, every)}
    ours = {name for name, content in present.items() if old.hashes.get(name) == _hash(content)}

    if old.names:
        ours |= present.keys() & _CONFIGS  # They describe the weights that go, even where the user has edited them.
    elif "config.json" in present and "config.json" in files:
        _check_config(folder, files["config.json"])
        ours |= present.keys() & _CONFIGS

    if not is_tokenizer_given:  # A processor's config that the user has saved here stays.
        for name in set(filter(PROCESSOR_FILES.fullmatch, present)) - ours:
            del present[name]
            files.pop(name, None)

    tokenizer = {name: content for name, content in files.items() if TOKENIZER_FILES.fullmatch(name)}
    in_folder = set(filter(TOKENIZER_FILES.fullmatch, present))
    foreign = [name for name in in_folder - ours if CONFIG_FILES.fullmatch(name) and present[name] != files.get(name)]
    if not tokenizer:
        stays = is_source or bool(foreign)
    else:  # The user may have saved this model's tokenizer here, with more tokens or another template.
        stays = bool(foreign) and not is_tokenizer_given and _extends(folder, files)
    if stays:
        files, ours = {name: files[name] for name in files.keys() - tokenizer.keys()}, ours - in_folder
    elif tokenizer and old.names and (not old.has_manifest or (foreign and is_source)):
        # Earlier releases and `save_pretrained` list no files. A tokenizer that is given replaces the model's own.
        ours |= in_folder
    elif foreign:
        raise _in_the_way(folder / min(foreign), "is of another tokenizer, and no earlier save wrote it")

    for name in sorted(files.keys() & present.keys() - ours):
        content = files.pop(name)
        if content != present[name] and not LICENCE_FILES.fullmatch(name):
            raise _in_the_way(folder / name, "would be overwritten, and no earlier save wrote it")
        if content != present[name]:  # The folder's own licence stays, and the model's gets a name beside it.
            while name in present.keys() - ours and present[name] != content:
                name += "-model"
            files[name] = content
    return files, _as_entries(folder, ours, files)


def _check_config(folder: Path, new: bytes) -> None:
    """For a config.json with no earlier save beside it."""
    old, values = _config(folder), json.loads(new)
    kinds = values.keys() & {"model_type", "_class_name"}
    if not kinds:  # A plain module only adds to it.
        return
    if weights := names_in(folder, _OTHER_WEIGHTS):
        raise _in_the_way(folder / "config.json", f"may describe {weights[0]}, and would be overwritten")
    if any(old.get(key) != values[key] for key in kinds):
        raise _in_the_way(folder / "config.json", "would be overwritten, and is not this model's")


def _as_entries(folder: Path, obsolete: set[str], written: Collection[str]) -> set[str]:
    """The subfolder of templates is swapped whole, so all that it holds must be ours."""
    inner = {name for name in (*obsolete, *written) if "/" in name}
    if not inner:
        return obsolete
    templates = folder / MORE_TEMPLATES
    for file in templates.iterdir() if templates.is_dir() and not templates.is_symlink() else ():
        if f"{MORE_TEMPLATES}/{file.name}" not in obsolete:
            raise _in_the_way(file, "lies among the chat templates, and no earlier save wrote it")
    return obsolete - inner | {MORE_TEMPLATES}
