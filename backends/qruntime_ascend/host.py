"""Work that is better done off the device."""

from collections.abc import Callable

from torch import Tensor, nn


def holds_data(tensor: Tensor) -> bool:
    """False for the stand-ins that compilers trace with."""
    return type(tensor) in (Tensor, nn.Parameter) and not tensor.is_meta


def on_host(function: Callable[..., list[Tensor]], *tensors: Tensor) -> list[Tensor]:
    """For bit operations on bytes, which A2 and A3 leave to their slow AI CPU."""
    if not holds_data(tensors[0]):
        return function(*tensors)
    return [result.to(tensors[0].device) for result in function(*(tensor.cpu() for tensor in tensors))]
