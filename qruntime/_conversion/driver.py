"""`convert_model`: the one driver, for a model in memory, on disk or being loaded by its host."""

import math
from dataclasses import replace

import torch
from torch import Tensor, nn
from tqdm.auto import tqdm

from qruntime._accuracy.fit import MIN_ROWS, is_searchable
from qruntime._accuracy.moments import Moments, OutputMoments
from qruntime._conversion.batch_norms import estimated_inputs, finer_schemes
from qruntime._conversion.budget import allocate, packed_bits
from qruntime._conversion.distance import Yardstick
from qruntime._conversion.failures import ModelError
from qruntime._conversion.fused_scales import with_shared_peaks
from qruntime._conversion.observe import Consume, Steering, observe
from qruntime._conversion.output_gradients import output_moments
from qruntime._conversion.own_text import samples_for
from qruntime._conversion.recording import can_watch
from qruntime._conversion.reporting import (
    first_line,
    warn_of_convolutions,
    warn_of_damage,
    warn_of_misses,
    weight_report,
)
from qruntime._conversion.samples import Call, can_probe, probe_samples
from qruntime._conversion.sensitivity import sensitivities
from qruntime._conversion.stages import Read, device_of
from qruntime._conversion.weights import Converted, checked, convert_weight, install, without_autocast
from qruntime._model.heap import trim_heap
from qruntime._model.recipe import Method, Recipe
from qruntime._model.report import Report, listed, parameter_bytes
from qruntime._model.schemes import Scheme
from qruntime._model.targets import Target, find_targets, is_gpt2_conv

_SENSITIVITY_SAMPLES = 4
# The temporaries of this many weights are handed back at a time.
_TRIM_ELEMENTS = 1 << 24


def _is_plain_linear(module: nn.Module) -> bool:
    """Static scales replace a layer's `forward`, so it must be one that does nothing more."""
    return "forward" not in vars(module) and (type(module).forward is nn.Linear.forward or is_gpt2_conv(module))


class _Conversion:
    """Makes the new weights, without putting any in place."""

    def __init__(self, model: nn.Module, targets: list[Target], recipe: Recipe, read: Read | None) -> None:
        self.model, self.targets, self.recipe = model, targets, recipe
        self.chosen = [target for target in targets if target.why_left is None]
        self.schemes = {target.name: self._scheme(target) for target in self.chosen}
        self.notes: list[str] = []
        self._read = read or (lambda target: target.weight)
        self._has_values = read is not None or not any(target.weight.is_meta for target in self.chosen)
        self._estimates = estimated_inputs(model, self.chosen) if self._has_values else {}
        if recipe.method != "round" and recipe.bits_per_weight is None:
            self._spare_delicate_layers()
        for target in self.chosen:
            target.arrange_for(self.schemes[target.name])
        if recipe.calibration is not None and not self._has_values:
            raise ValueError("calibration needs the model's weights, but they are on the meta device")
        given = recipe.calibration
        self._calibration = None if given is None else samples_for(model, given, self.chosen, self.read)

    def yardstick(self) -> Yardstick | None:
        """None if there is nothing to run the model on."""
        can_run = self.chosen and (self._calibration or self._can_probe())
        return Yardstick(self.model, self._calibration, self.chosen, self._read) if can_run else None

    def run(self) -> dict[str, Converted]:
        if self.recipe.bits_per_weight is not None:
            self._spend(self.recipe.bits_per_weight)
        if self._has_values and self.recipe.method != "round":
            self.schemes = with_shared_peaks(self.schemes, self.chosen, self.read)
        converted = self._convert(self.recipe.method, self._calibration)
        static = [target for target in self.chosen if self.recipe.scheme_for(target).static_inputs]
        if uneven := [target.name for target in static if converted[target.name].is_too_uneven]:
            self.notes.append(f"for {', '.join(uneven)}, input scales stay dynamic, as one scale would lose too much")
        self._note(
            [target for target in static if converted[target.name].input_scale is None and target.name not in uneven],
            "input scales stay dynamic, as static ones are for plain linear layers that the calibration reached",
        )
        if self.recipe.rotate:
            self._note([t for t in self.chosen if t.role == "conv"], "nothing is rotated, as convolutions cannot be")
        if self._calibration and self.recipe.method == "auto":
            self._note(
                [t for t in self.chosen if can_watch(t) and not {"gptq", "round"} & {*converted[t.name].methods}],
                f"the calibration gave fewer than {MIN_ROWS} rows of input, too few to compensate errors",
            )
        return converted

    def read(self, target: Target) -> Tensor:
        return checked(target, self._read(target))

    def _note(self, targets: list[Target], what: str) -> None:
        if targets:
            self.notes.append(f"for {listed([target.name for target in targets], 1)}, {what}")

    def _scheme(self, target: Target) -> Scheme:
        scheme = self.recipe.scheme_for(target)
        is_plain = target.role != "projection" and all(_is_plain_linear(owner.module) for owner in target.owners)
        return scheme if is_plain else replace(scheme, static_inputs=False)

    def _spare_delicate_layers(self) -> None:
        free = [target for target in self.chosen if self.recipe.override_for(target) is None]
        finer = finer_schemes(free, self.schemes, self._estimates)
        self.schemes |= finer
        self._note(
            [target for target in free if target.name in finer],
            "the scheme is finer than was asked, as a few small layers would cause most of the damage",
        )

    def _can_probe(self) -> bool:
        return self._has_values and can_probe(self.model)

    def _convert(self, method: Method, calibration: list[Call] | None) -> dict[str, Converted]:
        by_name = {target.name: target for target in self.chosen}
        searched = {
            name for name, scheme in self.schemes.items() if method != "round" and is_searchable(scheme.weights)
        }
        watched = [t for t in self.chosen if can_watch(t) and (t.role != "head" or self.recipe.override_for(t))]
        converted: dict[str, Converted] = {}
        refined = self._refined(searched) if method == "auto" else []
        outputs = self._output_moments(calibration, refined) if calibration and refined else {}
        progress = tqdm(None, "quantizing", len(self.chosen), unit="weight", delay=2, leave=False, disable=None)

        def convert(known: dict[str, list[Moments]]) -> None:
            untrimmed = 0
            for name, moments in known.items():
                target = by_name[name]
                weight, scheme = self.read(target), self.schemes[name]
                converted[name] = convert_weight(target, weight, scheme, method, moments, outputs.pop(name, None))
                progress.update()
                untrimmed += target.weight.numel()
                if untrimmed >= _TRIM_ELEMENTS:
                    trim_heap()
                    untrimmed = 0

        def read_converted(target: Target) -> Tensor:
            return converted[target.name].weight.dequantize() if target.name in converted else self.read(target)

        with progress:
            if calibration:
                with_products = searched if method == "auto" else set()
                steering = Steering(refined, read_converted, self.notes.append) if refined else None
                try:
                    self._observe(calibration, watched, with_products, convert, steering)
                except ModelError as error:
                    raise ValueError(f"calibration {error}; the model was left as it was") from error.__cause__
            elif any(target.name in searched for target in watched) and self._can_probe():
                convert(self._probe(watched))
            left = [name for name in by_name if name not in converted]
            convert({name: [self._estimates[name]] if name in self._estimates else [] for name in left})
        return converted

    def _observe(
        self,
        samples: list[Call],
        watched: list[Target],
        with_products: set[str],
        consume: Consume,
        steering: Steering | None = None,
    ) -> None:
        rotations = {name: scheme.rotation for name, scheme in self.schemes.items()}
        observe(self.model, samples, self.targets, watched, with_products, rotations, self.read, consume, steering)

    def _refined(self, searched: set[str]) -> list[Target]:
        """The layers that are steered and get an output side: a language model's. Its own text is to be quick."""
        if not self._calibration or isinstance(self.recipe.calibration, str) or not self._can_probe():
            return []
        return [target for target in self.chosen if target.role == "linear" and target.name in searched]

    def _output_moments(self, calibration: list[Call], linear: list[Target]) -> dict[str, OutputMoments]:
        try:
            return output_moments(self.model, calibration, self.chosen, linear, self.read)
        except ModelError as error:  # Not every model has a backward pass. A bad sample is refused when it is observed.
            self.notes.append(f"the backward pass failed, so rows do not make up for each other ({first_line(error)})")
            return {}

    def _probe(self, watched: list[Target]) -> dict[str, list[Moments]]:
        """The inputs' mean squares over random tokens; nothing if the model cannot be run on those."""
        found: dict[str, list[Moments]] = {}
        try:
            self._observe(probe_samples(self.model), watched, set(), found.update)
        except ModelError as error:
            cause = first_line(error.__cause__ or error)
            self.notes.append(f"probing with random tokens failed, so the search is unweighted ({cause})")
        return found

    def _spend(self, bits_per_weight: float) -> None:
        counted = [target for target in self.chosen if target.role != "head"]
        shapes = {target.name: target.arrangement.stored_shape(target.weight.shape) for target in counted}
        elements = sum(math.prod(shape) for shape in shapes.values())
        needed = sum(packed_bits(self.schemes[name].weights, shape) for name, shape in shapes.items())
        if needed > bits_per_weight * elements:
            raise ValueError(
                f"bits_per_weight={bits_per_weight} is less than the {needed / elements:.3f} that the scheme takes on "
                "this model; start from a narrower one, such as 'uint3-g64'"
            )
        free = [target.name for target in counted if self.recipe.override_for(target) is None]
        if formats := {name: self.schemes[name].weights for name in free if self.schemes[name].weights.bits < 8}:
            spare = bits_per_weight * elements - needed
            for name, format in allocate(formats, shapes, self._losses(list(formats)), spare).items():
                self.schemes[name] = replace(self.schemes[name], weights=format)

    def _losses(self, names: list[str]) -> dict[str, float]:
        """What each weight costs in a trial conversion. Where that cannot be measured, they count as equal."""
        samples = self._calibration and self._calibration[:_SENSITIVITY_SAMPLES]
        cause = "there is no calibration"
        if samples or self._can_probe():
            trial = self._convert("round" if self.recipe.method == "round" else "search", samples)
            quantized = {name: trial[name].weight for name in names}
            try:
                samples = samples or probe_samples(self.model)
                losses = sensitivities(self.model, samples, self.chosen, quantized, self.read)
                if all(map(math.isfinite, losses.values())):
                    return losses
                cause = "its gradients are not finite"
            except ModelError as error:  # Not every model that runs has a backward pass.
                cause = first_line(error)
        self.notes.append(f"the layers' sensitivity is unknown, so the budget went to the smallest ({cause})")
        return dict.fromkeys(names, 1.0)


@torch.inference_mode(False)
def convert_model(model: nn.Module, recipe: Recipe, read: Read | None = None) -> Report:
    """Make every new weight, and only then put them in. Weights that `read` fetches may be on the meta device."""
    targets = find_targets(model, recipe.skip, recipe.embeddings)
    bytes_before = parameter_bytes(model)
    warn_of_misses(targets, recipe, bytes_before)
    with torch.no_grad(), without_autocast(device_of(model)):
        conversion = _Conversion(model, targets, recipe, read)
        yardstick = conversion.yardstick()  # First, while no new weights take up memory.
        converted = conversion.run()
        distance = yardstick.distance(converted) if yardstick else None
        if yardstick and yardstick.failure:
            conversion.notes.append(f"the distance from the float model is unknown ({yardstick.failure})")
        if yardstick and distance and distance.is_large:
            warn_of_damage(distance, yardstick.worst_layers(converted, conversion.notes.append), recipe)
        elif distance is None:
            warn_of_convolutions(conversion.chosen, recipe)
    weights = tuple(weight_report(target, converted.get(target.name)) for target in targets)
    for target in conversion.chosen:
        install(target, converted[target.name])
    return Report(weights, bytes_before, parameter_bytes(model), tuple(dict.fromkeys(conversion.notes)), distance)
