"""Our own format, in both directions. docs/checkpoints.md specifies it.

A quantized weight `w` is a small JSON record under the name `w`, and its canonical parts under `w.data`, `w.scale`
and so on. A program that knows nothing of this fails on the record's shape, and cannot run with random weights.
"""

import json
import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from qruntime._checkpoints.entry_checks import check_transform
from qruntime._checkpoints.files.entries import (
    Entry,
    Expected,
    ExtrasEntry,
    OptionalBias,
    PlainEntry,
    QuantizedEntry,
    QuantizedWeight,
)
from qruntime._checkpoints.files.source import Source
from qruntime._checkpoints.files.tensor_files import DTYPE_NAMES, StoredTensor
from qruntime._checkpoints.files.text import parse_json
from qruntime._checkpoints.slots import Slot, derived_buffers, find_slots
from qruntime._errors import CheckpointError
from qruntime._legacy import OLD_EXTRAS, old_transform
from qruntime._model.added_bias import added_bias_names
from qruntime._model.extras import SCALES, Extras, extras_name, rounds_statically, weight_name
from qruntime._quant.elements import dtype_name
from qruntime._quant.format import Format
from qruntime._quant.packed import Encoding, Packed, PartSpec
from qruntime._quant.slicing import Slice, read_packed_slice
from qruntime._quant.transform import FILE_NAMES, Transform
from qruntime._tensor.arrangement import Arrangement
from qruntime._tensor.qtensor import SHOWN_DTYPES, QTensor, canonical

METHOD = "qruntime"
VERSIONS = (1, 2)
"""Those that are read. The last is written."""
VERSION_KEY = "qruntime_format_version"
_BUFFERS_KEY = "qruntime_buffer_dtypes"
_BIASES_KEY = "qruntime_added_biases"
_PARTS = ("data", "scale", "offset", "zero_point", "global_scale", "sub_scale")
_MAX_RECORD_BYTES = 1 << 16
FLOAT_DTYPES_BY_NAME = {dtype_name(dtype): dtype for dtype in SHOWN_DTYPES}


@dataclass(frozen=True)
class Bundle:
    """Tensors that go into one file together, and are made only when their turn comes."""

    specs: dict[str, PartSpec]
    make: Callable[[], dict[str, Tensor]]

    @property
    def nbytes(self) -> int:
        return sum(math.prod(shape) * dtype.itemsize for shape, dtype in self.specs.values())

    @staticmethod
    def of(tensors: dict[str, Tensor]) -> "Bundle":
        return Bundle({name: (tuple(t.shape), t.dtype) for name, t in tensors.items()}, lambda: tensors)


def _record(**fields: Any) -> Tensor:
    return torch.tensor(list(json.dumps(fields).encode()), dtype=torch.uint8, device="cpu")


def _quantized_bundle(name: str, q: QTensor) -> Bundle:
    transform = q._contents.transform
    record = _record(
        format=q.format.name,
        shape=list(q.shape),
        dtype=dtype_name(q.dtype),
        arrangement=q._arrangement.kind,
        groups=q._arrangement.groups,
        input_format=q.input_format and q.input_format.name,
        **{"rotation": transform.rotation} if transform.rotation else {},
    )
    packed = q._contents.packed
    specs = {f"{name}.{part}": spec for part, spec in packed.encoding.canonical_parts(packed.shape).items()}
    tensors = transform.tensors
    added = {f"{name}.{part}": tensors[own] for part, own in FILE_NAMES.items() if own in tensors}
    rest = Bundle.of({name: record} | added)
    return Bundle(rest.specs | specs, lambda: rest.make() | dict(zip(specs, canonical(q).parts, strict=True)))


def _extras_bundles(slot: Slot) -> Iterator[Bundle]:
    """The static scales of each layer that holds the weight."""
    for name, owner in slot.owners.items():
        extras = getattr(owner.module, extras_name(owner.attribute), None)
        if isinstance(extras, Extras) and rounds_statically(extras):
            tensors = {key: scale for key in SCALES if (scale := getattr(extras, key)) is not None}
            record = _record(output_format=extras.output_format and Format.parse(extras.output_format).name)
            head = extras_name(name)
            yield Bundle.of({head: record} | {f"{head}.{key}": tensor for key, tensor in tensors.items()})


def _slot_bundles(slot: Slot) -> list[Bundle]:
    name, tensor = slot.name, slot.tensor
    if tensor.is_meta:
        raise ValueError(f"{name} is on the meta device or offloaded, so it has no values to save")
    if isinstance(tensor, QTensor):
        return [_quantized_bundle(name, tensor), *_extras_bundles(slot)]
    if tensor.dtype not in DTYPE_NAMES or tensor.layout != torch.strided or hasattr(tensor, "__tensor_flatten__"):
        raise TypeError(f"{name} cannot be saved: it is a {tensor.layout} {type(tensor).__name__} of {tensor.dtype}")
    return [Bundle.of({name: tensor.detach()})]


def bundles(model: nn.Module) -> list[Bundle]:
    """All that is saved of a model. A tied tensor is there once, under its first name."""
    for name, module in model.named_modules():
        if type(module).get_extra_state is not nn.Module.get_extra_state:
            raise TypeError(f"{name or 'the model'} has extra state, and only parameters and buffers can be saved")
    return [bundle for slot in dict.fromkeys(find_slots(model).values()) for bundle in _slot_bundles(slot)]


def flat_state(bundles: Iterable[Bundle]) -> dict[str, Tensor]:
    return {name: tensor for bundle in bundles for name, tensor in bundle.make().items()}


def header_metadata(model: nn.Module) -> dict[str, str]:
    metadata = {"format": "pt", VERSION_KEY: str(VERSIONS[-1])}
    # `model.bfloat16()` rounds rotary tables too. A reloaded model has to do the same to give the same results.
    dtypes = {name: owner.tensor.dtype for name, owner in derived_buffers(model).items()}
    if rounded := {name: dtype_name(d) for name, d in dtypes.items() if d in (torch.float16, torch.bfloat16)}:
        metadata[_BUFFERS_KEY] = json.dumps(rounded, sort_keys=True)
    if names := added_bias_names(model):
        metadata[_BIASES_KEY] = " ".join(names)
    return metadata


def quantization_config(model: nn.Module) -> dict[str, Any]:
    """What config.json says. The weights' own records hold the details."""
    formats = {weight.format.name for weight in model.parameters() if isinstance(weight, QTensor)}
    return {"quant_method": METHOD, "format_version": VERSIONS[-1], "formats": sorted(formats)}


def check_version(version: object, origin: object) -> None:
    if str(version) not in map(str, VERSIONS):
        advice = "; upgrade qruntime" if str(version).isdecimal() and str(version) != "0" else ""
        raise CheckpointError(
            f"{origin}: the format version is {version}, and this qruntime reads up to version {VERSIONS[-1]}{advice}"
        )


def _is_record(tensors: Mapping[str, StoredTensor], name: str) -> bool:
    """In a state dict, the name of a tensor never continues into that of another."""
    has_parts = any(f"{name}.{part}" in tensors for part in _PARTS)
    return tensors[name].dtype == torch.uint8 and len(tensors[name].shape) == 1 and has_parts


def has_records(tensors: Mapping[str, StoredTensor]) -> bool:
    """Whether these tensors hold a quantized weight in our format."""
    return any(_is_record(tensors, name) for name in tensors)


def is_ours(source: Source) -> bool:
    """Whether we wrote this. A version that we cannot read is refused here, before anything else is looked at."""
    for file, metadata in source.file_metadata.items():
        check_version(metadata.get(VERSION_KEY, 1), file)
    config = source.config.get("quantization_config")
    is_named = isinstance(config, dict) and config.get("quant_method") == METHOD
    if is_named and isinstance(config, dict):
        check_version(config.get("format_version", 1), source.folder / "config.json")
    # Tools that rewrite a file often drop its metadata, and a float model may have been given our config.
    return VERSION_KEY in source.metadata or (is_named and has_records(source.tensors))


def buffer_dtypes(source: Source) -> dict[str, torch.dtype]:
    names = parse_json(source.metadata.get(_BUFFERS_KEY, "{}"), f"{source.path}: {_BUFFERS_KEY}")
    return {name: FLOAT_DTYPES_BY_NAME[d] for name, d in names.items() if str(d) in FLOAT_DTYPES_BY_NAME}


def _read_record(tensor: StoredTensor, keys: set[str], optional: Collection[str] = ()) -> dict[str, Any]:
    if tensor.dtype != torch.uint8 or len(tensor.shape) != 1 or tensor.nbytes > _MAX_RECORD_BYTES:
        raise tensor.error(f"expected a record, but it has the shape {tensor.shape} and dtype {tensor.dtype}")
    record = parse_json(bytes(tensor.read().tolist()), f"{tensor.file}: {tensor.name}")
    if odd := (record.keys() - optional) ^ keys:
        raise tensor.error(f"its record has unknown or missing keys: {', '.join(sorted(odd))}")
    return record


def _encoding(head: StoredTensor, format: Format, found: dict[str, StoredTensor]) -> Encoding:
    if "sub_scale" in found:
        return Encoding.default(format, torch.int8)
    if "scale" not in found or (format.kind == "uint" and not found.keys() & {"offset", "zero_point"}):
        raise ValueError(f"the tensor {head.name}.{'offset' if 'scale' in found else 'scale'} is missing")
    shift = found.get("zero_point", found.get("offset")) if format.kind == "uint" else None
    is_by_row = format.has_global_scale and "global_scale" in found and found["global_scale"].shape != ()
    return Encoding(format, found["scale"].dtype, shift.dtype if shift else None, is_by_row)


def _quantized_entry(source: Source, head: StoredTensor) -> tuple[QuantizedEntry, list[StoredTensor]]:
    record = _read_record(head, {"format", "shape", "dtype", "arrangement", "groups", "input_format"}, {"rotation"})
    found = {part: source[f"{head.name}.{part}"] for part in _PARTS if f"{head.name}.{part}" in source}
    try:
        format = Format.parse(record["format"])
        input_format = None if record["input_format"] is None else Format.parse(record["input_format"])
        shown, arrangement = tuple(record["shape"]), Arrangement(record["arrangement"], record["groups"])
        if not (shown and all(type(size) is int and size >= 0 for size in (*shown, arrangement.groups))):
            raise ValueError(f"the shape {record['shape']} is malformed")
        if arrangement.groups > 1 and (
            not arrangement.kind.startswith(("conv_transposed", "stacked")) or shown[0] % arrangement.groups
        ):
            raise ValueError(
                f"a {arrangement.kind} weight of the shape {shown} cannot have {arrangement.groups} groups"
            )
        if record["dtype"] not in FLOAT_DTYPES_BY_NAME:
            raise ValueError(f"the dtype {record['dtype']} is not a float dtype of 16 bits or more")
        encoding = _encoding(head, format, found)
        shape, rotation = arrangement.stored_shape(shown), record.get("rotation", 0)
        Transform(rotation=rotation).check_shapes(shape, shape)
        specs = encoding.canonical_parts(shape)
    except (IndexError, TypeError, ValueError) as error:
        raise head.error(str(error)) from None
    parts = {}
    for part, (size, dtype) in specs.items():
        parts[part] = tensor = source[f"{head.name}.{part}"]
        if (tensor.shape, tensor.dtype) != (size, dtype):
            raise tensor.error(f"has the shape {tensor.shape} and dtype {tensor.dtype}, but needs {size} and {dtype}")

    described = Expected(shown, arrangement)
    added = {own: source[key] for part, own in FILE_NAMES.items() if (key := f"{head.name}.{part}") in source}

    def read_transform() -> Transform:
        return Transform(rotation=rotation, **{own: tensor.read() for own, tensor in added.items()})

    def read(expected: Expected) -> QuantizedWeight:
        packed = Packed(encoding, shape, tuple(tensor.read() for tensor in parts.values()))
        return QuantizedWeight(packed, input_format, None, arrangement, read_transform())

    def read_slice(part: Slice) -> QuantizedWeight:
        packed = read_packed_slice(encoding, shape, part, lambda name, index: parts[name].read(index))
        check_transform(transform := read_transform(), described)
        return QuantizedWeight(packed, input_format, None, arrangement, transform.sliced(part, shape).map(torch.clone))

    def map_codes() -> Packed:
        return Packed(encoding, shape, tuple(tensor.map() for tensor in parts.values()))

    mapper = map_codes if all(tensor.can_be_mapped for tensor in parts.values()) else None
    told = (format, input_format), FLOAT_DTYPES_BY_NAME[record["dtype"]], read_slice, described, rotation, mapper
    return QuantizedEntry(head.name, head.file, read, None, *told), [*parts.values(), *added.values()]


def _extras_entry(source: Source, head: StoredTensor) -> tuple[ExtrasEntry, list[StoredTensor]]:
    output_format = _read_record(head, {"output_format"})["output_format"]
    parts = {key: source[f"{head.name}.{key}"] for key in (*SCALES, *OLD_EXTRAS) if f"{head.name}.{key}" in source}

    def read() -> tuple[Transform, Extras]:
        tensors = {key: tensor.read() for key, tensor in parts.items()}
        return old_transform(tensors), Extras(output_format, **{key: tensors.get(key) for key in SCALES})

    changes_weight = not parts.keys().isdisjoint(OLD_EXTRAS)
    return ExtrasEntry(weight_name(head.name), head.file, read, changes_weight), list(parts.values())


def read_entries(source: Source) -> Iterator[Entry]:
    consumed: set[str] = set()
    added_biases = set(source.metadata.get(_BIASES_KEY, "").split())
    for name in sorted(source.tensors):  # A record sorts before its parts.
        tensor = source.tensors[name]
        if name in consumed:
            continue
        entry: Entry
        if any(f"{name}.{part}" in source for part in _PARTS):
            entry, parts = _quantized_entry(source, tensor)
        elif weight_name(name) != name and tensor.dtype == torch.uint8:
            entry, parts = _extras_entry(source, tensor)
        else:
            entry, parts = (OptionalBias if name in added_biases else PlainEntry).of(tensor), []
        consumed.update(part.name for part in parts)
        yield entry
