"""Choose the fastest path that a model has, and put it in place."""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import nn

from qruntime._blocks.native import NativeForward, has_foreign_forward, way_to_read
from qruntime._blocks.reading import Unreadable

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
    for module in model.modules():
        if isinstance(vars(module).get("forward"), NativeForward):
            del module.forward
    reason = _attach_native(model, _CACHE_DTYPES[cache_format])
    return Optimization("eager", reason) if reason else Optimization("native", "")


def _attach_native(model: nn.Module, cache_dtype: torch.dtype | None) -> str:
    """Give the native forward to each part that can have it. Returns why none can, or an empty string."""
    reasons: list[str] = []
    attached: list[NativeForward] = []
    parts = [module for module in model.modules() if way_to_read(module)]
    for part in parts:
        forward = NativeForward(part, cache_dtype)
        try:
            if has_foreign_forward(part):
                raise Unreadable("its forward has been replaced")
            if not any(part in set(outer.module.modules()) for outer in attached):  # That check covered this part.
                forward.check()
            attached.append(forward)
        except Unreadable as error:
            reasons.append(f"{type(part).__name__}: {error}")
    for forward in attached:
        forward.module.forward = forward
    if not parts:
        return f"{type(model).__name__} is of no family that has a native path"
    return "" if attached else reasons[0]
