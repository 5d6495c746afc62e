"""Decide each weight's scheme, before any is converted."""

import itertools
from collections.abc import Callable
from dataclasses import replace

from torch import Tensor, nn

from qruntime._accuracy.fisher import InputFisher, WeightFisher
from qruntime._accuracy.statistics import InputStats
from qruntime._conversion.batch_norms import finer_schemes
from qruntime._conversion.budget import TooFewBits, choices_for, spend_bits
from qruntime._conversion.failures import ModelError, first_line
from qruntime._conversion.fused_scales import with_shared_peaks
from qruntime._conversion.outliers import roundings_to_measure, schemes_for_outliers
from qruntime._conversion.probes import made_up_inputs
from qruntime._conversion.recording import is_down_projection
from qruntime._conversion.samples import Call, excerpts
from qruntime._conversion.sensitivity import fisher_information
from qruntime._conversion.stages import FloatModel, Read, device_of
from qruntime._model.extras import is_plain_convolution
from qruntime._model.recipe import Recipe
from qruntime._model.report import listed
from qruntime._model.schemes import Scheme
from qruntime._model.targets import Target, is_gpt2_conv
from qruntime._quant.format import Format

# Of the calibration data, for the backward pass.
_SEQUENCES, _LENGTH = 8, 128
_NO_INPUTS = "there is no calibration"


def _is_plain(module: nn.Module) -> bool:
    """Static scales replace a layer's `forward`, so it must be one that does nothing more."""
    is_linear = type(module).forward is nn.Linear.forward or is_gpt2_conv(module)
    return "forward" not in vars(module) and (is_linear or is_plain_convolution(module))


def _classifier(targets: list[Target]) -> list[Target]:
    """The linear layers that end a network with no others.

    They see one row for each picture, and a calibration's few rows say too little of their range for a static scale.
    """
    last = list(itertools.takewhile(lambda target: target.role == "linear", reversed(targets)))
    return last if {target.role for target in targets[: len(targets) - len(last)]} == {"conv"} else []


class SchemePlan:
    """`schemes` starts from the recipe's, and each method refines it."""

    def __init__(self, targets: list[Target], recipe: Recipe, note: Callable[[str], None]) -> None:
        self.targets, self.recipe, self.note = targets, recipe, note
        self.schemes = {target.name: self._scheme(target) for target in targets}
        for target in _classifier(targets):
            self.schemes[target.name] = replace(self.schemes[target.name], static_inputs=False)
        self.importance: dict[str, Tensor | None] = {}
        """The cost of a squared error in each column, for the weights that a backward pass has measured."""

    def _scheme(self, target: Target) -> Scheme:
        scheme = self.recipe.scheme_for(target)
        if choices := choices_for(target, scheme):  # The first serves where no budget can be spent.
            scheme = replace(scheme, weights=choices[0])
        is_plain = target.role != "projection" and all(_is_plain(owner.module) for owner in target.owners)
        return scheme if is_plain else replace(scheme, static_inputs=False)

    def spare_delicate_layers(self, estimates: dict[str, InputStats]) -> None:
        """For a network with batch norms."""
        free = [target for target in self.targets if self.recipe.override_for(target) is None]
        if finer := finer_schemes(free, self.schemes, estimates):
            self.schemes |= finer
            cause = "a few small layers would cause most of the damage"
            self.note(f"for {listed(list(finer), 1)}, the scheme is finer than was asked, as {cause}")

    def share_global_scales(self, read: Read) -> None:
        self.schemes = with_shared_peaks(self.schemes, self.targets, read)

    def follow_sensitivity(self, model: FloatModel | None, calibration: list[Call] | None, read: Read) -> None:
        """Spend the size budget and deal with outliers. `model` is None if the weights have no values."""
        counted = [target for target in self.targets if not target.is_vocabulary]
        has_budget = self.recipe.bits_per_weight is not None and counted
        free = [t for t in counted if has_budget and self.recipe.override_for(t) is None]
        adaptive = self._adaptive_inputs()
        if not (has_budget or adaptive):
            return
        weights, inputs, cause = self._measure(model, calibration, free, adaptive)
        self.importance = {name: fisher.importance() for name, fisher in weights.items()}
        if inputs and model:
            device_type = None if self.recipe.output_format == "compressed-tensors" else device_of(model.module).type
            # The weights' sensitivity was measured without a rotation, so it says nothing about rotated ones.
            may_rotate = self.recipe.output_format == "qruntime" and device_type == "cpu" and not has_budget
            changed = schemes_for_outliers(adaptive, self.schemes, inputs, device_type, may_rotate)
            self.importance |= {name: None for name, scheme in changed.items() if scheme.rotation}
            self.schemes |= changed
        elif adaptive and model and cause != _NO_INPUTS:
            self.note(f"the inputs could not be searched for outliers ({cause})")
        if has_budget:
            self._spend(counted, {target.name: weights.get(target.name) for target in free}, cause, read)

    def _adaptive_inputs(self) -> list[Target]:
        """Convolutions keep one scale for each pixel, so a network that is mostly those is not measured."""
        found = [t for t in self.targets if self.schemes[t.name].adapts_inputs and t.role != "conv"]
        in_convolutions = sum(target.weight.numel() for target in self.targets if target.role == "conv")
        return found if sum(target.weight.numel() for target in found) > in_convolutions else []

    def _measure(
        self, model: FloatModel | None, calibration: list[Call] | None, free: list[Target], adaptive: list[Target]
    ) -> tuple[dict[str, WeightFisher], dict[str, InputFisher], str]:
        """Empty, with the cause, where that cannot be done."""
        if model is None:
            return {}, {}, "the weights are on the meta device"
        weights = [*free, *(target for target in adaptive if target.role == "linear")]
        rotations = {target.name: self.schemes[target.name].rotation for target in weights}
        measured = (t for t in adaptive if not (t.role == "experts" and is_down_projection(t)))
        try:
            if calibration:
                samples = excerpts(model.module, calibration, _SEQUENCES, _LENGTH)
            elif probe := made_up_inputs(model.module):
                samples = probe.samples
            else:
                return {}, {}, _NO_INPUTS
            return *fisher_information(
                model, samples, rotations, {t.name: roundings_to_measure(t) for t in measured}
            ), ""
        except ModelError as error:
            return {}, {}, first_line(error)

    def _spend(self, counted: list[Target], fishers: dict[str, WeightFisher | None], cause: str, read: Read) -> None:
        recipe = self.recipe
        assert recipe.bits_per_weight is not None
        if cause and not recipe.is_budget_given:
            self.note(f"the layers' sensitivity is unknown, so all have one format ({cause})")
            return
        if cause:
            self.note(f"the layers' sensitivity is unknown, so the budget went to the smallest ({cause})")
        reached = {name: fisher for name, fisher in fishers.items() if cause or (fisher and fisher.rows is not None)}
        if not recipe.is_budget_given:
            # What the text does not reach, such as a vision tower, is an encoder and gets 8 bits. Neither that nor what
            # the user overrides comes out of the other weights' share.
            unreached = fishers.keys() - reached.keys()
            for target in (t for t in counted if t.name in unreached and t.role != "embedding"):
                self.schemes[target.name] = replace(self.schemes[target.name], weights=Format("int8"))
            counted = [target for target in counted if target.name in reached]
        try:
            formats = spend_bits(recipe.bits_per_weight, counted, self.schemes, reached, read)
        except TooFewBits as error:
            if recipe.is_budget_given:
                raise ValueError(
                    f"bits_per_weight={recipe.bits_per_weight} is less than the {error.least:.3f} that the scheme "
                    "takes on this model; start from a narrower one, such as 'uint3-g64'"
                ) from None
            return  # The rows are so short that their scales alone exceed the usual budget.
        self.schemes |= {name: replace(self.schemes[name], weights=format) for name, format in formats.items()}
