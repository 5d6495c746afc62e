"""Write a model as a compressed-tensors checkpoint. Codes are carried over, unless they are rotated."""

import bisect
import collections
import contextlib
import itertools
import json
import math
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from qruntime._checkpoints.own_format import Bundle
from qruntime._checkpoints.slots import Slot, find_slots
from qruntime._checkpoints.unrotating import unrotated
from qruntime._errors import CheckpointError
from qruntime._model.added_bias import added_bias_names
from qruntime._model.extras import Extras, rounds_statically
from qruntime._model.fused import fused_groups
from qruntime._model.hf_libraries import library_of
from qruntime._model.recipe import Recipe
from qruntime._model.report import listed
from qruntime._model.stacks import forward_adapter_of
from qruntime._quant.bits import pack_bits
from qruntime._quant.format import Format
from qruntime._quant.packed import Packed
from qruntime._quant.slicing import Slice, by_row, scale_span, slice_packed
from qruntime._quant.values import nearest_codes, widen
from qruntime._tensor.arrangement import Arrangement
from qruntime._tensor.qtensor import QTensor, canonical, float_values

_FP8 = "float8_e4m3fn"


@dataclass(frozen=True)
class _ExportedLayer:
    """One linear layer of the checkpoint. A stack of experts becomes many."""

    slot: Slot
    scheme: dict[str, Any]
    tensors: dict[str, Tensor]


def _arguments(format: Format, columns: int, *, is_input: bool = False, is_static: bool = True) -> dict[str, Any]:
    """A format in the terms of compressed-tensors. Raises ValueError if it has none."""
    if format.kind not in ("int", "uint") and format.element not in (_FP8, "nvfp4", "mxfp4"):
        raise ValueError(f'it has no {format.element}; start from the float model, with scheme="auto"')
    if is_input and (format.element not in ("int8", _FP8) or format.granularity in ("block", "expert")):
        raise ValueError(f"inputs in {format} are not supported")
    arguments: dict[str, Any] = {
        "num_bits": format.bits,
        "type": "int" if format.kind in ("int", "uint") else "float",
        "symmetric": format.kind != "uint",
        "dynamic": not is_static,
        "strategy": {"expert": "tensor", "channel": "token" if is_input else "channel"}.get(
            format.granularity, format.granularity
        ),
    }
    if format.granularity == "block":
        arguments["block_structure"] = format.block
    elif format.group_size and format.group_size > columns and not format.table:
        arguments["strategy"] = "token" if is_input else "channel"
    elif format.group_size:
        if columns % format.group_size:
            raise ValueError(f"groups of {format.group_size} do not divide {columns} inputs; choose a size that does")
        arguments["group_size"] = format.group_size
    if format.table:
        if format != Format.parse(format.element):
            raise ValueError(f"it has {Format.parse(format.element)}, but no {format}")
        is_nvfp4 = format.element == "nvfp4"
        arguments["strategy"] = "tensor_group" if is_nvfp4 else "group"
        arguments["scale_dtype"] = str(torch.float8_e4m3fn if is_nvfp4 else torch.uint8)
    return arguments


def _storage(format: Format, inputs: Format | None) -> str:
    """The storage format that compressed-tensors itself would choose."""
    if format.table:
        return f"{format.element}-pack-quantized"
    if inputs and format.bits == 8 and (format.kind == "float8") == (inputs.kind == "float8"):
        return "float-quantized" if format.kind == "float8" else "int-quantized"
    return "naive-quantized" if format.kind == "float8" or (inputs and inputs.kind == "float8") else "pack-quantized"


def _words(stream: Tensor) -> Tensor:
    """Rows of bytes as int32, padded with zeros."""
    padded = F.pad(stream, (0, -stream.shape[-1] % 4))
    return padded.flatten().view(torch.int32).view(len(stream), -1)


def _signed(values: Tensor, bits: int) -> Tensor:
    return (values - (1 << (bits - 1))).view(torch.int8)


def _four_bit_floats(packed: Packed) -> dict[str, Tensor]:
    format, parts = packed.format, packed.named_parts()
    if parts["scale"].dtype != format.scale_dtype:
        raise ValueError(f"its {format.element} needs scales in {format.scale_dtype}")
    if format.element == "mxfp4":
        return {"weight_packed": parts["data"], "weight_scale": parts["scale"].view(torch.uint8)}
    overall = parts["global_scale"].unique()
    if len(overall) > 1:
        raise ValueError("it has one global scale for a matrix, and these rows have several")
    divisor = torch.where(overall == 0, 1, 1 / overall)  # The scale of a matrix of zeros.
    return {"weight_packed": parts["data"], "weight_scale": parts["scale"], "weight_global_scale": divisor}


def _encode(packed: Packed, storage: str, dtype: torch.dtype) -> dict[str, Tensor]:
    """The tensors of one matrix."""
    format, parts = packed.format, packed.named_parts()
    if format.table:
        return _four_bit_floats(packed)
    if "offset" in parts:
        symmetric = Format(f"int{max(format.bits, 2)}", format.granularity, format.block)
        raise ValueError(
            f"{format} has float offsets, and it has only integer zero points; quantize to {symmetric}, or have "
            "`qruntime quantize --format compressed-tensors` choose zero points from the float model"
        )
    # The package computes in the dtype of the scales, so they must be no coarser than the model.
    grid = (1,) if format.granularity in ("tensor", "expert") else parts["scale"].shape
    tensors = {"weight_scale": parts["scale"].to(torch.promote_types(parts["scale"].dtype, dtype)).view(grid)}
    if storage == "pack-quantized":
        stream = parts["data"].view(torch.uint8) ^ 0x80 if format.element == "int8" else parts["data"]
        tensors |= {"weight_packed": _words(stream), "weight_shape": torch.tensor(packed.shape)}
    else:
        codes = packed.to_quantized().codes
        tensors["weight"] = _signed(codes, format.bits) if format.kind == "uint" else codes
    if (zeros := parts.get("zero_point")) is not None:
        if int(zeros.max()) >> format.bits:
            raise ValueError(f"its zero points must fit in {format.bits} bits")
        if storage == "pack-quantized" and format.granularity in ("channel", "group"):
            tensors["weight_zero_point"] = _words(pack_bits(zeros.T, format.bits)).T
        else:
            tensors["weight_zero_point"] = _signed(zeros, format.bits).view(grid)
    return tensors


def _original_names(model: nn.Module, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """As the model's own publisher stores them: for one, with each expert apart."""
    if library_of(model) != "transformers":
        return tensors
    from transformers.core_model_loading import revert_weight_conversion

    return dict(revert_weight_conversion(model, tensors))


@contextlib.contextmanager
def _exporting(name: str) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise CheckpointError(f"{name} cannot be exported to compressed-tensors: {error}") from None


def _check_is_plain(arrangement: Arrangement) -> None:
    if arrangement.kind != "plain":
        raise ValueError(f"it has linear layers, but no {arrangement.kind} weights")


def _codes(slot: Slot) -> Packed:
    assert isinstance(slot.tensor, QTensor)
    _check_is_plain(slot.tensor._arrangement)
    if transform := slot.tensor._contents.transform:
        names = {"permutation": "input_permutation", "up": "low-rank factors", "down": "low-rank factors"}
        what = next((names.get(name, name) for name in transform.tensors), "a rotation")
        raise ValueError(f"a weight with {what} is not supported; call dequantize_model, and quantize it again")
    whole = canonical(slot.tensor).flattened()
    return Packed(whole.encoding, whole.shape, tuple(part.cpu() for part in whole.parts))


def _published_rows(model: nn.Module, slots: list[Slot]) -> dict[Slot, dict[str, Tensor]]:
    """The names that each weight has in a checkpoint, with the numbers of the rows that each name gets.

    The numbers go through the renaming in the weights' place, and all at once, since each call walks the whole model.
    """
    starts = list(itertools.accumulate((math.prod(slot.tensor.shape[:-1]) for slot in slots), initial=0))
    numbered = {
        slot.name: torch.arange(start, stop, dtype=torch.int32, device="cpu").view(*slot.tensor.shape[:-1], 1)
        for slot, (start, stop) in zip(slots, itertools.pairwise(starts), strict=True)
    }
    found: dict[Slot, dict[str, Tensor]] = {slot: {} for slot in slots}
    for name, numbers in _original_names(model, numbered).items():
        index = bisect.bisect(starts, int(numbers.min())) - 1
        found[slots[index]][name] = numbers.sub(starts[index])
    return found


def _matrix(whole: Packed, name: str, rows: Tensor) -> Packed:
    """The linear layer that holds these rows of a matrix or a stack."""
    height, first, count = whole.shape[-2], int(rows.min()), len(rows)
    index, start = divmod(first, height)
    is_run = torch.equal(rows, torch.arange(first, first + count, device="cpu")[:, None]) and start + count <= height
    if name.rpartition(".")[2] != "weight" or not is_run:
        raise ValueError(f"it has linear layers, and this model stores {name} in another form")
    matrix = whole.matrix(index) if len(whole.shape) == 3 else whole
    if start % scale_span(matrix.format, -2):
        matrix = by_row(matrix)
    return matrix if count == height else slice_packed(matrix, Slice(0, start, start + count))


def _input_scale(slot: Slot) -> Tensor | None:
    extras = getattr(slot.owners[slot.name].module, "extras", None)
    if not isinstance(extras, Extras):
        return None
    if extras.output_format is not None:
        raise ValueError("a layer with an output_scale or an output format is not supported")
    return None if extras.input_scale is None else extras.input_scale.float().reshape(1)


def _is_layer(slot: Slot) -> bool:
    """vLLM quantizes no convolutions or routers, and wants embeddings in float, with any head that is tied to one."""
    if slot.target is None or slot.target.role not in ("linear", "head", "experts") or len(slot.owners) > 1:
        return False
    return not forward_adapter_of(slot.target.owners[0].layer)


def _stays_quantized(slot: Slot) -> bool:
    # A weight with static scales does not stand alone, so it is exported with them or refused.
    extras = getattr(slot.owners[slot.name].module, "extras", None)
    is_static = isinstance(extras, Extras) and rounds_statically(extras) and extras.input_zero_point is None
    return isinstance(slot.tensor, QTensor) and (_is_layer(slot) or is_static)


def _quantization_config(groups: dict[str, list[str]], heads: set[str], ignored: list[str]) -> dict[str, Any]:
    """The largest group takes the class, and the others name their layers. vLLM's output head is no `Linear`."""
    config_groups = {}
    for number, (scheme, names) in enumerate(sorted(groups.items(), key=lambda item: -len(item[1]))):
        targets = names if number else ["Linear", *(name for name in names if name in heads)]
        config_groups[f"group_{number}"] = {"targets": list(dict.fromkeys(targets)), **json.loads(scheme)}
    formats = {group["format"] for group in config_groups.values()}
    return {
        "quant_method": "compressed-tensors",
        "quantization_status": "compressed",
        "format": formats.pop() if len(formats) == 1 else "mixed-precision",
        "config_groups": config_groups,
        "ignore": list(dict.fromkeys(ignored)),
    }


def _layer(slot: Slot, matrix: Packed) -> _ExportedLayer:
    assert isinstance(slot.tensor, QTensor)
    inputs, input_scale = slot.tensor.input_format, _input_scale(slot)
    columns, storage = matrix.shape[1], _storage(matrix.format, inputs)
    scheme = {"format": storage, "weights": _arguments(matrix.format, columns)}
    if inputs:
        scheme["input_activations"] = _arguments(inputs, columns, is_input=True, is_static=input_scale is not None)
    tensors = _encode(matrix, storage, slot.tensor.dtype)
    return _ExportedLayer(slot, scheme, tensors if input_scale is None else {**tensors, "input_scale": input_scale})


def _layers(model: nn.Module, slots: list[Slot]) -> dict[str, _ExportedLayer]:
    """By the name of the float weight that each stands for."""
    layers: dict[str, _ExportedLayer] = {}
    for slot, published in _published_rows(model, slots).items():
        with _exporting(slot.name):
            whole = _codes(slot)
            layers |= {name: _layer(slot, _matrix(whole, name, rows)) for name, rows in published.items()}
    return layers


def _share_global_scales(layers: dict[str, _ExportedLayer]) -> None:
    """vLLM keeps one for the layers that it fuses. A search gives them one; plain rounding and others' files do not."""
    scaled = {name: layer.tensors for name, layer in layers.items() if "weight_global_scale" in layer.tensors}
    changed = []
    for group in fused_groups(scaled):
        deciding = [name for name in group if widen(scaled[name]["weight_scale"]).any()] or group  # Not all zeros.
        shared = torch.stack([scaled[name]["weight_global_scale"] for name in deciding]).amin(0)
        for name in group:
            if (own := scaled[name]["weight_global_scale"]) != shared:
                scale = nearest_codes(widen(scaled[name]["weight_scale"]) * (shared / own), Format(_FP8))
                scaled[name].update(weight_scale=scale, weight_global_scale=shared)
                changed.append(name)
    if changed:
        warnings.warn(
            f"the scales of {listed(changed)} were rounded again, since layers that vLLM fuses need one global scale",
            stacklevel=6,
        )


def _warn_of_mixed_schemes(layers: dict[str, _ExportedLayer], ignored: list[str]) -> None:
    schemes = {f"{name}.weight": "" for name in ignored} | {name: str(layer.scheme) for name, layer in layers.items()}
    if mixed := [group[0] for group in fused_groups(schemes) if len({schemes[name] for name in group}) > 1]:
        warnings.warn(
            f"vLLM will refuse this export: it fuses {listed(mixed)} with layers that have another scheme", stacklevel=5
        )


def _floats(model: nn.Module, slots: list[Slot]) -> tuple[list[Bundle], list[str]]:
    """The tensors that go out in float, and the layers among them that the config must ignore."""
    values = {s.name: float_values(s.tensor) if isinstance(s.tensor, QTensor) else s.tensor.detach() for s in slots}
    stored = _original_names(model, values)
    modules = {name: owner.module for slot in slots if slot.tensor.dim() == 2 for name, owner in slot.owners.items()}
    matrices = [*modules, *(name for name, tensor in stored.items() if tensor.dim() == 2)]
    layers = [name for name in matrices if name.endswith(".weight") and not isinstance(modules.get(name), nn.Embedding)]
    return [Bundle.of({name: tensor}) for name, tensor in stored.items()], [n.removesuffix(".weight") for n in layers]


def _unrotate(slots: list[Slot]) -> None:
    """Without the rotation, int8 inputs would suffer from their outliers again. Static scales are refused later."""
    changed = []
    for slot in slots:
        is_dynamic = _stays_quantized(slot) and not hasattr(slot.owners[slot.name].module, "extras")
        if is_dynamic and (plain := unrotated(slot.tensor, Format("int8"))) is not slot.tensor:
            slot.tensor = plain
            changed.append(slot.name)
    if changed:
        warnings.warn(
            f"{listed(changed, 2)} were rounded again and keep float inputs, as compressed-tensors cannot hold their "
            'rotation. To keep int8 inputs in most layers, save the float model with scheme="w8a8"',
            stacklevel=5,
        )


def check_exportable(model: nn.Module, recipe: Recipe) -> None:
    """Before a conversion, refuse the layers and formats that the export would refuse after it."""
    slots = find_slots(model)
    for target in recipe.targets_in(model):
        if target.why_left is not None or target.name not in slots or not _is_layer(slots[target.name]):
            continue
        scheme, columns = recipe.scheme_for(target), target.weight.shape[-1]
        with _exporting(target.name):
            _check_is_plain(target.arrangement)
            if recipe.bits_per_weight is None and not scheme.choices:  # Otherwise the formats are yet to be chosen.
                _arguments(scheme.weights, columns)
                if scheme.inputs:
                    _arguments(scheme.inputs, columns, is_input=True)


def compressed_tensors_contents(model: nn.Module) -> tuple[list[Bundle], dict[str, Any]]:
    """The tensors and the `quantization_config`. Raises CheckpointError for what compressed-tensors cannot express."""
    if added := added_bias_names(model):
        raise CheckpointError(f"{added[0]} cannot be exported to compressed-tensors: the model's own class lacks it")
    slots = [slot for name, slot in find_slots(model).items() if name == slot.name]
    _unrotate(slots)
    bundles, ignored = _floats(model, [slot for slot in slots if not _stays_quantized(slot)])
    groups: dict[str, list[str]] = collections.defaultdict(list)
    layers = _layers(model, list(filter(_stays_quantized, slots)))
    _share_global_scales(layers)
    _warn_of_mixed_schemes(layers, ignored)
    for name, layer in layers.items():
        bundles.append(Bundle.of({name.removesuffix("weight") + part: t for part, t in layer.tensors.items()}))
        groups[json.dumps(layer.scheme)] += [name.removesuffix(".weight"), layer.slot.name.removesuffix(".weight")]
    if not groups:
        raise CheckpointError("the model has no quantized linear layer to export to compressed-tensors")
    heads = {slot.name.removesuffix(".weight") for slot in slots if slot.target and slot.target.role == "head"}
    return bundles, _quantization_config(groups, heads, ignored)
