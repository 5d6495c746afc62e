"""Read one entry, and check that what comes out fits its layer."""

import contextlib
import dataclasses
from collections.abc import Iterator

import torch

from qruntime._api.convert import quantize
from qruntime._checkpoints.files.entries import Entry, Expected, PlainEntry, QuantizedEntry, QuantizedWeight
from qruntime._errors import CheckpointError
from qruntime._model.extras import Extras, supported_extras
from qruntime._model.targets import Owner
from qruntime._quant.format import Format
from qruntime._quant.packed import Shape
from qruntime._quant.slicing import Slice, slice_packed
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
    packed = weight.packed
    _compare(entry, packed.shape, (weight.arrangement or expected.arrangement).stored_shape(expected.shape))
    needed = list(packed.encoding.canonical_parts(packed.shape).values())
    if (found := [(tuple(part.shape), part.dtype) for part in packed.parts]) != needed:
        raise entry_error(entry, f"{packed.format} of the shape {packed.shape} needs the parts {needed}, not {found}")
    return weight if part is None else dataclasses.replace(weight, packed=slice_packed(packed, part))


def _check_extras(extras: Extras, shape: Shape, input_format: Format | None) -> None:
    *stack, rows, columns = shape
    order, down, up = extras.input_permutation, extras.low_rank_down, extras.low_rank_up
    if order is not None and not (
        order.shape == (*stack, columns)
        and order.dtype == torch.int64
        and (order.sort().values == torch.arange(columns, device=order.device)).all()
    ):
        raise ValueError(f"its input_permutation is not a permutation of {columns} inputs")
    if (down is None) != (up is None):
        raise ValueError("it has only one of low_rank_down and low_rank_up")
    if down is not None and up is not None and (down.shape[1:], up.shape) != ((columns,), (rows, *down.shape[:1])):
        raise ValueError(f"low-rank factors of the shapes {tuple(up.shape)} and {tuple(down.shape)} do not fit it")
    rounded = (("input", extras.input_scale, input_format), ("output", extras.output_scale, extras.output_format))
    for side, scale, format in rounded:
        if scale is not None and (scale.numel() != 1 or scale.dtype not in FLOAT_DTYPES):
            raise ValueError(f"its {side}_scale is not one float, but {scale.dtype} of the shape {tuple(scale.shape)}")
        if scale is not None and format is None:
            raise ValueError(f"it has an {side}_scale, but no {side} format")
        if format is not None:  # A trial finds formats that take no static scale.
            quantize(torch.zeros(1, columns if side == "input" else rows, device="cpu"), format, scale=scale)


def fitted_extras(extras: Extras, owner: Owner, shape: Shape, input_format: Format | None) -> Extras | None:
    """What the layer has to apply. Raises ValueError now, so that a bad file cannot fail when the layer runs."""
    is_weight = owner.attribute == "weight" or len(shape) == 3
    supported = supported_extras(owner.module) if is_weight else ()
    if "input_scale" not in supported:  # Such a layer measures its inputs on each call.
        extras.input_scale = extras.output_scale = extras.output_format = None
    present = [name for name, _ in extras.named_buffers()]
    if refused := [name for name in present if name not in supported]:
        raise ValueError(f"{' and '.join(refused)} on a {type(owner.module).__name__} is not supported")
    if not present and extras.output_format is None:
        return None
    _check_extras(extras, shape, input_format)
    return extras
