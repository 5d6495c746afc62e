"""The `QTensor` class."""

import contextlib
import copy
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal, NamedTuple, SupportsIndex

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from qruntime._ops.convert import dequantize_packed, pack_for_device, repack
from qruntime._ops.registration import from_arguments
from qruntime._quant.format import Format
from qruntime._quant.packed import Encoding, Packed
from qruntime._quant.transform import NO_TRANSFORM, TENSORS, Transform
from qruntime._quant.values import FLOAT_DTYPES, widen
from qruntime._tensor.arrangement import PLAIN, Arrangement, Kind
from qruntime._tensor.contents import Contents, last_change
from qruntime._tensor.from_codes import checked_values
from qruntime._tensor.training import follow_training
from qruntime._tensor.wrapper import Wrapper, make_wrapper
from qruntime._torch_internals import (
    DisableTorchFunctionSubclass,
    OpOverload,
    is_dynamo_reading_attribute,
    refuse_as_data,
    shares_memory,
    without_modes,
)

FUNCTIONS: dict[Callable[..., Any], Callable[..., Any]] = {}
"""Torch functions that are handled above autograd. A handler returns NotImplemented to pass the call on."""

SHOWN_DTYPES = (*FLOAT_DTYPES, torch.float64)
_LINEAR = torch.nn.functional.linear
_DERIVED_TENSORS = ("codes", "scale", "offset", "zero_point", "global_scale")
_PART_NAMES = [f"part{index}" for index in range(8)]


class ViewOp(NamedTuple):
    """A view operator, with all its arguments but the tensor."""

    func: OpOverload
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def __call__(self, tensor: Tensor) -> Any:
        return self.func(tensor, *self.args, **self.kwargs)


class Origin(NamedTuple):
    """The whole tensor that a view came from, and the steps from there to the view."""

    contents: Contents
    dtype: torch.dtype
    arrangement: Arrangement
    shape: Sequence[int]
    strides: Sequence[int]
    steps: tuple[ViewOp, ...] = ()

    def then(self, step: ViewOp) -> "Origin":
        is_alias = step.func is torch.ops.aten.detach.default
        return self if is_alias else self._replace(steps=(*self.steps, step))

    def whole(self) -> "QTensor":
        return QTensor(self.contents, self.dtype, self.arrangement, self.shape, self.strides)

    def values(self, dtype: torch.dtype | None = None) -> Tensor:
        """A float copy of the whole tensor, with its strides."""
        values = float_values(self.whole(), dtype)
        if values.stride() == tuple(self.strides):
            return values
        return values.new_empty_strided(self.shape, self.strides).copy_(values)

    def replay(self, whole: Tensor) -> Tensor:
        return functools.reduce(lambda tensor, step: step(tensor), self.steps, whole)

    @staticmethod
    @contextlib.contextmanager
    def apart_from_the_caller() -> Iterator[None]:
        """A view is taken again by whoever reads it next, who may be tracing or in inference mode."""
        with without_modes(), torch.inference_mode(False), torch.no_grad(), DisableTorchFunctionSubclass():
            yield


def origin_of(tensor: Any) -> Any:
    """For a QTensor or a view of one. None for a view that a compiler has cut off from its source."""
    if tensor._origin is None and isinstance(tensor, QTensor):
        return Origin(tensor._contents, tensor._dtype, tensor._arrangement, tensor.shape, tensor.stride())
    return tensor._origin or None


def _part(index: int) -> property:
    def get(q: "QTensor") -> Tensor:
        if index >= len(q._contents.packed.parts):
            raise AttributeError(f"this QTensor has no part {index}")
        return q._contents.packed.parts[index]

    return property(get)


def _transform_part(name: str) -> property:
    return property(lambda q: getattr(q._contents.transform, name))


class QTensor(Wrapper):
    """A float tensor held as packed codes and scales. Make one with `quantize` or `QTensor.from_codes`."""

    __module__ = "qruntime"

    _contents: Contents
    _arrangement: Arrangement
    _dtype: torch.dtype  # `.dtype` re-enters Python, and compiled calls ask for it at every weight.
    _origin: Origin | Literal[False] | None  # For a view; False if a compiled function made it.

    @staticmethod
    def __new__(
        cls,
        contents: "Contents | QTensor",
        dtype: torch.dtype = torch.float32,
        arrangement: Arrangement = PLAIN,
        shape: Sequence[int] | None = None,
        strides: Sequence[int] | None = None,
        offset: int | torch.SymInt | None = None,
        origin: Origin | Literal[False] | None = None,
        requires_grad: bool = False,
    ) -> "QTensor":
        if isinstance(contents, QTensor):  # accelerate rebuilds a parameter as `type(p)(p, requires_grad=...)`.
            return torch.nn.Parameter(contents, requires_grad)  # type: ignore[return-value]
        if not isinstance(contents, Contents):
            raise TypeError("make a QTensor with qruntime.quantize or QTensor.from_codes")
        packed = contents.packed
        shape = arrangement.stored_shape(packed.shape) if shape is None else shape
        self = make_wrapper(cls, shape, strides, offset, dtype, packed.device)
        vars(self).update(_contents=contents, _arrangement=arrangement, _dtype=dtype, _origin=origin)
        return self

    def __setattr__(self, name: str, value: object) -> None:
        super().__setattr__(name, value)
        last_change[0] = object()

    @staticmethod
    def from_codes(
        codes: Tensor,
        scale: Tensor | float,
        format: Format | str,
        *,
        offset: Tensor | float | None = None,
        zero_point: Tensor | int | None = None,
        global_scale: Tensor | float | None = None,
        dtype: torch.dtype = torch.float32,
    ) -> "QTensor":
        """Pack existing codes, with no requantizing.

        A value is `code * scale + offset`, `(code - zero_point) * scale`, or `table[code] * scale * global_scale`.
        Scales keep their dtype. `dtype` is the one that the result stands for.
        """
        if dtype not in SHOWN_DTYPES:
            raise TypeError(f"dtype must be a float dtype of 16 bits or more, got {dtype}")
        values = checked_values(codes, scale, Format.parse(format), offset, zero_point, global_scale)
        return wrap(Packed.from_quantized(values), dtype)

    @property
    def format(self) -> Format:
        return self._contents.packed.encoding.format

    @property
    def input_format(self) -> Format | None:
        """The format that `F.linear` gives this weight's inputs; `quantize_model` sets it."""
        return self._contents.input_format

    @property
    def codes(self) -> Tensor:
        """The unpacked codes as they are stored, in this tensor's shape."""
        return self._arrangement.show(canonical(self).to_quantized().codes, self.shape)

    @property
    def scale(self) -> Tensor:
        return self._arrangement.show_scales(canonical(self).flattened().parts[1], self.dim())

    @property
    def offset(self) -> Tensor | None:
        """What is added after scaling; None for a symmetric element."""
        parts = canonical(self).flattened().named_parts()
        offset = -parts["zero_point"].float() * widen(parts["scale"]) if "zero_point" in parts else parts.get("offset")
        return None if offset is None else self._arrangement.show_scales(offset, self.dim())

    @property
    def zero_point(self) -> Tensor | None:
        """The integer zero points, if the tensor was made with them."""
        return self._optional_part("zero_point")

    @property
    def global_scale(self) -> Tensor | None:
        """nvfp4's second scale; None for every other element."""
        return self._optional_part("global_scale")

    def _optional_part(self, name: str) -> Tensor | None:
        part = canonical(self).named_parts().get(name)
        return None if part is None else self._arrangement.show_scales(part, self.dim())

    @property
    def nbytes(self) -> int:  # type: ignore[override]
        """All the bytes that it holds."""
        return sum(tensor.nbytes for tensor in self._contents.tensors)

    def dequantize(self, dtype: torch.dtype | None = None) -> Tensor:
        """The values as a plain tensor, by default of the dtype that this one stands for."""
        values: Tensor = FUNCTIONS[Tensor.dequantize](self, dtype)
        return values

    def data_ptr(self) -> int:
        """Libraries call this to find tied weights, and skip those that give 0."""
        return 0

    def _as_floats(self) -> Tensor:
        return self.dequantize()

    def __repr__(self, *, tensor_contents: object = None) -> str:  # type: ignore[override]
        extras = "" if self.device.type == "cpu" else f", device='{self.device}'"
        extras += f", input_format={self.input_format}" if self.input_format else ""
        transform = self._contents.transform
        extras += ", scaled inputs" * (transform.channel_scale is not None)
        extras += ", reordered inputs" * (transform.permutation is not None)
        extras += f", rotation={transform.rotation}" if transform.rotation else ""
        extras += "" if transform.up is None else f", low_rank={transform.up.shape[-1]}"
        extras += ", requires_grad=True" if self.requires_grad else ""
        return f"QTensor({self.format}, shape={tuple(self.shape)}, dtype={self.dtype}{extras})"

    # The protocols of torch's tensor subclasses.

    @classmethod
    def __torch_function__(
        cls,
        func: Callable[..., Any],
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        if func is _LINEAR:  # Every layer's every call comes this way.
            return FUNCTIONS[func](*args, **kwargs)
        with DisableTorchFunctionSubclass():
            if not is_dynamo_compiling() and (special := follow_training(cls, func, args, kwargs)) is not None:
                return special
            if func in FUNCTIONS:
                result = FUNCTIONS[func](*args, **kwargs)
                if result is not NotImplemented:
                    return result
            return func(*args, **kwargs)

    # Flattening names inner tensors by attribute. A `__getattr__` would hide all of our attributes from Dynamo.
    part0, part1, part2, part3, part4, part5, part6, part7 = map(_part, range(len(_PART_NAMES)))
    _channel_scale, _permutation, _down, _up = map(_transform_part, TENSORS)

    def __tensor_flatten__(self) -> tuple[list[str], tuple[Any, ...]]:
        packed, transform = self._contents.packed, self._contents.transform
        names = _PART_NAMES[: len(packed.parts)] + [f"_{name}" for name in transform.tensors]
        if is_dynamo_reading_attribute():  # Dynamo treats any attribute that is not listed as a constant.
            names += [name for name in _DERIVED_TENSORS if getattr(self, name) is not None]
        offset = offset if isinstance(offset := self.storage_offset(), int) else 0  # A context holds only constants.
        is_view = self._origin is False or bool(self._origin and self._origin.steps)
        return names, (packed.encoding.tag, *_description(self), transform.rotation, offset, is_view)

    @staticmethod
    def __tensor_unflatten__(
        inner: dict[str, Tensor], context: tuple[Any, ...], outer_size: Sequence[int], outer_stride: Sequence[int]
    ) -> "QTensor":
        tag, dtype, kind, groups, input_format, rotation, offset, is_view = context
        arrangement = Arrangement(kind, groups)
        parts = tuple(inner[name] for name in _PART_NAMES if name in inner)
        packed = Packed(Encoding.from_tag(tag), arrangement.stored_shape(outer_size), parts)
        transform = Transform(rotation=rotation, **{name: inner.get(f"_{name}") for name in TENSORS})
        contents = Contents(packed, input_format and Format.parse(input_format), transform)
        return QTensor(contents, dtype, arrangement, outer_size, outer_stride, offset, False if is_view else None)

    def _stable_hash_for_caching(self) -> str:
        parts = [(tuple(part.shape), part.dtype) for part in self._contents.tensors]
        return repr(
            (self.__tensor_flatten__(), tuple(self.shape), self.stride(), parts, str(self.device), self.requires_grad)
        )

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Any, ...]:
        packed, transform = canonical(self), self._contents.transform
        own = self._contents.packed
        if packed is not own:  # Another process may be given this memory, and must share all of it or none.
            kept = (part.clone() if any(shares_memory(part, p) for p in own.parts) else part for part in packed.parts)
            packed, transform = Packed(packed.encoding, packed.shape, tuple(kept)), transform.map(torch.clone)
        # Plain pickle cannot restore 8-bit floats.
        parts = tuple(part.view(torch.uint8) if part.element_size() == 1 else part for part in packed.parts)
        stored = (parts, packed.encoding.tag, tuple(self.shape))
        arguments = (*stored, *_description(self), self.requires_grad, hasattr(self, "_is_param"))
        return _rebuild_qtensor, (*arguments, transform.rotation, transform.tensors) if transform else arguments

    def __copy__(self) -> "QTensor":
        """Another tensor with the same data, as for floats."""
        with DisableTorchFunctionSubclass():
            result: QTensor = self.detach().requires_grad_(self.requires_grad)  # type: ignore[assignment]
        vars(result).update(vars(self))
        return result

    def __deepcopy__(self, memo: dict[int, Any]) -> "QTensor":
        with torch.no_grad():
            result: QTensor = self.clone()  # type: ignore[assignment]
        memo[id(self)] = result.requires_grad_(self.requires_grad)
        added = {name: value for name, value in vars(self).items() if name not in vars(result)}
        vars(result).update(copy.deepcopy(added, memo))
        if self.is_leaf and self.grad is not None:
            result.grad = copy.deepcopy(self.grad, memo)
        return result


def _description(q: QTensor) -> tuple[torch.dtype, str, int, str | None]:
    input_format = q._contents.input_format
    return q._dtype, q._arrangement.kind, q._arrangement.groups, None if input_format is None else input_format.name


def _rebuild_qtensor(
    parts: Sequence[Tensor],
    tag: str,
    shape: Sequence[int],
    dtype: torch.dtype,
    kind: Kind,
    groups: int,
    input_format: str | None,
    requires_grad: bool,
    is_parameter: bool,
    rotation: int = 0,
    transform_tensors: dict[str, Tensor] | None = None,
) -> Tensor:
    """Pickles name this function and hold these arguments, so it may only gain optional ones."""
    arrangement = Arrangement(kind, groups)
    stored = arrangement.stored_shape(shape)
    dtypes = (part_dtype for _, part_dtype in Encoding.from_tag(tag).canonical_parts(stored).values())
    parts = [p.view(d) if p.element_size() == d.itemsize == 1 else p for p, d in zip(parts, dtypes, strict=True)]
    packed = from_arguments(parts, tag, stored)
    transform = Transform(rotation=rotation, **transform_tensors or {})
    q = wrap(packed, dtype, arrangement, shape, Format.parse(input_format) if input_format else None, transform)
    transform.check_values()
    return torch.nn.Parameter(q, requires_grad) if is_parameter else q.requires_grad_(requires_grad)


_rebuild_qtensor.__module__ = "qruntime"
torch.serialization.add_safe_globals([_rebuild_qtensor, QTensor])
_ATEN = torch.library.Library("aten", "IMPL")
refuse_as_data(_ATEN, QTensor)


def wrap(
    packed: Packed,
    dtype: torch.dtype,
    arrangement: Arrangement = PLAIN,
    shape: Sequence[int] | None = None,
    input_format: Format | None = None,
    transform: Transform = NO_TRANSFORM,
) -> QTensor:
    """A QTensor that takes over `packed` and `transform`, ready for its device's kernels.

    A convolution's weight needs its `shape`.
    """
    if transform:
        transform.check_shapes(packed.shape, arrangement.factored_shape(packed.shape, shape))
        transform = transform.map(lambda t: t.detach().to(packed.device, _kept_dtype(t.dtype)).contiguous())
    return QTensor(Contents(pack_for_device(packed), input_format, transform), dtype, arrangement, shape)


def _kept_dtype(dtype: torch.dtype) -> torch.dtype:
    return dtype if dtype in (*FLOAT_DTYPES, torch.int64) else torch.float32


def with_transform(q: QTensor, transform: Transform) -> QTensor:
    """A copy of q's codes, with `transform` in place of its own."""
    return wrap(
        q._contents.packed.clone(), q.dtype, q._arrangement, q.shape, q.input_format, transform.map(torch.clone)
    )


def canonical(q: QTensor) -> Packed:
    """The stored matrix in the canonical layout. It is the whole weight only together with q's transform."""
    return repack(q._contents.packed)


def transformed(stored: Tensor, transform: Transform, arrangement: Arrangement, shape: Sequence[int]) -> Tensor:
    """The fp32 weight of `shape` that dequantized codes stand for."""
    values = arrangement.show(transform.from_stored(stored), shape)
    low_rank = transform.low_rank()
    return values if low_rank is None else values + arrangement.show_factored(low_rank, shape)


def float_values(q: QTensor, dtype: torch.dtype | None = None) -> Tensor:
    """Dequantize, unseen by autograd."""
    packed, transform, dtype = q._contents.packed, q._contents.transform, dtype or q.dtype
    if not transform:
        return q._arrangement.show(dequantize_packed(packed, dtype), q.shape).contiguous()
    values = transformed(dequantize_packed(packed, torch.float32), transform, q._arrangement, q.shape)
    return values.to(dtype).contiguous()
