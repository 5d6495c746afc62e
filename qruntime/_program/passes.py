"""Derive the program for one kind of call from a model's whole program."""

from collections.abc import Mapping
from dataclasses import replace

from qruntime._program.batch import KEPT, TOKENS
from qruntime._program.program import Node, Program, Value
from qruntime._program.row_ops import AddOp, KeepRowsOp
from qruntime._program.weight_ops import LinearOp


def extract(
    program: Program,
    outputs: Mapping[str, Value],
    fed: Mapping[str, Value],
    omitted: tuple[str, ...] = (),
    shows_originals: bool = False,
) -> Program:
    """Only what these outputs and the states need.

    Whatever read a value in `fed` reads an input of that name in its place, and so does an output unless it
    `shows_originals`. The `omitted` inputs must be optional, or what an `add` adds.
    """
    inputs = dict(program.inputs) | {name: replace(value) for name, value in fed.items()}
    new: dict[Value, Value | None] = {value: inputs[name] for name, value in fed.items()}
    new |= {program.inputs[name]: None for name in omitted}
    for node in program.nodes:
        if isinstance(node.op, AddOp) and new.get(node.op.y, node.op.y) is None:
            new.setdefault(node.outputs[0], new.get(node.op.x, node.op.x))
    outputs = outputs if shows_originals else {name: new.get(value) or value for name, value in outputs.items()}
    nodes, needed = [], set(outputs.values())
    for node in reversed(program.nodes):
        if node.op.writes_state or not needed.isdisjoint(node.outputs):
            op = node.op.with_inputs({name: new.get(x, x) for name, x in node.op.inputs.items()})
            nodes.append(node if op is node.op else replace(node, op=op))
            needed.update(op.inputs.values())
    inputs = {name: value for name, value in inputs.items() if value in needed}
    return replace(program, inputs=inputs, nodes=tuple(reversed(nodes)), outputs=outputs)


def keeping_rows(program: Program, names: tuple[str, ...]) -> Program:
    """The named outputs get only the kept rows, and the other rows are dropped as early as can be.

    In a prefill that spares the head, most of the last layer, and every later layer that writes no cache.
    """
    late = _nodes_for_kept_rows(program, names)
    nodes: list[Node] = []
    kept: dict[Value, Value] = {}

    def kept_rows(value: Value) -> Value:
        if value not in kept:
            nodes.append(Node.of(KeepRowsOp(value)))
            kept[value] = nodes[-1].outputs[0]
        return kept[value]

    for node in program.nodes:
        if node in late:
            op = node.op.with_inputs({name: kept_rows(node.op.inputs[name]) for name in node.op.rowwise_inputs or ()})
            kept |= {value: replace(value, rows=KEPT) for value in node.outputs}
            node = Node(op, tuple(kept[value] for value in node.outputs), node.origin)
        nodes.append(node)
    outputs = {name: kept_rows(value) if name in names else value for name, value in program.outputs.items()}
    return replace(program, nodes=tuple(nodes), outputs=outputs)


def on_all_rows(program: Program) -> Program:
    """Undoes `keeping_rows`. With few tokens, dropping some saves nothing, and would cut fused kernels in two."""
    nodes: list[Node] = []
    new: dict[Value, Value] = {}
    for node in program.nodes:
        op = node.op.with_inputs({name: new.get(x, x) for name, x in node.op.inputs.items()})
        if isinstance(op, KeepRowsOp):
            new[node.outputs[0]] = op.x
        else:
            nodes.append(node if op is node.op else Node.of(op, node.origin))
            new.update(zip(node.outputs, nodes[-1].outputs, strict=True))
    return replace(program, nodes=tuple(nodes), outputs={name: new.get(x, x) for name, x in program.outputs.items()})


def _nodes_for_kept_rows(program: Program, names: tuple[str, ...]) -> set[Node]:
    late = set()
    whole = {value for name, value in program.outputs.items() if name not in names}
    shared: set[Value] = set()  # Inputs of matmuls on all rows. Others on the same input go along in their stage.
    for node in reversed(program.nodes):
        op, rowwise = node.op, node.op.rowwise_inputs
        is_needed = not whole.isdisjoint(node.outputs) or (isinstance(op, LinearOp) and op.x in shared)
        if rowwise is None or is_needed or node.outputs[0].rows != TOKENS:
            whole.update(op.inputs.values())
            shared.update([op.x] if isinstance(op, LinearOp) else ())
        else:
            late.add(node)
            whole.update(value for name, value in op.inputs.items() if name not in rowwise)
    return late
