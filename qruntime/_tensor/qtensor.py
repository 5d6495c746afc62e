"""The `QTensor` class."""

import copy
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from qruntime._ops.convert import dequantize_packed, pack_for_device, repack
from qruntime._ops.registration import PLAIN_TYPES, from_arguments
from qruntime._quant.format import Format
from qruntime._quant.packed import Encoding, Packed
from qruntime._quant.transform import NO_TRANSFORM, TENSORS, Transform
from qruntime._quant.values import FLOAT_DTYPES, widen
from qruntime._tensor.arrangement import PLAIN, Arrangement
from qruntime._tensor.from_codes import checked_values
from qruntime._torch_internals import DisableTorchFunctionSubclass

FUNCTIONS: dict[Any, Callable[..., Any]] = {}
"""Torch functions that are handled above autograd. A handler returns NotImplemented to pass the call on."""

SHOWN_DTYPES = (*FLOAT_DTYPES, torch.float64)
_LINEAR = torch.nn.functional.linear
_PART_NAMES = [f"part{index}" for index in range(8)]


last_change = [object()]
"""Its item is replaced whenever a QTensor gets other attributes or memory, so `optimize` need not look at each."""


class Contents:
    """The data of a QTensor. Its aliases hold the same object, so they all see a replacement."""

    __slots__ = ("codes_alone", "input_format", "packed", "signature", "transform")

    def __init__(self, packed: Packed, input_format: Format | None = None, transform: Transform = NO_TRANSFORM) -> None:
        self.input_format = input_format
        self.hold(packed, transform)

    def hold(self, packed: Packed, transform: Transform) -> None:
        self.packed, self.transform = packed, transform
        last_change[0] = object()
        real = all(type(part) in PLAIN_TYPES and not part.is_meta and part.is_contiguous() for part in packed.parts)
        # One cheaply hashed key for all that kernel selection asks of a weight; None unless a kernel is all it needs.
        key = f"{packed.encoding.tag} {packed.shape} {packed.device} {self.input_format}" if real else None
        self.signature = None if transform else key
        # What the shortcut runs on, once it has applied the transform.
        self.codes_alone = QTensor(Contents(packed, self.input_format)) if transform and real else None

    @property
    def has_data(self) -> bool:
        """False on the meta device, and while a compiler traces."""
        return self.signature is not None or self.codes_alone is not None

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        return (*self.packed.parts, *self.transform.tensors.values())


def _part(index: int) -> property:
    def get(q: "QTensor") -> Tensor:
        if index >= len(q._contents.packed.parts):
            raise AttributeError(f"this QTensor has no part {index}")
        return q._contents.packed.parts[index]

    return property(get)


def _transform_part(name: str) -> property:
    return property(lambda q: getattr(q._contents.transform, name))


class QTensor(Tensor):
    """A float tensor held as packed codes and scales. Make one with `quantize` or `QTensor.from_codes`."""

    __module__ = "qruntime"

    _contents: Contents
    _arrangement: Arrangement
    _dtype: torch.dtype  # `.dtype` re-enters Python, and compiled calls ask for it at every weight.
    _is_copied_view: bool  # A view that had to be stored apart from its source, so a write would not reach that.

    @staticmethod
    def __new__(
        cls,
        contents: "Contents | QTensor",
        dtype: torch.dtype = torch.float32,
        arrangement: Arrangement = PLAIN,
        shape: Sequence[int] | None = None,
        is_copied_view: bool = False,
        requires_grad: bool = False,
    ) -> "QTensor":
        if isinstance(contents, QTensor):  # accelerate rebuilds a parameter as `type(p)(p, requires_grad=...)`.
            return torch.nn.Parameter(contents, requires_grad)  # type: ignore[return-value]
        if not isinstance(contents, Contents):
            raise TypeError("make a QTensor with qruntime.quantize or QTensor.from_codes")
        packed = contents.packed
        shape = arrangement.stored_shape(packed.shape) if shape is None else shape
        self = Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=packed.device)
        self._contents = contents
        self._arrangement = arrangement
        self._dtype = dtype
        self._is_copied_view = is_copied_view
        return self

    def __init__(self, *arguments: Any, **options: Any) -> None:
        pass

    def __setattr__(self, name: str, value: Any) -> None:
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
        return self._arrangement.show_scales(canonical(self).parts[1], self.dim())

    @property
    def offset(self) -> Tensor | None:
        """What is added after scaling; None for a symmetric element."""
        parts = canonical(self).named_parts()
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

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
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
        cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is _LINEAR:  # Every layer's every call comes this way.
            return FUNCTIONS[func](*args, **kwargs)
        with DisableTorchFunctionSubclass():
            if func in FUNCTIONS:
                result = FUNCTIONS[func](*args, **kwargs)
                if result is not NotImplemented:
                    return result
            return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        from qruntime._tensor.aten import dispatch

        with DisableTorchFunctionSubclass():
            return dispatch(func, args, kwargs or {})

    # Flattening names inner tensors by attribute. A `__getattr__` would hide all of our attributes from Dynamo.
    part0, part1, part2, part3, part4, part5, part6, part7 = map(_part, range(len(_PART_NAMES)))
    _channel_scale, _permutation, _down, _up = map(_transform_part, TENSORS)

    def __tensor_flatten__(self) -> tuple[list[str], tuple[Any, ...]]:
        packed, transform = self._contents.packed, self._contents.transform
        names = _PART_NAMES[: len(packed.parts)] + [f"_{name}" for name in transform.tensors]
        return names, (packed.encoding.tag, *_description(self), transform.rotation)

    @staticmethod
    def __tensor_unflatten__(
        inner: dict[str, Tensor], context: tuple[Any, ...], outer_size: Sequence[int], outer_stride: Sequence[int]
    ) -> "QTensor":
        tag, dtype, kind, groups, input_format, rotation = context
        arrangement = Arrangement(kind, groups)
        parts = tuple(inner[name] for name in _PART_NAMES if name in inner)
        packed = Packed(Encoding.from_tag(tag), arrangement.stored_shape(outer_size), parts)
        transform = Transform(rotation=rotation, **{name: inner.get(f"_{name}") for name in TENSORS})
        contents = Contents(packed, input_format and Format.parse(input_format), transform)
        return QTensor(contents, dtype, arrangement, outer_size)

    def _stable_hash_for_caching(self) -> str:
        parts = [(tuple(part.shape), part.dtype) for part in self._contents.tensors]
        return repr((self.__tensor_flatten__(), tuple(self.shape), parts, str(self.device), self.requires_grad))

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        packed, transform = canonical(self), self._contents.transform
        # Plain pickle cannot restore 8-bit floats.
        parts = tuple(part.view(torch.uint8) if part.element_size() == 1 else part for part in packed.parts)
        stored = (parts, packed.encoding.tag, tuple(self.shape))
        arguments = (*stored, *_description(self), self.requires_grad, hasattr(self, "_is_param"))
        return _rebuild_qtensor, (*arguments, transform.rotation, transform.tensors) if transform else arguments

    def __deepcopy__(self, memo: dict[int, Any]) -> "QTensor":
        with torch.no_grad():
            twin: QTensor = self.clone()  # type: ignore[assignment]
        memo[id(self)] = twin.requires_grad_(self.requires_grad)
        added = {name: value for name, value in vars(self).items() if name not in vars(twin)}
        vars(twin).update(copy.deepcopy(added, memo))
        if self.is_leaf and self.grad is not None:
            twin.grad = copy.deepcopy(self.grad, memo)
        return twin


def _description(q: QTensor) -> tuple[torch.dtype, str, int, str | None]:
    input_format = q._contents.input_format
    return q._dtype, q._arrangement.kind, q._arrangement.groups, None if input_format is None else input_format.name


def _rebuild_qtensor(
    parts: Sequence[Tensor],
    tag: str,
    shape: Sequence[int],
    dtype: torch.dtype,
    kind: Any,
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
