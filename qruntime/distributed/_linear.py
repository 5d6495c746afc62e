"""The forward passes of tensor-parallel linear layers. `points` are where the ranks' pieces begin and end."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor
from torch.distributed import ProcessGroup

from qruntime._api.convert import dequantize, quantize
from qruntime._api.linear import linear
from qruntime._api.operands import autocast_input
from qruntime._api.transformed import moved_input
from qruntime._model.extras import Extras
from qruntime._model.targets import is_gpt2_conv
from qruntime._ops.matmuls import kernels_take
from qruntime._tensor.qtensor import QTensor
from qruntime.distributed._collectives import gathered, replicated, scattered, summed

_NO_EXTRAS = Extras()


def colwise_forward(
    forward: Callable[[Tensor], Tensor], points: Sequence[int] | None, group: ProcessGroup, x: Tensor
) -> Tensor:
    """The layer holds some of the output features. Given `points`, it gathers the rest."""
    y = forward(replicated(x, group))
    return y if points is None else gathered(y, points, group)


def _whole_row_scale(x: Tensor, w: QTensor, group: ProcessGroup) -> Tensor | None:
    """The scale that one process would measure, where it spans columns that other ranks hold."""
    format = w.input_format
    if format is None or format.block or not kernels_take(format) or x.numel() == 0:
        return None
    size = moved_input(w._contents.transform, x.detach()).abs()
    absmax = size.amax(-1, keepdim=True) if format.granularity == "channel" else size.amax().reshape(1)
    absmax = absmax.float().nan_to_num(torch.inf, torch.inf)  # A maximum across ranks may drop a NaN.
    dist.all_reduce(absmax, dist.ReduceOp.MAX, group=group)
    scale = absmax / torch.full_like(absmax, format.code_range[1])
    return torch.where(scale == 0, 1, scale)


def rowwise_forward(layer: Any, points: Sequence[int] | None, group: ProcessGroup, x: Tensor) -> Tensor:
    """The layer holds some of the input features, and the ranks add their results. Given `points`, x arrives whole."""
    if points is not None and x.shape[-1] != points[-1]:
        raise ValueError(f"this layer takes {points[-1]} input features, got x of shape {tuple(x.shape)}")
    x = autocast_input(x if points is None else scattered(x, points, group))
    w, extras = layer.weight.t() if is_gpt2_conv(layer) else layer.weight, getattr(layer, "extras", _NO_EXTRAS)
    if isinstance(w, QTensor):
        scale = _whole_row_scale(x, w, group) if extras.input_scale is None else extras.input_scale
        # Accelerators' kernels and links are tuned for 16 bits; on the CPU, fp32 partial sums cost nothing.
        partial_dtype = torch.float32 if x.is_cpu else None
        y = linear(x, w, input_format=w.input_format, input_scale=scale, out_dtype=partial_dtype)
    else:
        y = F.linear(x, w)
    y = summed(y, group)
    y = (y if layer.bias is None else y + layer.bias).to(x.dtype)
    return dequantize(quantize(y, extras.output_format, scale=extras.output_scale)) if extras.output_format else y
