"""The one cache of calls that have passed their checks and found their kernel.

A key holds all that those read, and the backend that the thread has forced. Each hot path makes its own key, and
looks it up itself, since a helper's call would show in the time of a small matmul.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from qruntime._dispatch.registry import thread_choice
from qruntime._ops.registration import PLAIN_TYPES

T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., Any])

BOUND_CALLS: dict[tuple[object, ...], Any] = {}
_MAX_BOUND_CALLS = 16384
_CONSTANT_TYPES = frozenset((type(None), str, int, torch.dtype))


def remember(key: tuple[object, ...], bound: T) -> T:
    if len(BOUND_CALLS) >= _MAX_BOUND_CALLS:
        BOUND_CALLS.clear()
    BOUND_CALLS[key] = bound
    return bound


def _signature(arguments: Sequence[Any]) -> tuple[object, ...]:
    """A compiled model pays for this at every op, so it is one loop, and makes no call for each argument."""
    key: list[object] = []
    for argument in arguments:
        kind = type(argument)
        if kind in _CONSTANT_TYPES:
            key.append(argument)
        elif kind in PLAIN_TYPES:
            key += argument.dtype, argument.shape, argument.is_cpu or argument.device, argument.layout
        elif kind is list or kind is tuple:
            key.append(_signature(argument))
        elif isinstance(argument, Tensor):
            raise TypeError("a tensor subclass may be a tracer's, with symbolic sizes")
        else:
            key.append(argument)
    return tuple(key)


def once_per_signature(prepare: F) -> F:
    """Cache an op's checks and its choice of kernel, which read only the tensors' dtypes, shapes and devices."""

    def call(*arguments: Any) -> Any:
        try:
            key = (prepare, thread_choice.backend, _signature(arguments))
            found = BOUND_CALLS.get(key)
        except TypeError:
            return prepare(*arguments)
        return remember(key, prepare(*arguments)) if found is None else found

    return call  # type: ignore[return-value]
