"""The damage check: run a model before and after its conversion, to see how far its outputs have moved."""

import statistics
from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor, nn

from qruntime._accuracy.quality import divergence, relative_error
from qruntime._conversion.failures import ModelError, first_line
from qruntime._conversion.probes import WITH_IMAGE, Probe, sees_images, with_image
from qruntime._conversion.samples import Call, tensors_in
from qruntime._conversion.sensitivity import losses_of
from qruntime._conversion.stages import FloatModel, call_model, restored_afterwards
from qruntime._conversion.weights import Converted, install
from qruntime._model.install import adapt_layers
from qruntime._model.report import Distance

_WORST = 3


class Output(NamedTuple):
    """A model's main output, in fp32 on the CPU."""

    values: Tensor
    is_logits: bool


def output_of(model: nn.Module, sample: Call) -> Output:
    output = call_model(model, sample)
    logits = getattr(output, "logits", None)
    if isinstance(logits, Tensor):  # With more axes they are an image, whose classes do not come last.
        return Output(logits.float().cpu(), logits.dim() <= 3 and logits.shape[-1] > 1)
    if isinstance(output, Mapping):  # sentence-transformers returns its inputs too, and CLIP starts with their scores.
        embeddings = [output[name] for name in ("sentence_embedding", "text_embeds", "image_embeds") if name in output]
        output = torch.cat(embeddings) if embeddings else dict(output)
    parts = tensors_in(output) or tensors_in(getattr(output, "__dict__", None))
    floats = [tensor for tensor in parts if tensor.is_floating_point() and tensor.numel()]
    if not floats:
        raise ModelError("the model returns no tensor of floats")
    return Output(next((tensor for tensor in floats if tensor.dim()), floats[0]).float().cpu(), False)  # Not a loss.


def distance_between(found: list[Output], exact: list[Output], inputs: str) -> Distance:
    pairs = [(a.values, b.values) for a, b in zip(found, exact, strict=True)]
    error = relative_error(*(torch.cat([values.flatten() for values in each]) for each in zip(*pairs, strict=True)))
    return Distance(inputs, error, statistics.fmean(divergence(*p) for p in pairs) if exact[0].is_logits else None)


class DamageCheck:
    """Holds the float model's outputs for a few inputs. Making one raises ModelError if the model cannot be run."""

    def __init__(self, model: FloatModel, probe: Probe, note: Callable[[str], None]) -> None:
        self.model, self.note = model, note
        self.samples, self.description = list(probe.samples), probe.description
        with model.in_stages() as stages:
            for stage in stages:
                stage.intercept(lambda stage, call: stage.run(call, stage.fetch(model.read)))
            has_image = any("pixel_values" in sample.kwargs for sample in self.samples)
            image = self._with_image() if sees_images(model.module) and not has_image else None
            # The sample with an image holds made-up text too, and some models cannot run without one.
            if image and len(self.samples) == 1:
                self.samples = []
            self.reference = self._outputs()
        if image:
            self.samples, self.reference = [*self.samples, image[0]], [*self.reference, image[1]]
            self.description += WITH_IMAGE

    def _with_image(self) -> tuple[Call, Output] | None:
        try:
            sample = with_image(self.model.module, self.samples[0])
            return sample, output_of(self.model.module, sample)
        except ModelError as error:
            self.note(f"the vision tower was not checked, as it did not take a made-up image ({first_line(error)})")
            return None

    def _outputs(self) -> list[Output]:
        return [output_of(self.model.module, sample) for sample in self.samples]

    def distance(self, converted: Mapping[str, Converted]) -> Distance:
        with restored_afterwards(self.model.module):
            for target in self.model.targets:
                install(target, converted[target.name])
            adapt_layers(self.model.module)
            try:
                return distance_between(self._outputs(), self.reference, self.description)
            except ModelError as error:
                raise RuntimeError(
                    f"the float model runs, but the quantized one fails ({first_line(error)}); the model was left as "
                    "it was. Pass the layer that fails as skip="
                ) from error.__cause__

    def worst_layers(self, converted: Mapping[str, Converted]) -> list[str]:
        """By their share of the distance; or without a backward pass, by the errors of their weights."""
        targets, read = self.model.targets, self.model.read
        weights = {target.name: converted[target.name].weight for target in targets}
        scales = {name: each.input_scale for name, each in converted.items()}
        try:
            losses = losses_of(self.model, self.samples, weights, scales)
        except ModelError as error:
            self.note(f"the worst layers are ranked by their weights' errors alone ({first_line(error)})")
            losses = {t.name: relative_error(weights[t.name].dequantize(), read(t)) for t in targets}
        return sorted(losses, key=losses.__getitem__, reverse=True)[:_WORST]
