"""Choose the fastest path that a model has, and put it in place."""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import nn

from qruntime._api.conv import is_integer_convolution
from qruntime._blocks.convolutions import folded_forwards
from qruntime._blocks.native import NativeForward, way_to_read
from qruntime._blocks.reading import Unreadable
from qruntime._blocks.replacement import remove_replacements
from qruntime._model.hosts import host_of
from qruntime._torch_internals import unwrapped

_CACHE_DTYPES = {None: None, "int8": torch.int8}


@dataclass(frozen=True)
class Optimization:
    """What `optimize` did."""

    path: Literal["native", "graph", "eager"]
    reason: str
    """Why it is no faster path; empty for "native"."""

    def __str__(self) -> str:
        return f"{self.path}: {self.reason}" if self.reason else self.path


def optimize_model(model: nn.Module, cache_format: str | None, compile: bool) -> Optimization:
    if not isinstance(cache_format, str | None) or cache_format not in _CACHE_DTYPES:
        raise ValueError(f"cache_format must be None or 'int8', got {cache_format!r}")
    model = unwrapped(model)
    remove_replacements(model)
    reason = _attach_native(model, _CACHE_DTYPES[cache_format])
    if _attach_folded(model) or not reason:
        return Optimization("native", "")
    if compile:
        try:
            _attach_compiled(model)
            return Optimization("graph", reason)
        except Unreadable as error:
            reason += f"; and {error}"
    return Optimization("eager", reason)


def _attach_native(model: nn.Module, cache_dtype: torch.dtype | None) -> str:
    """Give the native forward to each part that can have it. Returns why none can, or an empty string."""
    reasons: list[str] = []
    checked: set[nn.Module] = set()
    forwards = [NativeForward(module, cache_dtype) for module in model.modules() if way_to_read(module)]
    if not forwards:
        return f"{type(model).__name__} is of no family that has a native path"
    for forward in forwards:
        try:
            if forward.module not in checked:
                forward.check()
                checked.update(forward.module.modules())
        except Unreadable as error:
            reasons.append(f"{type(forward.module).__name__}: {error}")
    for forward in forwards:
        if forward.module in checked:
            forward.module.forward = forward
    return "" if checked else reasons[0]


def _attach_folded(model: nn.Module) -> bool:
    """Says whether any part of the model is now folded. That pays only around convolutions on the integer kernels."""
    forwards = folded_forwards(model) if any(map(is_integer_convolution, model.parameters())) else []
    forwards = [forward for forward in forwards if "forward" not in vars(forward.module)]
    for forward in forwards:
        forward.module.forward = forward
    return bool(forwards)


def _attach_compiled(model: nn.Module) -> None:
    if host_of(model) != "transformers":
        raise Unreadable("only a transformers model has a step to compile; torch.compile takes any other")
    from qruntime._blocks.compiled import CompiledGenerate  # Deferred: it imports transformers.

    generate = CompiledGenerate(model)
    generate.check()
    vars(model)["generate"] = generate
