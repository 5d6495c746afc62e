"""Tell a model's failures from ours, where its code and our hooks call each other.

A model that cannot be run on made-up inputs, or has no backward pass, is expected, and a conversion works around it.
An error in our own code, or a lack of memory, must reach the caller.
"""

import contextlib
from collections.abc import Iterator

import torch


class ModelError(ValueError):
    """The model's own code raised, or gave NaN."""


class _OwnError(BaseException):
    """Carries an error of ours out through the model. It is no Exception, so that the model does not catch it."""


def first_line(error: BaseException) -> str:
    return (str(error).splitlines() or [type(error).__name__])[0]


def _is_out_of_memory(error: Exception) -> bool:
    """torch's CPU allocator raises a plain RuntimeError."""
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or "DefaultCPUAllocator" in str(error)


@contextlib.contextmanager
def model_code() -> Iterator[None]:
    """Around a call of the model or its backward pass. What they raise becomes a ModelError."""
    try:
        yield
    except _OwnError as carrier:
        raise carrier.args[0] from carrier.args[0].__cause__
    except Exception as error:
        if isinstance(error, ModelError) or _is_out_of_memory(error):
            raise
        raise ModelError(f"{type(error).__name__}: {error}") from error


@contextlib.contextmanager
def own_code() -> Iterator[None]:
    """Around a hook that the model calls. What it raises leaves `model_code` unchanged."""
    try:
        yield
    except ModelError:
        raise
    except Exception as error:
        raise _OwnError(error) from None
