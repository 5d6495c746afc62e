"""What `quantize_model` did."""

import collections
import math
from dataclasses import dataclass

from torch import nn

from qruntime._quant.format import Format

HEAD_REASON = "the output head"
TABLE_REASON = "a large embedding table"
# From this many bits on, the largest KL divergence and the largest relative error that count as no damage.
_LIMITS = ((7, 0.1, 0.12), (5, 0.2, 0.2), (0, 0.3, 0.3))


@dataclass(frozen=True)
class WeightReport:
    """One weight. `format` is None if it was left as it was."""

    name: str
    shape: tuple[int, ...]
    format: Format | None
    input_format: Format | None
    reason: str
    bytes_before: int
    bytes_after: int
    method: str | None = None
    """How its codes were chosen: "round", "search", "weighted search" or "gptq"."""


@dataclass(frozen=True)
class Distance:
    """How far the converted model's outputs are from the float model's, on a few inputs."""

    inputs: str
    """What those were."""
    error: float
    """The root mean square of the difference, as a share of the float outputs' spread."""
    kl: float | None
    """For a model with logits, the KL divergence in nats a prediction."""
    bits: int = 4
    """The precision of the scheme's coarsest format, which sets how large the distance may be."""

    @property
    def is_large(self) -> bool:
        kl, error = next((kl, error) for bits, kl, error in _LIMITS if self.bits >= bits)
        return not (self.error <= error if self.kl is None else self.kl <= kl)  # NaN is large.

    def __str__(self) -> str:
        measure = f"an error of {self.error:.1%}" if self.kl is None else f"a KL divergence of {self.kl:.2g}"
        return f"{measure} from the float model's outputs, on {self.inputs}"


@dataclass(frozen=True)
class Report:
    """Every parameter with two or more axes, and the size of the whole model's parameters."""

    weights: tuple[WeightReport, ...]
    bytes_before: int
    bytes_after: int
    notes: tuple[str, ...] = ()
    """Where the conversion had to settle for a less accurate way, and why."""
    distance: Distance | None = None
    """None if the model could not be run: there was no calibration, and no inputs could be made up for it."""
    choice: str = ""
    """What the scheme `auto` stood for. Empty for any other scheme."""

    @property
    def bits_per_weight(self) -> float | None:
        """Of the converted weights, scales included, but without the output head and the int8 embedding tables."""
        counted = [weight for weight in self.converted if not weight.reason.startswith((HEAD_REASON, TABLE_REASON))]
        return 8 * sum(w.bytes_after for w in counted) / sum(math.prod(w.shape) for w in counted) if counted else None

    @property
    def converted(self) -> tuple[WeightReport, ...]:
        return tuple(weight for weight in self.weights if weight.format is not None)

    @property
    def left(self) -> tuple[WeightReport, ...]:
        return tuple(weight for weight in self.weights if weight.format is None)

    def summary(self) -> str:
        formats = collections.Counter(str(weight.format) for weight in self.converted)
        kinds = "".join(f", {count} to {format}" for format, count in formats.items())
        sizes = f"{format_bytes(self.bytes_before)} -> {format_bytes(self.bytes_after)}"
        counts = f"{sizes}: converted {len(self.converted)} of {len(self.weights)} weights{kinds}"
        choice = [f"auto chose {self.choice}"] if self.choice else []
        return "; ".join([counts, *choice, *([str(self.distance)] if self.distance else []), *self.notes])

    def __str__(self) -> str:
        width = max((len(weight.name) for weight in self.weights), default=0)
        lines = [
            f"{w.name:{width}}  {w.format or 'left'!s:14}  {format_bytes(w.bytes_before):>9} -> "
            f"{format_bytes(w.bytes_after):>9}  {w.method or '':15}  {w.reason}"
            for w in self.weights
        ]
        return "\n".join([*lines, self.summary()])


def parameter_bytes(model: nn.Module) -> int:
    return sum(parameter.nbytes for parameter in model.parameters())


def format_bytes(count: int) -> str:
    for unit, size in (("GB", 10**9), ("MB", 10**6), ("kB", 10**3)):
        if count >= size:
            return f"{count / size:.{2 if unit == 'GB' else 1}f} {unit}"
    return f"{count} B"


def listed(names: list[str], most: int = 5) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")
