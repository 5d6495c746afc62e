"""Divide a program's nodes among a backend's kernels.

Between kernels, a float value may be in the model's 16-bit dtype. It may also be `[rows, slices, width]`: partial sums,
such as those of a matmul that splits K, which the kernel that reads them adds up. On Ascend, experts' ids may be int32.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TypeAlias, TypeVar

import torch
from torch import Tensor

from qruntime._program.device.step import Step
from qruntime._program.program import Node, Program, ProgramOp, Value
from qruntime._program.states import State

OpType = TypeVar("OpType", bound=ProgramOp)
Tensors: TypeAlias = Mapping[Value, Tensor]


def whole(x: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """`[rows, width]`, with any partial sums added up."""
    x = x.sum(1, dtype=torch.float32) if x.dim() == 3 else x
    return x if dtype is None or x.dtype == dtype else x.to(dtype)


@dataclass(frozen=True, eq=False)
class Fusion:
    """Some nodes, and the function that runs them."""

    name: str
    nodes: tuple[Node, ...]
    run: Callable[[Step, Tensors], Tensors]
    """From its inputs to at least those of its results that anything else reads."""
    variant: Callable[[int], Hashable] = lambda rows: None
    """Equal for numbers of rows that run the same code."""
    is_capturable: bool = True
    """Whether, in a decode step, it launches the same whatever the batch is, and never waits for the device."""

    @cached_property
    def inputs(self) -> tuple[Value, ...]:
        own = {value for node in self.nodes for value in node.outputs}
        return tuple(dict.fromkeys(x for node in self.nodes for x in node.op.inputs.values() if x not in own))

    @cached_property
    def states(self) -> tuple[State, ...]:
        return tuple(node.op.state for node in self.nodes if node.op.state)


Rule: TypeAlias = Callable[["Dataflow", ProgramOp], Fusion | None]
"""Offers a kernel for an op, which may take in ops that feed it and that no other kernel has taken."""


class Dataflow:
    """Which op makes each value of a program, and which read it."""

    def __init__(self, program: Program, state_dtypes: Mapping[State, torch.dtype], is_decode: bool) -> None:
        self.program, self.state_dtypes, self.is_decode = program, state_dtypes, is_decode
        self._nodes = {node.op: node for node in program.nodes}
        self._order = {node: index for index, node in enumerate(program.nodes)}
        self._producers = {value: node.op for node in program.nodes for value in node.outputs}
        self._readers: dict[Value, list[ProgramOp]] = defaultdict(list)
        for node in program.nodes:
            for value in node.op.inputs.values():
                self._readers[value].append(node.op)
        self._taken: dict[ProgramOp, Fusion] = {}

    def results(self, op: ProgramOp) -> tuple[Value, ...]:
        return self._nodes[op].outputs

    def result(self, op: ProgramOp) -> Value:
        return self._nodes[op].outputs[0]

    def readers(self, value: Value) -> Sequence[ProgramOp]:
        return self._readers[value]

    def is_free(self, op: ProgramOp) -> bool:
        return op not in self._taken

    def is_read_beyond(self, value: Value, ops: Sequence[ProgramOp]) -> bool:
        return value in self.program.outputs.values() or any(op not in ops for op in self._readers[value])

    def producer(self, value: Value | None, kind: type[OpType], shared: bool = False) -> OpType | None:
        """The free op of that kind that makes the value. Unless `shared`, the value must be read only once."""
        op = self._producers.get(value) if value else None
        if value is None or not isinstance(op, kind) or op in self._taken:
            return None
        return op if shared or (len(self._readers[value]) == 1 and value not in self.program.outputs.values()) else None

    def nodes(self, *ops: ProgramOp | None) -> tuple[Node, ...]:
        """In the program's order."""
        return tuple(sorted({self._nodes[op] for op in ops if op}, key=self._order.__getitem__))

    def fusions(self, rules: Iterable[Rule], otherwise: Callable[[Node], Fusion]) -> list[Fusion]:
        """In an order in which they can run. Later ops choose first, so that each can take in what feeds it."""
        for node in reversed(self.program.nodes):
            if node.op not in self._taken:
                fusion = next(filter(None, (rule(self, node.op) for rule in rules)), None) or otherwise(node)
                self._taken |= {each.op: fusion for each in fusion.nodes}
        ordered: dict[Fusion, None] = {}
        for node in self.program.nodes:
            if node is self._taken[node.op].nodes[-1]:
                self._add_in_order(self._taken[node.op], ordered)
        self._taken = {}  # Kernels refer to this object, and a cycle would keep the model's weights.
        return list(ordered)

    def _add_in_order(self, fusion: Fusion, ordered: dict[Fusion, None]) -> None:
        if fusion not in ordered:
            for value in fusion.inputs:
                if value in self._producers:
                    self._add_in_order(self._taken[self._producers[value]], ordered)
            ordered[fusion] = None
