"""Find the folder or the GGUF file that a model was loaded from, and so its tokenizer."""

from pathlib import Path
from typing import Any

import torch
from torch import nn

from qruntime._checkpoints.files.atomic import last_complete
from qruntime._checkpoints.files.hub import cached_snapshots
from qruntime._checkpoints.files.source import Source, is_hub_id, locate
from qruntime._checkpoints.files.text import read_json
from qruntime._checkpoints.opening import find_origin
from qruntime._checkpoints.tokenizers import has_tokenizer, read_files
from qruntime._errors import CheckpointError
from qruntime._model.hf_libraries import library_of

_REMEMBERED = "_qruntime_origin"


class UnknownTokenizer(CheckpointError):
    """The model has a tokenizer, but it cannot be told which."""


def _name_of(model: Any) -> str | None:
    library = library_of(model)
    name = model.name_or_path if library == "transformers" else library and model.config.get("_name_or_path")
    return str(name) if name else None


def remember_origin(model: Any, origin: Path) -> None:
    """For a model whose `name_or_path` does not tell. It holds until the user changes that name."""
    library = library_of(model)
    if library == "diffusers" or (library and (origin.is_file() or has_tokenizer(origin))):
        vars(model)[_REMEMBERED] = _name_of(model), str(origin.absolute())


def _is_other_model(model: nn.Module, snapshot: Path) -> bool:
    """Quantizing leaves norms and biases alone, so they tell one revision's weights from another's."""
    try:
        source = Source(snapshot)
    except CheckpointError:
        return False
    vectors = [(name, p) for name, p in model.named_parameters() if p.dim() == 1 and name in source and not p.is_meta]
    return any(not torch.equal(source.read(name).to(p.dtype), p.cpu()) for name, p in vectors)


def _with_tokenizer(repository: str, snapshot: Path) -> Path:
    """Loading a model fetches none of its tokenizer's files."""
    try:
        return locate(repository, with_weights=False, revision=snapshot.name)
    except CheckpointError:  # As when offline.
        if has_tokenizer(snapshot):
            return snapshot
        raise


def _loaded_snapshot(model: Any, repository: str) -> Path:
    """Recent releases of transformers do not record the revision, but its weights are in the cache."""
    snapshots = cached_snapshots(repository)
    recorded = [each for each in snapshots if each.name == getattr(model.config, "_commit_hash", None)]
    candidates = recorded or [each for each in snapshots if any(map(_is_weights, each.rglob("*")))]
    if len(candidates) > 1:
        candidates = [each for each in candidates if not _is_other_model(model, each)] or candidates
    if not candidates:
        return locate(repository, with_weights=False)
    first, *others = (_with_tokenizer(repository, each) for each in candidates)
    if any(read_files(other) != read_files(first) for other in others):
        commits = ", ".join(each.name[:7] for each in candidates)
        raise UnknownTokenizer(f"it may be any of the revisions {commits} of {repository}, whose tokenizers differ")
    return first


def _is_weights(file: Path) -> bool:
    return file.suffix in (".safetensors", ".bin", ".gguf")


def local_origin(model: Any) -> Path | None:
    """None if the model names no place on this machine."""
    name = _name_of(model)
    then, remembered = vars(model).get(_REMEMBERED, (None, None))
    name = remembered if remembered and then == name else name
    return path if name and (path := Path(name).expanduser()).exists() else None


def origin_of(model: Any) -> Path | None:
    """None for a model that was not loaded, or is not from transformers. FileNotFoundError if the place is gone."""
    if library_of(model) != "transformers":
        return None
    local = (found := local_origin(model)) and last_complete(found)
    if local and local.is_dir() and ((local / "config.json").exists() or has_tokenizer(local)):
        return local
    if not (name := local or model.name_or_path):
        return None
    try:
        is_repository = is_hub_id(name) and not str(name).endswith(".gguf")
        return _loaded_snapshot(model, str(name)) if is_repository else find_origin(name)
    except UnknownTokenizer:
        raise
    except CheckpointError as error:
        raise FileNotFoundError(f"no tokenizer was found at {str(name)!r}") from error


def check_not_resized(model: Any, origin: Path) -> None:
    """Tokens that were added since the model was loaded are in the user's tokenizer alone."""
    before: int | None
    if origin.is_file():
        from qruntime._checkpoints.gguf.source import read_splits

        before = len(read_splits(origin)[0].strings("tokenizer.ggml.tokens", []))
    else:
        config = (read_json(origin / "config.json") or {}) if has_tokenizer(origin) else {}
        before = (config.get("text_config") or config).get("vocab_size")
    now = getattr(model.config.get_text_config(), "vocab_size", None)
    if before and now and before != now:
        raise UnknownTokenizer(f"its vocabulary has {now} tokens, and had {before} in {origin}")
