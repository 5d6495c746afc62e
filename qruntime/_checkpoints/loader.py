"""`Loader`: a checkpoint matched to a model. All is checked and read before the model is changed."""

import dataclasses
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from tqdm.auto import tqdm

from qruntime._checkpoints import own_format
from qruntime._checkpoints.added_biases import make_room, match_with_biases
from qruntime._checkpoints.entry_checks import (
    blaming,
    check_shape,
    check_transform,
    combined,
    entry_error,
    fitted_extras,
    read_quantized,
)
from qruntime._checkpoints.files.entries import (
    Entry,
    Expected,
    ExtrasEntry,
    PlainEntry,
    QuantizedEntry,
    read_plain,
)
from qruntime._checkpoints.files.source import Source
from qruntime._checkpoints.slots import Slot, find_slots
from qruntime._checkpoints.tables import may_be_large, read_table
from qruntime._errors import CheckpointError
from qruntime._model.extras import Extras, set_extras
from qruntime._model.heap import trimming
from qruntime._model.hf_libraries import library_of
from qruntime._model.install import set_weight
from qruntime._model.interrupts import uninterrupted
from qruntime._model.offload import side_tables, stays_on_host
from qruntime._model.report import listed
from qruntime._model.targets import Owner
from qruntime._quant.format import Format
from qruntime._quant.packed import Packed
from qruntime._quant.slicing import Slice
from qruntime._tensor.arrangement import PLAIN, TRANSPOSED, Arrangement
from qruntime._tensor.qtensor import SHOWN_DTYPES, QTensor, float_values, wrap
from qruntime._torch_internals import registers

_TRIM_ELEMENTS = 1 << 26

Formats = dict[str, tuple[Format, Format | None]]
"""The format of each quantized parameter, by name, and that of its inputs."""


class Description(NamedTuple):
    """All that decides where a weight can be cut."""

    format: Format
    input_format: Format | None
    rotation: int


@dataclass(frozen=True)
class Checkpoint:
    source: Source
    entries: list[Entry]
    is_ours: bool

    @staticmethod
    def of(source: Source) -> "Checkpoint":
        if own_format.is_ours(source):
            return Checkpoint(source, list(own_format.read_entries(source)), True)
        from qruntime._checkpoints.foreign.detect import find_reader  # Deferred: it imports every reader.

        return Checkpoint(source, list((find_reader(source) or read_plain)(source)), False)

    @property
    def part_names(self) -> set[str]:
        """The tensors that the reader consumes itself, and that a model has no place for."""
        return self.source.tensors.keys() - {entry.name for entry in self.entries}

    @property
    def is_quantized(self) -> bool:
        return any(isinstance(entry, QuantizedEntry) for entry in self.entries)


@dataclass(frozen=True)
class Loaded:
    """A value that is ready to go into the model, with the extras of each layer that holds it."""

    tensor: Tensor
    extras: dict[str, Extras] = dataclasses.field(default_factory=dict)


def _stored_slice(part: Slice, arrangement: Arrangement, rank: int) -> Slice:
    if arrangement.unstacked:
        raise ValueError("quantized experts that are shown as one matrix cannot be sliced")
    if arrangement not in (PLAIN, TRANSPOSED) and (part.axis > 0 or "transposed" in arrangement.kind):
        raise ValueError("a quantized convolution can be sliced only by its outputs")
    return dataclasses.replace(part, axis=rank + arrangement.stored_axis(part.axis - rank))


class Loader:
    """With `strict`, every tensor of the model must be in the checkpoint, and nothing else."""

    def __init__(self, model: nn.Module, checkpoint: Checkpoint, strict: bool = True) -> None:
        self.model, self.checkpoint = model, checkpoint
        self.slots = find_slots(model)
        self.entries: dict[str, PlainEntry | QuantizedEntry] = {}
        self.keeps_dtypes = False
        """Whether tensors keep the dtypes that they were saved with, and do not take the model's."""
        self._extras: dict[str, ExtrasEntry] = {}
        self._on_disk: dict[Slot, Tensor | None] = {}
        unknown = []
        for entry in match_with_biases(model, checkpoint.entries, self.slots, checkpoint.is_ours):
            table: dict[str, Any] = self._extras if isinstance(entry, ExtrasEntry) else self.entries
            if entry.name in table:
                raise entry_error(entry, "two tensors of the checkpoint stand for this one")
            if entry.name in self.slots:
                table[entry.name] = entry
            else:
                unknown.append(entry)
        if strict:
            self._check_names(unknown)
        for name, entry in self.entries.items():
            check_shape(entry, self.slots[name].expected)
            self._check_dtype(entry)

    def _check_names(self, unknown: list[Entry]) -> None:
        slots = dict.fromkeys(self.slots.values())
        missing = [slot.name for slot in slots if self.entries.keys().isdisjoint(slot.owners)]
        lack = f"missing keys, which the model needs: {listed(missing)}" if missing else ""
        if unknown:
            excess = f"unknown keys, which the model has no place for: {listed([entry.name for entry in unknown])}"
            raise CheckpointError(f"{unknown[0].file}: {excess}{'; ' if lack else ''}{lack}")
        if missing:
            raise self.checkpoint.source.error(lack)

    def _check_dtype(self, entry: PlainEntry | QuantizedEntry) -> None:
        wanted = self.slots[entry.name].tensor
        if isinstance(entry, QuantizedEntry):
            if wanted.dtype not in SHOWN_DTYPES:
                raise entry_error(entry, f"is quantized, but the model holds it as {wanted.dtype}")
        elif isinstance(wanted, nn.Parameter) and wanted.is_floating_point() and not entry.dtype.is_floating_point:
            raise entry_error(entry, f"is {entry.dtype} with no scales that any reader knows, but a float is expected")

    def formats(self) -> Formats:
        """Of each quantized weight and its inputs."""
        return {name: described[:2] for name, described in self.describe().items()}

    def describe(self) -> dict[str, Description]:
        """Each quantized weight. Where the headers do not tell, the weight is read to find out."""
        found = {}
        for name, entry in self.entries.items():
            if isinstance(entry, QuantizedEntry) and entry.formats is not None:
                found[name] = Description(*entry.formats, entry.rotation)
            elif isinstance(entry, QuantizedEntry):
                weight = read_quantized(entry, self.slots[name].expected)
                found[name] = Description(weight.packed.format, weight.input_format, weight.transform.rotation)
        return found

    def _entry(self, name: str) -> PlainEntry | QuantizedEntry:
        """The checkpoint may have a tied tensor under another of its names."""
        return next(self.entries[each] for each in (name, *self.slots[name].owners) if each in self.entries)

    def read(self, name: str, device: torch.device | None = None, part: Slice | None = None) -> Loaded:
        """One tensor, or a slice along an axis of the layer's own shape. By default it goes where the model's is."""
        slot, entry = self.slots[name], self._entry(name)
        if stays_on_host(slot.owners[name].module):
            device = torch.device("cpu")
        device = device or (torch.device("cpu") if slot.tensor.is_meta else slot.tensor.device)
        dtype = (slot.target.weight if slot.target else slot.tensor).dtype  # transformers may have replaced it since.
        if self.keeps_dtypes and entry.dtype is not None and (dtype.is_floating_point == entry.dtype.is_floating_point):
            dtype = entry.dtype
        with blaming(entry):
            if part is None and (table := self._table_on_disk(name, dtype, device)) is not None:
                return Loaded(table)
            if isinstance(entry, QuantizedEntry):
                return self._read_quantized(name, entry, dtype, device, part)
            if part is None:
                values = entry.read()
            else:
                part.of_shape(entry.shape)  # Refuses one that lies outside.
                values = entry.read_slice(part) if entry.read_slice else entry.read()[part.index].clone()
        return Loaded(values.to(dtype).to(device))

    def _table_on_disk(self, name: str, dtype: torch.dtype, device: torch.device) -> Tensor | None:
        """A conversion reads a weight several times, and this may be a large copy, so it is made only once."""
        slot = self.slots[name]
        if not (slot.is_lookup_table and may_be_large(slot.expected.shape, dtype)):
            return None
        if len(slot.owners) > 1 or name in self._extras:
            return None
        if device.type != "cpu" and slot.owners[name].module not in side_tables(self.model):
            return None
        if slot not in self._on_disk:
            self._on_disk[slot] = read_table(self._entry(name), slot.expected, dtype)
        return self._on_disk[slot]

    def _read_quantized(
        self, name: str, entry: QuantizedEntry, dtype: torch.dtype, device: torch.device, part: Slice | None
    ) -> Loaded:
        slot = self.slots[name]
        shape = slot.expected.shape if part is None else part.of_shape(slot.expected.shape)
        stored_part = part and _stored_slice(part, (entry.described or slot.expected).arrangement, len(shape))
        weight = read_quantized(entry, slot.expected, stored_part)
        whole = Expected(slot.expected.shape, weight.arrangement or slot.expected.arrangement)
        found = {each: self._extras[each].read() for each in slot.owners if each in self._extras}
        if name in found:
            check_transform(own := found[name][0], whole)
            own = own if stored_part is None else own.sliced(stored_part, whole.stored_shape).map(torch.clone)
            weight = dataclasses.replace(weight, transform=combined(weight.transform, own))
        packed = weight.packed
        packed = Packed(packed.encoding, packed.shape, tuple(part.contiguous().to(device) for part in packed.parts))
        q = wrap(packed, dtype, whole.arrangement, shape, weight.input_format, weight.transform)
        is_matrix = slot.target is not None and (slot.target.role != "other" or len(shape) == 2)
        if not (is_matrix or self.checkpoint.is_ours):  # Some writers cast norms and biases to fp8 too.
            return Loaded(float_values(q))
        given = {entry.name: weight.extras} | {each: scales for each, (_, scales) in found.items()}
        fitted = {each: fitted_extras(given.get(each), owner, weight) for each, owner in slot.owners.items()}
        return Loaded(q, {each: extras.to(device) for each, extras in fitted.items() if extras is not None})

    @torch.inference_mode(False)
    def load(
        self,
        device: torch.device | None = None,
        slices: Mapping[str, tuple[int, int, int]] | None = None,
        leave: Collection[str] = (),
    ) -> None:
        """Read everything but `leave`, and only then put it in. `slices` holds (axis, start, stop) by name."""
        staged: list[tuple[dict[str, Owner], Loaded]] = []
        slots = [slot for slot in dict.fromkeys(self.slots.values()) if not any(name in leave for name in slot.owners)]
        slots.sort(key=lambda slot: -slot.tensor.numel())  # Repacking holds a weight twice, so the largest go first.
        progress = tqdm(slots, "loading", unit="tensor", delay=2, leave=False, disable=None)
        for slot in trimming(progress, lambda slot: slot.tensor.numel(), _TRIM_ELEMENTS):
            part = next((Slice(*slices[name]) for name in slot.owners if slices and name in slices), None)
            names = [name for name in slot.owners if name in self.entries]
            if names and any(self._extras[name].changes_weight for name in slot.owners if name in self._extras):
                names = list(slot.owners)  # Tied weights may then differ.
            values = {name: self.read(name, device, part) for name in names}
            staged += _by_value(slot, values)
        with uninterrupted():
            make_room(self.slots)
            for owners, loaded in staged:
                self._install(owners, loaded)

    def _install(self, owners: dict[str, Owner], loaded: Loaded) -> None:
        slot = self.slots[next(iter(owners))]
        if len(owners) < len(slot.owners):
            _forget_tie(self.model, slot)
        _put(list(owners.values()), slot.tensor, loaded.tensor, is_sole_heir=len(owners) == len(slot.owners))
        install_extras(owners, loaded)


def install_extras(owners: dict[str, Owner], loaded: Loaded) -> None:
    for name, owner in owners.items():
        set_extras(owner.module, loaded.extras.get(name), owner.attribute)


def _is_same(a: Tensor, b: Tensor) -> bool:
    if isinstance(a, QTensor) and isinstance(b, QTensor):
        pairs = zip(a._contents.tensors, b._contents.tensors, strict=True)
        return a.__tensor_flatten__() == b.__tensor_flatten__() and all(
            torch.equal(x.flatten().view(torch.uint8), y.flatten().view(torch.uint8)) for x, y in pairs
        )
    return type(a) is type(b) and torch.equal(a, b)


def _by_value(slot: Slot, values: dict[str, Loaded]) -> list[tuple[dict[str, Owner], Loaded]]:
    """Tied names stay tied, unless the checkpoint gives them different values, such as a quantized head."""
    if not values:
        return []
    (_, first), *others = values.items()
    apart = {name: loaded for name, loaded in others if not _is_same(first.tensor, loaded.tensor)}
    extras = {name: loaded.extras[name] for name in slot.owners if name in (loaded := values.get(name, first)).extras}
    tied = {name: owner for name, owner in slot.owners.items() if name not in apart}
    return [(tied, Loaded(first.tensor, extras)), *(({name: slot.owners[name]}, apart[name]) for name in apart)]


def _forget_tie(model: Any, slot: Slot) -> None:
    """Or transformers would tie them again."""
    if library_of(model) == "transformers":
        for name in slot.owners:
            model.all_tied_weights_keys.pop(name, None)
        if slot.target is not None and slot.target.role == "head":
            model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = False


def _put(owners: list[Owner], old: Tensor, new: Tensor, is_sole_heir: bool) -> None:
    is_parameter = owners[0].attribute in registers(owners[0].module)[0]
    if is_parameter and isinstance(new, QTensor):
        set_weight(owners, new)
        return
    is_alike = type(old) in (Tensor, nn.Parameter) and type(new) is Tensor and old.device == new.device
    if is_alike and is_sole_heir and not old.is_inference():
        old.data = new  # An optimizer or a hook that holds the parameter keeps working.
        return
    value = nn.Parameter(new, old.requires_grad and new.is_floating_point()) if is_parameter else new
    for owner in owners:
        owner.put(value)
