"""A whole program in one native call."""

from collections.abc import Mapping
from dataclasses import replace

import torch
from torch import Tensor

from qruntime._program import (
    Batch,
    BlockPages,
    HeldStates,
    KVCache,
    MatrixState,
    Node,
    Program,
    RouteOp,
    RunProgram,
    SliceOp,
    Slots,
    State,
    StateMemory,
    TakeOp,
    TorchExecutor,
    Value,
)
from qruntime_cpu import _native
from qruntime_cpu.describe import CPU, dtype_number
from qruntime_cpu.fusion import fuse_images
from qruntime_cpu.image_fields import why_not_image_op
from qruntime_cpu.plan_fields import PlanWriter, rounds_inputs
from qruntime_cpu.planner import kinds_of_rows, make_plan
from qruntime_cpu.states import BlockedSlots, PairedPages, TransposedPages

_MOST_EXPERTS = 4096  # As in csrc/executor/row_ops.h.


def _with_own_outputs(program: Program) -> Program:
    """An output that shares memory with an input, a larger value or another output becomes a copy."""
    taken = {*program.inputs.values(), *(node.outputs[0] for node in program.nodes if isinstance(node.op, SliceOp))}
    nodes, outputs = list(program.nodes), dict[str, Value]()
    for name, value in program.outputs.items():
        if value in taken:
            nodes.append(Node.of(TakeOp(value, tuple(range(value.width)))))
        outputs[name] = nodes[-1].outputs[0] if value in taken else value
        taken.add(value)
    return program if len(nodes) == len(program.nodes) else replace(program, nodes=tuple(nodes), outputs=outputs)


class NativeExecutor(TorchExecutor):
    path = "native"

    def __init__(self, isa: str, kernels: "_native.Kernels") -> None:
        self.name, self.isa, self.kernels = f"program_{isa}", isa, kernels
        self.has_int16_dot = isa.startswith(("avx", "amx"))

    def why_not(self, program: Program) -> str | None:
        if any(isinstance(node.op, RouteOp) and node.op.logits.width > _MOST_EXPERTS for node in program.nodes):
            return f"it has more than {_MOST_EXPERTS} experts in a layer"
        return next(filter(None, (why_not_image_op(node.op) for node in program.nodes)), None)

    def bind(self, program: Program) -> RunProgram:
        program = fuse_images(_with_own_outputs(program), self.isa)
        page_dtype = torch.int16 if self._attends_in_int16(program) else torch.float32
        kinds, fields = kinds_of_rows(program), PlanWriter(program, make_plan(program), self.isa, page_dtype).fields()
        plan = _native.load_plan(self.kernels, fields)

        def run(inputs: Mapping[str, Tensor], batch: Batch) -> dict[str, Tensor]:
            program.check_call(inputs, batch)  # Naming the program here also keeps the plan's tensors alive.
            totals, store = batch.totals, batch.store if program.states else None
            outputs = {
                name: torch.empty(totals[value.rows], value.width, dtype=value.dtype, device=CPU)
                for name, value in program.outputs.items()
            }
            tables, memories = batch.tables, _described(store) if store else ()
            if program.context_states:
                tables = (*tables, tuple([context.table for context in batch.contexts]))
                memories += _described(batch.contexts[0].store)
            tensors = [*[inputs[name].resolve_neg().contiguous() for name in program.inputs], *outputs.values()]
            _native.run_plan(
                plan,
                tuple([batch.counts.get(rows, ()) for rows in kinds]),
                *(batch.past, tables, batch.sources, batch.targets, memories),
                tuple([tensor if len(tensor) else None for tensor in tensors]),
            )
            return outputs

        vars(run)["fields"] = fields  # The plan points into the copies of weights among these.
        return run

    def cache_dtype(self, program: Program, model_dtype: torch.dtype) -> torch.dtype:
        """Each head of each position has a scale, so both have the range of fp32."""
        return torch.int16 if self._attends_in_int16(program) else torch.float16

    def _attends_in_int16(self, program: Program) -> bool:
        """That is twice as fast as fp32, and its error is small beside that of 8-bit inputs."""
        return self.has_int16_dot and rounds_inputs(program)

    def allocate(self, state: State, count: int, dtype: torch.dtype, device: torch.device) -> StateMemory:
        if isinstance(state, KVCache):
            return (PairedPages if dtype == torch.int16 else TransposedPages)(state, count, dtype)
        if isinstance(state, MatrixState):
            return BlockedSlots(state, count)
        return super().allocate(state, count, dtype, device)


def _described(store: HeldStates) -> tuple[int, ...]:
    if store.described is None:
        store.described = tuple(item for state in store.states for item in _memory(store.memories.get(state)))
    described: tuple[int, ...] = store.described
    return described


def _memory(memory: StateMemory | None) -> tuple[int, int, int]:
    if memory is None:
        return 0, dtype_number(torch.float32), 0
    is_known = isinstance(memory, TransposedPages | BlockedSlots | BlockPages) or (
        type(memory) is Slots and len(memory.state.shape) == 2
    )
    if not is_known or not memory.tensor.is_cpu or memory.tensor.dtype == torch.bfloat16:
        raise ValueError("the store was not made by the CPU's executor")
    return memory.tensor.data_ptr(), dtype_number(memory.tensor.dtype), len(memory.items)
