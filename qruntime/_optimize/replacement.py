"""What `optimize` puts in a model: a method that takes a fast path where that gives the same result."""

import copy
import functools
import inspect
import threading
import warnings
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from operator import attrgetter
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling

from qruntime._dispatch.interface import Backend
from qruntime._dispatch.registry import thread_choice
from qruntime._errors import FallbackWarning
from qruntime._lowering.weights import Unsupported
from qruntime._optimize.guards import Guards, Reliance
from qruntime._torch_internals import (
    DisableTorchFunctionSubclass,
    is_any_autocast_enabled,
    is_intercepted,
    submodules,
    tree_leaves,
)

FastPath = Callable[[dict[str, Any]], Any]
"""Takes a call's arguments by name. If only the model's own method can give the result, it raises Unsupported, or
returns None where that is nothing to warn of."""

_REQUIRES_GRAD = attrgetter("requires_grad")


class UnsupportedThroughout(Unsupported):
    """The parts inside the model must not take their fast paths for this call either."""


class _ThreadState(threading.local):
    is_suspended = False


_thread = _ThreadState()


@dataclass(frozen=True)
class _Binding:
    guards: Guards
    forced: Backend | None
    fast_path: FastPath | None
    reason: str
    """Why there is no fast path. It is empty where that is nothing to warn of."""
    parameters: tuple[Tensor, ...]


class Replacement(ABC):
    """It is set on the instance, and starts afresh whenever the model has changed.

    A copy of the model gets one of its own. A pickle gets the plain method.
    """

    name: ClassVar[str] = "forward"
    warns = True
    """False if a part inside the module has a fast path of its own, and so gives the warnings."""

    def __init__(self, module: nn.Module) -> None:
        self._own(module)

    def _own(self, module: nn.Module) -> None:
        # Holding the module would make a cycle, and its weights would outlive it. The replica serves a caller who kept
        # only this method.
        self._module, self._orphan = weakref.ref(module), shallow_replica(module, depth=0)
        self._binding: _Binding | None = None
        self._warned: set[str] = set()

    @property
    def module(self) -> nn.Module:
        module = self._module()
        return self._orphan if module is None else module

    @abstractmethod
    def prepare(self) -> tuple[FastPath, Reliance]:
        """The fast path for the model as it is now.

        Raises Unsupported if there is none. Neither result may hold the module itself.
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
        replica = object.__new__(type(self))
        vars(replica).update(vars(self))
        replica._own(copy.deepcopy(self.module, memo))
        return replica

    def __reduce__(self) -> tuple[Any, ...]:
        return functools.partial, (getattr(type(self.module), self.name), self.module)

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        module = self.module
        if not (is_compiling() or is_intercepted() or _thread.is_suspended):
            try:
                if (result := self._try_fast_path(module, arguments, options)) is not None:
                    return result
            except UnsupportedThroughout as error:
                self._warn(str(error))
                return self._suspending(arguments, options)
            except Unsupported as error:
                if self.warns:
                    self._warn(str(error))
        return getattr(type(module), self.name)(module, *arguments, **options)

    def _try_fast_path(self, module: nn.Module, arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
        binding = self._binding if self._is_current(module) else None
        if self.name == "forward" and torch.is_grad_enabled():
            with DisableTorchFunctionSubclass():
                needs_gradients = any(map(_REQUIRES_GRAD, binding.parameters if binding else module.parameters()))
            if needs_gradients:
                return None
        binding = binding or self._bind()
        if binding.reason:
            raise Unsupported(binding.reason)
        if binding.fast_path and is_any_autocast_enabled():
            raise Unsupported("the call is under autocast")
        return self._call(binding.fast_path, arguments, options) if binding.fast_path else None

    def _call(self, fast_path: FastPath, arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
        named = dict(zip(self.__signature__.parameters, arguments, strict=False), **options) if arguments else options
        return fast_path(named) if len(named) == len(arguments) + len(options) else None

    def _suspending(self, arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
        _thread.is_suspended = True
        try:
            return self.__wrapped__(*arguments, **options)
        finally:
            _thread.is_suspended = False

    def _warn(self, reason: str) -> None:
        if reason not in self._warned:
            title = type(self.module).__name__
            warnings.warn(f"{title} runs its own, slower {self.name}: {reason}", FallbackWarning, stacklevel=3)
            self._warned.add(reason)

    def _is_current(self, module: nn.Module) -> bool:
        binding = self._binding
        if binding is not None and (binding.forced is not thread_choice.backend or not binding.guards.hold(module)):
            self._binding = binding = None  # It holds on to the old weights.
        return binding is not None

    def _bind(self, is_checking: bool = False) -> _Binding:
        module, fast_path, reliance, reason = self.module, None, Reliance(), ""
        try:
            if is_checking or not _is_random(module):
                fast_path, reliance = self.prepare()
        except Unsupported as error:
            reason = str(error)
        self._orphan = shallow_replica(module, depth=0)
        guards = Guards(module, reliance)
        self._binding = _Binding(guards, thread_choice.backend, fast_path, reason, tuple(module.parameters()))
        return self._binding

    def fast_path(self) -> FastPath:
        """The fast path for the model as it is now, even in training mode. Raises Unsupported if there is none."""
        binding = self._binding if self._is_current(self.module) else None
        if binding is None or not (binding.fast_path or binding.reason):
            binding = self._bind(is_checking=True)
            self._binding = None if _is_random(self.module) else binding
        if binding.fast_path is None:
            raise Unsupported(binding.reason)
        return binding.fast_path


def remove_replacements(model: nn.Module) -> None:
    for module in model.modules():
        for name in [name for name, value in vars(module).items() if isinstance(value, Replacement)]:
            del vars(module)[name]


def is_own_method(module: nn.Module, name: str, value: Any) -> bool:
    """Whether an attribute only repeats the class's method. Unpickling and the removal of a hook leave one."""
    if isinstance(value, functools.partial):
        return value.func is getattr(type(module), name, None) and any(each is module for each in value.args)
    return inspect.ismethod(value) and value.__self__ is module and value.__func__ is getattr(type(module), name, None)


def shallow_replica(module: nn.Module, depth: int = -1) -> Any:
    """A copy of the layers down to a depth, or of all, that has their plain methods and shares everything else.

    Hooks may be added to it, and layers replaced, with no effect on the module.
    """
    replica, inner = object.__new__(type(module)), vars(module).get("_modules")
    for name, value in vars(module).items():
        if value is inner and depth:
            value = {k: None if c is None else shallow_replica(c, depth - 1) for k, c in submodules(module).items()}
        elif depth and "hooks" in name and isinstance(value, dict):
            value = copy.copy(value)
        if not isinstance(value, Replacement) and not is_own_method(module, name, value):
            vars(replica)[name] = value
    return replica


def replicate(model: nn.Module) -> Any:
    """A copy of the layers that shares every tensor, and has their plain methods. It may be altered freely."""
    shared = {id(tensor): tensor for tensor in (*model.parameters(), *model.buffers())}
    # torch cannot copy a tensor that was computed with gradients, such as the views with which peft ties adapters.
    held = tree_leaves([vars(module) for module in model.modules()])
    shared |= {id(each): each for each in held if isinstance(each, Tensor) and not each.is_leaf}
    replica = copy.deepcopy(model, shared)
    remove_replacements(replica)
    return replica


def _is_random(model: nn.Module) -> bool:
    """Whether it is in training mode, and has dropout or noise."""
    for module in model.modules():
        config = getattr(vars(module).get("config"), "__dict__", {})
        for name, value in (*vars(module).items(), *config.items()) if module.training else ():
            if isinstance(value, float) and value > 0 and (name == "p" or "drop" in name or "jitter" in name):
                return True
    return False
