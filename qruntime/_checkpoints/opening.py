"""The way from a path to a `Loader` and a tokenizer, for a GGUF file and for any other checkpoint."""

import os
from pathlib import Path
from typing import Any

import torch
from torch import nn

from qruntime._checkpoints.building import build_model
from qruntime._checkpoints.files.gguf_paths import find_gguf
from qruntime._checkpoints.files.source import Source, locate
from qruntime._checkpoints.loader import Checkpoint, Loader
from qruntime._checkpoints.tokenizers import read_folder_tokenizer
from qruntime._tensor.qtensor import SHOWN_DTYPES


def open_model(
    path: str | os.PathLike[str], gguf_file: str | None, dtype: torch.dtype | None, device: torch.device
) -> Loader:
    """The loader of a new model, whose parameters are still on the meta device."""
    if dtype is not None and dtype not in SHOWN_DTYPES:
        raise TypeError(f"dtype must be a float dtype of 16 bits or more, such as torch.bfloat16, got {dtype!r}")
    if (file := find_gguf(path, gguf_file)) is None:
        return build_model(path, dtype, device)
    from qruntime._checkpoints.gguf.source import GgufSource

    return GgufSource(file).build(dtype, device)


def open_checkpoint(path: str | os.PathLike[str], model: nn.Module) -> Checkpoint:
    """For a model that the caller built."""
    if (file := find_gguf(path)) is None:
        return Checkpoint.of(Source(path))
    from qruntime._checkpoints.gguf.source import GgufSource

    return GgufSource(file).checkpoint(model)


def open_tokenizer(origin: Path) -> Any:
    """From a source's `origin`."""
    if origin.is_dir():
        return read_folder_tokenizer(origin)
    from qruntime._checkpoints.gguf.source import read_splits
    from qruntime._checkpoints.gguf.tokenizer import read_tokenizer

    return read_tokenizer(read_splits(origin)[0])


def find_origin(path: str | os.PathLike[str], gguf_file: str | None = None) -> Path:
    """The folder or the GGUF file that has a checkpoint's tokenizer. Of safetensors on the hub, none is fetched."""
    if (file := find_gguf(path, gguf_file)) is not None:
        return file
    local = locate(path, with_weights=False)
    return local if local.is_dir() else local.parent
