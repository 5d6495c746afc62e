"""Run a model before and after its conversion, to see how far its outputs have moved."""

import statistics
from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor, nn

from qruntime._accuracy.quality import divergence, relative_error
from qruntime._conversion.failures import ModelError, model_code
from qruntime._conversion.reporting import first_line
from qruntime._conversion.samples import Call, excerpts, probe_samples, tensors_in
from qruntime._conversion.sensitivity import sensitivities
from qruntime._conversion.stages import Read, borrowed, device_of
from qruntime._conversion.weights import Converted, install
from qruntime._model.install import adapt_layers
from qruntime._model.report import Distance
from qruntime._model.targets import Target

_RANDOM_TOKENS = 64
_SAMPLES, _LENGTH = 4, 128
_WORST = 3


class Output(NamedTuple):
    """A model's main output, in fp32 on the CPU."""

    values: Tensor
    is_logits: bool


def output_of(model: nn.Module, sample: Call) -> Output:
    call = sample.map(lambda tensor: tensor.to(device_of(model), copy=True))
    with model_code():
        output = model(*call.args, **call.kwargs)
    logits = getattr(output, "logits", None)
    if isinstance(logits, Tensor):  # With more axes they are an image, whose classes do not come last.
        return Output(logits.float().cpu(), logits.dim() <= 3 and logits.shape[-1] > 1)
    parts = tensors_in(output) or tensors_in(getattr(output, "__dict__", None))
    floats = [tensor for tensor in parts if tensor.is_floating_point() and tensor.numel()]
    if not floats:
        raise ModelError("the model returns no tensor of floats")
    return Output(next((tensor for tensor in floats if tensor.dim()), floats[0]).float().cpu(), False)  # Not a loss.


def distance_between(found: list[Output], exact: list[Output], inputs: str) -> Distance:
    pairs = [(a.values, b.values) for a, b in zip(found, exact, strict=True)]
    error = relative_error(*(torch.cat([values.flatten() for values in each]) for each in zip(*pairs, strict=True)))
    return Distance(inputs, error, statistics.fmean(divergence(*p) for p in pairs) if exact[0].is_logits else None)


class Yardstick:
    """The float model's outputs for a few inputs. A model that cannot be run is no error: `failure` says why."""

    def __init__(self, model: nn.Module, calibration: list[Call] | None, targets: list[Target], read: Read) -> None:
        """With no calibration, the model must read tokens. `targets` are the weights that `read` has to fetch."""
        self.model, self.targets, self.read = model, targets, read
        self.inputs = "some of the calibration inputs" if calibration else "random tokens"
        self.failure = ""
        try:
            if calibration:
                self.samples = excerpts(model, calibration, _SAMPLES, _LENGTH)
            else:
                self.samples = probe_samples(model, _RANDOM_TOKENS, seed=1)  # Not the ones that guide the search.
            with borrowed(model, targets, read) as stages:
                for stage in stages:
                    stage.intercept(lambda stage, call: stage.run(call, stage.fetch(read)))
                self.exact = self._outputs()
        except ModelError as error:
            self.failure = first_line(error)

    def _outputs(self) -> list[Output]:
        return [output_of(self.model, sample) for sample in self.samples]

    def distance(self, converted: Mapping[str, Converted]) -> Distance | None:
        if self.failure:
            return None
        try:
            with borrowed(self.model, [], self.read):
                for target in self.targets:
                    install(target, converted[target.name])
                adapt_layers(self.model)
                return distance_between(self._outputs(), self.exact, self.inputs)
        except ModelError as error:
            raise RuntimeError(
                f"the float model runs, but the quantized one fails ({first_line(error)}); the model was left as it "
                "was. Pass the layer that fails as skip="
            ) from error.__cause__

    def worst_layers(self, converted: Mapping[str, Converted], note: Callable[[str], None]) -> list[str]:
        """By their share of the distance; or without a backward pass, by the errors of their weights."""
        weights = {name: each.weight for name, each in converted.items()}
        scales = {name: each.input_scale for name, each in converted.items()}
        try:
            losses = sensitivities(self.model, self.samples, self.targets, weights, self.read, scales)
        except ModelError as error:
            note(f"the worst layers are ranked by their weights' errors alone ({first_line(error)})")
            losses = {t.name: relative_error(weights[t.name].dequantize(), self.read(t)) for t in self.targets}
        return sorted(losses, key=losses.__getitem__, reverse=True)[:_WORST]
