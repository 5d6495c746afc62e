"""Join each op on images with those that follow it, into one stage whose epilogue applies them."""

from collections import defaultdict
from dataclasses import dataclass, replace
from typing import Any

from qruntime._program import (
    ActivationOp,
    AddOp,
    BatchNormOp,
    ConvOp,
    Node,
    PoolOp,
    Program,
    ProgramOp,
    QuantizeOp,
    ScaleOp,
    UpsampleOp,
    Value,
)
from qruntime_cpu.image_fields import takes_strips

_MOST_CODE_OUTPUTS = 2  # As in csrc/image_kernels.h.


@dataclass(frozen=True, eq=False)
class FusedOp(ProgramOp):
    """`y = function(work(x) * factor + shift + residual)`. It gives each quantizer's codes of y, and then y itself."""

    name = "image"
    x: Value
    work: ConvOp | PoolOp | UpsampleOp | None
    y: Value
    factor: Value | None = None
    shift: Value | None = None
    residual: Value | None = None
    function: str | None = None
    quantizers: tuple[QuantizeOp, ...] = ()
    keeps_floats: bool = True

    @property
    def inputs(self) -> dict[str, Value]:
        return {name: value for name in ("x", "factor", "shift", "residual") if (value := getattr(self, name))}

    def results(self) -> tuple[Value, ...]:
        return *(op.results()[0] for op in self.quantizers), *[replace(self.y)] * self.keeps_floats

    def followed_by(self, node: Node) -> "FusedOp | None":
        """None if the epilogue has no place left for that node, which reads y."""
        op = node.op
        changes: dict[str, Any] = {}
        if self.function:
            return None
        if isinstance(op, ActivationOp) and not op.up:
            changes = {"function": op.function}
        elif self.residual:
            return None
        elif isinstance(op, AddOp) and op.scale == 1 and op.x is not op.y:
            changes = {"residual": op.y if op.x is self.y else op.x}
        elif isinstance(op, ScaleOp) and list(op.inputs.values()).count(self.y) == 1 and op.x is self.y:
            if self.factor:
                fits = not (op.factor or self.shift) and op.shift and op.shift.rows == self.factor.rows
            else:
                fits = not self.shift and (self.work is None or op.images == 1)
            changes = {"factor": self.factor or op.factor, "shift": op.shift} if fits else {}
        return replace(self, y=node.outputs[0], **changes) if changes else None


def fuse_images(program: Program, isa: str) -> Program:
    if not any(isinstance(node.op, ConvOp | PoolOp | UpsampleOp | ScaleOp | QuantizeOp) for node in program.nodes):
        return program
    readers: dict[Value, list[Node]] = defaultdict(list)
    for node in program.nodes:
        for value in dict.fromkeys(node.op.inputs.values()):
            readers[value].append(node)
    outputs = set(program.outputs.values())
    # A stage takes the place of the last node of its chain, by when all of its operands exist.
    replaced: dict[Node, Node | None] = {}

    def fuse(last: Node, fused: FusedOp, origin: str) -> None:
        while fused.y not in outputs and len(readers[fused.y]) == 1 and readers[fused.y][0] not in replaced:
            if not (longer := fused.followed_by(readers[fused.y][0])):
                break
            replaced[last], last, fused = None, readers[fused.y][0], longer
        quantizers = {node: node.op for node in readers[fused.y] if isinstance(node.op, QuantizeOp)}
        writes_codes = not isinstance(fused.work, ConvOp) or not takes_strips(fused.work, isa)
        taken = list(quantizers)[: _MOST_CODE_OUTPUTS * writes_codes]
        keeps_floats = fused.y in outputs or not taken or len(readers[fused.y]) > len(taken)
        fused = replace(fused, quantizers=tuple(quantizers[node] for node in taken), keeps_floats=keeps_floats)
        replaced.update(dict.fromkeys(taken))
        replaced[last] = Node(fused, (*(node.outputs[0] for node in taken), *[fused.y] * keeps_floats), origin)

    for node in (node for node in program.nodes if node not in replaced):
        op, y = node.op, node.outputs[0]
        if isinstance(op, ConvOp | PoolOp | UpsampleOp):
            fuse(node, FusedOp(op.x, op, y), node.origin)
        elif isinstance(op, ScaleOp):
            fuse(node, FusedOp(op.x, None, y, op.factor, op.shift), node.origin)
        elif isinstance(op, QuantizeOp):
            replaced[node] = replace(node, op=FusedOp(op.x, None, op.x, quantizers=(op,), keeps_floats=False))
    nodes = filter(None, (replaced.get(node, node) for node in program.nodes))
    # The batch norms need no input, and so can all share the first stage.
    return replace(program, nodes=tuple(sorted(nodes, key=lambda node: not isinstance(node.op, BatchNormOp))))
