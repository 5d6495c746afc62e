"""The `forward` that `optimize` gives a model: the op where that gives the same result, or else the model's own."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling

from qruntime._blocks.decoders import FAMILIES
from qruntime._blocks.probe import check_against_own_forward
from qruntime._blocks.reading import Reader, Unreadable
from qruntime._blocks.watch import Watch
from qruntime._dispatch.blocks import BlocksKernel, RunStep
from qruntime._dispatch.interface import Backend
from qruntime._dispatch.registry import thread_choice
from qruntime._dispatch.selection import backend_for
from qruntime._model.extras import is_extras_forward
from qruntime._model.hosts import has_plain_attention, is_recording_hook
from qruntime._torch_internals import (
    DisableTorchFunctionSubclass,
    forward_hooks,
    global_forward_hooks,
    is_any_autocast_enabled,
    is_intercepted,
)

Read = Callable[[Reader, torch.dtype | None], Any]

_KNOWN_PACKAGES = ("torch.nn.modules.", "transformers.", "qruntime.")
_REQUIRES_GRAD = attrgetter("requires_grad")


def way_to_read(module: nn.Module) -> Read | None:
    """None unless the module's class is exactly one of a known family's."""
    if not type(module).__module__.startswith("transformers.models."):
        return None
    from qruntime._blocks.language import LanguageModel  # Deferred: it imports transformers.

    name = type(module).__name__
    for base_name, family in FAMILIES.items():
        if name == base_name or name in family.heads:
            return lambda reader, cache_dtype: LanguageModel(reader, family, family.heads.get(name, ""), cache_dtype)
    return None


def own_forward(module: nn.Module) -> Callable[..., Any]:
    return functools.partial(type(module).forward, module)


def has_foreign_forward(module: nn.Module) -> bool:
    forward = vars(module).get("forward")
    is_own = isinstance(forward, functools.partial) and forward.func is type(module).forward
    return not (forward is None or is_own or isinstance(forward, NativeForward) or is_extras_forward(forward))


def _check_unaltered(reader: Reader) -> None:
    """Raise if anything but the layers' own code would run."""
    if any(global_forward_hooks()):
        raise Unreadable("there is a forward hook on all modules")
    for module in reader.model.modules():
        if not type(module).__module__.startswith(_KNOWN_PACKAGES):
            reader.own(module)
        if not has_plain_attention(module):
            raise reader.refuse(module, "has an attention implementation other than sdpa or eager")
        if module is reader.model:  # Its own hooks run around this forward.
            continue
        if not all(is_recording_hook(hook) for hooks in forward_hooks(module) for hook in hooks.values()):
            raise reader.refuse(module, "has a hook")
        if has_foreign_forward(module):
            raise reader.refuse(module, "has had its forward replaced")


def _is_random(model: Any) -> bool:
    """Whether it is in training mode and has dropout or noise."""
    if not any(module.training for module in model.modules()):
        return False
    settings = (item for m in model.modules() for item in (*vars(m).items(), *vars(getattr(m, "config", m)).items()))
    is_noise = lambda name: name == "p" or "drop" in name or "jitter" in name  # noqa: E731
    return any(isinstance(value, float) and value > 0 and is_noise(name) for name, value in settings)


@dataclass(frozen=True)
class _Binding:
    """One reading of a model, and the op that runs it. Without a `run`, the model's own forward does."""

    watch: Watch
    forced: Backend | None
    reading: Any = None
    run: RunStep | None = None
    parameters: tuple[Tensor, ...] = ()

    def needs_gradients(self) -> bool:
        with DisableTorchFunctionSubclass():
            return any(map(_REQUIRES_GRAD, self.parameters))


class NativeForward:
    """A copy of the model gets one of its own. A pickle gets the plain forward."""

    def __init__(self, module: nn.Module, cache_dtype: torch.dtype | None) -> None:
        self.module, self.cache_dtype = module, cache_dtype
        self._binding: _Binding | None = None

    @functools.cached_property
    def __signature__(self) -> inspect.Signature:
        """`generate`, pipelines and trainers look here for the arguments that a model takes."""
        return inspect.signature(type(self.module).forward.__get__(self.module))

    @property
    def __wrapped__(self) -> Any:
        return type(self.module).forward.__get__(self.module)

    def __deepcopy__(self, memo: dict[int, Any]) -> "NativeForward":
        import copy

        return NativeForward(copy.deepcopy(self.module, memo), self.cache_dtype)

    def __reduce__(self) -> tuple[Any, ...]:
        return functools.partial, (type(self.module).forward, self.module)

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        if not (is_compiling() or is_intercepted() or is_any_autocast_enabled()):
            binding = self._binding
            if binding is None or binding.forced is not thread_choice.backend or not binding.watch.sees_no_change():
                self._binding = None  # It holds on to the old weights.
                binding = self._binding = self._bind()
            if binding.run and not (torch.is_grad_enabled() and binding.needs_gradients()):
                named = (
                    dict(zip(self.__signature__.parameters, arguments, strict=False), **options)
                    if arguments
                    else options
                )
                if len(named) == len(arguments) + len(options):
                    result = binding.reading.call(binding.run, named)
                    if result is not None:
                        return result
        return type(self.module).forward(self.module, *arguments, **options)

    def _read(self) -> tuple[Any, BlocksKernel]:
        read, device = way_to_read(self.module), next(self.module.parameters()).device
        backend = backend_for(device)
        if backend is None or backend.blocks is None or backend.device_type is None or read is None:
            raise Unreadable(f"the {backend.name if backend else 'reference'} backend has no native path")
        reader = Reader(self.module, backend)
        _check_unaltered(reader)
        try:
            reading = read(reader, self.cache_dtype)
        except (AttributeError, IndexError, KeyError, StopIteration, TypeError, ValueError) as error:
            raise Unreadable(f"its layers are not laid out as expected ({type(error).__name__}: {error})") from error
        if reason := backend.blocks.why_not(reading.transformer):
            raise Unreadable(reason)
        return reading, backend.blocks

    def _bind(self) -> _Binding:
        modules, forced = list(self.module.modules()), thread_choice.backend
        try:
            reading, kernel = self._read()
        except Unreadable:
            return _Binding(Watch(modules), forced)
        run = None if _is_random(self.module) else kernel.bind(reading.transformer)
        return _Binding(Watch(modules, reading.read_anew), forced, reading, run, tuple(self.module.parameters()))

    def check(self) -> None:
        """Raise Unreadable unless the op gives what the model's own forward does."""
        reading, kernel = self._read()
        modes = [(module, module.training) for module in self.module.modules()]
        try:
            self.module.eval()
            with torch.no_grad(), torch.autocast(reading.device.type, enabled=False):
                check_against_own_forward(own_forward(self.module), reading, kernel)
        except Unreadable:
            raise
        except Exception as error:  # Whatever a new release of transformers does, it may cost only speed.
            raise Unreadable(f"a trial on a few tokens failed ({type(error).__name__}: {error})") from error
        finally:
            for module, mode in modes:
                module.training = mode
