"""From a program to a plan: its stages, and where each value lies. csrc/executor/ runs the plan.

A stage is some parallel work, with a prologue of row ops. A thread takes each row through the whole prologue and into
the stage's own preparation, so a norm or a GLU costs no pass over memory and no wait for the other threads.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field

from qruntime._program import (
    CONTEXT,
    TOKENS,
    AttentionOp,
    CausalConvOp,
    GroupNormOp,
    LinearOp,
    MeanOp,
    MoeOp,
    Node,
    Program,
    RecurrenceOp,
    SelectBlocksOp,
    SliceOp,
    Value,
    fixed_count,
)
from qruntime_cpu.fusion import FusedOp

SCRATCH = -1
"""In place of a buffer, for a value that only one prologue needs: one row, in the thread's own memory."""
_LINE = 64
_STAGE_OPS = (LinearOp, MoeOp, AttentionOp, SelectBlocksOp, CausalConvOp, RecurrenceOp, FusedOp, GroupNormOp, MeanOp)


@dataclass
class Stage:
    rows: str
    """Of its prologue."""
    prologue: list[Node]
    work: list[Node]
    """None, one node, or several linear layers."""
    scratch_bytes: int = 0

    def reads(self) -> Iterator[tuple[Value, bool]]:
        """Each input, and whether it is read row by row, in the pass that the prologue makes."""
        for node in self.prologue:
            yield from ((value, True) for value in node.op.inputs.values())
        for node in self.work:
            in_pass = {LinearOp: ("x",), AttentionOp: ("k", "v")}.get(type(node.op), ())
            yield from ((value, name in in_pass) for name, value in node.op.inputs.items())


@dataclass
class Plan:
    stages: list[Stage]
    places: dict[Value, tuple[int, int, int]] = field(default_factory=dict)
    """A buffer, and the offset and stride in bytes. The program's inputs and then its outputs are the first buffers."""
    buffers: list[tuple[str, int]] = field(default_factory=list)
    """The others, each with its kind of rows and the bytes of one."""


def row_bytes(value: Value) -> int:
    return value.width * value.dtype.itemsize


def make_plan(program: Program) -> Plan:
    """Its outputs must be distinct, and neither inputs nor slices."""
    slices: dict[Value, tuple[Value, int]] = {}
    for node in program.nodes:
        if isinstance(node.op, SliceOp):
            whole, start = slices.get(node.op.x, (node.op.x, 0))
            slices[node.outputs[0]] = whole, start + node.op.start
    wholes = {part: whole for part, (whole, _) in slices.items()}
    plan = Plan(_schedule(program, wholes))
    _place(program, plan, wholes)
    for part, (whole, start) in slices.items():
        buffer, offset, stride = plan.places[whole]
        plan.places[part] = buffer, offset + start * part.dtype.itemsize, stride
    return plan


def _schedule(program: Program, wholes: dict[Value, Value]) -> list[Stage]:
    nodes = [node for node in program.nodes if not isinstance(node.op, SliceOp)]
    linears: dict[Value, list[Node]] = {}
    for node in nodes:
        if isinstance(node.op, LinearOp):
            linears.setdefault(wholes.get(node.op.x, node.op.x), []).append(node)
    # The linear layers whose input exists. They all go in the next stage of matmuls on their rows.
    ready = [node for value in program.inputs.values() for node in linears.get(value, ())]
    stages: list[Stage] = []
    for node in nodes:
        op, work = node.op, [node]
        rows = op.k.rows if isinstance(op, AttentionOp) and op.k else node.outputs[0].rows
        if isinstance(op, LinearOp):
            if node not in ready:
                continue
            work = [other for other in ready if other.outputs[0].rows == rows]
            ready = [other for other in ready if other not in work]
        if not stages or stages[-1].work or stages[-1].rows != rows:
            stages.append(Stage(rows, [], []))
        (stages[-1].work if isinstance(op, _STAGE_OPS) else stages[-1].prologue).extend(work)
        ready += [linear for done in work for value in done.outputs for linear in linears.get(value, ())]
    return stages


def _place(program: Program, plan: Plan, wholes: dict[Value, Value]) -> None:
    given = [*program.inputs.values(), *program.outputs.values()]
    plan.places.update({value: (index, 0, row_bytes(value)) for index, value in enumerate(given)})
    last_stage: dict[Value, int] = {}
    read_whole: set[Value] = set()
    for index, stage in enumerate(plan.stages):
        for value, in_pass in stage.reads():
            last_stage[whole := wholes.get(value, value)] = index
            read_whole.update(() if in_pass else (whole,))

    # A buffer is free only from the next stage on, since within one the threads are at different rows and ops.
    free: list[int] = []
    freed_after: dict[int, list[int]] = {}
    for index, stage in enumerate(plan.stages):
        for node in (*stage.prologue, *stage.work):
            for value in (value for value in node.outputs if value not in plan.places):
                last = last_stage.get(value, index)
                if last == index and value not in read_whole and node not in stage.work:
                    plan.places[value] = SCRATCH, stage.scratch_bytes, 0
                    stage.scratch_bytes += row_bytes(value) + -row_bytes(value) % _LINE
                else:
                    buffer = plan.places[spent][0] - len(given) if (spent := _overwritable(node, value)) else -1
                    if buffer in freed_after.get(index, ()) and spent not in wholes and spent not in wholes.values():
                        freed_after[index].remove(buffer)
                    else:
                        buffer = _take_buffer(plan.buffers, free, value)
                    plan.places[value] = len(given) + buffer, 0, row_bytes(value)
                    freed_after.setdefault(last, []).append(buffer)
        free += freed_after.pop(index, ())


def _overwritable(node: Node, value: Value) -> Value | None:
    """An epilogue's floats may take the place of its residual, whose cache lines it has just read."""
    op = node.op
    if isinstance(op, FusedOp) and value is op.y and op.residual not in (op.x, op.factor, op.shift):
        return op.residual
    return None


def _take_buffer(buffers: list[tuple[str, int]], free: list[int], value: Value) -> int:
    """The smallest free one that is large enough; or the largest, made larger; or a new one."""
    size, count = row_bytes(value), fixed_count(value.rows)
    # Where the number of rows is fixed, as that of pixels is, sizes compare across kinds of rows.
    fitting = (index for index in free if buffers[index][0] == value.rows or (count and fixed_count(buffers[index][0])))
    candidates = sorted((buffers[index][1] * (fixed_count(buffers[index][0]) or 1), index) for index in fitting)
    if not candidates:
        buffers.append((value.rows, size))
        return len(buffers) - 1
    index = next((index for own_size, index in candidates if own_size >= size * (count or 1)), None)
    if index is None:
        buffers[index := candidates[-1][1]] = value.rows, size
    free.remove(index)
    return index


def kinds_of_rows(program: Program) -> tuple[str, ...]:
    """The tokens come first."""
    values = (*program.inputs.values(), *(value for node in program.nodes for value in node.outputs))
    contexts = [CONTEXT] if program.context_states else []
    return tuple(dict.fromkeys([TOKENS, *(value.rows for value in values), *contexts]))
