"""Run part of a model again and again. Each run calls the model from the top, which keeps its own control flow in
charge, but the first stages answer from a cache, and the run ends where the part does.
"""

import contextlib
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from qruntime._conversion.failures import ModelError
from qruntime._conversion.samples import Call, tensors_in
from qruntime._conversion.stages import CalibrationStage, Read, call_model
from qruntime._torch_internals import tree_map_only

OutputCache = list[tuple[CalibrationStage, Any]]
"""The first stages that a sample calls, with their outputs. Only the last keeps its values."""


class _Stop(BaseException):
    """Ends a run early. Not an Exception, so that the model does not catch it."""


def stop(*_: Any) -> None:
    raise _Stop


def _placeholder(tensor: Tensor) -> Tensor:
    """Replaces an old output, and takes no space. A model that reads it gives NaN, and is then run in full."""
    return tensor.new_full((), math.nan).expand(tensor.shape) if tensor.is_floating_point() else tensor


class StageRunner:
    """Runs the model on one sample at a time, and answers its calls of the stages."""

    def __init__(self, model: nn.Module, stages: list[CalibrationStage], samples: list[Call], read: Read) -> None:
        self.model, self.samples, self.read = model, samples, read
        self.covered: set[CalibrationStage] = set()
        """The stages of this chunk and of earlier ones, which are the ones to remember."""
        self.beyond: set[CalibrationStage] = set()
        """The stages that come after this chunk, and so end a run."""
        self.called: list[CalibrationStage] = []
        self._cache: OutputCache | None = None
        self._latest: tuple[CalibrationStage, dict[str, Tensor]] | None = None
        for stage in stages:
            stage.intercept(self._answer)

    def run(self, sample: int, cache: OutputCache | None = None) -> None:
        """The cache grows by the covered stages that run."""
        self._cache, self.called = cache, []
        call = self.samples[sample]
        try:
            with contextlib.suppress(_Stop):
                output = call_model(self.model, call)
                if any(y.isnan().any() for y in tensors_in(output)):
                    raise ModelError("the model's output holds NaN")
        except ModelError as error:
            raise ModelError(f"input {sample} ({call}) failed: {error}") from error.__cause__

    def drop_weights(self) -> None:
        self._latest = None

    @contextlib.contextmanager
    def reading(self, read: Read) -> Iterator[None]:
        """Run with other weights."""
        own, self.read = self.read, read
        try:
            yield
        finally:
            self.read = own
            self.drop_weights()

    def _weights(self, stage: CalibrationStage) -> dict[str, Tensor]:
        if self._latest is None or self._latest[0] is not stage:
            self.drop_weights()
            self._latest = stage, stage.fetch(self.read)
        return self._latest[1]

    def _answer(self, stage: CalibrationStage, call: Call) -> Any:
        if stage in self.beyond:
            raise _Stop
        position, cache = len(self.called), self._cache
        self.called.append(stage)
        if cache and position < len(cache) and cache[position][0] is stage:
            output = cache[position][1]
            return tree_map_only(Tensor, torch.clone, output) if position == len(cache) - 1 else output
        output = stage.run(call, self._weights(stage))
        if cache is not None and position == len(cache) and stage in self.covered:
            if cache:
                cache[-1] = cache[-1][0], tree_map_only(Tensor, _placeholder, cache[-1][1])
            cache.append((stage, tree_map_only(Tensor, torch.clone, output)))
        return output
