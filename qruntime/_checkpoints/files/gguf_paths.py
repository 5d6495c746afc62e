"""Tell whether a path stands for a GGUF file, and find that file: on disk, or on the hub."""

import os
import re
from pathlib import Path

from qruntime._checkpoints.files.atomic import last_complete
from qruntime._checkpoints.files.hub import download
from qruntime._checkpoints.files.source import HUB_ID, local_path
from qruntime._errors import CheckpointError

_SPLIT = re.compile(r"(.+)-\d{5}-of-(\d{5})\.gguf")
_HUB_FILE = re.compile(r"(\w[\w.-]*/\w[\w.-]*)/(.+\.gguf)")


def split_names(name: str) -> list[str]:
    """All the files of which this is one."""
    if not (found := _SPLIT.fullmatch(name)):
        return [name]
    return [f"{found[1]}-{number:05}-of-{found[2]}.gguf" for number in range(1, int(found[2]) + 1)] or [name]


def whole_name(name: str) -> str:
    """The name of the model of which this file is a split, or else the name itself."""
    return f"{found[1]}.gguf" if (found := _SPLIT.fullmatch(name)) else name


def splits_of(file: Path) -> list[Path]:
    """Those that lie where a save to `file` would put its splits, however many it made."""
    name = f"{Path(whole_name(file.name)).stem}.gguf"
    beside = file.parent.iterdir() if file.parent.is_dir() else ()
    return sorted(each for each in beside if each.name != name and whole_name(each.name) == name)


def has_gguf_name(path: Path) -> bool:
    return path.suffix.lower() == ".gguf"


def _is_gguf(file: Path) -> bool:
    """Some programs keep such files under their hashes."""
    if has_gguf_name(file) or not os.access(file, os.R_OK):
        return has_gguf_name(file)
    with file.open("rb") as stream:
        return stream.read(4) == b"GGUF"


def _download(repository: str, name: str) -> Path:
    patterns = [re.sub(r"[*?[]", r"[\g<0>]", each) for each in split_names(name)]
    folder = download(repository, f"{repository}/{name}", patterns, lambda fetch: split_names(name))
    if not (file := folder / name).is_file():
        raise CheckpointError(f"{repository}: the repository has no file {name}")
    return file


def _only_model_in(folder: Path) -> Path | None:
    files = [file for file in folder.iterdir() if not file.name.startswith(".")]
    if any(file.suffix == ".safetensors" for file in files):
        return None
    names = sorted({split_names(f.name)[0] for f in files if has_gguf_name(f) and "mmproj" not in f.name})
    if len(names) > 1:
        raise CheckpointError(f"{folder}: holds several GGUF models; name one of {names}")
    return folder / names[0] if names else None


def find_gguf(path: str | os.PathLike[str], gguf_file: str | None = None) -> Path | None:
    """None for any other checkpoint. `gguf_file` is a name within a folder or a repository."""
    local = last_complete(local_path(path))
    if gguf_file is not None:
        if local.is_dir():
            return local / gguf_file
        if local.exists() or not (isinstance(path, str) and HUB_ID.fullmatch(path)):
            raise CheckpointError(
                f"{path}: gguf_file names a file in a folder or a hub repository, and this is neither"
            )
        return _download(path, os.fspath(gguf_file))
    if local.is_dir():
        return _only_model_in(local)
    if local.is_file():
        return local if _is_gguf(local) else None
    if has_gguf_name(local) and whole_name(local.name) == local.name:
        splits = splits_of(local)  # The name that was given to a save in splits opens them.
        if splits and {split.name for split in splits} <= {*split_names(splits[0].name)}:
            return splits[0]
    on_hub = _HUB_FILE.fullmatch(path) if isinstance(path, str) else None
    return _download(on_hub[1], on_hub[2]) if on_hub and not Path(Path(path).parts[0]).exists() else None
