"""The ops that move rows from one kind to another, within each sequence."""

from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from qruntime._program.batch import Batch
from qruntime._program.program import ProgramOp, Value


@dataclass(frozen=True, eq=False)
class GatherRowsOp(ProgramOp):
    """Each sequence's first rows of x, or with `from_end` its last. Where those run out, the last one taken repeats.

    So it also broadcasts a sequence's one row to all its tokens, as the modulation of a diffusion model needs.
    """

    name = "gather_rows"
    x: Value
    rows: str
    index: Value | None = None
    """int64: which of its sequence's rows each row takes instead, side by side. One that is not there gives zeros."""
    from_end: bool = False
    rowwise_inputs = None

    def results(self) -> tuple[Value, ...]:
        self.require_floats(self.x)
        self.require(self.x.rows != self.rows, "its result needs another kind of rows than its input")
        if index := self.index:
            self.require((index.rows, index.dtype) == (self.rows, torch.int64) and index.width > 0, "a bad index")
        return (Value(self.x.width * (index.width if index else 1), self.rows),)

    def reference(self, batch: Batch, x: Tensor, index: Tensor | None = None) -> Tensor:
        results = []
        for source, rows in zip(batch.slices(self.x.rows), batch.slices(self.rows), strict=True):
            given, wanted = source.stop - source.start, rows.stop - rows.start
            if index is None:
                first = given - wanted if self.from_end else 0
                places = torch.arange(first, first + wanted, device=x.device).clamp(0, given - 1).unsqueeze(1)
            else:
                places = index[rows]
            places = places.where((places >= 0) & (places < given), given)
            results.append(F.pad(x[source], (0, 0, 0, 1))[places].flatten(1))
        return torch.cat(results)


@dataclass(frozen=True, eq=False)
class ConcatRowsOp(ProgramOp):
    """Each sequence's rows of x, and then its rows of y. The batch must count as many `rows` as those together."""

    name = "concat_rows"
    x: Value
    y: Value
    rows: str
    rowwise_inputs = None

    def results(self) -> tuple[Value, ...]:
        self.require_floats(self.x)
        self.require_floats(self.y)
        self.require(self.x.width == self.y.width, f"the widths {self.x.width} and {self.y.width} differ")
        self.require(self.rows not in (self.x.rows, self.y.rows), "its result needs a kind of rows of its own")
        return (replace(self.x, rows=self.rows),)

    def reference(self, batch: Batch, x: Tensor, y: Tensor) -> Tensor:
        pairs = zip(batch.slices(self.x.rows), batch.slices(self.y.rows), strict=True)
        return torch.cat([part for first, second in pairs for part in (x[first], y[second])])
