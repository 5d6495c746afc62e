"""Put quantized weights into a model."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

from qruntime._model.experts import adopt_experts, is_transformers_experts
from qruntime._model.heap import trim_heap
from qruntime._model.layers import Linear
from qruntime._model.targets import Owner
from qruntime._tensor.qtensor import QTensor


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
def release_memory(model: nn.Module) -> None:
    """Hand the memory of replaced weights back to the system."""
    # One small tensor that still points into a mapped checkpoint would keep the whole file resident.
    for tensor in (*model.parameters(), *model.buffers()):
        if type(tensor) in (Tensor, nn.Parameter) and tensor.is_cpu and not tensor.is_sparse:
            storage = tensor.untyped_storage()
            if not (storage.resizable() or tensor.is_inference()):
                tensor.data = tensor.data.clone()
    trim_heap()
