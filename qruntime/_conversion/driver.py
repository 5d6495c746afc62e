"""`convert_model`: the one driver, for a model in memory, on disk or being loaded by transformers or diffusers."""

import functools
from dataclasses import replace

import torch
from torch import Tensor, nn
from tqdm.auto import tqdm

from qruntime._accuracy.fit import MIN_ROWS, is_searchable
from qruntime._accuracy.statistics import InputStats, OutputHessian
from qruntime._conversion.batch_norms import estimated_inputs
from qruntime._conversion.calibration import Consume, ErrorPropagation, gather_statistics
from qruntime._conversion.damage import DamageCheck
from qruntime._conversion.failures import ModelError, first_line
from qruntime._conversion.planning import SchemePlan
from qruntime._conversion.probes import Probe, made_up_inputs, random_token_samples
from qruntime._conversion.recording import can_record
from qruntime._conversion.reporting import (
    already_quantized_note,
    warn_of_convolutions,
    warn_of_damage,
    warn_of_misses,
    weight_report,
)
from qruntime._conversion.samples import Call, can_probe, check_not_constant, excerpts
from qruntime._conversion.self_calibration import samples_for
from qruntime._conversion.sensitivity import output_hessians
from qruntime._conversion.stages import FloatModel, Read, device_of
from qruntime._conversion.weights import Converted, checked, convert_weight, install, without_autocast
from qruntime._model.heap import trimming
from qruntime._model.hf_libraries import main_part
from qruntime._model.recipe import Recipe
from qruntime._model.report import Report, listed, parameter_bytes
from qruntime._model.targets import Target

# Of the calibration data, for the damage check.
_CHECKED_SEQUENCES, _CHECKED_LENGTH = 4, 128
# The temporaries of this many weights are handed back at a time.
_TRIM_ELEMENTS = 1 << 24


def _read_checked(fetch: Read, is_checked: set[str], target: Target) -> Tensor:
    weight = fetch(target).detach()
    if target.name not in is_checked:
        checked(target, weight)
        is_checked.add(target.name)
    return weight


class _Conversion:
    """Makes the new weights, without putting any in place."""

    def __init__(self, model: nn.Module, targets: list[Target], recipe: Recipe, read: Read | None) -> None:
        self.recipe, self.notes = recipe, list[str]()
        self.chosen = [target for target in targets if target.why_left is None]
        self.heads = [target for target in targets if target.role == "head"]
        # A method would make a cycle with the float model, and keep its weights until the next garbage collection.
        self.read: Read = functools.partial(_read_checked, read or (lambda target: target.weight), set())
        has_values = read is not None or not any(target.weight.is_meta for target in self.chosen)
        if recipe.calibration is not None and not has_values:
            raise ValueError("calibration needs the model's weights, but they are on the meta device")
        self.plan = SchemePlan(self.chosen, recipe, self.notes.append)
        self.estimates = estimated_inputs(model, self.chosen) if has_values else {}
        if recipe.method != "round" and recipe.bits_per_weight is None:
            self.plan.spare_delicate_layers(self.estimates)
        for target in self.chosen:
            target.arrange_for(self.plan.schemes[target.name])
        self.model = self._float_model(model) if has_values and self.chosen else None
        """What can be run. None if the weights have no values."""
        self.calibration = None
        if recipe.calibration is not None:
            self.calibration = samples_for(self.model or FloatModel(model, [], self.read), recipe.calibration)
            if any(scheme.static_inputs for scheme in self.plan.schemes.values()):
                check_not_constant(self.calibration)

    def _float_model(self, model: nn.Module) -> FloatModel:
        """Calibration data is for the whole model. Made-up inputs are for the transformers model inside a wrapper."""
        is_given = self.recipe.calibration is not None and not isinstance(self.recipe.calibration, str)
        module = model if is_given else main_part(model)
        inside = {id(part) for part in module.modules()}
        targets = [target for target in self.chosen if all(id(owner.module) in inside for owner in target.owners)]
        return FloatModel(module, targets, self.read)

    def damage_check(self) -> DamageCheck | None:
        """None if the model cannot be run."""
        if self.model is None:
            return None
        try:
            if self.calibration:
                samples = excerpts(self.model.module, self.calibration, _CHECKED_SEQUENCES, _CHECKED_LENGTH)
                probe: Probe | None = Probe(samples, "some of the calibration inputs")
            else:
                probe = made_up_inputs(self.model.module, held_out=True)
            return probe and DamageCheck(self.model, probe, self.notes.append)
        except ModelError as error:
            self.notes.append(f"the distance from the float model is unknown ({first_line(error)})")
            return None

    def run(self) -> dict[str, Converted]:
        self.plan.follow_sensitivity(self.model, self.calibration, self.read)
        if self.model and self.recipe.method != "round":
            self.plan.share_global_scales(self.read)
        converted = self._convert()
        self._note_compromises(converted)
        return converted

    def _note_compromises(self, converted: dict[str, Converted]) -> None:
        def note(targets: list[Target], what: str) -> None:
            if targets:
                self.notes.append(f"for {listed([target.name for target in targets], 1)}, {what}")

        static = [target for target in self.chosen if self.recipe.scheme_for(target).static_inputs]
        static = [target for target in static if converted[target.name].weight.input_format]
        if uneven := [target.name for target in static if converted[target.name].is_too_uneven]:
            self.notes.append(f"for {', '.join(uneven)}, input scales stay dynamic, as one scale would lose too much")
        note(
            [target for target in static if converted[target.name].input_scale is None and target.name not in uneven],
            "input scales stay dynamic, as static ones are for plain layers that the calibration reached, "
            "and not for the classifier of a convolutional network",
        )
        if self.recipe.rotate:
            note([t for t in self.chosen if t.role == "conv"], "nothing is rotated, as convolutions cannot be")
        if self.calibration and self.recipe.method == "auto":
            searched = (t for t in self.chosen if can_record(t) and is_searchable(self.plan.schemes[t.name].weights))
            note(
                [target for target in searched if "gptq" not in converted[target.name].methods],
                f"the calibration gave fewer than {MIN_ROWS} rows of input, too few to compensate errors",
            )

    def _convert(self) -> dict[str, Converted]:
        method, schemes, by_name = self.recipe.method, self.plan.schemes, {t.name: t for t in self.chosen}
        searched = {name for name, scheme in schemes.items() if method != "round" and is_searchable(scheme.weights)}
        converted: dict[str, Converted] = {}
        refined = self._refined(searched)
        outputs = self._output_hessians(refined)
        progress = tqdm(None, "quantizing", len(self.chosen), unit="weight", delay=2, leave=False, disable=None)

        def convert(known: dict[str, list[InputStats]]) -> None:
            for name in trimming(known, lambda name: by_name[name].weight.numel(), _TRIM_ELEMENTS):
                target, hints = by_name[name], (known[name], outputs.pop(name, None), self.plan.importance.get(name))
                converted[name] = convert_weight(target, self.read(target), schemes[name], method, *hints)
                progress.update()

        def read_converted(target: Target) -> Tensor:
            return converted[target.name].weight.dequantize() if target.name in converted else self.read(target)

        with progress:
            if self.model and self.calibration:
                propagation = ErrorPropagation(refined, read_converted, self.notes.append) if refined else None
                try:
                    self._gather(self.calibration, searched if method == "auto" else set(), convert, propagation)
                except ModelError as error:
                    raise ValueError(f"calibration {error}; the model was left as it was") from error.__cause__
            elif searched and not self.plan.importance:
                convert(self._probe())
            left = [name for name in by_name if name not in converted]
            convert({name: [self.estimates[name]] if name in self.estimates else [] for name in left})
        return converted

    def _gather(
        self, samples: list[Call], with_hessian: set[str], consume: Consume, propagation: ErrorPropagation | None = None
    ) -> None:
        assert self.model is not None
        recorded = [
            t for t in self.model.targets if can_record(t) and (t.role != "head" or self.recipe.override_for(t))
        ]
        rotations = {target.name: self.plan.schemes[target.name].rotation for target in recorded}
        gather_statistics(self.model, samples, rotations, self.heads, with_hessian, consume, propagation)

    def _refined(self, searched: set[str]) -> list[Target]:
        """The layers that get error propagation and an output Hessian. Both are too slow for `calibration="self"`."""
        has_data = self.calibration and not isinstance(self.recipe.calibration, str)
        if not (self.model and has_data and self.recipe.method == "auto" and can_probe(self.model.module)):
            return []
        return [target for target in self.chosen if target.role == "linear" and target.name in searched]

    def _output_hessians(self, layers: list[Target]) -> dict[str, OutputHessian]:
        if not (layers and self.model and self.calibration):
            return {}
        try:
            return output_hessians(self.model, self.calibration, layers)
        except ModelError as error:  # A bad sample is refused later, when its statistics are gathered.
            self.notes.append(f"the backward pass failed, so there are no output Hessians ({first_line(error)})")
            return {}

    def _probe(self) -> dict[str, list[InputStats]]:
        """The inputs' mean squares over random tokens; nothing if the model cannot be run on those."""
        found: dict[str, list[InputStats]] = {}
        try:
            if self.model and can_probe(self.model.module):
                self._gather(random_token_samples(self.model.module), set(), found.update)
        except ModelError as error:
            cause = first_line(error.__cause__ or error)
            self.notes.append(f"probing with random tokens failed, so the search is unweighted ({cause})")
        return found


@torch.inference_mode(False)
def convert_model(model: nn.Module, recipe: Recipe, read: Read | None = None) -> Report:
    """Make every new weight, and only then put them in. Weights that `read` fetches may be on the meta device."""
    recipe = recipe.for_model(model, device_of(model))
    targets, bytes_before = recipe.targets_in(model), parameter_bytes(model)
    warn_of_misses(targets, recipe, bytes_before)
    earlier = already_quantized_note(model, targets)
    with torch.no_grad(), without_autocast(device_of(model)):
        conversion = _Conversion(model, targets, recipe, read)
        check = conversion.damage_check()  # First, while no new weights take up memory.
        converted = conversion.run()
        distance = replace(check.distance(converted), bits=recipe.narrowest_bits) if check else None
        if check and distance and distance.is_large:
            warn_of_damage(distance, check.worst_layers(converted), recipe)
        elif not (distance and conversion.calibration):
            warn_of_convolutions(conversion.chosen, recipe)
    weights = tuple(weight_report(target, converted.get(target.name)) for target in targets)
    for target in conversion.chosen:
        install(target, converted[target.name])
    notes = tuple(dict.fromkeys([*earlier, *conversion.notes]))
    return Report(weights, bytes_before, parameter_bytes(model), notes, distance, recipe.choice)
