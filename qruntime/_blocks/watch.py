"""Notice any change to a model that would make a reading of it stale."""

from collections.abc import Callable, Iterable
from operator import attrgetter
from typing import Any

from torch import Tensor, nn

from qruntime._ops.registration import PLAIN_TYPES
from qruntime._tensor.contents import last_change
from qruntime._tensor.qtensor import QTensor
from qruntime._torch_internals import (
    count_of_hooks,
    dict_version,
    forward_hooks,
    global_forward_hooks,
    registers,
    submodules,
)

_FIELDS = attrgetter("packed", "transform", "input_format")


class _Survey:
    """What some functions say of some objects."""

    def __init__(self, *questions: tuple[Callable[[Any], Any], list[Any]]) -> None:
        self.questions = questions
        self.answers = self.ask()

    def ask(self) -> list[list[Any]]:
        # A token has just swept the processor's caches. Copying a list touches its items in a loop tight enough to
        # have many of them on their way at once, which halves the time.
        return [list(map(function, objects.copy())) for function, objects in self.questions]


class Watch:
    """Values may be written in place, since a reading shares the model's memory. Everything else is a change: a hook,
    an attribute, a class, a layer, a tensor, or where a tensor's memory is.

    Looking at all that takes a third as long as a small model's token. So hooks and QTensors are looked at only when
    the process has gained a hook or altered a QTensor.
    """

    def __init__(self, modules: Iterable[nn.Module], read_anew: Iterable[nn.Module] = ()) -> None:
        """The attributes and tensors of the modules in `read_anew` are not watched."""
        modules, skipped = list(modules), set(read_anew)
        watched = [module for module in modules if module not in skipped]
        configs = {id(c): c for module in modules if hasattr(c := vars(module).get("config"), "__dict__")}
        dicts = [vars(owner) for owner in (*watched, *configs.values())]
        dicts += filter(None, (d for module in watched for d in (submodules(module), *registers(module))))
        hooks = [*global_forward_hooks(), *(d for module in modules for d in forward_hooks(module))]
        tensors = [tensor for module in watched for d in registers(module) for tensor in d.values()]
        quantized = [tensor for tensor in tensors if isinstance(tensor, QTensor)]
        plain = list(filter(_has_memory, tensors))
        parts = [part for q in quantized for part in q._contents.tensors if _has_memory(part)]
        exposed = [part for q in quantized for part in _exposed_parts(q) if _has_memory(part)]
        factors = [tensor for q in quantized for tensor in q._contents.transform.tensors.values()]

        self._memory = [
            tensor.detach() for tensor in plain + exposed
        ]  # So that no new tensor gets the address of an old one.
        self._counts = _counts()
        self._always = _Survey(
            (dict_version, dicts + list(filter(None, hooks))),  # Removing a hook is not counted.
            (type, modules),
            (Tensor.data_ptr, plain + exposed),
            (_geometry, [tensor for tensor in plain + factors if tensor.dim() > 1]),
        )
        self._after_counts = _Survey(
            (dict_version, hooks),
            (_state_of_qtensor, quantized),
            (Tensor.data_ptr, parts),
        )

    def sees_no_change(self) -> bool:
        try:
            if (counts := _counts()) != self._counts:
                if self._after_counts.ask() != self._after_counts.answers:
                    return False
                self._counts = counts
            return self._always.ask() == self._always.answers
        except (AttributeError, RuntimeError):  # A tensor has become another kind of tensor.
            return False


def _counts() -> tuple[int, object]:
    return count_of_hooks(), last_change[0]


def _geometry(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.shape, tensor.stride()


def _state_of_qtensor(q: QTensor) -> tuple[Any, ...]:
    return dict_version(vars(q)), _FIELDS(q._contents)


def _has_memory(tensor: Any) -> bool:
    return type(tensor) in PLAIN_TYPES and not (tensor.is_meta or tensor.is_sparse)


def _exposed_parts(q: QTensor) -> list[Tensor]:
    """The transform's, and those that the layout may share with the canonical form. Others can move their memory."""
    packed = q._contents.packed
    canonical = list(packed.encoding.canonical_parts(packed.shape).values())
    shared = [part for part in packed.parts if (part.shape, part.dtype) in canonical]
    return [*shared, *q._contents.transform.tensors.values()]
