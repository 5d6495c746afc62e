"""`FloatView`: a view of a QTensor that cannot stay quantized, such as one column."""

from typing import Any, SupportsIndex

import torch
from torch import Tensor

from qruntime._tensor.qtensor import Origin, QTensor, float_values
from qruntime._tensor.wrapper import Wrapper, become_plain, make_wrapper
from qruntime._torch_internals import OpOverload, data_dependence, no_torch_function, set_data


class FloatView(Wrapper):
    """It reads as the floats that it shows. A plain tensor would do that too, but lose whatever is written to it."""

    __torch_function__ = no_torch_function  # type: ignore[assignment]

    _origin: Origin | None  # None for one that a compiled function made.
    _cached: Tensor
    _writes_seen: int

    @staticmethod
    def __new__(cls, values: Tensor, origin: Origin | None) -> "FloatView":
        """`values` have the view's strides and offset."""
        if type(values) is Tensor:  # With their storage, for code that reads memory itself.
            self = Tensor._make_subclass(cls, values)
        else:
            self = make_wrapper(
                cls, values.shape, values.stride(), values.storage_offset(), values.dtype, values.device
            )
        vars(self).update(_origin=origin, _cached=values, _writes_seen=origin and origin.contents.writes)
        return self

    @property
    def _floats(self) -> Tensor:
        """The view's current values. Nothing may write to the result."""
        origin = self._origin
        if origin is not None and self._writes_seen != origin.contents.writes:
            with origin.apart_from_the_caller(), torch.inference_mode(self.is_inference()):
                vars(self).update(_cached=origin.replay(origin.values()), _writes_seen=origin.contents.writes)
        return self._cached

    def _as_floats(self) -> Tensor:
        return self.clone()

    def data_ptr(self) -> int:
        return self._floats.data_ptr()

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "_is_param":  # `nn.Parameter(view)` is a new float weight.
            become_plain(self, self._floats.clone(), is_parameter=True)
        elif name == "data" and isinstance(value, FloatView):  # As the last step of `view.data += x`.
            set_data(self, value)
            vars(self).update(vars(value))
        elif name == "data":
            become_plain(self, value + 0 if isinstance(value, QTensor) else value, is_parameter=False)
        else:
            super().__setattr__(name, value)

    def __repr__(self, *, tensor_contents: object = None) -> str:  # type: ignore[override]
        return repr(self._floats)

    def __format__(self, spec: str) -> str:
        return format(self._floats, spec)

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        return self.__deepcopy__({}).__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self._floats.clone().requires_grad_(self.requires_grad)

    def __tensor_flatten__(self) -> tuple[list[str], None]:
        return ["_floats"], None

    @staticmethod
    def __tensor_unflatten__(inner: dict[str, Tensor], *context: object) -> "FloatView":
        return FloatView(inner["_floats"], None)


WRAPPERS = (QTensor, FloatView)


def plain_values(tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """Unseen by autograd."""
    return tensor._floats if isinstance(tensor, FloatView) else float_values(tensor, dtype)  # type: ignore[arg-type]


def cut_off_error(func: OpOverload, view: Tensor) -> RuntimeError:
    """For an operator that needs a view's source and has none. In a trace, the error makes it run eagerly."""
    if not (view._contents.has_data if isinstance(view, QTensor) else type(vars(view)["_cached"]) is Tensor):
        return data_dependence(func)
    return RuntimeError(
        f"{func} needs the QTensor behind this view, but a compiled function made the view apart from it"
    )
