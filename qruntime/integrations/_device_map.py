"""Experts that a `device_map` puts on the CPU also run there. accelerate would copy them to the GPU at each call."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from qruntime._model.offload import find_experts, keep_on_host


def _is_cpu(device: Any) -> bool:
    return not isinstance(device, int) and torch.device(device).type == "cpu"


def _device_of(name: str, device_map: Mapping[str, Any]) -> Any:
    while name and name not in device_map:
        name = name.rpartition(".")[0]
    return device_map.get(name, "cpu")


def _host_experts(model: nn.Module, device_map: Any) -> dict[str, nn.Module]:
    if not isinstance(device_map, Mapping) or all(map(_is_cpu, device_map.values())):
        return {}
    return {name: experts for name, experts in find_experts(model).items() if _is_cpu(_device_of(name, device_map))}


def spell_out(model: nn.Module, device_map: Any) -> None:
    """In place, replace each key above such experts with its children: accelerate moves all that lies under a key."""
    for name in _host_experts(model, device_map):
        words = name.split(".")
        for above in (".".join(words[:depth]) for depth in range(len(words))):
            if above in device_map:
                module, device = model.get_submodule(above), device_map.pop(above)
                inside = (
                    *module.named_children(),
                    *module.named_parameters("", False),
                    *module.named_buffers("", False),
                )
                for word, _ in inside:
                    device_map.setdefault(f"{above}.{word}".removeprefix("."), device)


def take_over_experts(model: Any) -> None:
    """From accelerate, once it has dispatched the model."""
    device_map = getattr(model, "hf_device_map", {})
    if not (found := _host_experts(model, device_map)):
        return
    from accelerate.hooks import remove_hook_from_module

    others = {str(device) for name, device in device_map.items() if name not in found}
    # With all else on one device, only the model's own hook is of use: it brings the inputs there.
    for module in model.children() if len(others) == 1 else found.values():
        remove_hook_from_module(module, recurse=True)
    for experts in found.values():
        keep_on_host(experts)
