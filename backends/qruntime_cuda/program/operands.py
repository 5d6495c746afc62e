"""Launch the kernels that read operands: values that may be partial sums, or columns of a wider buffer.

See jit/operands.py.
"""

import functools
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from qruntime._program import NormOp, TakeOp, Value
from qruntime._program.device import Dataflow
from qruntime_cuda.gpu import Gpu
from qruntime_cuda.launch import Launch, launcher, next_power_of_two
from qruntime_cuda.specs import Columns, Normalizing

FUNCTIONS = ("relu", "gelu", "gelu_tanh", "quick_gelu", "silu", "relu2", "sigmoid", "softplus", "tanh")
"""Those that `activate` in jit/numbers.py has."""


def operand(x: Tensor | None) -> tuple[Tensor | None, int, int]:
    """The memory that x spans, its slices and its pitch."""
    if x is None:
        return None, 0, 0
    rows, slices, width = len(x), x.shape[1] if x.dim() == 3 else 1, x.shape[-1]
    pitch = x.stride(1) if slices > 1 else x.stride(0)
    if x.is_contiguous() or x.stride(-1) != 1 or x.stride(0) != slices * pitch:
        return x.contiguous(), slices, width
    return x.as_strided(((rows * slices - 1) * pitch + width,), (1,)), slices, pitch


@functools.lru_cache(maxsize=1024)
def _launcher(
    name: str, gpu: Gpu, device: object, dtypes: object, fixed: tuple[Any, ...], options: tuple[Any, ...]
) -> Launch:
    return launcher(name, gpu, *fixed, **dict(options))


class OperandLauncher:
    """For a kernel whose arguments are tensors, counts, each operand's slices, each one's pitch, and constants.

    An operand's dtype and pitch depend on the number of rows, so it keeps a `launcher` for each that it meets.
    """

    def __init__(self, name: str, gpu: Gpu, *constants: Any, **options: Any) -> None:
        self._name, self._gpu, self._constants, self._options = name, gpu, constants, tuple(options.items())
        self._launchers: dict[tuple[Any, ...], Launch] = {}

    def __call__(
        self,
        grid: tuple[int, int],
        tensors: Sequence[Tensor | None],
        operands: slice = slice(0),
        counts: tuple[int, ...] = (),
    ) -> None:
        """`operands` says which of the tensors are operands. The first tensor may not be None."""
        tensors, found = list(tensors), [operand(x) for x in tensors[operands]]
        tensors[operands] = [memory for memory, _, _ in found]
        key = (*[x if x is None else x.dtype for x in tensors], *[pitch for _, _, pitch in found])
        if (launch := self._launchers.get(key)) is None:
            assert tensors[0] is not None
            fixed = (*key[len(tensors) :], *self._constants)
            launch = self._launchers[key] = _launcher(
                self._name, self._gpu, tensors[0].device, key, fixed, self._options
            )
        launch(grid, tuple(tensors), (*counts, *[slices for _, slices, _ in found]))


def picked_columns(flow: Dataflow, value: Value) -> tuple[Value, Columns, TakeOp | None]:
    """Where the value is the same part of each head of another, as Qwen3.5's queries are, a kernel reads that one."""
    if (take := flow.producer(value, TakeOp)) and take.y is None:
        columns = take.columns
        run = next((i for i, column in enumerate(columns) if column != columns[0] + i), len(columns))
        at = Columns(columns[0], run, columns[run % len(columns)] - columns[0])
        if all(column == at.start + i // run * at.stride + i % run for i, column in enumerate(columns)):
            return take.x, at, take
    return value, Columns(), None


def normalizing(op: NormOp | None) -> Normalizing | None:
    if op is None:
        return None
    period = op.size if op.weight is None else op.weight.numel()
    numbers = float(op.epsilon), float(op.scale), float(op.weight_offset)
    return Normalizing(op.size, next_power_of_two(op.size), period, op.centered, *numbers)


def head_norm(flow: Dataflow, value: Value, dim: int) -> NormOp | None:
    """An RMS norm of each head, that makes the value."""
    op = flow.producer(value, NormOp)
    return op if op and op.size == dim and not op.centered and op.bias is None else None
