"""Read and check a GGUF file's header: its metadata, and where each tensor lies.

`gguf.GGUFReader` trusts every count that it reads, and takes seconds over a vocabulary, so it does not serve here.
"""

import contextlib
import itertools
import math
import os
import reprlib
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import gguf
import numpy as np
import torch

from qruntime._checkpoints.files.tensor_files import StoredTensor, opened
from qruntime._errors import CheckpointError
from qruntime._quant.packed import Shape

PLAIN_DTYPES = {
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F64": torch.float64,
    "I8": torch.int8,
    "I16": torch.int16,
    "I32": torch.int32,
    "I64": torch.int64,
}
# By GGUF's number for the type of a value.
NUMBER_DTYPES = {
    number: np.dtype(code)
    for number, code in {
        0: "u1", 1: "i1", 2: "<u2", 3: "<i2", 4: "<u4", 5: "<i4", 6: "<f4", 7: "?", 10: "<u8", 11: "<i8", 12: "<f8"
    }.items()
}  # fmt: skip
_STRING, _ARRAY = 8, 9
_LENGTH, _TEXT_BYTES = struct.Struct("<Q"), 1 << 16
# ggml has these, and the gguf package does not yet.
_NEWER_TYPES = {42: "Q2_0", 43: "F8_E4M3"}

_MAX_HEADER_BYTES = 100_000_000
_MAX_STRINGS = 2_000_000
_MAX_ENTRIES = 100_000
_MAX_NAME_BYTES = 1024
_MAX_AXES = 8
_MAX_ELEMENTS = 2**40
REQUIRED: Any = object()


def block_size(type: str) -> tuple[int, int]:
    """The values in one block of a type, and its bytes."""
    return gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[type]]


@dataclass(frozen=True)
class GgufTensor(StoredTensor):
    """For a quantized type, `shape` and `dtype` are those of its bytes."""

    type: str
    value_shape: Shape
    """In torch's order of axes, which is the reverse of the header's."""


@dataclass(frozen=True)
class Metadata:
    """A header's keys and values. An array is a list of strings, or a numpy array of numbers."""

    values: dict[str, Any]
    file: Path
    prefix: str = ""

    def under(self, prefix: str) -> "Metadata":
        return Metadata(self.values, self.file, f"{self.prefix}{prefix}.")

    def __contains__(self, key: str) -> bool:
        return self.prefix + key in self.values

    def get(self, key: str) -> Any:
        return self.values.get(self.prefix + key)

    def error(self, key: str, cause: str) -> CheckpointError:
        return CheckpointError(f"{self.file}: {self.prefix}{key} {cause}")

    def _checked(self, key: str, default: Any, is_valid: bool, wanted: str) -> Any:
        if key not in self:
            if default is REQUIRED:
                raise self.error(key, "is missing from the GGUF metadata")
            return default
        if not is_valid:
            raise self.error(key, f"must be {wanted}, got {reprlib.repr(self.get(key))}")
        return self.get(key)

    def text(self, key: str, default: Any = REQUIRED) -> Any:
        return self._checked(key, default, isinstance(self.get(key), str), "a string")

    def flag(self, key: str, default: Any = REQUIRED) -> Any:
        return self._checked(key, default, isinstance(self.get(key), bool), "true or false")

    def count(self, key: str, default: Any = REQUIRED, least: int = 1) -> Any:
        """Some sizes may be given for each layer, and must then be the same for all."""
        value = self.get(key)
        if isinstance(value, np.ndarray) and len(value) and (value == value[0]).all():
            value = value[0].item()
        is_valid = type(value) is int and least <= value < 2**31
        found = self._checked(key, default, is_valid, f"one whole number from {least} to 2**31")
        return value if is_valid else found

    def number(self, key: str, default: Any = REQUIRED) -> Any:
        value = self.get(key)
        is_valid = type(value) in (int, float) and 0 <= value < 2.0**127
        found = self._checked(key, default, is_valid, "a finite number that is not negative")
        return float(value) if is_valid else found

    def strings(self, key: str, default: Any = REQUIRED) -> Any:
        return self._checked(key, default, isinstance(self.get(key), list), "an array of strings")

    def numbers(self, key: str, length: int, default: Any = REQUIRED) -> Any:
        is_valid = isinstance(value := self.get(key), np.ndarray) and len(value) >= length
        found = self._checked(key, default, is_valid, f"an array of {length} numbers")
        return found[:length].tolist() if is_valid else found


class _Header:
    """Reads in order, and holds each length against the file's size and the limits before it acts on it."""

    def __init__(self, file: Path, stream: BinaryIO) -> None:
        self.file, self.stream, self.status = file, stream, os.fstat(stream.fileno())
        self.position = self.strings = 0

    def error(self, cause: str) -> CheckpointError:
        return CheckpointError(f"{self.file}: the GGUF header is damaged: {cause}")

    def take(self, count: int) -> bytes:
        self.position += count
        if self.position > self.status.st_size:
            cause = f"it has {self.status.st_size} bytes, and the header needs {self.position} or more"
            raise CheckpointError(f"{self.file}: the file is truncated, or its GGUF header is damaged: {cause}")
        if self.position > _MAX_HEADER_BYTES:
            raise self.error(f"it is past the limit of {_MAX_HEADER_BYTES // 10**6} MB")
        if len(data := self.stream.read(count)) != count:
            raise CheckpointError(f"{self.file}: the file was truncated while it was being read")
        return data

    def integer(self, size: int) -> int:
        return int.from_bytes(self.take(size), "little")

    def string(self) -> str:
        return self.take(self.integer(8)).decode(errors="replace")

    def texts(self, count: int) -> list[str]:
        """A vocabulary has up to a million, so they are cut from larger reads."""
        texts: list[str] = []
        while len(texts) < count:
            data, start = self.stream.read(_TEXT_BYTES), 0
            with contextlib.suppress(struct.error):
                for _ in range(count - len(texts)):
                    if (end := start + 8 + _LENGTH.unpack_from(data, start)[0]) > len(data):
                        break
                    texts.append(data[start + 8 : end].decode("utf-8", "replace"))
                    start = end
            self.position = self.stream.seek(self.position + start)
            if len(texts) < count:  # This one crosses the end of the read, and has the limits checked.
                texts.append(self.string())
        return texts

    def name(self) -> str:
        if (length := self.integer(8)) > _MAX_NAME_BYTES:
            raise self.error(f"a name has {length} bytes, and the limit is {_MAX_NAME_BYTES}")
        return self.take(length).decode(errors="replace")

    def numbers(self, key: str, kind: int, count: int) -> np.ndarray:
        if kind not in NUMBER_DTYPES:
            raise self.error(f"{key} has the unknown type {kind}")
        return np.frombuffer(self.take(count * NUMBER_DTYPES[kind].itemsize), NUMBER_DTYPES[kind])

    def value(self, key: str, kind: int) -> Any:
        if kind == _STRING:
            return self.string()
        if kind != _ARRAY:
            number = self.numbers(key, kind, 1)[0]
            return float(str(number)) if number.dtype.kind == "f" else number.item()  # 1e-06, not 9.99999997e-07.
        kind, count = struct.unpack("<IQ", self.take(12))
        if kind != _STRING:
            return self.numbers(key, kind, count)
        self.strings += count
        if self.strings > _MAX_STRINGS:
            raise self.error(f"with {key} it has {self.strings:,} strings, and the limit is {_MAX_STRINGS:,}")
        return self.texts(count)

    def counts(self) -> tuple[int, int]:
        """Of tensors, and of keys."""
        opening = self.stream.read(24)
        self.stream.seek(0)
        if opening.startswith(b"version https://git-lfs"):
            raise CheckpointError(f"{self.file}: this is a Git LFS pointer and not the weights; run `git lfs pull`")
        if not b"GGUF".startswith(opening[:4]):
            raise CheckpointError(f"{self.file}: this is not a GGUF file: it starts with {opening[:4]!r}")
        version, tensors, keys = struct.unpack("<4xIQQ", self.take(24))
        if version not in (2, 3):
            kind = "big-endian GGUF" if version and not version & 0xFFFF else f"GGUF version {version}"
            raise CheckpointError(f"{self.file}: {kind} is not supported, only little-endian versions 2 and 3")
        if max(tensors, keys) > _MAX_ENTRIES:
            raise self.error(f"it lists {tensors:,} tensors and {keys:,} keys, and the limit is {_MAX_ENTRIES:,}")
        return tensors, keys

    def tensor_record(self) -> tuple[str, Shape, int, int]:
        """A name, a shape, the number of a type, and an offset into the data."""
        name, rank = self.name(), self.integer(4)
        if rank > _MAX_AXES:
            raise self.error(f"{name} has {rank} axes, and the limit is {_MAX_AXES}")
        *sizes, kind, offset = struct.unpack(f"<{rank}QIQ", self.take(8 * rank + 12))
        return name, tuple(reversed(sizes)), kind, offset

    def tensor(self, name: str, shape: Shape, kind: int, start: int) -> GgufTensor:
        if math.prod(filter(None, shape)) > _MAX_ELEMENTS:
            raise self.error(f"{name} has the shape {shape}, which is past the limit of 2**40 elements")
        if kind not in gguf.GGML_QUANT_SIZES:
            cause = f"{_NEWER_TYPES[kind]} is not supported" if kind in _NEWER_TYPES else f"number {kind} is unknown"
            raise CheckpointError(f"{self.file}: {name}: the GGUF type {cause}")
        type, version = gguf.GGMLQuantizationType(kind).name, (self.status.st_size, self.status.st_mtime_ns)
        if type in PLAIN_DTYPES:
            return GgufTensor(name, shape, PLAIN_DTYPES[type], self.file, start, version, type, shape)
        values, size = block_size(type)
        if not shape or 0 in shape or shape[-1] % values:
            raise self.error(f"{name} has the shape {shape}, whose rows are not whole {type} blocks of {values}")
        stored = (*shape[:-1], shape[-1] // values * size)
        return GgufTensor(name, stored, torch.uint8, self.file, start, version, type, shape)

    def read(self) -> tuple[Metadata, dict[str, GgufTensor]]:
        tensor_count, key_count = self.counts()
        metadata = Metadata({}, self.file)
        for _ in range(key_count):
            if (key := self.name()) in metadata:
                raise self.error(f"it has the key {key!r} twice")
            metadata.values[key] = self.value(key, self.integer(4))
        alignment = metadata.count("general.alignment", gguf.GGUF_DEFAULT_ALIGNMENT)
        if alignment & (alignment - 1):
            raise metadata.error("general.alignment", f"must be a power of 2, got {alignment}")
        records = [self.tensor_record() for _ in range(tensor_count)]
        data_start, tensors = self.position + -self.position % alignment, {}
        for name, shape, kind, offset in records:
            if name in tensors:
                raise self.error(f"it has the tensor {name!r} twice")
            if offset % alignment:
                raise self.error(f"the offset of {name}, {offset}, is not aligned to {alignment} bytes")
            tensors[name] = self.tensor(name, shape, kind, data_start + offset)
        self.check_places(sorted(tensors.values(), key=lambda tensor: (tensor.start, tensor.nbytes)))
        return metadata, tensors

    def check_places(self, in_order: list[GgufTensor]) -> None:
        size = self.status.st_size
        if cut := next((tensor for tensor in in_order if tensor.start + tensor.nbytes > size), None):
            needed = in_order[-1].start + in_order[-1].nbytes
            cause = f"the file is truncated: it has {size} bytes, and its header describes {needed}"
            raise CheckpointError(f"{self.file}: {cause}; {cut.name} is the first tensor that is cut off")
        for before, after in itertools.pairwise(in_order):
            if before.start + before.nbytes > after.start:
                raise self.error(f"the data of {before.name} overlaps that of {after.name}")


def read_header(file: Path) -> tuple[Metadata, dict[str, GgufTensor]]:
    with opened(file) as stream:
        return _Header(file, stream).read()
