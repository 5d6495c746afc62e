"""The checked arguments of a conversion."""

import copy
import math
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any, Literal, get_args

import torch
from torch import nn

from qruntime._model.auto import auto_scheme
from qruntime._model.hf_libraries import is_causal_language_model, main_part
from qruntime._model.schemes import Scheme, parse_scheme
from qruntime._model.targets import Target, find_targets
from qruntime._quant.format import Format

Method = Literal["auto", "search", "round"]
METHODS = get_args(Method)
SELF_CALIBRATION = "self"
_GGUF_BLOCK = 32


def rotation_for(columns: int) -> int:
    """The size of the blocks. Wider ones spread an outlier further, at little more cost."""
    return 64 if columns % 256 else 256


def _globs(name: str, patterns: Iterable[str]) -> tuple[str, ...]:
    patterns = tuple(patterns)
    if not all(isinstance(pattern, str) for pattern in patterns):
        raise TypeError(f"{name} takes globs of module names, got {patterns!r}")
    return patterns


class Recipe:
    """Takes the arguments of `quantize_model`, which describes them.

    `output_format` is the one that the model will be saved in. Only our own holds weights with a transform, and
    compressed-tensors needs integer zero points.
    """

    def __init__(
        self,
        scheme: Scheme | Format | str,
        *,
        input_format: Format | str | None = None,
        skip: Iterable[str] | str = (),
        calibration: Iterable[Any] | None = None,
        embeddings: bool = False,
        method: Method = "auto",
        overrides: Mapping[str, Format | str] | None = None,
        bits_per_weight: float | None = None,
        static_inputs: bool = False,
        rotate: bool = False,
        output_format: str = "qruntime",
    ) -> None:
        if method not in METHODS:
            raise ValueError(f"unknown method {method!r}: expected {', '.join(METHODS)}")
        if not isinstance(overrides, Mapping | None):
            raise TypeError(f"overrides maps globs of module names to schemes, got {type(overrides).__name__}")
        if bits_per_weight is not None and not 0 < bits_per_weight < math.inf:
            raise ValueError(f"bits_per_weight must be a positive number, got {bits_per_weight}")
        if not isinstance(rotate, bool):
            raise TypeError(f"rotate is True or False, got {rotate!r}")
        if rotate and output_format != "qruntime":
            raise ValueError("only qruntime's own format can hold rotated weights")
        self.input_format, self.static_inputs, self.rotate = input_format, static_inputs, rotate
        self.calibration, self.embeddings, self.method = calibration, embeddings, method
        self.bits_per_weight, self.is_budget_given = bits_per_weight, bits_per_weight is not None
        self.output_format = output_format
        self.choice = ""
        """What `auto` came to stand for."""
        overrides = overrides or {}
        self.scheme = self._parse(scheme)
        self.overrides = {pattern: self._parse(overrides[pattern]) for pattern in _globs("overrides", overrides)}
        if any(each.is_auto for each in self.overrides.values()):
            raise ValueError('"auto" chooses for a whole model, and cannot be an override')
        self._check_static_inputs()
        self.skip = _globs("skip", (skip,) if isinstance(skip, str) else skip)

    def _parse(self, scheme: Scheme | Format | str) -> Scheme:
        parsed = parse_scheme(scheme, self.input_format)
        is_static = parsed.static_inputs or bool(self.static_inputs and parsed.inputs)
        adapts_inputs = parsed.adapts_inputs and self.method != "round" and not (self.rotate or is_static)
        parsed = replace(parsed, zero_points=self.output_format == "compressed-tensors", adapts_inputs=adapts_inputs)
        if not is_static:
            return parsed
        if parsed.inputs is None or parsed.inputs.bits != 8 or parsed.inputs.kind == "uint":
            raise ValueError(f"static input scales are for int8 and fp8 inputs, not {parsed.inputs}")
        if self.calibration is None:
            raise ValueError("static input scales need calibration: pass some inputs of the model")
        may_transform = self.method != "round" and self.output_format == "qruntime"
        return replace(parsed, static_inputs=True, may_transform=may_transform)

    def _check_static_inputs(self) -> None:
        if self.static_inputs and not any(scheme.inputs for scheme in (self.scheme, *self.overrides.values())):
            raise ValueError(f"static_inputs needs quantized inputs, but the scheme has {self.scheme}")

    def for_model(self, model: nn.Module, device: torch.device) -> "Recipe":
        """With `auto` replaced by what it stands for."""
        if not self.scheme.is_auto:
            return self
        recipe, is_language_model = copy.copy(self), is_causal_language_model(main_part(model))
        scheme, budget = auto_scheme(is_language_model, device.type, self.output_format, self.bits_per_weight)
        recipe.scheme, recipe.bits_per_weight = self._parse(scheme), budget
        recipe._check_static_inputs()
        inputs = f"{recipe.scheme.inputs or 'float'} inputs"
        recipe.choice = f"mixed widths within {budget:g} bits a weight, {inputs}" if budget else str(recipe.scheme)
        return recipe

    def targets_in(self, model: nn.Module) -> list[Target]:
        """vLLM takes embeddings only in float."""
        targets = find_targets(model, self.skip, self.embeddings, self.output_format != "compressed-tensors")
        if self.choice and self.output_format == "gguf":
            for target in (each for each in targets if each.why_left is None):
                if target.arrangement.stored_shape(target.weight.shape)[-1] % _GGUF_BLOCK:
                    target.why_left = f"GGUF quantizes only rows of a multiple of {_GGUF_BLOCK} values"
                    target.is_unsupported = True
        return targets

    @property
    def narrowest_bits(self) -> int:
        """The precision of the coarsest format that was asked for. An 8-bit float has about that of 5 bits."""
        formats = [each for s in (self.scheme, *self.overrides.values()) for each in (s.weights, s.inputs) if each]
        return min(5 if format.kind == "float8" else format.bits for format in formats)

    def override_for(self, target: Target) -> Scheme | None:
        return next((scheme for pattern, scheme in self.overrides.items() if target.matches([pattern])), None)

    def scheme_for(self, target: Target) -> Scheme:
        override = self.override_for(target)
        if override and target.is_vocabulary:
            scheme = override if target.role == "head" else Scheme(override.weights)
        else:
            scheme = target.scheme(override or self.scheme)
        if self.rotate and (target.role in ("linear", "experts") or (target.role == "head" and scheme.inputs)):
            return replace(scheme, rotation=rotation_for(target.arrangement.stored_shape(target.weight.shape)[-1]))
        return scheme
