"""How one tensor of a model is written: its type and size at once, and its bytes when they are asked for."""

import math
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from qruntime._checkpoints.files.entries import Expected, QuantizedEntry
from qruntime._checkpoints.gguf.container import PLAIN_DTYPES, GgufTensor, block_size
from qruntime._checkpoints.gguf.families import Place
from qruntime._checkpoints.gguf.packing import choose_type, pack
from qruntime._checkpoints.gguf.unpacking import select_rows
from qruntime._quant.packed import Packed, Shape
from qruntime._quant.slicing import by_row
from qruntime._tensor.qtensor import QTensor, canonical, float_values

_TRANSFORMS = {"permutation": "a permutation of its inputs", "channel_scale": "a scale for each input"}
# llama.cpp computes with these in fp32 alone, as it does with vectors.
ALWAYS_F32 = ("ffn_gate_inp.weight", "position_embd.weight")


class Planned(NamedTuple):
    """The tensors of one place, which have one type and one shape."""

    names: tuple[str, ...]
    type: str
    shape: Shape
    make: Callable[[], Iterable[np.ndarray]]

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


def _file_rows(place: Place, rows: int) -> tuple[Tensor, ...]:
    """For each tensor of the file, which of the model's rows it has."""
    order = place.order(rows)
    return (torch.arange(rows, device="cpu") if order is None else order.argsort()).chunk(len(place.names))


def _bytes(values: Tensor) -> np.ndarray:
    return values.contiguous().view(-1).view(torch.uint8).numpy()


def plan_float(place: Place, weight: Tensor, gain: float) -> Planned:
    def stored() -> Tensor:
        values = float_values(weight) if isinstance(weight, QTensor) else weight.detach()
        return values.unsqueeze(-1) if place.is_vector else values.mT if place.is_transposed else values

    *stack, rows, columns = stored().shape
    type = "F32" if place.is_vector or place.names[0].endswith(ALWAYS_F32) else _narrowest_float(stored())

    def make() -> Iterator[np.ndarray]:
        values = stored().cpu()
        values = (values.float() + place.shift) * gain if place.shift else values
        return (_bytes(values.index_select(-2, index).to(PLAIN_DTYPES[type])) for index in _file_rows(place, rows))

    return Planned(place.names, type, (*stack, rows // len(place.names), *[columns] * (not place.is_vector)), make)


def _on_cpu(weight: QTensor) -> Packed:
    packed = canonical(weight)
    packed = Packed(packed.encoding, packed.shape, tuple(part.cpu() for part in packed.parts))
    return packed if packed.format.granularity in ("group", "channel") else by_row(packed)


def plan_copy(tensor: GgufTensor) -> Planned:
    return Planned((tensor.name,), tensor.type, tensor.value_shape, lambda: [_bytes(tensor.read())])


def is_unchanged(weight: QTensor, entry: QuantizedEntry) -> bool:
    now, then = _on_cpu(weight), entry.read(Expected(tuple(weight.shape))).packed
    pairs = zip(now.parts, then.parts, strict=False)
    is_alike = (now.encoding, now.shape) == (then.encoding, then.shape) and not weight._contents.transform
    return is_alike and all(torch.equal(a.view(torch.uint8), b.view(torch.uint8)) for a, b in pairs)


def plan_quantized(place: Place, weight: QTensor) -> tuple[Planned, bool]:
    """Also whether its scales are rounded."""
    if transform := weight._contents.transform:
        parts = [_TRANSFORMS.get(name, "low-rank factors") for name in transform.tensors]
        parts += ["a rotation of its inputs"] * bool(transform.rotation)
        raise ValueError(f"it has {' and '.join(dict.fromkeys(parts))}, for which there is no type")
    if weight._arrangement.kind != ("transposed" if place.is_transposed else "plain"):
        raise ValueError("its groups do not run along its inputs")

    type, is_rounded = choose_type(_on_cpu(weight))
    *stack, rows, columns = weight._contents.packed.shape

    def make() -> Iterator[np.ndarray]:
        packed = _on_cpu(weight)
        return (pack(select_rows(packed, index), type) for index in _file_rows(place, rows))

    return Planned(place.names, type, (*stack, rows // len(place.names), columns), make), is_rounded
