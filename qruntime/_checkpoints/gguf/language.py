"""Entries for a file that has llama.cpp's names, as every language model does."""

import dataclasses
from collections.abc import Mapping

import torch
from torch import Tensor

from qruntime._checkpoints.files.entries import Entry, OptionalBias
from qruntime._checkpoints.gguf.configs import read_sizes
from qruntime._checkpoints.gguf.container import GgufTensor, Metadata
from qruntime._checkpoints.gguf.families import Family, Place
from qruntime._checkpoints.gguf.rope import FACTOR_TENSORS
from qruntime._checkpoints.gguf.weights import INPUT_FORMAT, Rows, joined_shape, plain_entry, quantized_entry
from qruntime._errors import CheckpointError
from qruntime._model.report import listed


class Tensors:
    """Hands out rows by name, and keeps count of the tensors that no place has taken."""

    def __init__(self, tensors: Mapping[str, GgufTensor]) -> None:
        self.tensors, self.left = tensors, {name: None for name in tensors if name not in FACTOR_TENSORS}
        self.thirds: dict[str, tuple[str, int, int, int]] = {}

    def divide_qkv(self, layers: int, queries: int, keys: int) -> None:
        """For a model that holds the three apart, where the file may not."""
        spans = {"q": (0, queries), "k": (queries, queries + keys), "v": (queries + keys, queries + 2 * keys)}
        for prefix, suffix in ((f"blk.{index}.attn_", each) for index in range(layers) for each in ("weight", "bias")):
            if (whole := f"{prefix}qkv.{suffix}") in self.tensors:
                self.thirds |= {f"{prefix}{x}.{suffix}": (whole, *spans[x], spans["v"][1]) for x in spans}

    def __contains__(self, name: str) -> bool:
        return name in self.tensors or name in self.thirds

    def take(self, name: str, is_vector: bool) -> Rows:
        if name not in self.tensors:
            whole, start, stop, total = self.thirds[name]
            rows = self.take(whole, is_vector)
            if rows.shape[-2] != total:
                raise rows.tensor.error(f"has {rows.shape[-2]} rows, but q, k and v have {total}")
            return dataclasses.replace(rows, index=torch.arange(start, stop, device="cpu"))
        tensor, factor, layer = self.tensors[name], None, name.removesuffix(".weight")
        self.left.pop(name, None)
        if tensor.type == "NVFP4":
            factor = self.tensors.get(f"{layer}.scale")
            for suffix in ("scale", "input_scale"):  # The second serves 4-bit inputs, and ours have 8.
                self.left.pop(f"{layer}.{suffix}", None)
        shape = (*tensor.value_shape, 1) if is_vector else tensor.value_shape
        if 0 in shape:
            raise tensor.error("is empty")
        return Rows(tensor, (1, 1, *shape)[-max(len(shape), 2) :], factor=factor)


def _entry(name: str, place: Place, pieces: list[Rows], is_table: bool) -> Entry:
    *stack, rows, columns = joined_shape(pieces)
    if not place.is_vector and all(piece.stays_packed for piece in pieces):
        return quantized_entry(name, pieces, None if is_table else INPUT_FORMAT, lambda: place.order(rows))

    def finish(values: Tensor) -> Tensor:
        values = values if (order := place.order(rows)) is None else values.index_select(-2, order)
        values = values.float() - place.shift if place.shift else values
        return values.mT if place.is_transposed else values

    sides = (rows,) if place.is_vector else (columns, rows) if place.is_transposed else (rows, columns)
    entry = plain_entry(name, pieces, (*stack, *sides), finish)
    return OptionalBias(**vars(entry)) if name.endswith(".bias") else entry


def placed_entries(places: Mapping[str, Place], tensors: Tensors, metadata: Metadata) -> list[Entry]:
    entries, tables = [], {"position_embd.weight", *["token_embd.weight"] * ("output.weight" in tensors)}
    for name, place in places.items():
        names = next((names for names in (place.names, place.other_names) if any(map(tensors.__contains__, names))), ())
        if missing := [each for each in names if each not in tensors]:
            raise metadata.error(missing[0], "is missing from the tensors")
        if names:
            pieces = [tensors.take(each, place.is_vector) for each in names]
            entries.append(_entry(name, place, pieces, names[0] in tables))
    if left := list(tensors.left):
        raise CheckpointError(f"{tensors.tensors[left[0]].file}: the model has no place for {listed(left)}")
    return entries


def language_entries(metadata: Metadata, tensors: Mapping[str, GgufTensor], family: Family) -> list[Entry]:
    layers, heads, kv_heads, head_size = read_sizes(metadata.under(metadata.text("general.architecture")))
    found = Tensors(tensors)
    if "attn_qkv" not in family.block.values():
        found.divide_qkv(layers, heads * head_size, kv_heads * head_size)
    return placed_entries(family.places(layers, heads, kv_heads), found, metadata)
