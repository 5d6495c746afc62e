"""`GgufSource`: a GGUF file or its splits, and the model and the tokenizer that it describes."""

import collections
import math
import warnings
from pathlib import Path
from typing import Any

import torch
from torch import nn

from qruntime._checkpoints.building import _BUILD_LOCK, drop_unstored_pooler, restore_buffers
from qruntime._checkpoints.files.entries import Entry
from qruntime._checkpoints.files.gguf_paths import split_names
from qruntime._checkpoints.files.source import Source
from qruntime._checkpoints.gguf.architectures import family_of_file
from qruntime._checkpoints.gguf.architectures.embedding import dense_entries
from qruntime._checkpoints.gguf.codebooks import CODEBOOK_READERS
from qruntime._checkpoints.gguf.container import PLAIN_DTYPES, GgufTensor, Metadata, read_header
from qruntime._checkpoints.gguf.diffusion import diffusion_entries
from qruntime._checkpoints.gguf.entries import family_entries
from qruntime._checkpoints.gguf.family import Family
from qruntime._checkpoints.gguf.generation import read_generation
from qruntime._checkpoints.gguf.settings import File
from qruntime._checkpoints.gguf.t5 import t5_encoder_entries
from qruntime._checkpoints.gguf.unpacking import widened_bytes
from qruntime._checkpoints.loader import Checkpoint, Loader
from qruntime._checkpoints.slots import derived_buffers
from qruntime._model.hf_libraries import config_from_json, new_model, widen_fp32_layers
from qruntime._model.report import format_bytes
from qruntime._tensor.qtensor import SHOWN_DTYPES


def read_splits(file: Path) -> tuple[Metadata, dict[str, GgufTensor]]:
    """The first split's metadata, and the tensors of them all. Any of them may be named."""
    metadata, tensors = read_header(file)
    if (count := metadata.count("split.count", 1, least=0)) <= 1:
        return metadata, tensors
    if len(names := split_names(file.name)) != count:
        raise metadata.error("split.count", f"is {count}, so the file must be named NAME-00001-of-{count:05}.gguf")
    headers, tensors = [], {}
    for number, name in enumerate(names):
        header, own = read_header(file.with_name(name))
        if (header.count("split.no", least=0), header.count("split.count")) != (number, count):
            raise header.error("split.no", f"and split.count do not say that it is split {number + 1} of {count}")
        if twice := own.keys() & tensors.keys():
            raise own[min(twice)].error(f"is also in {tensors[min(twice)].file.name}")
        headers.append(header)
        tensors |= own
    if (total := headers[0].count("split.tensors.count", len(tensors), least=0)) != len(tensors):
        raise headers[0].error("split.tensors.count", f"is {total}, but the splits have {len(tensors)} tensors")
    return headers[0], tensors


class GgufSource(Source):
    """Opening it reads and checks only the headers. The files beside it count for nothing."""

    def __init__(self, file: Path) -> None:
        self.keys, self.gguf_tensors = read_splits(file)
        self.path, self.folder, self.tensors = self.keys.file, file.parent, dict(self.gguf_tensors)
        self.metadata, self.file_metadata = {}, {tensor.file: {} for tensor in self.tensors.values()}
        if (kind := self.keys.text("general.type", "model")) in ("adapter", "imatrix", "mmproj"):
            raise self.error(f"this GGUF file is no whole model: its general.type is {kind!r}")
        if "prism.hadamard.version" in self.keys:
            raise self.error("its weights are rotated as prism.hadamard says, which is not supported")
        self.architecture, self.file = self.keys.text("general.architecture", ""), File(self.keys, self.gguf_tensors)

    @property
    def origin(self) -> Path:
        return self.path

    def json(self, name: str) -> None:
        return None

    def _warn_of_widening(self) -> None:
        if widened := [tensor for tensor in self.gguf_tensors.values() if tensor.type in CODEBOOK_READERS]:
            before = sum(tensor.nbytes for tensor in widened)
            after = sum(widened_bytes(tensor.type, math.prod(tensor.value_shape)) for tensor in widened)
            types = ", ".join(sorted({tensor.type for tensor in widened}))
            sizes = f"their {format_bytes(before)} take up to {format_bytes(after)} of memory, {after / before:.1f}x"
            warnings.warn(f"{self.path}: the weights in {types} are widened to integers: {sizes}", stacklevel=2)

    def _checkpoint(self, entries: list[Entry]) -> Checkpoint:
        self._warn_of_widening()
        return Checkpoint(self, entries, is_ours=False)

    def checkpoint(self, model: nn.Module) -> Checkpoint:
        """For a model that the caller has built."""
        if "token_embd.weight" not in self.tensors and "blk.0.attn_norm.weight" not in self.tensors:
            return self._checkpoint(diffusion_entries(self.keys, self.gguf_tensors, model))
        if self.architecture in ("t5encoder", "t5"):
            return self._checkpoint(t5_encoder_entries(self.file))
        if dense := dense_entries(self.file, model):
            return self._checkpoint(dense)
        family = family_of_file(self.file)
        return self._checkpoint(family_entries(self.file, family, self._meta_model(family, torch.float32)))

    def _usual_dtype(self, family: Family) -> torch.dtype:
        """fp32, in which llama.cpp computes; but a float file keeps the dtype of most of its bytes."""
        sizes: collections.Counter[torch.dtype | None] = collections.Counter()
        for tensor in self.gguf_tensors.values():
            sizes[PLAIN_DTYPES.get(tensor.type)] += tensor.nbytes
        dtype = sizes.most_common(1)[0][0]
        overflows = dtype == torch.float16 and family.overflows_fp16
        return dtype if dtype in SHOWN_DTYPES and None not in sizes and not overflows else torch.float32

    @torch.inference_mode(False)
    def build(self, dtype: torch.dtype | None, device: torch.device) -> Loader:
        """The loader of a new model, whose parameters are still on the meta device."""
        family = family_of_file(self.file)
        model = self._meta_model(family, dtype or self._usual_dtype(family))
        # Only now are the sizes known to be those of the tensors.
        loader = Loader(model, self._checkpoint(family_entries(self.file, family, model)))
        for note in self.file.notes:
            warnings.warn(f"{self.path}: {note}", stacklevel=2)
        restore_buffers(model)
        for owner in derived_buffers(model).values():
            owner.put(owner.tensor.to(device))
        return loader

    def _meta_model(self, family: Family, dtype: torch.dtype) -> nn.Module:
        values = family.read_config(self.file)
        with _BUILD_LOCK:
            import transformers

            if (cls := getattr(transformers, family.model_class, None)) is None:
                raise self.error(f"it needs {family.model_class}, which this version of transformers lacks")
            try:
                config = config_from_json(cls.config_class, values)
                config.name_or_path = str(self.path.absolute())
                with torch.device("meta"):
                    model: Any = new_model(cls, config, dtype)
                if model.can_generate():
                    model.generation_config.update(**read_generation(self.keys))
            except Exception as error:  # Whatever a model's constructor makes of bad values.
                cause = f"{type(error).__name__}: {' '.join(str(error).split())}"
                raise self.error(f"no model can be built from its metadata: {cause}") from error
        drop_unstored_pooler(model, ())
        widen_fp32_layers(model, dtype)
        built: nn.Module = model.eval()
        return built
