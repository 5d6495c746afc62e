"""What `optimize` puts in a model: a method that takes a faster way where that gives the same result."""

import copy
import functools
import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from operator import attrgetter
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling

from qruntime._blocks.reading import Unreadable
from qruntime._blocks.watch import Watch
from qruntime._dispatch.interface import Backend
from qruntime._dispatch.registry import thread_choice
from qruntime._model.added_bias import add_bias_hook
from qruntime._model.extras import is_extras_forward
from qruntime._model.hosts import is_recording_hook
from qruntime._model.offload import is_crossing_hook
from qruntime._torch_internals import (
    DisableTorchFunctionSubclass,
    forward_hooks,
    global_forward_hooks,
    is_any_autocast_enabled,
    is_intercepted,
)

Faster = Callable[[dict[str, Any]], Any]
"""Takes a call's arguments by name. It returns None if only the model's own method can give the result."""

_REQUIRES_GRAD = attrgetter("requires_grad")


@dataclass(frozen=True)
class _Binding:
    watch: Watch
    forced: Backend | None
    faster: Faster | None
    parameters: tuple[Tensor, ...]

    def needs_gradients(self) -> bool:
        with DisableTorchFunctionSubclass():
            return any(map(_REQUIRES_GRAD, self.parameters))


class Replacement(ABC):
    """It is set on the instance, and starts afresh whenever the model has changed.

    A copy of the model gets one of its own. A pickle gets the plain method.
    """

    name: ClassVar[str] = "forward"

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self._binding: _Binding | None = None

    @abstractmethod
    def prepare(self) -> tuple[Faster, Iterable[nn.Module]]:
        """The faster way for the model as it is now, and the layers whose state that reads anew at each call.

        Raises Unreadable if there is none.
        """

    @property
    def __wrapped__(self) -> Any:
        return getattr(type(self.module), self.name).__get__(self.module)

    @property
    def __code__(self) -> Any:
        """`torch.export` reads this."""
        return self.__wrapped__.__code__

    @functools.cached_property
    def __signature__(self) -> inspect.Signature:
        """`generate`, pipelines and trainers look here for the arguments that a model takes."""
        return inspect.signature(self.__wrapped__)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        twin = object.__new__(type(self))
        vars(twin).update(vars(self), module=copy.deepcopy(self.module, memo), _binding=None)
        return twin

    def __reduce__(self) -> tuple[Any, ...]:
        return functools.partial, (getattr(type(self.module), self.name), self.module)

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        if not (is_compiling() or is_intercepted() or is_any_autocast_enabled()):
            binding = self._binding
            if binding is None or binding.forced is not thread_choice.backend or not binding.watch.sees_no_change():
                self._binding = binding = None  # It holds on to the old weights.
                binding = self._binding = self._bind()
            if binding.faster and not (torch.is_grad_enabled() and binding.needs_gradients()):
                named = options
                if arguments:
                    named = dict(zip(self.__signature__.parameters, arguments, strict=False), **options)
                if len(named) == len(arguments) + len(options) and (result := binding.faster(named)) is not None:
                    return result
        return getattr(type(self.module), self.name)(self.module, *arguments, **options)

    def _bind(self) -> _Binding:
        try:
            faster, read_anew = (None, ()) if _is_random(self.module) else self.prepare()
        except Unreadable:
            faster, read_anew = None, ()
        parameters = tuple(self.module.parameters()) if self.name == "forward" else ()
        return _Binding(Watch(self.module.modules(), read_anew), thread_choice.backend, faster, parameters)


def remove_replacements(model: nn.Module) -> None:
    for module in model.modules():
        for name in [name for name, value in vars(module).items() if isinstance(value, Replacement)]:
            del vars(module)[name]


def is_replaced_by_others(module: nn.Module, name: str = "forward") -> bool:
    method = vars(module).get(name)
    is_own = isinstance(method, functools.partial) and method.func is getattr(type(module), name)
    return not (method is None or is_own or isinstance(method, Replacement) or is_extras_forward(method))


def check_unaltered(model: nn.Module, with_own_hooks: bool = False) -> None:
    """Raise Unreadable if anything but the layers' own code would run inside the model's forward."""
    if any(global_forward_hooks()):
        raise Unreadable("there is a forward hook on all modules")
    for name, module in model.named_modules():
        hooks = [hook for hooks in forward_hooks(module) for hook in hooks.values()] if name or with_own_hooks else []
        if not all(hook is add_bias_hook or is_recording_hook(hook) or is_crossing_hook(hook) for hook in hooks):
            raise Unreadable(f"{name or 'it'} has a hook")
        if (name or with_own_hooks) and is_replaced_by_others(module):
            raise Unreadable(f"{name or 'it'} has had its forward replaced")


def twin_of(model: nn.Module) -> Any:
    """A copy of the layers that shares every tensor, and has their plain methods. It may be altered freely."""
    shared = {id(tensor): tensor for tensor in (*model.parameters(), *model.buffers())}
    twin = copy.deepcopy(model, shared)
    remove_replacements(twin)
    return twin


def _is_random(model: nn.Module) -> bool:
    """Whether it is in training mode, and has dropout or noise."""
    for module in model.modules():
        config = getattr(vars(module).get("config"), "__dict__", {})
        for name, value in (*vars(module).items(), *config.items()) if module.training else ():
            if isinstance(value, float) and value > 0 and (name == "p" or "drop" in name or "jitter" in name):
                return True
    return False
