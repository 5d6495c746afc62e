"""Keep weights quantized on their way through torch's multi-head attention and weight norm."""

from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from qruntime._ops.convert import pack_for_device
from qruntime._quant.packed import Packed
from qruntime._quant.values import widen
from qruntime._tensor.aten import HANDLERS
from qruntime._tensor.contents import Contents
from qruntime._tensor.qtensor import FUNCTIONS, QTensor, canonical, float_values
from qruntime._torch_internals import WEIGHT_NORM


def _multi_head_attention(query: Tensor, key: Tensor, value: Tensor, *rest: Any, **options: Any) -> Any:
    """Make the inputs contiguous, or torch would use `bmm` on a dequantized weight. Shared inputs stay shared."""
    q = query.contiguous()
    k = q if key is query else key.contiguous()
    v = k if value is key else value.contiguous()
    return F.multi_head_attention_forward(q, k, v, *rest, **options)


def _weight_norm(v: Tensor, g: Tensor, dim: int = 0) -> Any:
    """A factor for each output goes into the scales, and the codes stay. Returns the weight, and v's norms."""
    if not isinstance(v, QTensor) or isinstance(g, QTensor) or dim != 0 or v.dim() < 2:
        return NotImplemented
    contents = v._contents
    is_by_output = "transposed" not in v._arrangement.kind and contents.packed.shape[:-1] == v.shape[:1]
    if not is_by_output or v.format.granularity not in ("channel", "group") or v.dtype == torch.float64:
        return NotImplemented
    norms = torch.linalg.vector_norm(float_values(v, torch.float32).flatten(1), dim=1, keepdim=True)
    factors, old = g.reshape(-1, 1).float() / norms, canonical(v).flattened()
    parts = {
        name: widen(part) * factors if name in ("scale", "offset") else part for name, part in old.named_parts().items()
    }
    offset_dtype = torch.float32 if "offset" in parts else old.encoding.offset_dtype
    encoding = replace(old.encoding, scale_dtype=torch.float32, offset_dtype=offset_dtype)
    packed = pack_for_device(Packed(encoding, old.shape, tuple(parts.values())))
    transform = contents.transform.map_rows(lambda up: up.float() * factors)
    return QTensor(Contents(packed, v.input_format, transform), v.dtype, v._arrangement, v.shape), norms.view(g.shape)


FUNCTIONS[F.multi_head_attention_forward] = _multi_head_attention
HANDLERS[WEIGHT_NORM] = _weight_norm
