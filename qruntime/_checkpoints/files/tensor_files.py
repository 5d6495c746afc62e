"""Read and write safetensors files a tensor at a time.

The safetensors package maps a file, and mapped pages stay resident. It also wants a whole file's tensors at
once. Plain reads and writes keep a load or a save at the size of the model. Nor does the package serve for headers:
it tells no tensor's place in the file, and has one error for a file that is cut short and one that is too long.
"""

import contextlib
import ctypes
import io
import itertools
import json
import math
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import torch
from torch import Tensor

from qruntime._checkpoints.files.text import MAX_JSON_BYTES, limited_json
from qruntime._errors import CheckpointError
from qruntime._model.on_disk import mapped
from qruntime._quant.packed import PartSpec

DTYPES = {
    "BOOL": torch.bool,
    "U8": torch.uint8,
    "I8": torch.int8,
    "U16": torch.uint16,
    "I16": torch.int16,
    "U32": torch.uint32,
    "I32": torch.int32,
    "U64": torch.uint64,
    "I64": torch.int64,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F32": torch.float32,
    "F64": torch.float64,
    "C64": torch.complex64,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E4M3FNUZ": torch.float8_e4m3fnuz,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E5M2FNUZ": torch.float8_e5m2fnuz,
    "F8_E8M0": torch.float8_e8m0fnu,
}
DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}
_MAX_NAME_LENGTH = 1024
_MAX_AXES = 32
_MAX_ELEMENTS = 2**40
_OTHER_FILES = {
    b"GGUF": "this is a GGUF file and not safetensors; open it with qruntime.load or qruntime.load_into",
    b"PK\x03\x04": "this is a pickled checkpoint; those can run code, so only safetensors files are read",
    b"\x80\x02\x8a\x0a": "this is a pickled checkpoint; those can run code, so only safetensors files are read",
    b"version https://git-lfs": "this is a Git LFS pointer and not the weights; run `git lfs pull`",
}


def _raw_bytes(tensor: Tensor) -> memoryview:
    """The memory of a contiguous CPU tensor, which the caller has to keep alive."""
    # Not `numpy()`, which would mark the storage as fixed in size, as that of a mapped file is.
    return memoryview((ctypes.c_ubyte * tensor.nbytes).from_address(tensor.data_ptr())).cast("B")


def _version(status: os.stat_result) -> tuple[int, int]:
    return status.st_size, status.st_mtime_ns


@dataclass(frozen=True)
class StoredTensor:
    """A tensor that is still on disk, `start` bytes into `file`."""

    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    file: Path
    start: int
    file_version: tuple[int, int]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def error(self, cause: str) -> CheckpointError:
        return CheckpointError(f"{self.file}: {self.name}: {cause}")

    def read(self, index: Sequence[slice] = ()) -> Tensor:
        """The tensor in new CPU memory, or only `tensor[index]` for slices of step 1 over its first axes."""
        spans = [range(size)[index[axis] if axis < len(index) else slice(None)] for axis, size in enumerate(self.shape)]
        if any(span.step != 1 for span in spans):
            raise ValueError(f"slices must have a step of 1, got {index}")
        result = torch.empty([len(span) for span in spans], dtype=self.dtype, device="cpu")
        if result.numel() == 0:
            return result
        # The axes after the last narrowed one are whole, so each index into those before it is one run of bytes.
        last = max((axis for axis, span in enumerate(spans) if len(span) != self.shape[axis]), default=0)
        strides = [math.prod(self.shape[axis + 1 :]) * self.dtype.itemsize for axis in range(len(spans))]
        first = self.start + (spans[last].start * strides[last] if spans else 0)
        memory = _raw_bytes(result)
        length = len(memory) // math.prod(len(span) for span in spans[:last])
        with self._opened() as stream:
            for count, position in enumerate(itertools.product(*spans[:last])):
                stream.seek(first + sum(at * stride for at, stride in zip(position, strides, strict=False)))
                if stream.readinto(memory[count * length : (count + 1) * length]) != length:
                    raise self.error("the file was truncated while it was being read")
        return result

    @property
    def can_be_mapped(self) -> bool:
        return self.nbytes > 0 and self.start % self.dtype.itemsize == 0

    def map(self) -> Tensor:
        """The tensor where it lies in the file."""
        with self._opened() as stream:
            return mapped(stream, self.start, self.shape, self.dtype)

    @contextlib.contextmanager
    def _opened(self) -> Iterator[io.BufferedReader]:
        try:
            with self.file.open("rb") as stream:
                if _version(os.fstat(stream.fileno())) != self.file_version:
                    raise self.error("the file changed while it was being read")
                yield stream
        except OSError as error:
            raise self.error(f"cannot be read: {error.strerror}") from error


def _stored_tensor(file: Path, name: str, record: Any, data_start: int, version: tuple[int, int]) -> StoredTensor:
    if len(name) > _MAX_NAME_LENGTH:
        raise CheckpointError(f"{file}: {name[:80]}...: the name is past the limit of {_MAX_NAME_LENGTH} characters")
    match record:
        case {"shape": list(shape)} if len(shape) > _MAX_AXES:
            raise CheckpointError(f"{file}: {name}: has {len(shape)} axes, and the limit is {_MAX_AXES}")
        case {"dtype": str(dtype), "shape": list(shape), "data_offsets": [int(begin), int(end)]} if all(
            type(size) is int and 0 <= size < 2**63 for size in (*shape, begin)
        ):
            if dtype not in DTYPES:
                raise CheckpointError(f"{file}: {name}: the dtype {dtype} is not supported")
            if math.prod(filter(None, shape)) > _MAX_ELEMENTS:  # An empty axis must not hide the others' sizes.
                raise CheckpointError(f"{file}: {name}: the shape {shape} is past the limit of 2**40 elements")
            tensor = StoredTensor(name, tuple(shape), DTYPES[dtype], file, data_start + begin, version)
            if tensor.nbytes != end - begin:
                raise tensor.error(f"{dtype} {shape} takes {tensor.nbytes} bytes, but the header gives {end - begin}")
            return tensor
    raise CheckpointError(f"{file}: {name}: the header's entry is malformed")


@contextlib.contextmanager
def opened(file: Path) -> Iterator[BinaryIO]:
    """For reading a header. The system's errors become a `CheckpointError` that names the file."""
    try:
        with file.open("rb") as stream:
            yield stream
    except FileNotFoundError:
        raise CheckpointError(f"{file}: the file is missing") from None
    except OSError as error:
        raise CheckpointError(f"{file}: cannot be read: {error.strerror}") from error


def _parse_header(file: Path) -> tuple[dict[str, Any], int, os.stat_result]:
    """The header, where the data starts, and the file's status."""
    with opened(file) as stream:
        status, opening = os.fstat(stream.fileno()), stream.read(32)
        size = status.st_size
        for magic, cause in _OTHER_FILES.items():
            if opening.startswith(magic):
                raise CheckpointError(f"{file}: {cause}")
        length = int.from_bytes(opening[:8], "little")
        if size > 8 and (opening[8:9] != b"{" or length > MAX_JSON_BYTES):
            raise CheckpointError(f"{file}: this is not a safetensors file, or its header is damaged")
        if size < 8 + max(length, 1):
            raise CheckpointError(f"{file}: the file is truncated: it ends inside its header, at {size} bytes")
        stream.seek(8)
        text = stream.read(length)
    try:
        return limited_json(text.decode()), 8 + length, status
    except (ValueError, RecursionError) as error:
        raise CheckpointError(f"{file}: the header is damaged: {error}") from None


def read_header(file: Path) -> tuple[dict[str, StoredTensor], dict[str, str]]:
    """A file's tensors and metadata, checked against its size."""
    header, position, status = _parse_header(file)
    size = status.st_size
    metadata = header.pop("__metadata__", None) or {}
    if not (isinstance(metadata, dict) and all(isinstance(value, str) for value in metadata.values())):
        raise CheckpointError(f"{file}: the header's metadata is not a table of strings")
    tensors = {name: _stored_tensor(file, name, record, position, _version(status)) for name, record in header.items()}
    for tensor in sorted(tensors.values(), key=lambda tensor: (tensor.start, tensor.nbytes)):
        if tensor.start != position:
            raise tensor.error("the header is damaged: its data overlaps another tensor's, or follows a gap")
        position += tensor.nbytes
    if position != size:
        cause = "is truncated" if size < position else "is too long"
        raise CheckpointError(f"{file}: the file {cause}: it has {size} bytes, and its header describes {position}")
    return tensors, metadata


def write_file(
    file: Path, specs: Mapping[str, PartSpec], tensors: Iterable[tuple[str, Tensor]], metadata: Mapping[str, str]
) -> None:
    """Write the tensors that `specs` describes, in whatever order they come."""
    header: dict[str, Any] = {"__metadata__": dict(metadata)}
    position = 0
    for name in sorted(specs, key=lambda name: -specs[name][1].itemsize):  # Widest first, so that all are aligned.
        shape, dtype = specs[name]
        end = position + math.prod(shape) * dtype.itemsize
        header[name] = {"dtype": DTYPE_NAMES[dtype], "shape": shape, "data_offsets": (position, end)}
        position = end
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    with file.open("wb") as stream:
        stream.write(len(text).to_bytes(8, "little") + text)
        for name, tensor in tensors:
            if tensor.numel():
                stream.seek(8 + len(text) + header[name]["data_offsets"][0])
                dense = tensor.detach().cpu().resolve_conj().resolve_neg().contiguous()
                stream.write(_raw_bytes(dense))
