"""The checked arguments of a conversion."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any, Literal, get_args

from qruntime._model.schemes import Scheme, parse_scheme
from qruntime._model.targets import Target
from qruntime._quant.format import Format

Method = Literal["auto", "search", "round"]
METHODS = get_args(Method)
OWN_TEXT = "self"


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

    `zero_points` is `Scheme`'s. `exportable` rules out weights with a transform, which only our own format can hold.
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
        zero_points: bool = False,
        rotate: bool = False,
        exportable: bool = False,
    ) -> None:
        def parse(scheme: Scheme | Format | str) -> Scheme:
            parsed = replace(parse_scheme(scheme, input_format), zero_points=zero_points)
            if not (parsed.static_inputs or (static_inputs and parsed.inputs)):
                return parsed
            if parsed.inputs is None or parsed.inputs.bits != 8 or parsed.inputs.kind == "uint":
                raise ValueError(f"static input scales are for int8 and fp8 inputs, not {parsed.inputs}")
            if calibration is None:
                raise ValueError("static input scales need calibration: pass some inputs of the model")
            return replace(parsed, static_inputs=True, may_transform=method != "round" and not exportable)

        if method not in METHODS:
            raise ValueError(f"unknown method {method!r}: expected {', '.join(METHODS)}")
        if not isinstance(overrides, Mapping | None):
            raise TypeError(f"overrides maps globs of module names to schemes, got {type(overrides).__name__}")
        if bits_per_weight is not None and not 0 < bits_per_weight < math.inf:
            raise ValueError(f"bits_per_weight must be a positive number, got {bits_per_weight}")
        if not isinstance(rotate, bool):
            raise TypeError(f"rotate is True or False, got {rotate!r}")
        if rotate and exportable:
            raise ValueError("only qruntime's own format can hold rotated weights")
        overrides = overrides or {}
        self.scheme = parse(scheme)
        self.overrides = {pattern: parse(overrides[pattern]) for pattern in _globs("overrides", overrides)}
        if static_inputs and not any(scheme.inputs for scheme in (self.scheme, *self.overrides.values())):
            raise ValueError(f"static_inputs needs quantized inputs, but the scheme has {self.scheme}")
        self.skip = _globs("skip", (skip,) if isinstance(skip, str) else skip)
        self.calibration = calibration
        self.embeddings = embeddings
        self.method = method
        self.rotate = rotate
        self.bits_per_weight = bits_per_weight

    def override_for(self, target: Target) -> Scheme | None:
        return next((scheme for pattern, scheme in self.overrides.items() if target.matches([pattern])), None)

    def scheme_for(self, target: Target) -> Scheme:
        override = self.override_for(target)
        scheme = override if override and target.role == "head" else target.scheme(override or self.scheme)
        if self.rotate and (target.role in ("linear", "experts") or (target.role == "head" and scheme.inputs)):
            return replace(scheme, rotation=rotation_for(target.arrangement.stored_shape(target.weight.shape)[-1]))
        return scheme
