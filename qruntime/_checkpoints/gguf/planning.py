"""How one tensor of a model is written: its type and size at once, and its bytes when they are asked for."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from qruntime._checkpoints.files.entries import Expected, QuantizedEntry
from qruntime._checkpoints.gguf.container import PLAIN_DTYPES, GgufTensor, block_size
from qruntime._checkpoints.gguf.packing import choose_type, pack
from qruntime._checkpoints.gguf.places import Place, block_order
from qruntime._checkpoints.gguf.unpacking import select_rows
from qruntime._quant.packed import Packed, Shape
from qruntime._quant.slicing import by_row
from qruntime._quant.sub_scales import SUPER_COLUMNS
from qruntime._quant.transform import Transform
from qruntime._tensor.qtensor import QTensor, canonical, float_values

_TRANSFORMS = {"permutation": "a permutation of its inputs", "channel_scale": "a scale for each input"}


class Planned(NamedTuple):
    """One tensor of the file."""

    name: str
    type: str
    shape: Shape
    make: Callable[[], np.ndarray]
    loss: str = ""
    """What is said of the weight in a warning, with {} for its name."""

    @property
    def nbytes(self) -> int:
        values, size = block_size(self.type)
        return math.prod(self.shape) // values * size


def _narrowest_float(values: Tensor) -> str:
    """Of the types that hold them exactly."""

    def holds(dtype: torch.dtype) -> bool:
        pieces = values.flatten().split(1 << 20)
        return values.dtype == dtype or all(torch.equal(each.to(dtype).to(each.dtype), each) for each in pieces)

    candidates = ("BF16",) if values.dtype == torch.bfloat16 else ("F16", "BF16")
    return next((type for type in candidates if holds(PLAIN_DTYPES[type])), "F32")


def _file_rows(place: Place, rows: int) -> dict[str, Tensor]:
    """For each tensor of the file, which of the model's rows it has."""
    order = place.rows(rows).argsort() if place.rows else torch.arange(rows, device="cpu")
    return dict(zip(place.tensors, order.split(list(place.heights) or rows // len(place.tensors)), strict=True))


def _bytes(values: Tensor) -> np.ndarray:
    return values.contiguous().view(-1).view(torch.uint8).numpy()


def plan_float(place: Place, weight: Tensor) -> list[Planned]:
    def stored() -> Tensor:
        values = float_values(weight) if isinstance(weight, QTensor) else weight.detach()
        if place.reshaped:
            return values.reshape(len(values), -1)
        return values.unsqueeze(-1) if place.is_vector else values.mT if place.is_transposed else values

    *stack, rows, columns = stored().shape
    type = _narrowest_float(stored()) if place.is_matrix else "F32"

    def make(index: Tensor) -> np.ndarray:
        values = stored().cpu().index_select(-2, index)
        values = values.index_select(-1, place.columns(columns).argsort()) if place.columns else values
        values = place.change.to_file(values.float()) if place.change else values
        return _bytes(values.to(PLAIN_DTYPES[type]))

    def shape(height: int) -> Shape:
        if place.reshaped:
            return tuple(torch.empty(weight.shape, device="meta").view(place.reshaped).shape)
        return (*stack, height) if place.is_vector else (*stack, height, columns)

    pieces = _file_rows(place, rows).items()
    return [Planned(name, type, shape(len(index)), functools.partial(make, index)) for name, index in pieces]


def _on_cpu(weight: QTensor) -> Packed:
    packed = canonical(weight)
    packed = Packed(packed.encoding, packed.shape, tuple(part.cpu() for part in packed.parts))
    return packed if packed.format.granularity in ("group", "channel") else by_row(packed)


def plan_copy(tensor: GgufTensor) -> Planned:
    return Planned(tensor.name, tensor.type, tensor.value_shape, lambda: _bytes(tensor.read()))


def is_unchanged(weight: QTensor, entry: QuantizedEntry) -> bool:
    def contents(packed: Packed, transform: Transform) -> tuple[object, list[Tensor]]:
        kind = packed.encoding, packed.shape, transform.rotation, transform.tensors.keys()
        return kind, [part.cpu().view(torch.uint8) for part in (*packed.parts, *transform.tensors.values())]

    stored = entry.read(Expected(tuple(weight.shape)))
    now, then = contents(_on_cpu(weight), weight._contents.transform), contents(stored.packed, stored.transform)
    return now[0] == then[0] and all(map(torch.equal, now[1], then[1]))


def _columns_to_move(place: Place, weight: QTensor) -> Tensor | None:
    """For each of the file's columns, the weight's. Raises ValueError for a transform that a file cannot hold."""
    transform, order = weight._contents.transform, place.columns and place.columns(weight.shape[-1]).argsort()
    if order is not None and transform.permutation is not None and torch.equal(transform.permutation.cpu(), order):
        transform, order = dataclasses.replace(transform, permutation=None), None  # They are as a file had them.
    if transform:
        parts = [_TRANSFORMS.get(name, "low-rank factors") for name in transform.tensors]
        parts += ["a rotation of its inputs"] * bool(transform.rotation)
        raise ValueError(f"it has {' and '.join(dict.fromkeys(parts))}, for which there is no type")
    return order


def plan_quantized(place: Place, weight: QTensor) -> list[Planned]:
    order = _columns_to_move(place, weight)
    if weight._arrangement.kind != ("transposed" if place.is_transposed else "plain"):
        raise ValueError("its groups do not run along its inputs")
    # Sub-scales tie a block of 256 together.
    flattens = order is not None and block_order(order, SUPER_COLUMNS) is None

    def packed() -> Packed:
        return _on_cpu(weight).flattened() if flattens else _on_cpu(weight)

    type, is_rounded = choose_type(packed())
    blocks = None if order is None else block_order(order, block_size(type)[0])
    if order is not None and blocks is None:
        loss = f"the heads of {{}} are not whole {type} blocks, so they were written as floats"
        return [plan._replace(loss=loss) for plan in plan_float(place, weight)]

    def make(index: Tensor) -> np.ndarray:
        data = pack(select_rows(packed(), index), type)
        return data if blocks is None else data.reshape(-1, len(blocks), data.shape[-1])[:, blocks.numpy()]

    *stack, rows, columns = weight._contents.packed.shape
    # Beside the step of an 8-bit code, this rounding is nothing.
    loss = "the fp32 scales of {} were rounded to fp16" * (is_rounded and weight.format.bits < 8)
    return [
        Planned(name, type, (*stack, len(index), columns), functools.partial(make, index), loss)
        for name, index in _file_rows(place, rows).items()
    ]
