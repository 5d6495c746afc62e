"""Find the linear layers whose outputs are added to a residual stream, and keep those sums."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from qruntime._conversion.backward import is_matmul
from qruntime._conversion.failures import own_code
from qruntime._model.targets import Target

_ADDITIONS = (torch.add, Tensor.add, Tensor.add_)


class Addition(NamedTuple):
    name: str
    """Of the layer's weight."""
    x: Tensor  # [..., K]: the layer's inputs.
    total: Tensor  # [..., N]: the stream, with the layer's outputs in it.


class Residuals(TorchFunctionMode):
    """Hooks the layers, so use it within `restored_afterwards`. An output that is scaled or normalized on its way to
    the stream does not count."""

    def __init__(self, targets: list[Target]) -> None:
        super().__init__()
        self._additions: list[Addition] = []
        self._latest: tuple[str, Tensor, Tensor] | None = None
        for target in targets:
            for module in {owner.module for owner in target.owners}:
                module.register_forward_hook(functools.partial(self._keep, target))

    def of(self, run: Callable[[], None]) -> list[Addition]:
        self._additions, self._latest = [], None
        with self:
            run()
        return self._additions

    @own_code()
    def _keep(self, target: Target, module: nn.Module, inputs: tuple[Any, ...], y: Any) -> None:
        self._latest = (target.name, inputs[0], y) if inputs and is_matmul(target, inputs[0], y) else None

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        result = func(*args, **kwargs or {})
        if self._latest and any(arg is self._latest[2] for arg in args):
            name, x, y = self._latest
            if func in _ADDITIONS and not kwargs and all(getattr(arg, "shape", None) == y.shape for arg in args):
                self._additions.append(Addition(name, x.clone(), result.clone()))
            # Only the output's first use counts. Reading its shape is no use, and neither is a dropout in eval mode.
            if isinstance(result, Tensor) and (result is not y or func.__name__.endswith("_")):
                self._latest = None
        return result
