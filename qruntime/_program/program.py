"""A program: a flat list of coarse ops on values of `[rows, width]`."""

import dataclasses
import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Self

import torch
from torch import Tensor

from qruntime._ops.registration import PLAIN_TYPES
from qruntime._program.batch import TOKENS, Batch, fixed_count
from qruntime._program.states import State
from qruntime._quant.values import FLOAT_DTYPES

if TYPE_CHECKING:
    from _typeshed import DataclassInstance


class ProgramError(ValueError):
    """An op's operands do not fit each other. Native code trusts every program that was built without one."""


@dataclass(frozen=True, eq=False)
class Value:
    width: int
    rows: str = TOKENS
    """Which rows it has. A batch says how many of each kind every sequence brings."""
    dtype: torch.dtype = torch.float32


@dataclass(frozen=True, eq=False)
class ProgramOp(ABC):
    """A subclass's fields are its inputs, which are `Value`s, and its attributes.

    Tensors among the attributes are the model's own. Their values may change between calls, but their memory stays.
    """

    name: ClassVar[str]

    @abstractmethod
    def results(self) -> tuple[Value, ...]:
        """The shape rule: new values for the outputs. Raises ProgramError for operands that do not fit."""

    reference: ClassVar[Callable[..., Any]]
    """The op in plain torch. It takes the batch, and a tensor for each input by name."""

    @property
    def rowwise_inputs(self) -> tuple[str, ...] | None:
        """The inputs of which each output row needs only its own row. None if every output row must be computed."""
        return tuple(self.inputs)

    @functools.cached_property
    def inputs(self) -> dict[str, Value]:
        return {name: value for name, value in fields_of(self) if isinstance(value, Value)}

    @property
    def state(self) -> State | None:
        """What it keeps from one step to the next."""
        return None

    @property
    def context_state(self) -> State | None:
        """What it reads from the store of the batch's contexts."""
        return None

    @property
    def writes_state(self) -> bool:
        return self.state is not None

    def with_inputs(self, inputs: Mapping[str, Value | None]) -> Self:
        changed: dict[str, Any] = {name: new for name, new in inputs.items() if new is not self.inputs[name]}
        return dataclasses.replace(self, **changed) if changed else self

    def require(self, holds: object, problem: str) -> None:
        if not holds:
            raise ProgramError(f"{self.name}: {problem}")

    def require_floats(self, first: Value, *others: Value) -> None:
        fits = all((x.dtype, x.rows) == (torch.float32, first.rows) and x.width > 0 for x in (first, *others))
        self.require(fits, "its inputs must be floats with the same rows")

    def require_tensor(self, name: str, tensor: Tensor | None, *shape: int) -> None:
        if tensor is not None:
            self.require(is_dense(tensor, *shape), f"its {name} is not a contiguous float tensor of the shape {shape}")


def fields_of(instance: "DataclassInstance") -> Iterator[tuple[str, Any]]:
    return ((field.name, getattr(instance, field.name)) for field in dataclasses.fields(instance))


def is_dense(tensor: Tensor, *shape: int, dtypes: tuple[torch.dtype, ...] = FLOAT_DTYPES) -> bool:
    """Whether a kernel can read it through a pointer."""
    is_plain = type(tensor) in PLAIN_TYPES and tensor.layout == torch.strided and tensor.dtype in dtypes
    return is_plain and tensor.shape == shape and tensor.numel() > 0 and tensor.is_contiguous() and not tensor.is_neg()


@dataclass(frozen=True, eq=False)
class Node:
    op: ProgramOp
    outputs: tuple[Value, ...]
    origin: str = ""
    """The module that it came from, for errors and profiles."""

    @staticmethod
    def of(op: ProgramOp, origin: str = "") -> "Node":
        try:
            return Node(op, op.results(), origin)
        except ProgramError as error:
            raise ProgramError(f"{origin}: {error}" if origin else str(error)) from None


@dataclass(frozen=True, eq=False)
class Program:
    inputs: Mapping[str, Value]
    nodes: tuple[Node, ...]
    outputs: Mapping[str, Value]
    states: tuple[State, ...] = ()
    """All that the store of a batch must hold, in its order."""
    dtype: torch.dtype = torch.float32
    """The model's. An executor may round the inputs and results of matmuls to it."""
    device: torch.device = dataclasses.field(default=torch.device("cpu"))

    def __post_init__(self) -> None:
        known = set(self.inputs.values())
        for node in self.nodes:
            node.op.require(known.issuperset(node.op.inputs.values()), "it reads a value that nothing has computed")
            node.op.require(node.op.state in (None, *self.states), "its state is not among the program's")
            shapes = [[(x.width, x.rows, x.dtype) for x in values] for values in (node.outputs, node.op.results())]
            node.op.require(shapes[0] == shapes[1] and known.isdisjoint(node.outputs), "its outputs are not its own")
            known.update(node.outputs)
        if not known.issuperset(self.outputs.values()):
            raise ProgramError("the program has an output that nothing computes")

    @functools.cached_property
    def context_states(self) -> tuple[State, ...]:
        """All that the store of a batch's contexts must hold, in its order."""
        return tuple(dict.fromkeys(node.op.context_state for node in self.nodes if node.op.context_state))

    @functools.cached_property
    def fixed_counts(self) -> dict[str, int]:
        values = (*self.inputs.values(), *(value for node in self.nodes for value in node.outputs))
        return {value.rows: count for value in values if (count := fixed_count(value.rows))}

    def check_call(self, inputs: Mapping[str, Tensor], batch: Batch) -> None:
        if not self.fixed_counts.items() <= batch.totals.items():
            raise ValueError(f"the batch must have the rows {list(self.fixed_counts)}")
        for name, value in self.inputs.items():
            x, shape = inputs[name], (batch.totals[value.rows], value.width)
            if type(x) is not Tensor or (x.shape, x.dtype, x.device) != (shape, value.dtype, self.device):
                raise ValueError(f"{name} must be {value.dtype} {shape} on {self.device}, got {x.dtype} {x.shape}")
        if self.states and (batch.store is None or batch.store.states != self.states):
            raise ValueError("the batch's store was made for another program")
        if self.context_states and [s.states for s in {c.store for c in batch.contexts}] != [self.context_states]:
            raise ValueError("the batch's contexts are not in one store that was made for this program")
