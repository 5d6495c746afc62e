"""What a reader makes of a checkpoint: one lazy entry for each tensor of the float model that was saved.

Readers know storage formats and nothing of models. The loader matches their entries' names to a model's.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from qruntime._checkpoints.files.source import Source
from qruntime._checkpoints.files.tensor_files import StoredTensor
from qruntime._model.extras import Extras
from qruntime._quant.format import Format
from qruntime._quant.packed import Packed, Shape
from qruntime._quant.slicing import Slice
from qruntime._quant.transform import NO_TRANSFORM, Transform
from qruntime._tensor.arrangement import PLAIN, Arrangement


@dataclass(frozen=True)
class Expected:
    """The float weight that a quantized entry stands for, as the model knows it. For one expert, that expert's."""

    shape: Shape
    arrangement: Arrangement = PLAIN

    @property
    def stored_shape(self) -> Shape:
        """`[N, K]` or `[E, N, K]`: outputs before inputs, whatever the layer's own order."""
        return self.arrangement.stored_shape(self.shape)


@dataclass(frozen=True)
class QuantizedWeight:
    packed: Packed
    """In the canonical layout, on the CPU, of the expected `stored_shape`."""
    input_format: Format | None = None
    extras: Extras | None = None
    arrangement: Arrangement | None = None
    """If the weight is not stored the way that was expected."""
    transform: Transform = NO_TRANSFORM
    """What the weight applies besides its codes."""


@dataclass(frozen=True)
class PlainEntry:
    name: str
    """The name that a float checkpoint from the same writer would use, with any prefix that the file has."""
    file: Path
    shape: Shape
    dtype: torch.dtype
    read: Callable[[], Tensor]
    read_slice: Callable[[Slice], Tensor] | None = None
    """Without this, a slice is cut from the whole."""
    map: Callable[[], Tensor] | None = None
    """Gives it where it lies in the file, if it is stored in one piece."""

    @classmethod
    def of(cls, tensor: StoredTensor, name: str | None = None) -> "PlainEntry":
        readers = tensor.read, lambda part: tensor.read(part.index), tensor.map if tensor.can_be_mapped else None
        return cls(name or tensor.name, tensor.file, tensor.shape, tensor.dtype, *readers)


class OptionalBias(PlainEntry):
    """A bias that its layer is given, if it was built without one."""


class SpareEntry(PlainEntry):
    """It serves a feature that we do not run, so it is dropped unless the model has a place for it."""


@dataclass(frozen=True)
class QuantizedEntry:
    name: str
    """As for a plain entry: `....q_proj.weight`, `....experts.3.w1.weight` or `....experts.gate_up_proj`."""
    file: Path
    read: Callable[[Expected], QuantizedWeight]
    """The loader checks the result's shape, and turns a ValueError into a CheckpointError."""
    stored_shape: Shape | None = None
    """If the headers tell it, so that a mismatch is found before anything is read."""
    formats: tuple[Format, Format | None] | None = None
    """Of the weight and of its inputs, if the headers tell them."""
    dtype: torch.dtype | None = None
    """That the weight stood for, if the checkpoint records it."""
    read_slice: Callable[[Slice], QuantizedWeight] | None = None
    """Along an axis of the stored shape. Without this, a slice is cut from the whole."""
    described: Expected | None = None
    """The layer's own shape and how it is stored, if the checkpoint records both."""
    rotation: int = 0
    """Of the weight's transform. An entry that tells `formats` has to tell this too."""
    map: Callable[[], Packed] | None = None
    """Gives the codes where they lie in the file, if they are stored in the canonical layout."""


@dataclass(frozen=True)
class ExtrasEntry:
    """A layer's extras apart from its weight, since layers that share a weight need not share these."""

    name: str
    """Of the layer's weight."""
    file: Path
    read: Callable[[], tuple[Transform, Extras]]
    changes_weight: bool = False
    """Whether `read` gives a transform, as it may for the files of earlier releases."""


Entry = PlainEntry | QuantizedEntry | ExtrasEntry

Reader = Callable[[Source], Iterable[Entry]]
"""Lists every tensor, quantized or not, and leaves out only the scales and markers that it consumes itself."""


def read_plain(source: Source) -> list[Entry]:
    """The reader of checkpoints that are not quantized."""
    return [PlainEntry.of(tensor) for tensor in source.tensors.values()]
