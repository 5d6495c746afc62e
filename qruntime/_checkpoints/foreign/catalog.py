"""The bookkeeping that all readers share: which stored tensors make up which weight, and what is left over."""

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass

import torch

from qruntime._checkpoints.files.entries import Entry, Expected, PlainEntry, QuantizedEntry, QuantizedWeight, SpareEntry
from qruntime._checkpoints.files.source import Source
from qruntime._checkpoints.files.tensor_files import StoredTensor
from qruntime._checkpoints.files.text import parse_json
from qruntime._checkpoints.foreign.harmless import serves_quantized_attention
from qruntime._checkpoints.foreign.settings import Settings
from qruntime._quant.elements import dtype_name
from qruntime._quant.packed import Shape

FLOATS = (torch.float32, torch.float16, torch.bfloat16, torch.float64)
FLOAT8 = (torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e4m3fnuz, torch.float8_e5m2fnuz)
BYTE_CODES = (torch.int8, *FLOAT8)
EXPONENTS = (torch.uint8, torch.float8_e8m0fnu)


def _dtype_names(*dtypes: torch.dtype) -> str:
    return " or ".join(map(dtype_name, dtypes))


def squeezed(shape: Shape) -> list[int]:
    return [size for size in shape if size != 1]


def check_shape(tensor: StoredTensor, shape: Shape, reason: str) -> None:
    """Axes of size 1 may be present or absent."""
    if squeezed(tensor.shape) != squeezed(shape):
        raise tensor.error(f"has the shape {list(tensor.shape)}, but {reason} needs {list(shape)}")


class Catalog:
    """A reader takes the tensors that it understands, and offers weights in their place."""

    def __init__(self, source: Source) -> None:
        self.source = source
        self.left = dict(source.tensors)
        self.offered: dict[str, Entry] = {}

    def layers(self, *suffixes: str) -> Iterator["Layer"]:
        """Each layer that still has a tensor with one of these names."""
        prefixes = (
            name.removesuffix(suffix)
            for name in self.left
            for suffix in suffixes
            if name == suffix or name.endswith(f".{suffix}")
        )
        return (Layer(self, prefix) for prefix in dict.fromkeys(prefixes))

    def entries(self) -> list[Entry]:
        """The offered weights, and the rest as they are. The loader refuses any of those that the model lacks."""
        for name, tensor in self.left.items():
            if name.rpartition(".")[2] == "weight" and len(tensor.shape) > 1 and tensor.dtype not in FLOATS:
                raise tensor.error(f"holds {_dtype_names(tensor.dtype)} codes, but no scale was found for them")
        rest = ((SpareEntry if serves_quantized_attention(name) else PlainEntry).of(t) for name, t in self.left.items())
        return [*self.offered.values(), *rest]


@dataclass(frozen=True)
class Layer:
    """The tensors whose names start with `prefix`, such as `model.layers.0.mlp.up_proj.`."""

    catalog: Catalog
    prefix: str

    @property
    def name(self) -> str:
        return self.prefix.removesuffix(".")

    def __contains__(self, suffix: str) -> bool:
        return self.prefix + suffix in self.catalog.left

    def take(self, suffix: str, dtypes: Collection[torch.dtype] = FLOATS, rank: int | None = None) -> StoredTensor:
        tensor = self.catalog.source[self.prefix + suffix]
        if tensor.dtype not in dtypes:
            raise tensor.error(f"must be {_dtype_names(*dtypes)}, got {_dtype_names(tensor.dtype)}")
        if rank is not None and len(tensor.shape) != rank:
            raise tensor.error(f"must have {rank} axes, got the shape {list(tensor.shape)}")
        if tensor.nbytes == 0:
            raise tensor.error("is empty")
        self.discard(suffix)
        return tensor

    def optional(self, suffix: str, dtypes: Collection[torch.dtype] = FLOATS) -> StoredTensor | None:
        return self.take(suffix, dtypes) if suffix in self else None

    def record(self, suffix: str) -> Settings:
        """Take a uint8 tensor that holds JSON."""
        tensor = self.take(suffix, (torch.uint8,))
        origin = f"{tensor.file}: {tensor.name}"
        return Settings(parse_json(tensor.read().numpy().tobytes(), origin), origin)

    def discard(self, *suffixes: str) -> None:
        for suffix in suffixes:
            self.catalog.left.pop(self.prefix + suffix, None)

    def offer(
        self,
        codes: StoredTensor,
        read: Callable[[Expected], QuantizedWeight],
        shape: Shape | None = None,
        name: str = "weight",
    ) -> None:
        """`shape` is `[N, K]` or `[E, N, K]`, if the headers tell it."""
        self.catalog.offered[self.prefix + name] = QuantizedEntry(self.prefix + name, codes.file, read, shape)
