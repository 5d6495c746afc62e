"""The places in a model that a checkpoint fills."""

from dataclasses import dataclass, field

from torch import Tensor, nn

from qruntime._checkpoints.files.entries import Expected
from qruntime._model.extras import Extras
from qruntime._model.targets import Owner, Target, find_targets
from qruntime._tensor.arrangement import PLAIN
from qruntime._torch_internals import plain_name, registers, unsaved_buffer_names


@dataclass(eq=False)
class Slot:
    """One parameter or persistent buffer, under each name that it has in the state dict."""

    tensor: Tensor
    target: Target | None
    owners: dict[str, Owner] = field(default_factory=dict)

    @property
    def name(self) -> str:
        return next(iter(self.owners))

    @property
    def is_lookup_table(self) -> bool:
        return self.tensor.dim() == 2 and all(isinstance(owner.module, nn.Embedding) for owner in self.owners.values())

    @property
    def expected(self) -> Expected:
        return Expected(tuple(self.tensor.shape), self.target.arrangement if self.target else PLAIN)


def find_slots(model: nn.Module) -> dict[str, Slot]:
    """By name, in the model's order. Tied names share a Slot. Extras are left out, since they come with a weight."""
    targets = {id(target.weight): target for target in find_targets(model)}
    by_identity: dict[int, Slot] = {}
    slots = {}
    for module_name, module in model.named_modules(remove_duplicate=False):
        if isinstance(module, Extras):
            continue
        for attribute, tensor in (item for register in registers(module) for item in register.items()):
            if tensor is not None and attribute not in unsaved_buffer_names(module):
                owner = Owner(module_name, module, attribute)
                slot = by_identity.setdefault(id(tensor), Slot(tensor, targets.get(id(tensor))))
                slot.owners[plain_name(owner.name)] = owner
                slots[plain_name(owner.name)] = slot
    return slots


def derived_buffers(model: nn.Module) -> dict[str, Owner]:
    """The buffers that a model computes for itself and does not save, such as rotary tables."""
    owners = (
        Owner(module_name, module, attribute)
        for module_name, module in model.named_modules(remove_duplicate=False)
        for attribute in unsaved_buffer_names(module)
        if getattr(module, attribute, None) is not None
    )
    return {plain_name(owner.name): owner for owner in owners}
