"""What opens the files of earlier releases. tests/release holds such files, and lists the names that pickles hold.

Release 0.1.0 kept a weight's permutation and low-rank factors beside it, in the layer's `extras`. They are now the
weight's `Transform`, and are moved there when a folder, a state dict or a pickled model is read.
"""

import importlib
import sys
import threading
import types
import weakref
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor, nn

from qruntime._quant.transform import FILE_NAMES, Transform
from qruntime._tensor.arrangement import PLAIN
from qruntime._tensor.qtensor import QTensor, transformed, with_transform
from qruntime._torch_internals import registers, submodules

_MOVED = {"qruntime._blocks": "qruntime._optimize", "qruntime._blocks.optimizing": "qruntime._optimize.optimizing"}
"""Modules that pickles name, and where they are now."""
OLD_EXTRAS = {name: field for name, field in FILE_NAMES.items() if field != "channel_scale"}
"""The tensors that lay beside a weight, each with its field in a `Transform`."""


class _MovedModule(types.ModuleType):
    def __getattr__(self, name: str) -> object:
        if name.startswith("__"):  # Tools that look through `sys.modules` must not cause an import.
            raise AttributeError(name)
        return getattr(importlib.import_module(_MOVED[self.__name__]), name)


sys.modules.update({name: _MovedModule(name) for name in _MOVED})


def old_transform(extras: Mapping[str, Tensor | None]) -> Transform:
    """From the tensors of a layer's extras, by name."""
    fields: dict[str, Any] = {field: extras.get(name) for name, field in OLD_EXTRAS.items()}
    return Transform(**fields)


def upgrade_state_dict(state: dict[str, Tensor], weight_key: str, extras_key: str, current: Tensor | None) -> None:
    """Move old extras into the state dict's weight, which is about to replace `current`."""
    keys = {name: f"{extras_key}.{name}" for name in OLD_EXTRAS}
    if weight_key not in state or state.keys().isdisjoint(keys.values()):
        return
    transform = old_transform({name: state.pop(key, None) for name, key in keys.items()})
    transform.check_values()
    weight = state[weight_key]
    if isinstance(weight, QTensor):
        state[weight_key] = with_transform(weight, transform)
    else:
        arrangement = current._arrangement if isinstance(current, QTensor) else PLAIN
        values = transformed(arrangement.store(weight.float()), transform, arrangement, weight.shape)
        state[weight_key] = values.to(weight.dtype)


Attach = Callable[[nn.Module, Any, str], None]
"""Gives a layer these extras, for the weight of this name."""

_torch_set_state = nn.Module.__setstate__
_waiting: dict[int, tuple[Callable[[str], str], Attach]] = {}
"""By the id of old extras whose layer has not been unpickled yet."""
_LOCK = threading.RLock()


class _UnpicklingMarker:
    """It lives as long as the unpickler, whose memo holds the state that this is put in."""


def upgrade_pickled_extras(
    extras: nn.Module, state: dict[str, Any], weight_name: Callable[[str], str], attach: Attach
) -> None:
    """If these extras are old ones, move their tensors into their layer's weight.

    Pickle restores that layer later, and it may be of any class. So `nn.Module.__setstate__` is replaced until the
    layer arrives, or at the latest until the unpickling ends.
    """
    if registers(extras)[1].keys().isdisjoint(OLD_EXTRAS):
        return
    state["unpickling"] = marker = _UnpicklingMarker()
    weakref.finalize(marker, _stop_waiting, id(extras))
    with _LOCK:
        _waiting[id(extras)] = weight_name, attach
        nn.Module.__setstate__ = _set_state_and_upgrade  # type: ignore[method-assign]


def _stop_waiting(extras_id: int) -> None:
    with _LOCK:
        _waiting.pop(extras_id, None)
        if not _waiting and nn.Module.__setstate__ is _set_state_and_upgrade:
            nn.Module.__setstate__ = _torch_set_state  # type: ignore[method-assign]


def _set_state_and_upgrade(self: nn.Module, state: dict[str, Any]) -> None:
    _torch_set_state(self, state)
    for name, extras in list(submodules(self).items()) if "_modules" in state else ():
        if id(extras) not in _waiting:
            continue
        weight_name, attach = _waiting[id(extras)]
        parameters, attribute = registers(self)[0], weight_name(name)
        if isinstance(old := parameters.get(attribute), QTensor):
            if transform := old_transform(registers(extras)[1]):
                parameters[attribute] = nn.Parameter(with_transform(old, transform), old.requires_grad)
            vars(self).pop("_conv_forward", None)  # It applied the factors of a convolution.
            attach(self, extras, attribute)
            _stop_waiting(id(extras))
