"""Put quantized weights into a model, or take them out."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

from qruntime._model.experts import adopt_experts, is_transformers_experts, release_experts
from qruntime._model.extras import set_extras
from qruntime._model.heap import trim_heap
from qruntime._model.interrupts import uninterrupted
from qruntime._model.layers import Linear
from qruntime._model.offload import keep_on_host, side_tables
from qruntime._model.on_disk import is_on_disk
from qruntime._model.stacks import adapt_stacks
from qruntime._model.targets import Owner
from qruntime._model.weight_norm import refresh_normed_weight
from qruntime._tensor.qtensor import QTensor, float_values
from qruntime._torch_internals import registers


def set_weight(owners: Iterable[Owner], weight: Tensor) -> None:
    """Give every owner one frozen parameter, so that tied weights stay tied."""
    parameter = nn.Parameter(weight, requires_grad=False)
    for owner in owners:
        owner.put(parameter)
        if type(owner.module) is nn.Linear and isinstance(weight, QTensor):
            owner.module.__class__ = Linear
        elif is_transformers_experts(owner.module):
            adopt_experts(owner.module)


@torch.inference_mode(False)
@torch.no_grad()
def adapt_layers(model: nn.Module) -> None:
    """Once all weights are in place, fit the layers that depend on more than one to what those now are."""
    for module in model.modules():
        adapt_stacks(module)
        refresh_normed_weight(module)
        if isinstance(module, nn.TransformerEncoder):
            _adapt_encoder(module)
        if isinstance(module, nn.Embedding) and is_on_disk(module.weight) and module in side_tables(model):
            keep_on_host(module)


def _adapt_encoder(encoder: nn.TransformerEncoder) -> None:
    """It turns padded inputs into nested tensors, which only float layers take, after a look at its first alone."""
    if any(isinstance(weight, QTensor) for weight in encoder.parameters()):
        if getattr(encoder, "use_nested_tensor", False):
            vars(encoder).update(use_nested_tensor=False, used_nested_tensor=True)
    elif vars(encoder).pop("used_nested_tensor", False):
        encoder.use_nested_tensor = True


@torch.inference_mode(False)
def restore_floats(model: nn.Module) -> None:
    """Replace every QTensor with its values, and undo what came with it. All are made before any is put in."""
    places = [
        (register, name)
        for module in model.modules()
        for register in registers(module)
        for name, tensor in register.items()
        if isinstance(tensor, QTensor)
    ]
    # Converting froze these weights. If nothing else is frozen, that was not the user's wish.
    trains = all(p.requires_grad for p in model.parameters() if p.is_floating_point() and not isinstance(p, QTensor))
    floats: dict[int, Tensor] = {}
    for q in (register[name] for register, name in places):
        if id(q) not in floats:
            values = float_values(q)
            floats[id(q)] = nn.Parameter(values, trains or q.requires_grad) if isinstance(q, nn.Parameter) else values
    staged = [floats[id(register[name])] for register, name in places]
    with uninterrupted():
        for (register, name), tensor in zip(places, staged, strict=True):
            register[name] = tensor
        for module in list(model.modules()):
            for name in registers(module)[0]:
                set_extras(module, None, name)
            if type(module) is Linear:
                module.__class__ = nn.Linear  # type: ignore[assignment]
            release_experts(module)
        adapt_layers(model)


@torch.inference_mode(False)
def release_memory(model: nn.Module) -> None:
    """Hand the memory of replaced weights back to the system."""
    # One small tensor that still points into a mapped checkpoint would keep the whole file resident.
    for tensor in (*model.parameters(), *model.buffers()):
        if type(tensor) in (Tensor, nn.Parameter) and tensor.is_cpu and not tensor.is_sparse:
            storage = tensor.untyped_storage()
            if not (storage.resizable() or tensor.is_inference() or is_on_disk(tensor)):
                tensor.data = tensor.data.clone()
    trim_heap()
