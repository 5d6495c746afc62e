"""`Source`: the files of one checkpoint, whoever wrote it."""

import functools
import os
import re
import warnings
from pathlib import Path, PureWindowsPath
from typing import Any

from torch import Tensor

from qruntime._checkpoints.files.atomic import last_complete
from qruntime._checkpoints.files.hub import SMALL_FILES, Fetch, download
from qruntime._checkpoints.files.tensor_files import StoredTensor, read_header
from qruntime._checkpoints.files.text import read_json
from qruntime._errors import CheckpointError

INDEX_SUFFIX = ".index.json"
USUAL_NAMES = ("model.safetensors", "diffusion_pytorch_model.safetensors")
NUMBERED_SHARD = re.compile(r"(.+)-(\d+)-of-(\d{1,5})\.safetensors")
HUB_ID = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*")
_PICKLE = "a pickled checkpoint can run code, so it is never read; convert it to safetensors"
_GGUF = "this takes safetensors files; open a GGUF file with qruntime.load or qruntime.load_into"
_REFUSED_SUFFIXES = {".gguf": _GGUF, **dict.fromkeys((".bin", ".pt", ".pth", ".ckpt"), _PICKLE)}


def read_weight_map(index: Path) -> dict[str, Path]:
    """The file of each tensor, from a `*.safetensors.index.json`."""
    names = (read_json(index) or {}).get("weight_map")
    if not (isinstance(names, dict) and names and all(isinstance(file, str) for file in names.values())):
        raise CheckpointError(f"{index}: there is no weight_map from tensor names to files")
    for file in set(names.values()):
        if PureWindowsPath(file).anchor or ".." in PureWindowsPath(file).parts:  # It knows both separators.
            raise CheckpointError(f"{index}: the shard {file} is outside the folder")
    return {name: index.parent / file for name, file in names.items()}


def _weight_names(fetch: Fetch) -> list[str]:
    """Of a repository that cannot be listed."""
    for name in USUAL_NAMES:
        if index := fetch(name + INDEX_SUFFIX):
            return sorted({file.relative_to(index.parent).as_posix() for file in read_weight_map(index).values()})
        if fetch(name):
            return [name]
    return []


def is_hub_id(path: str | os.PathLike[str]) -> bool:
    is_file_name = Path(path).suffix in (".safetensors", ".json", *_REFUSED_SUFFIXES)
    return isinstance(path, str) and bool(HUB_ID.fullmatch(path)) and not is_file_name


def local_path(path: str | os.PathLike[str]) -> Path:
    """An empty path usually comes from a variable that is not set, and `Path` would read it as the current folder."""
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"expected a path, got {type(path).__name__}")
    if path == "":
        raise ValueError('the path is empty; for the current folder, give "."')
    return Path(path).expanduser()


def locate(path: str | os.PathLike[str], with_weights: bool = True, revision: str | None = None) -> Path:
    """The local file or folder for a path or a hub id."""
    local = last_complete(local_path(path))
    if local.exists():
        return local
    if not is_hub_id(path):
        hint = "; for a model on the hub, give its id, as in OWNER/REPOSITORY" * ("://" in str(path))
        raise CheckpointError(f"{path}: no such file or folder{hint}")
    needed = ["*.json", "*.txt", "*.model", "*.jinja", *["*.safetensors"] * with_weights]

    def names(fetch: Fetch) -> list[str]:
        return [*SMALL_FILES, *(_weight_names(fetch) if with_weights else ())]

    try:
        wanted = [*needed, "*.spm", "*.tiktoken", "*.codes", "LICEN[CS]E*", "NOTICE*"]
        # A pattern matches across folders. Of the subfolders, only that of the chat templates is wanted.
        ignored = ["consolidated*", *(f"*/{pattern}" for pattern in wanted if pattern != "*.jinja")]
        return download(str(path), str(path), wanted, names, ignored, revision)
    except CheckpointError as error:
        if not hasattr(error.__cause__, "snapshot_path"):
            raise
    # The hub is out of reach, and the cache lacks some of those files. A missing licence must not stop the load.
    return download(str(path), str(path), needed, names, ["consolidated*", "*/*"], revision)


def rival_index(file: Path) -> Path | None:
    """An index beside a whole file, with shards of its own. Saving in shards often leaves such a file behind."""
    index = file.with_name(file.name + INDEX_SUFFIX)
    if not (file.exists() and index.exists()):
        return None
    try:
        return index if any(shard.exists() for shard in set(read_weight_map(index).values()) - {file}) else None
    except CheckpointError:
        return index


def warn_of_rival(chosen: Path, other: Path) -> None:
    warnings.warn(
        f"{chosen.parent} holds two checkpoints: {chosen.name} is read, and {other.name} is not; "
        "delete the one that is out of date",
        stacklevel=2,
    )


def _newer(file: Path, index: Path) -> Path:
    chosen, other = (index, file) if index.stat().st_mtime_ns > file.stat().st_mtime_ns else (file, index)
    warn_of_rival(chosen, other)
    return chosen


def _entry_points(folder: Path) -> list[Path]:
    """The one index, or else the weight files, that make up a folder's checkpoint."""
    for name in (usual + suffix for usual in USUAL_NAMES for suffix in ("", INDEX_SUFFIX)):
        if os.path.lexists(folder / name):
            index = rival_index(folder / name)
            return [_newer(folder / name, index) if index else folder / name]
    visible = sorted(file for file in folder.iterdir() if not file.name.startswith("."))
    if indexes := [file for file in visible if file.name.endswith(".safetensors" + INDEX_SUFFIX)]:
        if len(indexes) > 1:
            raise CheckpointError(f"{folder}: holds several checkpoints; name one of {[f.name for f in indexes]}")
        return indexes
    if files := [file for file in visible if file.suffix == ".safetensors"]:
        return files
    for file in visible:
        if file.suffix in _REFUSED_SUFFIXES:
            raise CheckpointError(f"{file}: {_REFUSED_SUFFIXES[file.suffix]}")
    hint = "; this is a pipeline, so name the folder of one of its models" * (folder / "model_index.json").exists()
    is_from_hub = folder.parent.name == "snapshots"
    hint = hint or "; for a GGUF file on the hub, name it as OWNER/REPOSITORY/FILE.gguf" * is_from_hub
    raise CheckpointError(f"{folder}: there are no safetensors files{hint}")


def _with_sibling_shards(files: list[Path]) -> list[Path]:
    """Without an index, the name `x-00001-of-00003.safetensors` still says which files there must be."""
    found = dict.fromkeys(files)
    for file in files:
        if shard := NUMBERED_SHARD.fullmatch(file.name):
            stem, number, count = shard.groups()
            first = 0 if file.with_name(f"{stem}-{0:0{len(number)}}-of-{count}.safetensors").exists() else 1
            for other in range(first, first + int(count)):
                found[file.with_name(f"{stem}-{other:0{len(number)}}-of-{count}.safetensors")] = None
    return list(found)


class Source:
    """A folder, a hub id, a safetensors file or an index of shards. Opening it reads and checks only the headers."""

    path: Path
    folder: Path
    """Where the JSON files are: for a single file, its parent."""
    tensors: dict[str, StoredTensor]
    metadata: dict[str, str]
    """From the headers. Where shards disagree, `file_metadata` has each one's."""
    file_metadata: dict[Path, dict[str, str]]

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = locate(path)
        self.folder = self.path if self.path.is_dir() else self.path.parent
        files = _entry_points(self.path) if self.path.is_dir() else [self.path]
        listed = read_weight_map(files[0]) if files[0].name.endswith(INDEX_SUFFIX) else {}
        self.tensors, self.metadata, self.file_metadata = {}, {}, {}
        for file in sorted(set(listed.values())) or _with_sibling_shards(files):
            if not file.exists():
                raise CheckpointError(f"{file}: this shard is missing")
            tensors, self.file_metadata[file] = read_header(file)
            if twice := tensors.keys() & self.tensors.keys():
                raise tensors[min(twice)].error(f"is also in {self.tensors[min(twice)].file.name}")
            self.tensors |= tensors
            self.metadata |= self.file_metadata[file]
        for name, file in listed.items():
            if name not in self.tensors:
                raise CheckpointError(f"{file}: {name}: {files[0].name} lists this tensor, but the shard lacks it")

    @property
    def origin(self) -> Path:
        """The folder or the file that has the tokenizer."""
        return self.folder

    def json(self, name: str) -> dict[str, Any] | None:
        """A JSON file beside the weights; None if there is none."""
        return read_json(self.folder / name)

    @functools.cached_property
    def config(self) -> dict[str, Any]:
        """config.json, or an empty dict."""
        return self.json("config.json") or {}

    def __contains__(self, name: str) -> bool:
        return name in self.tensors

    def __getitem__(self, name: str) -> StoredTensor:
        if name not in self.tensors:
            raise self.error(f"the tensor {name} is missing")
        return self.tensors[name]

    def read(self, name: str) -> Tensor:
        return self[name].read()

    def error(self, cause: str, file: str | None = None) -> CheckpointError:
        """An error that names the checkpoint, or one file of its folder."""
        only = next(iter(self.file_metadata)) if len(self.file_metadata) == 1 else self.path
        return CheckpointError(f"{self.folder / file if file else only}: {cause}")
