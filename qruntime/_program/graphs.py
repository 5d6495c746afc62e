"""A device's graphs: launches that are recorded once, and then replayed with one call."""

import torch


def is_capturing(device: torch.device) -> bool:
    """Whether this thread's launches are being recorded, so that it may not wait for the device."""
    ask = getattr(getattr(torch, device.type, None), "is_current_stream_capturing", None)
    return ask is not None and bool(ask())
