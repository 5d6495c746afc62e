"""Entries for the loader, from a file that has llama.cpp's names."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from qruntime._checkpoints.files.entries import Entry, OptionalBias
from qruntime._checkpoints.gguf.family import Family
from qruntime._checkpoints.gguf.latent import latent_entry
from qruntime._checkpoints.gguf.places import Place
from qruntime._checkpoints.gguf.settings import File
from qruntime._checkpoints.gguf.weights import INPUT_FORMAT, Rows, joined_shape, plain_entry, quantized_entry
from qruntime._checkpoints.slots import find_slots
from qruntime._errors import CheckpointError
from qruntime._model.report import listed
from qruntime._quant.packed import Shape

# A file may hold either side, whichever the model has.
_FUSED = {
    "attn_qkv": ("attn_q", "attn_k", "attn_v"),
    "attn_qkv_gate": ("attn_qkv", "attn_gate"),
    "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
    "ffn_gate_up_exps": ("ffn_gate_exps", "ffn_up_exps"),
    "hc_attn_down_inject": ("hc_attn_down", "hc_attn_inject"),
    "hc_ffn_down_inject": ("hc_ffn_down", "hc_ffn_inject"),
}
_TABLES = ("position_embd.weight", "token_types.weight", "per_layer_token_embd.weight")


def _sibling(name: str, layer: str, suffix: str | None = None) -> str:
    """From `blk.3.attn_q.bias`, `blk.3.LAYER.bias`."""
    *block, _, own = name.split(".")
    return ".".join((*block, layer, suffix or own))


class Tensors:
    """Hands out a file's rows, and keeps count of the tensors that no place has taken."""

    def __init__(self, file: File, places: Mapping[str, Place | None], shapes: Mapping[str, Shape]) -> None:
        self.file, self.stored, self.shapes = file, file.tensors, shapes
        self.places = {name: place for name, place in places.items() if place is not None}
        self.left = {name: None for name in file.tensors if name not in file.spare}
        self._heights = {place.names: shapes[name][0] for name, place in self.places.items() if shapes.get(name)}

    def factor(self, name: str) -> str | None:
        """NVFP4's overall scale. Gemma 4's experts have theirs multiplied into a weight of the router."""
        scale = name.removesuffix("weight") + "scale"
        is_own = self.stored[name].type == "NVFP4" and scale in self.stored and scale not in self._heights
        return scale if is_own else None

    def _take(self, name: str, is_vector: bool) -> Rows:
        tensor, factor = self.stored[name], self.factor(name)
        self.left.pop(name, None)
        if tensor.type == "NVFP4":
            for suffix in ("scale", "input_scale"):  # The second serves 4-bit inputs, and ours have 8.
                self.left.pop(name.removesuffix("weight") + suffix, None)
        shape = (*tensor.value_shape, 1) if is_vector else tensor.value_shape
        if 0 in shape:
            raise tensor.error("is empty")
        return Rows(tensor, (1, 1, *shape)[-max(len(shape), 2) :], factor=self.stored[factor] if factor else None)

    def _cut(self, whole: str, parts: list[str], name: str, is_vector: bool) -> Rows:
        rows = self._take(whole, is_vector)
        heights = [self._heights.get(part.rpartition(".")[0] + ".weight", 0) for part in parts]
        # A layer that shares another's keys and values has no use for its own.
        if rows.shape[-2] < sum(heights) or (all(heights) and rows.shape[-2] > sum(heights)):
            raise rows.tensor.error(f"has {rows.shape[-2]} rows, but its parts have {sum(heights)}")
        start = sum(heights[: parts.index(name)])
        return dataclasses.replace(rows, index=torch.arange(start, start + heights[parts.index(name)], device="cpu"))

    def _pieces(self, place: Place) -> list[Rows]:
        """Empty if the file lacks the tensor."""
        names = place.tensors
        if not self.stored.keys().isdisjoint(names):
            if missing := [name for name in names if name not in self.stored]:
                raise self.file.metadata.error(missing[0], "is missing from the tensors")
            return [self._take(name, place.is_vector) for name in names]
        for fused, layers in _FUSED.items() if "." in names[0] else ():
            whole, parts = _sibling(names[0], fused), [_sibling(names[0], layer) for layer in layers]
            if names == [whole] and parts[0] in self.stored:
                return self._pieces(dataclasses.replace(place, names=" ".join(parts)))
            if names == parts and whole in self.stored:
                return [self._take(whole, place.is_vector)]
            if place.names in parts and whole in self.stored:
                return [self._cut(whole, parts, place.names, place.is_vector)]
        return []

    def entry(self, name: str) -> Entry | None:
        place: Place | None = self.places[name]
        while place is not None and not (pieces := self._pieces(place)):
            place = place.otherwise
        if place is None:
            return None
        if place.latent_heads:
            return latent_entry(name, place, *pieces)
        if place.reshaped:
            pieces = [_reshaped(pieces[0], self.shapes[name])]
        is_table = place.names in _TABLES or (place.names == "token_embd.weight" and "output.weight" in self.stored)
        if not (place.is_vector or place.reshaped) and all(piece.stays_packed for piece in pieces):
            return quantized_entry(name, pieces, None if is_table else INPUT_FORMAT, place.rows, place.columns)
        return _float_entry(name, place, pieces, self.shapes[name] if place.reshaped else None)

    def entries(self) -> list[Entry]:
        """All of them. The loader finds out which are missing."""
        entries = [entry for name in self.places if (entry := self.entry(name)) is not None]
        if left := list(self.left):
            raise CheckpointError(f"{self.stored[left[0]].file}: the model has no place for {listed(left)}")
        return entries


def _reshaped(rows: Rows, shape: Shape) -> Rows:
    if math.prod(rows.shape) != math.prod(shape):
        raise rows.tensor.error(f"has the shape {rows.tensor.value_shape}, but the model expects {shape}")
    return Rows(rows.tensor, (shape[0], math.prod(shape[1:])))


def _float_entry(name: str, place: Place, pieces: list[Rows], shape: Shape | None) -> Entry:
    *stack, rows, columns = joined_shape(pieces)

    def finish(values: Tensor) -> Tensor:
        values = values.index_select(-2, place.rows(rows)) if place.rows else values
        values = values.index_select(-1, place.columns(columns)) if place.columns else values
        values = place.change.from_file(values.float()) if place.change else values
        return values.mT if place.is_transposed else values

    sides = (rows,) if place.is_vector else (columns, rows) if place.is_transposed else (rows, columns)
    entry = plain_entry(name, pieces, shape or (*stack, *sides), finish)
    return OptionalBias(**vars(entry)) if name.endswith(".bias") else entry


def family_tensors(file: File, family: Family, model: Any) -> Tensors:
    """The model gives the names and the shapes, and may be on the meta device."""
    shapes = {name: tuple(slot.tensor.shape) for name, slot in find_slots(model).items()}
    return Tensors(file, family.locate(model.config, shapes), shapes)


def family_entries(file: File, family: Family, model: Any) -> list[Entry]:
    others = [entry for setting in family.settings for entry in setting.entries(file, model)]
    return family_tensors(file, family, model).entries() + others
