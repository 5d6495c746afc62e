"""What `quantize_model` did."""

import collections
from dataclasses import dataclass

from torch import nn

from qruntime._quant.format import Format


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


@dataclass(frozen=True)
class Report:
    """Every parameter with two or more axes, and the size of the whole model's parameters."""

    weights: tuple[WeightReport, ...]
    bytes_before: int
    bytes_after: int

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
        return f"{sizes}: converted {len(self.converted)} of {len(self.weights)} weights{kinds}"

    def __str__(self) -> str:
        width = max((len(weight.name) for weight in self.weights), default=0)
        lines = [
            f"{w.name:{width}}  {w.format or 'left'!s:14}  {format_bytes(w.bytes_before):>9} -> "
            f"{format_bytes(w.bytes_after):>9}  {w.reason}"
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
