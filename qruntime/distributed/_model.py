"""Turn a model's layers into one rank's share of them, from memory or from a checkpoint."""

import os
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup
from torch.distributed.device_mesh import DeviceMesh

from qruntime._checkpoints.added_biases import make_room
from qruntime._checkpoints.building import restore_buffers
from qruntime._checkpoints.loader import Description, Loader
from qruntime._checkpoints.opening import open_checkpoint
from qruntime._frontend import StoredModel, finish
from qruntime._model.install import release_memory
from qruntime._model.interrupts import uninterrupted
from qruntime._model.targets import is_gpt2_conv
from qruntime._tensor.qtensor import QTensor
from qruntime._torch_internals import unwrapped
from qruntime.distributed._collectives import group_of
from qruntime.distributed._cuts import Cut, Style, plan_cuts
from qruntime.distributed._experts import experts_forward
from qruntime.distributed._linear import colwise_forward, rowwise_forward
from qruntime.distributed._shards import piece


def _make_parallel(cut: Cut, group: ProcessGroup) -> None:
    """For a layer whose tensors are already cut. It keeps its class."""
    layer, (start, stop) = cut.layer, cut.span(group.rank())
    layer._shard_points = cut.points
    if cut.style == "experts":
        layer.forward = partial(experts_forward, layer.forward, cut.points, group)
        return
    whole_axis = cut.points if cut.style in ("colwise_gather_output", "rowwise_split_input") else None
    inputs, outputs = ("nx", "nf") if is_gpt2_conv(layer) else ("in_features", "out_features")
    setattr(layer, outputs if cut.is_colwise else inputs, stop - start)
    if cut.is_colwise:
        layer.forward = partial(colwise_forward, layer.forward, whole_axis, group)
    else:
        layer.forward = partial(rowwise_forward, layer, whole_axis, group)


def _pieces(cut: Cut, rank: int) -> list[tuple[nn.Module, str, Tensor]]:
    """This rank's part of each tensor, with the module and the attribute that it is for."""
    found: list[tuple[nn.Module, str, Tensor]] = []
    for name, dim in cut.dims.items():
        whole = getattr(cut.layer, name)
        if cut.style.startswith("rowwise") and isinstance(whole, QTensor) and whole._permutation is not None:
            raise ValueError(f"{cut.name} cannot be {cut.style}, since its checkpoint reorders its inputs")
        found.append((cut.layer, name, nn.Parameter(piece(whole, dim, *cut.span(rank)), whole.requires_grad)))
    return found


@torch.inference_mode(False)
def parallelize(model: nn.Module, mesh: DeviceMesh, plan: Mapping[str, Style]) -> nn.Module:
    """Keep only this rank's share of the layers that `plan` names, in place. Every rank must hold the same model.

    Args:
        model: Quantized or not. A failure leaves it as it was.
        mesh: A DeviceMesh of one dimension.
        plan: Globs of module names, such as "mlp.up_proj", each with a style. "colwise" cuts a linear layer's output
            features, and "rowwise" the input features of the layer that reads them. "colwise_gather_output" and
            "rowwise_split_input" take and return whole tensors. "experts" spreads a module of fused experts.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"parallelize takes a torch.nn.Module, got {type(model).__name__}")
    group = group_of(mesh)
    formats = {
        name: Description(q.format, q.input_format, q._contents.transform.rotation)
        for name, q in model.named_parameters()
        if isinstance(q, QTensor)
    }
    cuts = plan_cuts(model, plan, formats, group.size())
    staged = [each for cut in cuts for each in _pieces(cut, group.rank())]
    with uninterrupted():
        for module, name, tensor in staged:
            setattr(module, name, tensor)
        for cut in cuts:
            _make_parallel(cut, group)
    release_memory(model)
    return model


def _load_share(loader: Loader, group: ProcessGroup, plan: Mapping[str, Style], device: torch.device | None) -> None:
    make_room(loader.slots)  # An added bias is cut like any other.
    cuts = plan_cuts(loader.model, plan, loader.describe(), group.size())
    slices = {cut.full_name(name): (dim, *cut.span(group.rank())) for cut in cuts for name, dim in cut.dims.items()}
    loader.load(device, slices)
    for cut in cuts:
        _make_parallel(cut, group)
    finish(loader.model)


def load(
    path: str | os.PathLike[str], mesh: DeviceMesh, plan: Mapping[str, Style], *, dtype: torch.dtype | None = None
) -> Any:
    """`qruntime.load` and then `parallelize`, reading only this rank's share, onto the mesh's current device."""
    group, stored = group_of(mesh), StoredModel(path, dtype, mesh.device_type)
    _load_share(stored.loader, group, plan, stored.device)
    return stored.model


def load_into(model: nn.Module, path: str | os.PathLike[str], mesh: DeviceMesh, plan: Mapping[str, Style]) -> nn.Module:
    """`qruntime.load_into` and then `parallelize`, reading only this rank's share.

    Build the model whole, on the meta device, and move it to its device afterwards.
    """
    group, inner = group_of(mesh), unwrapped(model)
    _load_share(Loader(inner, open_checkpoint(path, inner)), group, plan, None)
    restore_buffers(inner)
    return model
