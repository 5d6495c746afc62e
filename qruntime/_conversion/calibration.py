"""Run a model on samples, and hand over the statistics of its layers' inputs, a few stages at a time.

The Hessians of a whole model would be larger than the model, so they are gathered for one chunk of stages at a time.
For error propagation each sample has two streams of hidden states: the float model's, and one that has passed through
the quantized weights of the earlier chunks.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from torch import nn
from tqdm.auto import tqdm

from qruntime._accuracy.statistics import InputStats
from qruntime._conversion.failures import ModelError, first_line
from qruntime._conversion.recording import Recorder
from qruntime._conversion.residuals import Residuals
from qruntime._conversion.runner import OutputCache, StageRunner, stop
from qruntime._conversion.samples import Call
from qruntime._conversion.stages import CalibrationStage, FloatModel, Read
from qruntime._model.targets import Target

# A chunk is one stage, or without error propagation as many stages as have this many bytes of Hessians.
_CHUNK_BYTES = 16 << 20

Consume = Callable[[dict[str, list[InputStats]]], None]


class ErrorPropagation(NamedTuple):
    targets: list[Target]
    """The linear layers that are corrected if they add to a residual stream."""
    read_converted: Read
    """The values of a weight's replacement, once its statistics have been consumed."""
    note: Callable[[str], None]


def _chunks(stages: list[CalibrationStage], with_hessian: set[str]) -> Iterator[list[CalibrationStage]]:
    chunk: list[CalibrationStage] = []
    total = 0
    for stage in stages:
        shapes = [t.arrangement.stored_shape(t.weight.shape) for t in stage.targets if t.name in with_hessian]
        size = sum(4 * math.prod(shape[:-2]) * shape[-1] ** 2 for shape in shapes)
        if total and total + size > _CHUNK_BYTES:
            yield chunk
            chunk, total = [], 0
        chunk.append(stage)
        total += size
    yield chunk


class _Calibrator:
    def __init__(self, runner: StageRunner, recorder: Recorder, propagation: ErrorPropagation | None) -> None:
        self.runner, self.recorder, self.propagation = runner, recorder, propagation
        self.residuals = Residuals(propagation.targets if propagation else [])
        self.exact: list[OutputCache] = []
        self.quantized: list[OutputCache] = []
        """Each stream has a cache for each sample, or none if it is not in use."""

    def chunks(
        self, stages: list[CalibrationStage], recorded: list[Target], with_hessian: set[str]
    ) -> Iterator[dict[str, list[InputStats]]]:
        runner, order = self.runner, []
        if self.propagation and self.residuals.of(lambda: runner.run(0)):
            self.quantized = [[] for _ in runner.samples]
        if self.quantized or len(list(_chunks(stages, with_hessian))) > 1:
            if not runner.called:
                runner.run(0)
            order, self.exact = runner.called, [[] for _ in runner.samples]
        ordered = list(dict.fromkeys([*order, *stages]))
        chunks = [[stage] for stage in ordered] if self.quantized else list(_chunks(ordered, with_hessian))
        waiting = {target.name: target for target in recorded}
        last_calls = {stage: position for position, stage in enumerate(order, 1)}
        total = len(chunks) * len(runner.samples)
        with tqdm(None, "calibrating", total, unit="run", delay=2, leave=False, disable=None) as progress:
            for chunk in chunks:
                targets = [waiting.pop(t.name) for stage in chunk for t in stage.targets if t.name in waiting]
                names = {target.name for target in targets}
                # A stage may be called again later, and a later one may share a weight with this chunk.
                users = [stage for stage in stages if any(target.name in names for target in stage.targets)]
                ends = (last_calls.get(stage, len(order)) for stage in users)
                runner.covered.update(chunk)
                runner.beyond = set(order) - set(order[: max(ends, default=0)])
                try:
                    self._record(targets, with_hessian, progress)
                except ModelError:
                    if not (self.quantized or any(self.exact)):
                        raise
                    self._stop_propagation("they read more than the previous block's output")
                    self.exact = []
                    self._record(targets, with_hessian, progress)
                yield self.recorder.stats
                if self.quantized and waiting:
                    self._advance_quantized()

    def _record(self, targets: list[Target], with_hessian: set[str], progress: Any) -> None:
        self.recorder.start(targets, with_hessian)
        for index, sample in enumerate(self.runner.samples):
            self.recorder.mask = sample.attention_mask()
            if self.quantized:
                self._record_quantized(index)
            else:
                self.runner.run(index, self.exact[index] if self.exact else None)
            progress.update()
        self.runner.drop_weights()

    def _record_quantized(self, index: int) -> None:
        self.recorder.is_paused = True
        exact = self.residuals.of(lambda: self.runner.run(index, self.exact[index]))
        self.recorder.is_paused = False
        # On a copy of the cache, as this chunk's weights are still the float ones.
        found = self.residuals.of(lambda: self.runner.run(index, [*self.quantized[index]]))
        self.recorder.add_residual_errors(found, exact)

    def _advance_quantized(self) -> None:
        assert self.propagation is not None
        self.recorder.is_paused = True
        try:
            with self.runner.reading(self.propagation.read_converted):
                for index, cache in enumerate(self.quantized):
                    self.runner.run(index, cache)
        except ModelError as error:  # The float model ran, so the rest can still be calibrated on its stream.
            self._stop_propagation(first_line(error))

    def _stop_propagation(self, cause: str) -> None:
        if self.propagation and self.quantized:
            self.propagation.note(f"later blocks do not correct the errors of earlier ones ({cause})")
        self.quantized = []


def gather_statistics(
    model: FloatModel,
    samples: list[Call],
    rotations: Mapping[str, int],
    heads: list[Target],
    with_hessian: set[str],
    consume: Consume,
    propagation: ErrorPropagation | None = None,
) -> None:
    """Give `consume` the input statistics of the weights that `rotations` names, taken after that rotation.

    The names `with_hessian` get whole Hessians. The inputs are the float model's, or with `propagation` those of the
    quantized stream.
    """
    recorded = [target for target in model.targets if target.name in rotations]
    with model.in_stages() as stages:
        recorder = Recorder(recorded, rotations)
        for owner in (owner for head in heads if head.name not in rotations for owner in head.owners):
            if isinstance(owner.module, nn.Linear):  # Logits are large and slow to make, and nothing comes after them.
                owner.module.register_forward_pre_hook(stop)
        calibrator = _Calibrator(StageRunner(model.module, stages, samples, model.read), recorder, propagation)
        for stats in calibrator.chunks(stages, recorded, with_hessian):
            consume(stats)
