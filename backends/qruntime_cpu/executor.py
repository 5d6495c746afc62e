"""A whole program in one native call, and the layouts in which its kernels keep their states."""

from collections.abc import Mapping
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from qruntime._program import (
    PAGE,
    Batch,
    BlockPages,
    HeldStates,
    KVCache,
    MatrixState,
    Node,
    Pages,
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
from qruntime_cpu.plan_fields import PlanWriter
from qruntime_cpu.planner import kinds_of_rows, make_plan

# As in csrc/kernels.h and csrc/executor/row_ops.h.
_HEAD_PADDING, _STATE_COLUMNS, _MOST_EXPERTS = 16, 32, 4096


class TransposedPages(Pages):
    """`[heads, pages, items]`, in the `PageLayout` of csrc/kernels.h."""

    def __init__(self, state: KVCache, count: int, dtype: torch.dtype) -> None:
        self.state, self.dims = state, (state.key_dim, state.value_dim)
        self.sizes = [PAGE * (dim + -dim % _HEAD_PADDING) for dim in self.dims]
        scales = 0 if dtype == torch.float32 else 2 * PAGE * 4 // dtype.itemsize
        self.tensor = torch.empty(state.heads, count, sum(self.sizes) + scales, dtype=dtype, device=CPU)

    @property
    def items(self) -> Tensor:
        return self.tensor.transpose(0, 1)

    def parts(self) -> list[tuple[Tensor, Tensor | None]]:
        keys, values, rest = self.items.tensor_split((self.sizes[0], sum(self.sizes)), 2)
        parts = keys.unflatten(2, (-1, PAGE)).permute(0, 3, 1, 2), values.unflatten(2, (PAGE, -1)).transpose(1, 2)
        scales = rest.view(torch.float32).mT.chunk(2, 1) if rest.numel() else (None, None)
        return [(part[..., :dim], scale) for part, dim, scale in zip(parts, self.dims, scales, strict=True)]

    def write(self, table: tuple[int, ...], start: int, keys: Tensor, values: Tensor) -> None:
        # The kernel multiplies a value's padding too, and subnormal garbage there would slow it.
        pages = self.items[..., self.sizes[0] : sum(self.sizes)].unflatten(2, (PAGE, -1)).transpose(1, 2)
        pages[..., self.dims[1] :][self.index(table, range(start, start + len(keys)))] = 0
        super().write(table, start, keys, values)


class BlockedSlots(Slots):
    """`[slots, heads, blocks, key_dim, 32]`, where a block is 32 of a head's value columns."""

    def __init__(self, state: MatrixState, count: int) -> None:
        self.state, (heads, key_dim, self.value_dim) = state, state.shape
        blocks = -(-self.value_dim // _STATE_COLUMNS)
        self.tensor = torch.empty(count, heads, blocks, key_dim, _STATE_COLUMNS, dtype=torch.float32, device=CPU)

    def read(self, slot: int) -> Tensor:
        return self.tensor[slot].transpose(1, 2).flatten(2)[..., : self.value_dim].clone()

    def write(self, slot: int, values: Tensor) -> None:
        padded = F.pad(values, (0, -self.value_dim % _STATE_COLUMNS))
        self.tensor[slot] = padded.unflatten(2, (-1, _STATE_COLUMNS)).transpose(1, 2)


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

    def why_not(self, program: Program) -> str | None:
        if any(isinstance(node.op, RouteOp) and node.op.logits.width > _MOST_EXPERTS for node in program.nodes):
            return f"it has more than {_MOST_EXPERTS} experts in a layer"
        return next(filter(None, (why_not_image_op(node.op) for node in program.nodes)), None)

    def bind(self, program: Program) -> RunProgram:
        program = fuse_images(_with_own_outputs(program), self.isa)
        kinds, fields = kinds_of_rows(program), PlanWriter(program, make_plan(program), self.isa).fields()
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

    def cache_dtype(self, model_dtype: torch.dtype) -> torch.dtype:
        """Each head of each position has a scale, so this has the range of fp32."""
        return torch.float16

    def allocate(self, state: State, count: int, dtype: torch.dtype, device: torch.device) -> StateMemory:
        if isinstance(state, KVCache):
            return TransposedPages(state, count, dtype)
        return (
            BlockedSlots(state, count)
            if isinstance(state, MatrixState)
            else super().allocate(state, count, dtype, device)
        )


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
