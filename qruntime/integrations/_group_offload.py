"""Let diffusers' group offloading keep quantized weights on the disk. Importing this turns it on.

diffusers hands a group's tensors to safetensors, which cannot hold a QTensor. So each group gives up its quantized
weights to a second file, where they stay packed.
"""

import hashlib
import tempfile
from pathlib import Path
from typing import Any

import torch
from diffusers.hooks.group_offloading import ModuleGroup
from safetensors.torch import load_file, save
from torch import Tensor

from qruntime._tensor.qtensor import QTensor
from qruntime._torch_internals import tree_map_only


class _Key(str):
    """Marks the place of a tensor that is in the file."""


class _Parked:
    """Quantized weights whose tensors are in a file, in the canonical layout. All else about them stays here."""

    def __init__(self, weights: list[QTensor], folder: Path) -> None:
        tensors: dict[str, Tensor] = {}

        def park(tensor: Tensor) -> _Key:
            key = str(len(tensors))
            tensors[key] = tensor.to("cpu", copy=True, memory_format=torch.contiguous_format)
            return _Key(key)

        self.weights = weights
        # For each weight, the function that rebuilds it, and that function's arguments.
        self.recipes = [tree_map_only(Tensor, park, weight.detach().__reduce_ex__(2)) for weight in weights]
        content = save(tensors)
        # Named by its content, since the folder may hold the files of an earlier run, or of another scheme.
        self.file = folder / f"qruntime_{hashlib.sha256(content).hexdigest()[:32]}.safetensors"
        if self.file.exists() and self.file.read_bytes() == content:  # Windows could not replace it while mapped.
            return
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            (draft := Path(scratch, self.file.name)).write_bytes(content)
            draft.replace(self.file)

    def release(self, device: torch.device) -> None:
        """As diffusers does for floats: memory that is never written takes no room."""
        for weight in self.weights:
            weight.data = torch.empty_like(weight.data, device=device)

    def restore(self, device: torch.device) -> None:
        tensors = load_file(self.file)
        for weight, recipe in zip(self.weights, self.recipes, strict=True):
            rebuild, arguments = tree_map_only(_Key, lambda key: tensors[key].to(device), recipe)
            weight.data = rebuild(*arguments)


def _park(group: Any) -> None:
    if weights := [tensor for tensor in group.tensor_to_key if isinstance(tensor, QTensor)]:
        group._qruntime_parked = _Parked(weights, Path(group.offload_to_disk_path))
        group.key_to_tensor = {key: t for key, t in group.key_to_tensor.items() if not isinstance(t, QTensor)}
        group.tensor_to_key = {tensor: key for key, tensor in group.key_to_tensor.items()}


_offload, _onload = ModuleGroup.offload_, ModuleGroup.onload_


@torch.compiler.disable
def _offload_too(group: Any) -> None:
    if group.offload_to_disk_path:
        _park(group)
    _offload(group)
    if parked := getattr(group, "_qruntime_parked", None):
        parked.release(group.offload_device)


@torch.compiler.disable
def _onload_too(group: Any) -> None:
    _onload(group)
    if parked := getattr(group, "_qruntime_parked", None):
        parked.restore(group.onload_device)


ModuleGroup.offload_, ModuleGroup.onload_ = _offload_too, _onload_too
