"""What runs a program. The torch executor does so on any device, and is the oracle for the others."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor

from qruntime._program.batch import Batch
from qruntime._program.program import Node, Program, Value
from qruntime._program.states import BlockKeys, BlockPages, KVCache, Pages, Slots, State, StateMemory
from qruntime._program.store import Store

RunProgram: TypeAlias = Callable[[Mapping[str, Tensor], Batch], dict[str, Tensor]]
"""From contiguous inputs to outputs, by name. Several threads may call it at once, each with a store of its own."""


class TorchExecutor:
    """Walks the nodes. A backend's subclass has kernels for some of them, or runs the whole program its own way."""

    name = "torch"
    path = "graph"
    """What `optimize` reports."""
    prefill_factor = 1
    """Its chunks of a prefill are so many times as long as the CPU's."""

    @property
    def failures(self) -> Sequence[str]:
        """The kernels that it has given up for their references, each with the reason."""
        return ()

    def why_not(self, program: Program) -> str | None:
        return None

    def kernel(self, node: Node, program: Program) -> Callable[..., Any]:
        """A function that takes and gives what the op's reference does."""
        return node.op.reference

    def bind(self, program: Program) -> RunProgram:
        last_use = {value: node for node in program.nodes for value in node.op.inputs.values()}
        temporary = last_use.keys() - program.outputs.values()
        steps = [
            (self.kernel(node, program), node, {x for x in node.op.inputs.values() if last_use[x] is node} & temporary)
            for node in program.nodes
        ]

        @torch.no_grad()
        def run(inputs: Mapping[str, Tensor], batch: Batch) -> dict[str, Tensor]:
            program.check_call(inputs, batch)
            tensors: dict[Value, Tensor] = {value: inputs[name] for name, value in program.inputs.items()}
            for kernel, node, finished in steps:
                results = kernel(batch, **{name: tensors[value] for name, value in node.op.inputs.items()})
                tensors.update(zip(node.outputs, results if isinstance(results, tuple) else (results,), strict=True))
                for value in finished:
                    del tensors[value]
            return {name: tensors[value] for name, value in program.outputs.items()}

        return run

    def cache_dtype(self, program: Program, model_dtype: torch.dtype) -> torch.dtype:
        """Of keys and values, unless the user asks for int8."""
        return model_dtype

    def allocate(self, state: State, count: int, dtype: torch.dtype, device: torch.device) -> StateMemory:
        """So many pages or slots, in the layout that this executor's kernels take."""
        if isinstance(state, BlockKeys):
            return BlockPages(state, count, device)
        return Pages(state, count, dtype, device) if isinstance(state, KVCache) else Slots(state, count, device)

    def new_store(self, dtypes: Mapping[State, torch.dtype], device: torch.device) -> Store:
        return Store(dtypes, device, self.allocate)
