"""Write a language model or an encoder as a GGUF file that llama.cpp runs."""

import collections
import contextlib
import math
import os
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

import gguf
import numpy as np
import torch
from torch import Tensor
from tqdm.auto import tqdm

from qruntime._checkpoints.files.atomic import staged
from qruntime._checkpoints.files.entries import QuantizedEntry
from qruntime._checkpoints.files.gguf_paths import has_gguf_name, splits_of, whole_name
from qruntime._checkpoints.gguf.architectures import family_of_model
from qruntime._checkpoints.gguf.architectures.embedding import DENSE_LAYERS, dense_keys
from qruntime._checkpoints.gguf.blocks import LAYOUTS
from qruntime._checkpoints.gguf.container import NUMBER_DTYPES, PLAIN_DTYPES, Metadata, read_header
from qruntime._checkpoints.gguf.entries import family_tensors
from qruntime._checkpoints.gguf.family import other_modalities
from qruntime._checkpoints.gguf.generation import write_generation
from qruntime._checkpoints.gguf.latent import plan_latent
from qruntime._checkpoints.gguf.packing import plain_type
from qruntime._checkpoints.gguf.places import Place
from qruntime._checkpoints.gguf.planning import Planned, is_unchanged, plan_copy, plan_float, plan_quantized
from qruntime._checkpoints.gguf.source import GgufSource, read_splits
from qruntime._checkpoints.gguf.special_tokens import end_keys
from qruntime._checkpoints.gguf.vocabulary import write_tokenizer
from qruntime._checkpoints.slots import find_slots
from qruntime._checkpoints.tokenizers import has_tokenizer
from qruntime._checkpoints.unrotating import unrotated
from qruntime._errors import CheckpointError
from qruntime._model.report import listed
from qruntime._quant.format import Format
from qruntime._tensor.qtensor import QTensor

_FILE_TYPES = {"F32": "ALL_F32", "MXFP4": "MOSTLY_MXFP4_MOE", **{f"Q{n}_K": f"MOSTLY_Q{n}_K_M" for n in (3, 4, 5)}}


@contextlib.contextmanager
def _refusing(what: str) -> Iterator[None]:
    try:
        yield
    except CheckpointError:
        raise
    except ValueError as error:
        raise CheckpointError(f"{what} cannot be written as GGUF: {error}") from None


def _vocabulary(origin: Path | None, size: int, ends: list[int], architecture: str) -> dict[str, Any]:
    """Empty if there is no tokenizer."""
    if origin is not None and origin.is_file():
        keys = read_splits(origin)[0]
        if len(tokens := keys.strings("tokenizer.ggml.tokens", [])) not in (0, size):
            raise ValueError(f"the tokenizer in {origin} has {len(tokens)} tokens, and the model {size}")
        kept = ("tokenizer.", "general.name", "general.license") if tokens else ()
        return {key: value for key, value in keys.values.items() if key.startswith(kept)}
    return write_tokenizer(origin, size, ends, architecture) if origin is not None and has_tokenizer(origin) else {}


def _with_ends(vocabulary: dict[str, Any], size: int, ends: list[int]) -> dict[str, Any]:
    added = end_keys(Metadata(vocabulary, Path()).under("tokenizer.ggml"), size, ends)
    return vocabulary | {f"tokenizer.ggml.{key}": index for key, index in added.items()}


def _may_hold_weights(file: Path) -> bool:
    """A header that we cannot read may be whole: big-endian, of a later version, or another user's."""
    try:
        with file.open("rb") as stream:
            return stream.read(4) == b"GGUF"
    except OSError:
        return file.is_file()


def replaced_files(file: Path, is_quantized: bool) -> set[str]:
    """The names of the earlier save at this path, whole or in splits. Raises if one of them must not be replaced."""
    whole = file.with_name(whole_name(file.name))
    sets: dict[str, list[Path]] = collections.defaultdict(list)  # By the count in their names.
    for each in splits_of(file):
        sets[each.stem[-5:]].append(each)
    sets[""] = [whole] if os.path.lexists(whole) else []
    if folders := [each for files in sets.values() for each in files if each.is_dir()]:
        raise IsADirectoryError(f"{folders[0]} is a folder, and is in the way of the GGUF file")
    for files in filter(None, sets.values()):
        try:
            types = {tensor.type for each in files for tensor in read_header(each)[1].values()}
        except CheckpointError as error:
            if is_quantized and any(map(_may_hold_weights, files)):
                cause = f"may hold float weights, which a quantized model never replaces ({error})"
                raise FileExistsError(f"{files[0]} {cause}; move it away, or choose another name") from None
            if has_gguf_name(files[0]) or not files[0].exists() or files[0].stat().st_size == 0:
                continue
            raise FileExistsError(f"{files[0]} is not a GGUF file; move it away, or choose another name") from None
        if is_quantized and types and types <= PLAIN_DTYPES.keys():
            cause = "holds float weights, which a quantized model never replaces"
            raise FileExistsError(f"{files[0]} {cause}; move it away, or choose another name")
    return {each.name for files in sets.values() for each in files}


class _Data:
    """Stands in for an array in the writer. numpy's own `tofile` says nothing if its last bytes cannot be written."""

    def __init__(self, array: np.ndarray) -> None:
        self.array, self.nbytes = np.ascontiguousarray(array), array.nbytes

    def tofile(self, stream: BinaryIO) -> None:
        stream.write(self.array.reshape(-1).view(np.uint8).data)


def _add_key(writer: gguf.GGUFWriter, key: str, value: Any) -> None:
    kinds = gguf.GGUFValueType
    if isinstance(value, np.ndarray | list):
        numbers = {dtype: number for number, dtype in NUMBER_DTYPES.items()}
        kind = kinds.STRING if isinstance(value, list) else kinds(numbers[value.dtype])
        if len(value):
            writer.add_key_value(key, value if isinstance(value, list) else value.tolist(), kinds.ARRAY, kind)
    elif type(value) is int and value >= 0:
        writer.add_key_value(key, value, kinds.UINT32 if value < 2**32 else kinds.UINT64)
    else:
        writer.add_key_value(key, value, kinds.get_type(value))


class Export:
    """Making one checks all that does not depend on the weights, so they may still be on the meta device.

    `origin` is the folder or the GGUF file that the model came from, and `tokenizer` the one that has its tokenizer.
    """

    def __init__(self, model: Any, origin: Path | None, tokenizer: Path | None) -> None:
        self.model, generation = model, getattr(model, "generation_config", None)
        with _refusing(f"a {type(model).__name__}"):
            self.family = family_of_model(model)
            self.settings = self.family.write_config(model, origin)
            self.source = GgufSource(origin) if origin is not None and origin.is_file() else None
            size, ends = self.settings.keys["vocab_size"], generation.eos_token_id if generation else None
            ends = [ends] if isinstance(ends, int) else list(ends or ())
            vocabulary = _vocabulary(tokenizer, size, ends, self.family.architecture)
            self.vocabulary = _with_ends(vocabulary or {"tokenizer.ggml.model": "none"}, size, ends)
        inherited = self.source.keys if self.source else None
        self.generation, ignored = write_generation(generation, inherited) if generation else ({}, [])
        self.notes = self.settings.notes
        if ignored:
            self.notes.append(f"llama.cpp ignores the generation config's {', '.join(ignored)}")
        if not vocabulary:
            self.notes.append(f"no tokenizer was found at {model.name_or_path!r}, so the file takes only token ids")

    @staticmethod
    def check_formats(formats: Iterable[Format]) -> None:
        for format in formats:
            with _refusing(str(format)):
                plain_type(format)

    def _weights(self) -> tuple[dict[str, Tensor], dict[str, Place | None]]:
        """Those that the file gets, and their places."""
        slots = find_slots(self.model)
        places = self.family.locate(self.model.config, {name: tuple(slot.tensor.shape) for name, slot in slots.items()})
        if (towers := other_modalities(slots)) and self.source is None:
            self.notes.append("the file has only the language model, and not the vision tower or any other")
        embeddings = [slots[name] for name, place in places.items() if place and place.names == "token_embd.weight"]
        is_tied = slots.get("lm_head.weight") in embeddings and not self.family.needs_head
        left_out = {*towers, *(name for name, place in places.items() if place is None), *["lm_head.weight"] * is_tied}
        return {name: slot.tensor for name, slot in slots.items() if name not in left_out}, places

    def _copies(self, weights: dict[str, Tensor]) -> dict[str, list[Planned]]:
        """A weight that was widened, or whose type is only read, gets its file's blocks if it still equals them."""
        if self.source is None or self.source.architecture != self.family.architecture:
            return {}
        copies, tensors = {}, family_tensors(self.source.file, self.family, self.model)
        for name, place in tensors.places.items():
            weight = weights.get(name)
            if not isinstance(weight, QTensor) or not tensors.stored.keys() >= set(place.tensors):
                continue
            types = {tensors.stored[each].type for each in place.tensors}
            if len(types) == 1 and types <= LAYOUTS.keys() and not place.latent_heads:
                continue
            with contextlib.suppress(ValueError):  # The model's sizes are no longer the file's.
                if isinstance(entry := tensors.entry(name), QuantizedEntry) and is_unchanged(weight, entry):
                    names = (*place.tensors, *filter(None, map(tensors.factor, place.tensors)))
                    copies[name] = [plan_copy(tensors.stored[each]) for each in names]
        return copies

    def _plan_weight(self, place: Place | None, weight: Tensor) -> list[Planned]:
        if place is None:
            raise ValueError(f"llama.cpp's {self.family.architecture} has no such tensor")
        if weight.is_meta:
            raise ValueError("it is on the meta device, and has no values")
        weight = unrotated(weight, Format.parse("int8-g32"))  # Q8_0's own groups, so this adds little error.
        if place.latent_heads:
            return plan_latent(place, weight)
        if isinstance(weight, QTensor) and place.is_matrix:
            return plan_quantized(place, weight)
        return plan_float(place, weight)

    def _plan(self) -> list[Planned]:
        vectors = self.settings.tensors.items()
        plans = [plan for name, vector in vectors for plan in plan_float(Place(name, is_vector=True), vector)]
        weights, places = self._weights()
        copies, losses = self._copies(weights), collections.defaultdict(list)
        for name, weight in weights.items():
            with _refusing(name):
                plans += copies.get(name) or self._plan_weight(places.get(name), weight)
            losses[plans[-1].loss].append(name)
        self.notes += [loss.format(listed(names)) for loss, names in losses.items() if loss]
        if self.source is not None and self.source.architecture == self.family.architecture:
            plans += [plan_copy(tensor) for name, tensor in self.source.gguf_tensors.items() if name in DENSE_LAYERS]
        return plans

    def _metadata(self, plans: list[Planned]) -> dict[str, Any]:
        counts: collections.Counter[str] = collections.Counter()
        for plan in plans:
            counts[plan.type] += math.prod(plan.shape) * plan.name.startswith("blk.")
        usual = counts.most_common(1)[0][0]
        keys = self.settings.keys | dense_keys({plan.name: plan.shape for plan in plans})
        return {
            "general.type": "model",
            "general.file_type": int(gguf.LlamaFileType[_FILE_TYPES.get(usual, f"MOSTLY_{usual}")]),
            "general.quantization_version": gguf.GGML_QUANT_VERSION,
            **{f"{self.family.architecture}.{key}": value for key, value in keys.items()},
            **self.vocabulary,
            **self.settings.other_keys,
            **self.generation,
        }

    @torch.no_grad()
    def write(self, file: Path, split_size: int | None) -> Path:
        """Returns the file, or the first of its splits."""
        plans, obsolete = self._plan(), set[str]()
        is_split = split_size is not None and sum(plan.nbytes for plan in plans) > split_size
        file = file.with_name(whole_name(file.name)) if is_split else file
        with staged(file.parent, obsolete.__contains__) as new:
            obsolete.update(replaced_files(file, any(plan.type not in PLAIN_DTYPES for plan in plans)))
            writer = gguf.GGUFWriter(new / file.name, self.family.architecture)
            for key, value in self._metadata(plans).items():
                _add_key(writer, key, value)
            writer.split_max_size = split_size if split_size and is_split else 0
            for plan in plans:  # With any dtype but uint8, the writer takes the shape as that of the values.
                type = gguf.GGMLQuantizationType[plan.type]
                writer.add_tensor_info(plan.name, plan.shape, np.dtype(np.float32), plan.nbytes, type)
            first = writer.format_shard_names(file)[0]
            with contextlib.closing(writer):
                writer.write_header_to_file()
                writer.write_kv_data_to_file()
                writer.write_ti_data_to_file()
                for plan in tqdm(plans, f"writing {file.name}", unit="weight", delay=2, leave=False, disable=None):
                    writer.write_tensor_data(_Data(plan.make()))
        for note in self.notes:
            warnings.warn(f"{first}: {note}", stacklevel=2)
        return first
