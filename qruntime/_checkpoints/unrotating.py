"""Undo the rotation of a weight, for the formats that cannot hold one."""

import torch
from torch import Tensor

from qruntime._ops.convert import quantize_packed
from qruntime._quant.format import Format
from qruntime._tensor.qtensor import QTensor, float_values, wrap

_LEAST_BITS = 7  # Rounding coarser codes a second time would lose too much.


def unrotated(weight: Tensor, format: Format) -> Tensor:
    """A rotated weight of 7 or 8 bits, rounded again to `format`, with float inputs. Any other is returned as it is."""
    if not isinstance(weight, QTensor) or weight.format.kind != "int" or weight.format.bits < _LEAST_BITS:
        return weight
    transform, arrangement = weight._contents.transform, weight._arrangement
    if not transform.rotation or transform.tensors:
        return weight
    stored = arrangement.store(float_values(weight, torch.float32).detach())
    return wrap(quantize_packed(stored.contiguous(), format), weight.dtype, arrangement, weight.shape)
