"""Find room in a model for the biases that a checkpoint adds to it."""

import torch
from torch import nn

from qruntime._checkpoints.files.entries import Entry, OptionalBias
from qruntime._checkpoints.naming import Slots, match_names
from qruntime._checkpoints.slots import Slot
from qruntime._model.added_bias import add_bias, can_take_bias
from qruntime._model.targets import Owner
from qruntime._torch_internals import plain_name


def _vacancies(model: nn.Module) -> Slots:
    """A slot for each bias that could be added. It holds zeros, and is not yet in the model."""
    slots = {}
    for name, layer in model.named_modules():
        if can_take_bias(layer):
            owner, weight = Owner(name, layer, "bias"), Owner(name, layer, "weight").tensor
            zeros = torch.zeros(weight.shape[0], dtype=weight.dtype, device=weight.device)
            slots[plain_name(owner.name)] = Slot(nn.Parameter(zeros), None, {plain_name(owner.name): owner})
    return slots


def match_with_biases(model: nn.Module, entries: list[Entry], slots: Slots, is_ours: bool) -> list[Entry]:
    """`match_names`, after which `slots` also has the added biases. The model is unchanged until `make_room`."""
    vacancies = _vacancies(model) if any(isinstance(entry, OptionalBias) for entry in entries) else {}
    matched = []
    for entry in match_names(model, entries, slots | vacancies, is_ours):
        if isinstance(entry, OptionalBias) and entry.name in vacancies:
            if not (is_ours or entry.read().any()):
                continue
            slots[entry.name] = vacancies[entry.name]
        matched.append(entry)
    return matched


def make_room(slots: Slots) -> None:
    """Put the added biases into the model, as zeros."""
    for slot in slots.values():
        owner = slot.owners[slot.name]
        if owner.attribute == "bias" and isinstance(slot.tensor, nn.Parameter) and can_take_bias(owner.module):
            add_bias(owner.module, slot.tensor)
