"""Find out whether a model runs any code but its library's own."""

import functools
import inspect
import os
import sys
import sysconfig
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch import nn

from qruntime._lowering.weights import Unsupported
from qruntime._model.added_bias import add_bias_hook
from qruntime._model.extras import is_extras_forward
from qruntime._model.hf_libraries import has_plain_attention, is_recording_hook
from qruntime._model.offload import is_crossing_hook
from qruntime._optimize.replacement import Replacement, is_own_method
from qruntime._torch_internals import forward_hooks, global_forward_hooks

_LIBRARIES = ("torch", "transformers", "kernels", "diffusers", "peft", "qruntime")  # transformers wraps with `kernels`.


def is_replaced_by_others(module: nn.Module, name: str = "forward") -> bool:
    method = vars(module).get(name)
    is_own = is_own_method(module, name, method)
    return not (method is None or is_own or isinstance(method, Replacement) or is_extras_forward(method))


def check_no_hooks(model: nn.Module, with_own_hooks: bool = False) -> None:
    """Raise Unsupported if anything but the layers' classes would run inside the model's forward."""
    if any(global_forward_hooks()):
        raise Unsupported("there is a forward hook on all modules")
    for name, module in model.named_modules():
        hooks = [hook for hooks in forward_hooks(module) for hook in hooks.values()] if name or with_own_hooks else []
        if not all(hook is add_bias_hook or is_recording_hook(hook) or is_crossing_hook(hook) for hook in hooks):
            raise Unsupported(f"{name or 'it'} has a hook")
        if (name or with_own_hooks) and is_replaced_by_others(module):
            raise Unsupported(f"{name or 'it'} has had its forward replaced")


def check_library_code(model: nn.Module) -> None:
    """Raise Unsupported for a class of the user's, or a library's class that has been patched.

    A patch may act only on inputs that the self-check does not try, as one that extends the context does.
    """
    # torch_npu replaces `Module.to`, whose name nearly every forward has.
    files = (getattr(sys.modules.get(name), "__file__", None) for name in (*_LIBRARIES, "torch_npu"))
    libraries = tuple(os.path.dirname(file) + os.sep for file in files if file)
    installed = (*libraries, "<frozen", *(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")))
    for cls, name in {type(module): name for name, module in model.named_modules()}.items():
        if cls.__module__.partition(".")[0] not in _LIBRARIES or cls.__module__.startswith("torch.nn.utils."):
            raise Unsupported(f"{name or 'it'} is a {cls.__module__}.{cls.__name__}, which is not supported")
        if (cls.__module__, cls.__name__) == ("peft.tuners.lora.layer", "ParamWrapper"):
            raise Unsupported(
                f"{name} has a LoRA adapter on its parameters, as experts take it, which is not supported"
            )
        for title, function, is_method in reached_functions(cls):
            places = libraries if is_method else installed
            if not all(code and code.co_filename.startswith(places) for code in _codes(function)):
                raise Unsupported(f"{title} has been patched, so the fast path differs from its own forward")
    for name, module in model.named_modules():
        if not has_plain_attention(module):
            raise Unsupported(f"{name or 'it'} has an attention implementation other than sdpa or eager")


def _codes(function: Any) -> Iterator[types.CodeType | None]:
    """Of a function, and of each one that it wraps."""
    while function is not None:
        yield getattr(function, "__code__", None)
        function = getattr(function, "__wrapped__", None)


def reached_functions(cls: type) -> Iterable[tuple[str, Callable[..., Any], bool]]:
    """A class's forward, and the methods and the functions of its file that this names, in turn.

    Each comes with its name, and whether it is a method.
    """
    found: dict[str, tuple[str, Any, bool]] = {}
    waiting = [(f"{cls.__name__}.forward", cls.forward, True)]  # type: ignore[attr-defined]
    while waiting:
        title, function, is_method = waiting.pop()
        found[title] = title, function, is_method
        inner = inspect.unwrap(function)
        if not isinstance(inner, types.FunctionType) or inner.__module__ != cls.__module__:
            continue
        for name in inner.__code__.co_names:
            method, other = inspect.getattr_static(cls, name, None), inner.__globals__.get(name)
            if isinstance(method, types.FunctionType) and f"{cls.__name__}.{name}" not in found:
                waiting.append((f"{cls.__name__}.{name}", method, True))
            if isinstance(other, types.FunctionType | functools.partial) and name not in found:
                waiting.append((name, other, False))
    return found.values()
