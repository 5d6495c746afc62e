"""Run a model on samples, and hand over its layers' statistics a few stages at a time.

The second moments of a whole model would outweigh it, so they are gathered in waves. For steering, each sample has two
streams of hidden states: the float model's, and a drifted one that has passed through the earlier waves' new weights.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from torch import Tensor, nn
from tqdm.auto import tqdm

from qruntime._accuracy.moments import Moments
from qruntime._conversion.failures import ModelError
from qruntime._conversion.recording import Recorder
from qruntime._conversion.reporting import first_line
from qruntime._conversion.residuals import Residuals
from qruntime._conversion.runner import Memory, Runner, stop
from qruntime._conversion.samples import Call
from qruntime._conversion.stages import Read, Stage, borrowed
from qruntime._model.targets import Target

# A wave is one stage, or without steering as many as have this many bytes of second moments.
_WAVE_BYTES = 16 << 20

Consume = Callable[[dict[str, list[Moments]]], None]


class Steering(NamedTuple):
    targets: list[Target]
    """The linear layers that get a `drift` if they add to a residual stream."""
    read_converted: Read
    """The values of a weight's replacement, once its moments have been consumed."""
    note: Callable[[str], None]


def _waves(stages: list[Stage], with_products: set[str]) -> Iterator[list[Stage]]:
    wave: list[Stage] = []
    total = 0
    for stage in stages:
        shapes = [t.arrangement.stored_shape(t.weight.shape) for t in stage.targets if t.name in with_products]
        size = sum(4 * math.prod(shape[:-2]) * shape[-1] ** 2 for shape in shapes)
        if total and total + size > _WAVE_BYTES:
            yield wave
            wave, total = [], 0
        wave.append(stage)
        total += size
    yield wave


class _Observer:
    def __init__(self, runner: Runner, recorder: Recorder, steering: Steering | None) -> None:
        self.runner, self.recorder, self.steering = runner, recorder, steering
        self.residuals = Residuals(steering.targets if steering else [])
        self.exact: list[Memory] = []
        self.drifted: list[Memory] = []
        """Each stream has a memory for each sample, or none if it is not in use."""

    def waves(
        self, stages: list[Stage], watched: list[Target], with_products: set[str]
    ) -> Iterator[dict[str, list[Moments]]]:
        runner, order = self.runner, []
        if self.steering and self.residuals.of(lambda: runner.run(0)):
            self.drifted = [[] for _ in runner.samples]
        if self.drifted or len(list(_waves(stages, with_products))) > 1:
            if not runner.called:
                runner.run(0)
            order, self.exact = runner.called, [[] for _ in runner.samples]
        ordered = list(dict.fromkeys([*order, *stages]))
        waves = [[stage] for stage in ordered] if self.drifted else list(_waves(ordered, with_products))
        waiting = {target.name: target for target in watched}
        last_calls = {stage: position for position, stage in enumerate(order, 1)}
        total = len(waves) * len(runner.samples)
        with tqdm(None, "calibrating", total, unit="run", delay=2, leave=False, disable=None) as progress:
            for wave in waves:
                targets = [waiting.pop(t.name) for stage in wave for t in stage.targets if t.name in waiting]
                names = {target.name for target in targets}
                # A stage may be called again later, and a later one may share a weight with this wave.
                users = [stage for stage in stages if any(target.name in names for target in stage.targets)]
                ends = (last_calls.get(stage, len(order)) for stage in users)
                runner.covered.update(wave)
                runner.beyond = set(order) - set(order[: max(ends, default=0)])
                try:
                    self._record(targets, with_products, progress)
                except ModelError:
                    if not (self.drifted or any(self.exact)):
                        raise
                    self._stop_steering("they read more than the previous block's output")
                    self.exact = []
                    self._record(targets, with_products, progress)
                yield self.recorder.moments
                if self.drifted and waiting:
                    self._advance_drifted()

    def _record(self, targets: list[Target], with_products: set[str], progress: Any) -> None:
        self.recorder.start(targets, with_products)
        for index, sample in enumerate(self.runner.samples):
            mask = sample.kwargs.get("attention_mask")
            self.recorder.mask = mask if isinstance(mask, Tensor) and not mask.is_floating_point() else None
            if self.drifted:
                self._record_drifted(index)
            else:
                self.runner.run(index, self.exact[index] if self.exact else None)
            progress.update()
        self.runner.drop_weights()

    def _record_drifted(self, index: int) -> None:
        self.recorder.is_paused = True
        exact = self.residuals.of(lambda: self.runner.run(index, self.exact[index]))
        self.recorder.is_paused = False
        # On a copy of the memory, as this wave's weights are still the float ones.
        found = self.residuals.of(lambda: self.runner.run(index, [*self.drifted[index]]))
        self.recorder.add_drifts(found, exact)

    def _advance_drifted(self) -> None:
        assert self.steering is not None
        self.recorder.is_paused = True
        try:
            with self.runner.reading(self.steering.read_converted):
                for index, memory in enumerate(self.drifted):
                    self.runner.run(index, memory)
        except ModelError as error:  # The float model ran, so the rest can still be calibrated on its stream.
            self._stop_steering(first_line(error))

    def _stop_steering(self, cause: str) -> None:
        if self.steering and self.drifted:
            self.steering.note(f"later blocks do not correct the errors of earlier ones ({cause})")
        self.drifted = []


def observe(
    model: nn.Module,
    samples: list[Call],
    targets: list[Target],
    watched: list[Target],
    with_products: set[str],
    rotations: Mapping[str, int],
    read: Read,
    consume: Consume,
    steering: Steering | None = None,
) -> None:
    """Give `consume` the moments of the `watched` targets' inputs, by name, one wave at a time.

    `targets` are all of the model's weights. The names `with_products` get whole second moments. Inputs are
    recorded after their `rotations`. They are the float model's, or with `steering` those of the drifted stream.
    """
    with borrowed(model, [target for target in targets if target.why_left is None], read) as stages:
        recorder = Recorder(watched, rotations)
        names = {target.name for target in watched}
        for head in (target for target in targets if target.role == "head" and target.name not in names):
            for owner in head.owners:  # Logits are large and slow to make, and nothing comes after them.
                if isinstance(owner.module, nn.Linear):
                    owner.module.register_forward_pre_hook(stop)
        observer = _Observer(Runner(model, stages, samples, read), recorder, steering)
        for moments in observer.waves(stages, watched, with_products):
            consume(moments)
