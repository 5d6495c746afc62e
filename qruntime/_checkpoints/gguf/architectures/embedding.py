"""What an embedding model has after its last hidden state. transformers leaves all of it to the caller."""

import os
from pathlib import Path

from torch import nn

from qruntime._checkpoints.files.entries import Entry
from qruntime._checkpoints.gguf.entries import Tensors
from qruntime._checkpoints.gguf.places import Place
from qruntime._checkpoints.gguf.settings import Config, File, Setting, Written
from qruntime._checkpoints.pooling import pooling_modes

_POOLINGS = {1: "mean", 2: "cls", 3: "lasttoken"}
DENSE_LAYERS = ("dense_2.weight", "dense_3.weight")


def is_pooled(file: File) -> bool:
    return file.keys.count("pooling_type", 0, least=0) in _POOLINGS


class Pooling(Setting):
    """The config keeps it as `pooling_mode`, with sentence-transformers' names."""

    def read(self, file: File, config: Config) -> None:
        if is_pooled(file):
            config.pooling_mode = _POOLINGS[file.keys.count("pooling_type")]

    def write(self, config: Config, out: Written) -> None:
        stored = pooling_modes(out.origin) if out.origin and out.origin.is_dir() else []
        mode = getattr(config, "pooling_mode", None) or " and ".join(stored)
        out.keys["pooling_type"] = next((number for number, name in _POOLINGS.items() if name == mode), 0)
        if not out.keys["pooling_type"]:
            modes = ", ".join(_POOLINGS.values())
            out.notes.append(f"llama.cpp will need --pooling, since the config has no pooling_mode among {modes}")


class DenseLayers(Setting):
    """EmbeddingGemma's two matrices for the pooled vector. The config keeps their shapes as `dense_layers`."""

    def read(self, file: File, config: Config) -> None:
        file.spare.update(DENSE_LAYERS)
        if shapes := [list(file.tensors[name].value_shape[::-1]) for name in DENSE_LAYERS if name in file.tensors]:
            config.dense_layers = shapes
            file.notes.append(
                "the dense layers that follow the pooling are no part of transformers' model; read them with "
                "load_into(nn.Sequential(*(nn.Linear(*each, bias=False) for each in config.dense_layers)), file)"
            )

    def write(self, config: Config, out: Written) -> None:
        """Those of the model's own GGUF file are copied."""
        origin = out.origin or Path(os.devnull)
        if not origin.is_file() and (hasattr(config, "dense_layers") or (origin / "2_Dense").exists()):
            out.notes.append("the file lacks the dense layers that follow the pooling, and so gives other embeddings")


def dense_keys(shapes: dict[str, tuple[int, ...]]) -> dict[str, int]:
    """From the shapes of a file's tensors. llama.cpp takes those of the dense layers from these keys."""
    return {
        f"{name.removesuffix('.weight')}_feat_{side}": size
        for name in DENSE_LAYERS
        if name in shapes
        for side, size in zip(("out", "in"), shapes[name], strict=True)
    }


def dense_entries(file: File, model: nn.Module) -> list[Entry]:
    """Empty unless the model is a `Sequential` for those layers."""
    names = [name for name in DENSE_LAYERS if name in file.tensors and type(model) is nn.Sequential]
    places = {f"{index}.weight": Place(name) for index, name in enumerate(names)}
    return Tensors(File(file.metadata, {name: file.tensors[name] for name in names}), places, {}).entries()
