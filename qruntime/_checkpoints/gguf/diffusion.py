"""Entries for a file that keeps its model's own names, as those of ComfyUI-GGUF and stable-diffusion.cpp do."""

import bisect
import itertools
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from qruntime._checkpoints.files.entries import Entry, PlainEntry
from qruntime._checkpoints.gguf.container import GgufTensor, Metadata
from qruntime._checkpoints.gguf.weights import INPUT_FORMAT, Rows, joined_shape, plain_entry, quantized_entry
from qruntime._checkpoints.slots import Slot, find_slots
from qruntime._errors import CheckpointError
from qruntime._model.hf_libraries import library_of
from qruntime._quant.packed import Shape

_DENOISER = "model.diffusion_model."
# Row numbers are this far apart, so that any arithmetic on them shows.
_SPACING = 1_000_003

Found = tuple[list[Rows], Shape]
"""The rows of one tensor of the model, and the shape that the file gives it."""


def _true_shape(tensor: GgufTensor, metadata: Metadata) -> Shape:
    """A tensor whose rows are not whole blocks may have been given other rows."""
    if (key := f"comfy.gguf.orig_shape.{tensor.name}") not in metadata:
        return tensor.value_shape
    sizes = metadata.get(key)
    is_shape = isinstance(sizes, np.ndarray) and sizes.dtype.kind in "iu" and len(sizes) <= 8 and (sizes > 0).all()
    if not is_shape or math.prod(sizes.tolist()) != math.prod(tensor.value_shape):
        raise metadata.error(key, f"is no shape for a tensor of {math.prod(tensor.value_shape)} values")
    return tuple(sizes.tolist())


def _as_rows(tensor: GgufTensor, shape: Shape) -> Rows:
    return Rows(tensor, (math.prod(shape[:1]), math.prod(shape[1:])))


def _is_same_but_for_ggml(stored: Shape, wanted: Shape) -> bool:
    """ggml has four axes. Its tools drop or add axes of 1, and merge the first two of five."""
    merged = (math.prod(wanted[:-3]), *wanted[-3:])
    return [size for size in stored if size != 1] in ([size for size in each if size != 1] for each in (wanted, merged))


def _entry(name: str, pieces: list[Rows], shape: Shape, slot: Slot | None) -> Entry:
    target = slot.target if slot else None
    if slot and _is_same_but_for_ggml(shape, slot.expected.shape):
        shape = slot.expected.shape
        if len(pieces) == 1 and pieces[0].index is None:
            is_stack = target is not None and target.role == "experts"
            pieces = [Rows(pieces[0].tensor, shape) if is_stack else _as_rows(pieces[0].tensor, shape)]
    is_by_output = target.arrangement.kind in ("plain", "conv") and target.role != "other" if target else False
    fits = slot is None or shape == slot.expected.shape
    if fits and (is_by_output or (len(shape) == 2 and target is None)) and all(piece.stays_packed for piece in pieces):
        takes_inputs = target is None or target.role not in ("conv", "embedding")
        return quantized_entry(name, pieces, INPUT_FORMAT if takes_inputs else None)
    return plain_entry(name, pieces, shape, lambda values: values)


def _renaming_of(model: nn.Module) -> Any:
    """diffusers' function that takes a checkpoint of this model from its original names to diffusers' own."""
    if library_of(model) != "diffusers":
        return None
    from diffusers.loaders.single_file_model import SINGLE_FILE_LOADABLE_CLASSES as known

    return next((known[c.__name__]["checkpoint_mapping_fn"] for c in type(model).__mro__ if c.__name__ in known), None)


def _renamed(rename: Any, config: Any, found: dict[str, Found]) -> dict[str, Found | Tensor]:
    """That function cuts and reorders rows. It is given each matrix as the numbers of its rows, and vectors as such."""
    matrices = {name: (pieces[0], shape) for name, (pieces, shape) in found.items() if len(shape) > 1}
    in_order = list(matrices.values())
    starts = [0, *itertools.accumulate(shape[0] for _, shape in in_order)]
    given = {name: pieces[0].values().view(shape) for name, (pieces, shape) in found.items() if len(shape) < 2}
    for start, (name, (_, shape)) in zip(starts, matrices.items(), strict=False):
        numbers = torch.arange(start + 1, start + 1 + shape[0], device="cpu") * _SPACING
        given[name] = numbers.view(-1, *[1] * (len(shape) - 1))

    def rows_of(name: str, numbers: Tensor) -> Found:
        if numbers.numel() != len(numbers) or (numbers % _SPACING).any() or not len(numbers):
            raise ValueError(f"it makes {name} of more than whole rows")
        rows, pieces = numbers.flatten() // _SPACING - 1, []
        while len(rows):
            which = bisect.bisect_right(starts, int(rows[0])) - 1
            (whole, shape), own = in_order[which], rows - starts[which]
            count = int(((own >= 0) & (own < shape[0])).cumprod(0).sum())
            is_all = torch.equal(own[:count], torch.arange(shape[0], device="cpu"))
            pieces.append(whole if is_all else Rows(whole.tensor, whole.whole_shape, own[:count]))
            rows = rows[count:]
        return pieces, (joined_shape(pieces)[0], *shape[1:])

    return {
        name: rows_of(name, value) if value.dtype == torch.int64 and value.dim() > 1 else value
        for name, value in rename(checkpoint=given, config=config).items()
        if value is not None
    }


def diffusion_entries(metadata: Metadata, tensors: Mapping[str, GgufTensor], model: Any) -> list[Entry]:
    slots = find_slots(model)
    shapes = {name: _true_shape(tensor, metadata) for name, tensor in tensors.items()}
    in_file: dict[str, Found] = {name: ([_as_rows(tensors[name], shape)], shape) for name, shape in shapes.items()}
    found: Mapping[str, Found | Tensor] = in_file
    if slots.keys().isdisjoint(in_file) and any(name.startswith(_DENOISER) for name in in_file):
        in_file = {name.removeprefix(_DENOISER): each for name, each in in_file.items() if name.startswith(_DENOISER)}
        found = in_file
    if not in_file.keys() <= slots.keys() and (rename := _renaming_of(model)):
        prefix = _DENOISER * (rename.__name__ == "convert_ldm_unet_checkpoint")  # This one alone insists on it.
        try:
            renamed = _renamed(rename, model.config, {prefix + name: each for name, each in in_file.items()})
            found = max(found, renamed, key=lambda each: len(each.keys() & slots.keys()))
        except CheckpointError:
            raise
        except Exception as error:  # Whatever it makes of another model's tensors.
            if len(in_file.keys() & slots.keys()) < len(in_file) // 2:
                cause = f"diffusers cannot rename its tensors for a {type(model).__name__}: {error!r}"
                raise CheckpointError(f"{metadata.file}: {cause}") from error
    return [
        PlainEntry(name, metadata.file, tuple(each.shape), each.dtype, each.clone)
        if isinstance(each, Tensor)
        else _entry(name, *each, slots.get(name))
        for name, each in found.items()
    ]
