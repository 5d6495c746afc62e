"""Turn a model's layers into one rank's share of them."""

from collections.abc import Mapping
from functools import partial

import torch
from torch import nn
from torch.distributed import ProcessGroup
from torch.distributed.device_mesh import DeviceMesh

from qruntime._model.install import release_memory
from qruntime._model.targets import is_gpt2_conv
from qruntime._tensor.qtensor import QTensor
from qruntime.distributed._collectives import group_of
from qruntime.distributed._experts import experts_forward
from qruntime.distributed._linear import colwise_forward, rowwise_forward
from qruntime.distributed._plan import Cut, Style, plan_cuts
from qruntime.distributed._shards import piece


def _check_extras(cut: Cut) -> None:
    extras = getattr(cut.layer, "extras", None)
    for name, tensor in extras.named_buffers() if extras else ():
        # A colwise layer sees its whole input, and its low-rank factor is cut with it.
        is_on_cut_side = name == "output_scale" or not cut.is_colwise
        is_one_scale = name == ("output_scale" if cut.is_colwise else "input_scale") and tensor.numel() == 1
        if is_on_cut_side and not is_one_scale:
            raise ValueError(f"{cut.name} cannot be {cut.style}, since its checkpoint gave it this {name}")


def _make_parallel(cut: Cut, group: ProcessGroup) -> None:
    """For a layer whose parameters are already cut. It keeps its class."""
    layer, (start, stop) = cut.layer, cut.points[group.rank() : group.rank() + 2]
    layer._shard_points = cut.points
    if cut.style == "experts":
        layer.forward = partial(experts_forward, layer.forward, cut.points, group)
        return
    whole_axis = cut.points if cut.style in ("colwise_gather_output", "rowwise_split_input") else None
    inputs, outputs = ("nx", "nf") if is_gpt2_conv(layer) else ("in_features", "out_features")
    setattr(layer, outputs if cut.is_colwise else inputs, stop - start)
    if cut.is_colwise:
        layer.forward = partial(colwise_forward, layer.forward, whole_axis, group)
        if getattr(getattr(layer, "extras", None), "low_rank_up", None) is not None:
            layer.extras.low_rank_up = piece(layer.extras.low_rank_up, 0, start, stop)
    else:
        layer.forward = partial(rowwise_forward, layer, whole_axis, group)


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
    formats = {name: (q.format, q.input_format) for name, q in model.named_parameters() if isinstance(q, QTensor)}
    cuts = plan_cuts(model, plan, formats, group.size())
    staged = []
    for cut in cuts:
        _check_extras(cut)
        for name, dim in cut.dims.items():
            whole = getattr(cut.layer, name)
            part = piece(whole, dim, *cut.points[group.rank() : group.rank() + 2])
            staged.append((cut.layer, name, nn.Parameter(part, whole.requires_grad)))
    for layer, name, parameter in staged:
        setattr(layer, name, parameter)
    for cut in cuts:
        _make_parallel(cut, group)
    release_memory(model)
    return model
