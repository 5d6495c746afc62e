"""Read one entry, and check that what comes out fits its layer."""

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any

import torch

from qruntime._api.convert import quantize
from qruntime._checkpoints.files.entries import Entry, Expected, PlainEntry, QuantizedEntry, QuantizedWeight
from qruntime._errors import CheckpointError
from qruntime._model.extras import Extras, rounds_statically, shows_transform, takes_static_scales
from qruntime._model.targets import Owner
from qruntime._quant.packed import Shape
from qruntime._quant.slicing import Slice, slice_packed
from qruntime._quant.transform import Transform
from qruntime._quant.values import FLOAT_DTYPES


def entry_error(entry: Entry, cause: str) -> CheckpointError:
    return CheckpointError(f"{entry.file}: {entry.name}: {cause}")


@contextlib.contextmanager
def blaming(entry: Entry) -> Iterator[None]:
    try:
        yield
    except CheckpointError:
        raise
    except (TypeError, ValueError) as error:
        raise entry_error(entry, str(error)) from error


def _compare(entry: Entry, found: Shape, wanted: Shape) -> None:
    if tuple(found) != tuple(wanted):
        raise entry_error(entry, f"has the shape {tuple(found)}, but the model expects {tuple(wanted)}")


def check_shape(entry: PlainEntry | QuantizedEntry, expected: Expected) -> None:
    """As far as the headers tell."""
    if isinstance(entry, PlainEntry):
        _compare(entry, entry.shape, expected.shape)
    elif entry.described is not None:
        _compare(entry, entry.described.shape, expected.shape)
    elif entry.stored_shape is not None:
        _compare(entry, entry.stored_shape, expected.stored_shape)


def read_quantized(entry: QuantizedEntry, expected: Expected, part: Slice | None = None) -> QuantizedWeight:
    """The whole weight, or a slice along an axis of its stored shape."""
    if part is not None and entry.read_slice is not None:
        return entry.read_slice(part)
    check_shape(entry, expected)
    with blaming(entry):
        weight = entry.read(expected)
    packed, arrangement = weight.packed, weight.arrangement or expected.arrangement
    _compare(entry, packed.shape, arrangement.stored_shape(expected.shape))
    needed = list(packed.encoding.canonical_parts(packed.shape).values())
    if (found := [(tuple(part.shape), part.dtype) for part in packed.parts]) != needed:
        raise entry_error(entry, f"{packed.format} of the shape {packed.shape} needs the parts {needed}, not {found}")
    with blaming(entry):
        check_transform(weight.transform, Expected(expected.shape, arrangement))
    return weight if part is None else sliced(weight, part)


def combined(own: Transform, from_extras: Transform) -> Transform:
    if twice := own.tensors.keys() & from_extras.tensors.keys():
        raise ValueError(f"both the weight and its extras have a tensor for {min(twice)}")
    tensors: dict[str, Any] = from_extras.tensors
    return dataclasses.replace(own, **tensors)


def sliced(weight: QuantizedWeight, part: Slice) -> QuantizedWeight:
    transform = weight.transform.sliced(part, weight.packed.shape).map(torch.clone)
    return dataclasses.replace(weight, packed=slice_packed(weight.packed, part), transform=transform)


def check_transform(transform: Transform, expected: Expected) -> None:
    shape = expected.stored_shape
    transform.check_shapes(shape, expected.arrangement.factored_shape(shape, expected.shape))
    transform.check_values()


def fitted_extras(extras: Extras | None, owner: Owner, weight: QuantizedWeight) -> Extras | None:
    """What the layer gets as its `extras`. Raises ValueError now, so that a bad file cannot fail when it runs."""
    if extras is not None and (zero := extras.input_zero_point) is not None:
        pair = [each for each in (extras.input_scale, zero) if each is not None and each.numel() == 1]
        if [each.dtype for each in pair] != [torch.float32] * 2 or not (pair[0] > 0) & (pair[0] + zero).isfinite():
            raise ValueError("its input_scale and input_zero_point are not a positive and a finite fp32 number")
        if takes_static_scales(owner.module, owner.attribute, extras):
            return extras
    if extras is None or not takes_static_scales(owner.module, owner.attribute, extras):
        extras = Extras()  # Such a layer measures its inputs on each call.
    rows, columns = (1, *weight.packed.shape)[-2:]
    sides = ("input", extras.input_scale, weight.input_format), ("output", extras.output_scale, extras.output_format)
    for side, scale, format in sides:
        if scale is not None and (scale.numel() != 1 or scale.dtype not in FLOAT_DTYPES):
            raise ValueError(f"its {side}_scale is not one float, but {scale.dtype} of the shape {tuple(scale.shape)}")
        if scale is not None and format is None:
            raise ValueError(f"it has an {side}_scale, but no {side} format")
        if format is not None and rounds_statically(extras):  # A trial finds formats that take no static scale.
            quantize(torch.zeros(1, columns if side == "input" else rows, device="cpu"), format, scale=scale)
    is_needed = rounds_statically(extras) or shows_transform(owner.module, owner.attribute, weight.transform)
    return extras if is_needed else None
