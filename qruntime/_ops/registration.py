"""Define ops, and skip the dispatcher for the eager calls that have no use for it."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from qruntime._dispatch.layouts import check_parts
from qruntime._dispatch.registry import installed_backends
from qruntime._quant.packed import Encoding, Packed
from qruntime._quant.values import gathered
from qruntime._torch_internals import OpOverload, add_onnx_translations, is_exporting_to_onnx, is_intercepted

F = TypeVar("F", bound=Callable[..., Any])


LIBRARY = torch.library.Library("qruntime", "FRAGMENT")
PLAIN_TYPES = (Tensor, torch.nn.Parameter)
IMPLEMENTATIONS: dict[OpOverload, Callable[..., Any]] = {}
"""The Python behind each op. Tracing through it, as a decomposition, reaches the chosen kernel's own torch calls."""


def runs_directly(arguments: Sequence[object]) -> bool:
    return not is_intercepted() and _holds_real_data(arguments)


def _holds_real_data(arguments: Sequence[object]) -> bool:
    for argument in arguments:
        if isinstance(argument, Tensor):
            if type(argument) not in PLAIN_TYPES or argument.is_meta:
                return False
        elif isinstance(argument, tuple | list) and not _holds_real_data(argument):
            return False
    return True


def kernel_op(schema: str, fake: Callable[..., Any]) -> Callable[[F], F]:
    """Register the decorated function as an op that compilers treat as opaque. Arguments are positional."""

    def register(real: F) -> F:
        name = LIBRARY.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
        LIBRARY.impl(name, real, "CompositeExplicitAutograd")

        def traced(*arguments: Any) -> Any:
            installed_backends()  # Backends set up their graph lowering when they are discovered.
            if is_exporting_to_onnx():
                from qruntime._ops.onnx import translation

                add_onnx_translations("qruntime", translation)
            return fake(*arguments)

        torch.library.register_fake(f"qruntime::{name}", traced, lib=LIBRARY)
        op = getattr(torch.ops.qruntime, name).default
        IMPLEMENTATIONS[op] = real

        def call(*arguments: Any) -> Any:
            if runs_directly(arguments):
                return real(*arguments)
            if torch.jit.is_tracing() and is_exporting_to_onnx():
                raise RuntimeError("only torch.onnx.export(..., dynamo=True) can export quantized weights")
            return op(*arguments)

        return call  # type: ignore[return-value]

    return register


def composite_op(schema: str) -> Callable[[F], F]:
    """Register the decorated function as an op over QTensors, which compilers record whole and then trace through.

    That keeps argument checks, backend selection and autograd functions out of Dynamo's sight.
    """

    def register(function: F) -> F:
        LIBRARY.impl(LIBRARY.define(schema), function, "CompositeImplicitAutograd")
        return function

    return register


def dense(tensor: Tensor) -> Tensor:
    """The tensor as kernels read it: contiguous, with no lazy negation."""
    return tensor if tensor.is_contiguous() and not tensor.is_neg() else gathered(tensor.resolve_neg())


def dense_or_none(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else dense(tensor)


def as_arguments(packed: Packed) -> tuple[Sequence[Tensor], str, Sequence[int]]:
    return packed.parts, packed.encoding.tag, packed.shape


def from_arguments(parts: Sequence[Tensor], tag: str, shape: Sequence[int]) -> Packed:
    """The checked inverse of `as_arguments`."""
    packed = Packed(Encoding.from_tag(tag), tuple(shape), tuple(map(dense, parts)))
    check_parts(packed)
    return packed
