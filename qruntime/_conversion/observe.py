"""Run a model on samples, and hand over its layers' statistics a few stages at a time.

The second moments of a whole model would outweigh it, so they are gathered in waves. Each wave calls the model from
the top, which keeps its own control flow in charge, but the stages of earlier waves answer from memory.
"""

import contextlib
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from tqdm.auto import tqdm

from qruntime._accuracy.moments import Moments
from qruntime._conversion.recording import NonFiniteInputs, Recorder
from qruntime._conversion.samples import Call, tensors_in
from qruntime._conversion.stages import Read, Stage, borrowed, device_of
from qruntime._model.targets import Target
from qruntime._torch_internals import tree_map_only

# A wave is one stage, or as many as have this many bytes of second moments.
_WAVE_BYTES = 16 << 20

Consume = Callable[[dict[str, list[Moments]]], None]


class SampleError(ValueError):
    """The model cannot be run on a sample."""


class _Stop(BaseException):
    """Ends a run early. Not an Exception, so that the model does not catch it."""


class _ReadFailed(Exception):
    """Carries the failure to fetch a weight through the model, so that no sample is blamed for it."""


def _stop(*_: Any) -> None:
    raise _Stop


def _forgotten(tensor: Tensor) -> Tensor:
    """Stands in for an output in no memory. A model that does read it turns to NaN, and is then run in full."""
    return tensor.new_full((), math.nan).expand(tensor.shape) if tensor.is_floating_point() else tensor


class _Runner:
    """Runs the model on one sample at a time, and answers its calls of the stages."""

    def __init__(self, model: nn.Module, stages: list[Stage], samples: list[Call], read: Read) -> None:
        self.model, self.samples, self.read, self.device = model, samples, read, device_of(model)
        self.memories: list[list[tuple[Stage, Any]]] | None = None
        """For each sample, the first stages that it calls, with their outputs. Only the last keeps its values."""
        self.covered: set[Stage] = set()
        """The stages of this wave and of earlier ones, which are the ones to remember."""
        self.beyond: set[Stage] = set()
        """The stages that come after this wave, and so end a run."""
        self.called: list[Stage] = []
        self._sample = 0
        self._latest: tuple[Stage, dict[str, Tensor]] | None = None
        for stage in stages:
            stage.intercept(self._answer)

    def run(self, sample: int) -> None:
        self._sample, self.called = sample, []
        call = self.samples[sample].map(lambda tensor: tensor.to(self.device, copy=True))
        try:
            with contextlib.suppress(_Stop):
                if any(y.isnan().any() for y in tensors_in(self.model(*call.args, **call.kwargs))):
                    raise NonFiniteInputs("the model's output holds NaN")
        except (MemoryError, torch.OutOfMemoryError, _ReadFailed):
            raise
        except Exception as error:
            cause = error if isinstance(error, NonFiniteInputs) else f"{type(error).__name__}: {error}"
            raise SampleError(f"input {sample} ({call}) failed: {cause}") from error

    def drop_weights(self) -> None:
        self._latest = None

    def _weights(self, stage: Stage) -> dict[str, Tensor]:
        if self._latest is None or self._latest[0] is not stage:
            self.drop_weights()
            try:
                self._latest = stage, stage.fetch(self.read)
            except Exception as error:
                raise _ReadFailed from error
        return self._latest[1]

    def _answer(self, stage: Stage, call: Call) -> Any:
        if stage in self.beyond:
            raise _Stop
        position, memory = len(self.called), self.memories[self._sample] if self.memories else []
        self.called.append(stage)
        if position < len(memory) and memory[position][0] is stage:
            output = memory[position][1]
            return tree_map_only(Tensor, torch.clone, output) if position == len(memory) - 1 else output
        output = stage.run(call, self._weights(stage))
        if self.memories and position == len(memory) and stage in self.covered:
            if memory:
                memory[-1] = memory[-1][0], tree_map_only(Tensor, _forgotten, memory[-1][1])
            memory.append((stage, tree_map_only(Tensor, torch.clone, output)))
        return output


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


def _record(runner: _Runner, recorder: Recorder, progress: Any) -> None:
    for index, sample in enumerate(runner.samples):
        mask = sample.kwargs.get("attention_mask")
        recorder.mask = mask if isinstance(mask, Tensor) and not mask.is_floating_point() else None
        runner.run(index)
        progress.update()
    runner.drop_weights()


def _observe(
    runner: _Runner, recorder: Recorder, stages: list[Stage], watched: list[Target], with_products: set[str]
) -> Iterator[dict[str, list[Moments]]]:
    order: list[Stage] = []
    if len(list(_waves(stages, with_products))) > 1:
        runner.run(0)
        order, runner.memories = runner.called, [[] for _ in runner.samples]
    waves = list(_waves(list(dict.fromkeys([*order, *stages])), with_products))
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
            recorder.start(targets, with_products)
            try:
                _record(runner, recorder, progress)
            except SampleError:
                if not (runner.memories and any(runner.memories)):
                    raise
                runner.memories = None  # The model needs more of its earlier stages than the last one's output.
                recorder.start(targets, with_products)
                _record(runner, recorder, progress)
            yield recorder.moments


def observe(
    model: nn.Module,
    samples: list[Call],
    targets: list[Target],
    watched: list[Target],
    with_products: set[str],
    rotations: Mapping[str, int],
    read: Read,
    consume: Consume,
) -> None:
    """Give `consume` the moments of the `watched` targets' inputs in the float model, by name, one wave at a time.

    `targets` are all of the model's weights. The names `with_products` get whole second moments. Inputs are
    recorded after their `rotations`.
    """
    with borrowed(model, [target for target in targets if target.why_left is None], read) as stages:
        recorder = Recorder(watched, rotations)
        names = {target.name for target in watched}
        for head in (target for target in targets if target.role == "head" and target.name not in names):
            for owner in head.owners:  # Logits are large and slow to make, and nothing comes after them.
                if isinstance(owner.module, nn.Linear):
                    owner.module.register_forward_pre_hook(_stop)
        try:
            for moments in _observe(_Runner(model, stages, samples, read), recorder, stages, watched, with_products):
                consume(moments)
        except _ReadFailed as failure:
            assert failure.__cause__ is not None
            raise failure.__cause__ from None
