"""What a QTensor and its float views have in common."""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NoReturn, TypeVar

import torch
from torch import Tensor, nn

from qruntime._torch_internals import (
    DisableTorchFunctionSubclass,
    OpOverload,
    become,
    forbid_data_access,
    never_compiled,
)

W = TypeVar("W", bound=Tensor)


class Wrapper(Tensor):
    """Most of its methods are those that never reach the dispatcher, and would go straight to memory."""

    _dispatch: ClassVar[Callable[[OpOverload, Sequence[Any], dict[str, Any]], Any]]
    """Runs an ATen operator. `aten.py` sets it, since the operators are built on the subclasses of this class."""

    def __init__(self, *arguments: object, **options: object) -> None:
        pass

    @classmethod
    @never_compiled
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: OpOverload, types: Sequence[type], args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        with DisableTorchFunctionSubclass():
            return cls._dispatch(func, args, kwargs or {})

    def _as_floats(self) -> Tensor:
        """A plain copy, which autograd follows."""
        raise NotImplementedError

    def tolist(self) -> Any:
        return self._as_floats().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        array = self._as_floats().numpy(force=force)
        array.flags.writeable = False  # It is a copy, so a write to it would be lost.
        return array

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        array = self.numpy()
        return array.astype(array.dtype if dtype is None else dtype, copy=bool(copy))

    def __dlpack__(self, **options: object) -> NoReturn:
        raise BufferError("a QTensor, or a view of one, has no floats in memory to share; export a float copy")

    def apply_(self, callable: Callable[..., float]) -> Tensor:
        return self.copy_(self._as_floats().apply_(callable))

    def map_(self, other: Tensor, callable: Callable[..., float]) -> Tensor:
        return self.copy_(self._as_floats().map_(other + 0, callable))

    def map2_(self, x: Tensor, y: Tensor, callable: Callable[..., float]) -> Tensor:
        return self.copy_(self._as_floats().map2_(x + 0, y + 0, callable))


def make_wrapper(
    cls: type[W],
    shape: Sequence[int],
    strides: Sequence[int] | None,
    offset: int | torch.SymInt | None,
    dtype: torch.dtype,
    device: torch.device,
) -> W:
    # An empty storage cannot be read by mistake. But compilers resize those, and torch-npu then takes it for its own.
    size = None if device.type == "npu" else 0
    wrapper = Tensor._make_wrapper_subclass(cls, shape, strides, offset, dtype=dtype, device=device, storage_size=size)
    forbid_data_access(wrapper)
    return wrapper


def become_plain(wrapper: Tensor, values: Tensor, is_parameter: bool) -> None:
    """Turn the object itself into a plain leaf, for all who hold it. It keeps its gradient, hooks and attributes."""
    with torch.inference_mode(False):
        plain = values.detach().clone() if values.is_inference() else values.detach()
        plain = nn.Parameter(plain) if is_parameter else plain
        plain.requires_grad_(wrapper.requires_grad).grad = wrapper.grad
    own = ("_contents", "_arrangement", "_dtype", "_origin", "_cached", "_writes_seen", "_is_param")
    vars(plain).update({name: value for name, value in vars(wrapper).items() if name not in own})
    become(wrapper, plain)
