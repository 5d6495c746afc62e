"""Copies between the host and a GPU or an NPU. Only those from or to pinned memory leave the other side running."""

from collections.abc import Sequence

import torch
from torch import Tensor

_PINNING_DEVICES = ("cuda", "npu")


def _host_buffer(like: Tensor, device: torch.device) -> Tensor:
    """torch keeps pinned memory for reuse, and hands it out again only once the copies that use it have ended."""
    return torch.empty(like.shape, dtype=like.dtype, device="cpu", pin_memory=device.type in _PINNING_DEVICES)


def staged(x: Tensor, device: torch.device) -> Tensor:
    """A copy of a CPU tensor, from which a `non_blocking` copy to the device does not wait."""
    return _host_buffer(x, device).copy_(x)


def to_host(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Tensors of one device, in one transfer, and so with one wait. No gradient passes."""
    order = sorted(range(len(tensors)), key=lambda i: -tensors[i].element_size())  # So that each stays aligned.
    joined = torch.cat([tensors[i].contiguous().view(-1).view(torch.uint8) for i in order])
    parts = _host_buffer(joined, joined.device).copy_(joined).split([tensors[i].nbytes for i in order])
    found = dict(zip(order, parts, strict=True))
    return [found[i].view(x.dtype).view(x.shape) for i, x in enumerate(tensors)]
