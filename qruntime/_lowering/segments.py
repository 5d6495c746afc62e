"""Turn a graph of ATen operators into programs, with torch running whatever no op of theirs covers in between."""

import functools
import math
import operator
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from qruntime._program import Batch, Node, Program, ProgramError, ProgramOp, TakeOp, TorchExecutor, Value
from qruntime._program.batch import fixed_count, fixed_rows
from qruntime._program.passes import extract
from qruntime._quant.values import FLOAT_DTYPES

aten = torch.ops.aten

# The views that mean the same whatever the strides.
_PLAIN_VIEWS = {
    *(aten.alias.default, aten.detach.default, aten.permute.default, aten.t.default, aten.transpose.int),
    *(aten.view.default, aten._unsafe_view.default, aten.expand.default, aten.unsqueeze.default),
    *(aten.squeeze.default, aten.squeeze.dim, aten.squeeze.dims),
    *(aten.select.int, aten.slice.Tensor, aten.split.Tensor, aten.split_with_sizes.default),
}


class Declined(Exception):
    """A rule leaves its node to torch."""


@dataclass(eq=False)
class _Segment:
    """The nodes of one program."""

    nodes: list[Node] = field(default_factory=list)
    inputs: dict[Value, fx.Node] = field(default_factory=dict)
    outputs: dict[str, Value] = field(default_factory=dict)
    call: fx.Node | None = None
    """Where it runs, once no more nodes can join it."""


class Placed(NamedTuple):
    """A tensor of the graph, as a view of a value's `[rows, width]`."""

    value: Value
    view: Tensor
    """On the meta device."""

    def has_channels_at(self, axis: int) -> bool:
        """Whether the other axes run over all the rows in order."""
        moved, width = self.view.movedim(axis, -1), self.value.width
        whole = torch.empty(*moved.shape[:-1], width, device="meta")
        is_alike = all(a == b or n == 1 for a, b, n in zip(moved.stride(), whole.stride(), moved.shape, strict=True))
        is_inside = moved.storage_offset() + moved.shape[-1] <= width
        return is_alike and is_inside and math.prod(moved.shape[:-1]) == fixed_count(self.value.rows)


def like(node: Any) -> Tensor:
    """A node's shape, strides and dtype."""
    if not isinstance(node, fx.Node) or "like" not in node.meta:
        raise Declined
    tensor: Tensor = node.meta["like"]
    return tensor


def _to_rows(x: Tensor, shape: torch.Size, axis: int) -> Tensor:
    moved = x.detach().view(shape).movedim(axis, -1)
    return moved.to(torch.float32, memory_format=torch.contiguous_format).contiguous().view(-1, shape[axis])


def _from_rows(rows: Tensor, view: Tensor, like: Tensor) -> Tensor:
    """With the strides and the dtype that torch would have given it."""
    shown = rows.as_strided(view.shape, view.stride())
    if (shown.stride(), shown.dtype) == (like.stride(), like.dtype):
        return shown
    return torch.empty_like(like, device=rows.device).as_strided(like.shape, like.stride()).copy_(shown)


class Partition:
    """Takes the nodes in order. Each joins the open segment if it has a rule, and otherwise goes to the new graph.

    There it comes before that segment, unless it needs one of the segment's values and so closes it. A node that the
    new graph may never need, such as a view of a value, is put off until it does.
    """

    def __init__(self, executor: TorchExecutor, codes: Collection[int]) -> None:
        self.executor, self.codes = executor, codes
        """The ids of the tensors that may be copied, since a write to them is noticed."""
        self.graph, self.segments, self.constants = fx.Graph(), [_Segment()], list[Any]()
        self.table = self.graph.placeholder("constants")
        self.emitted: dict[fx.Node, fx.Node] = {}
        self.placed: dict[fx.Node, Placed] = {}
        self.computed: set[fx.Node] = set()
        self.homes: dict[Value, _Segment] = {}
        self.imports: dict[object, Value] = {}

    def op(self, op: ProgramOp) -> tuple[Value, ...]:
        node = Node.of(op.with_inputs({name: self._in_open_segment(value) for name, value in op.inputs.items()}))
        alone = Program({str(i): value for i, value in enumerate(node.op.inputs.values())}, (node,), {})
        if self.executor.why_not(alone):
            raise Declined
        self.segments[-1].nodes.append(node)
        self.homes |= dict.fromkeys(node.outputs, self.segments[-1])
        return node.outputs

    def place(self, node: fx.Node, op: ProgramOp, axis: int = 1) -> None:
        """The op computes the node, or the first of its tensors, and has the channels of that axis."""
        if "like" not in node.meta:
            if [user.args[1] for user in node.users] != [0]:
                raise Declined
            (node,) = node.users
        if like(node).dtype not in FLOAT_DTYPES:
            raise Declined
        (value,) = self.op(op)
        view = torch.empty(like(node).movedim(axis, -1).shape, device="meta").movedim(-1, axis)
        assert view.shape[axis] == value.width and view.numel() == value.width * fixed_count(value.rows)
        self.placed[node] = Placed(value, view)
        self.computed.add(node)

    def rows(self, node: Any, axis: int = 1, rank: int = 0) -> Value:
        """The node's tensor with the channels of that axis, after axes of 1 have been put before it up to the rank."""
        added = (None,) * (rank - like(node).dim())
        shape = like(node)[added].shape
        if like(node).dtype not in FLOAT_DTYPES or not 0 < shape.numel() < 1 << 31:
            raise Declined
        if (found := self.placed.get(node)) and Placed(found.value, found.view[added]).has_channels_at(axis):
            start = int(found.view.storage_offset())
            columns = tuple(range(start, start + shape[axis]))
            return found.value if len(columns) == found.value.width else self.op(TakeOp(found.value, columns))[0]
        source = self.tensor(node)
        if (key := (self.segments[-1], node, shape, axis)) not in self.imports:
            rows = self._call(functools.partial(_to_rows, shape=shape, axis=axis), source)
            self._import(key, Value(shape[axis], fixed_rows(shape.numel() // shape[axis])), rows)
        return self.imports[key]

    def channel_axis(self, node: Any) -> int | None:
        """None unless the open segment has the node."""
        found = self.placed.get(node) if isinstance(node, fx.Node) else None
        if found is None or self.homes[found.value] is not self.segments[-1]:
            return None
        axes = sorted(range(found.view.dim()), key=lambda axis: found.view.shape[axis] == 1)
        return next(filter(found.has_channels_at, axes), None)

    def constant(self, node: Any, may_copy: bool = False) -> Any:
        """One of the model's tensors, or a view of one. A copy must follow from quantized weights alone."""
        if node is None:
            return None
        if "tensor" in node.meta and (not may_copy or id(node.meta["tensor"]) in self.codes):
            return node.meta["tensor"].detach()
        is_repeatable = node.op == "call_function" and torch.Tag.nondeterministic_seeded not in getattr(
            node.target, "tags", ()
        )
        if not (is_repeatable and (may_copy or _is_view(node))):
            raise Declined
        arguments, options = fx.map_arg((node.args, node.kwargs), lambda each: self.constant(each, may_copy))
        return node.target(*arguments, **options)

    def tensor(self, node: fx.Node) -> fx.Node:
        """The node's result in the new graph."""
        if node in self.emitted:
            return self.emitted[node]
        if node in self.computed:
            value, view = self.placed[node]
            new = self._call(functools.partial(_from_rows, view=view, like=like(node)), self._output(value))
        elif "tensor" in node.meta:
            new = self._constant(node.meta["tensor"])
        else:
            arguments, options = fx.map_arg((node.args, node.kwargs), self.tensor)
            new = self.graph.create_node(node.op, node.target, arguments, options)
        self.emitted[node] = new
        return new

    def _constant(self, item: Any) -> fx.Node:
        """These stay outside the new graph, whose reference cycles would keep a deleted model's weights for a while."""
        self.constants.append(item)
        return self.graph.call_function(operator.getitem, (self.table, len(self.constants) - 1))

    def _call(self, function: Any, *arguments: fx.Node) -> fx.Node:
        return self.graph.call_function(operator.call, (self._constant(function), *arguments))

    def _import(self, key: object, value: Value, rows: fx.Node) -> None:
        self.imports[key], self.homes[value], self.segments[-1].inputs[value] = value, self.segments[-1], rows

    def _in_open_segment(self, value: Value) -> Value:
        home, key = self.homes[value], (self.segments[-1], value)
        if home is not self.segments[-1] and key not in self.imports:
            self._import(
                key, Value(value.width, value.rows, value.dtype), home.inputs.get(value) or self._output(value)
            )
        return self.imports.get(key, value)

    def _output(self, value: Value) -> fx.Node:
        segment = self.homes[value]
        if segment.call is None:
            self._close()
        name = next((name for name, own in segment.outputs.items() if own is value), str(len(segment.outputs)))
        segment.outputs[name] = value
        return self.graph.call_function(operator.getitem, (segment.call, name))

    def _close(self) -> None:
        self.segments[-1].call = self._call(None, *self.segments[-1].inputs.values())
        self.segments.append(_Segment())

    def add(self, node: fx.Node, rules: Mapping[Any, Callable[..., None]]) -> None:
        if node.op == "placeholder" and "tensor" not in node.meta:
            self.emitted[node] = self.graph.placeholder(node.name)
        elif node.target is aten.copy_.default:
            self._close()  # Or it would read the input after this write.
            self.tensor(node)
        elif node.op != "placeholder" and node not in self.placed:
            try:
                if node.target not in rules:
                    raise Declined
                rules[node.target](self, node, *node.args, **node.kwargs)
            except (Declined, ProgramError):
                if not self._place_view(node):
                    self._leave_to_torch(node)

    def _leave_to_torch(self, node: fx.Node) -> None:
        # Emitting it now keeps `tensor` from recursing deeply. One that only a rule may read must close no segment.
        is_padding = node.target is aten.constant_pad_nd.default and node.args[0] in self.placed
        if not (_is_view(node) or is_padding or node.target is operator.getitem):
            self.tensor(node)

    def _place_view(self, node: fx.Node) -> bool:
        view, index = (node.args[0], node.args[1]) if node.target is operator.getitem else (node, None)
        assert isinstance(view, fx.Node)
        source = self.placed.get(view.all_input_nodes[0]) if _is_view(view) and len(view.all_input_nodes) == 1 else None
        if source is None or "like" not in node.meta or view.target not in _PLAIN_VIEWS:
            return False
        try:
            shown = view.target(source.view, *view.args[1:], **view.kwargs)
        except RuntimeError:  # It would be no view with the channels last.
            return False
        self.placed[node] = Placed(source.value, shown if index is None else shown[index])
        return True

    def finish(self) -> tuple[Callable[..., Any], list[Program]]:
        """A function of the graph's inputs, and the programs that it runs."""
        programs = []
        for segment in (segment for segment in self.segments if segment.call and segment.outputs):
            inputs = {str(index): value for index, value in enumerate(segment.inputs)}
            programs.append(extract(Program(inputs, tuple(segment.nodes), segment.outputs), segment.outputs, {}))
            self.constants[segment.call.args[0].args[1]] = _runner(self.executor, programs[-1], tuple(inputs))  # type: ignore[union-attr,index]
        self.graph.eliminate_dead_code()
        return functools.partial(fx.GraphModule({}, self.graph).forward, self.constants), programs


def _is_view(node: fx.Node) -> bool:
    return bool(getattr(node.target, "is_view", False)) or node.target is aten._unsafe_view.default


def _runner(executor: TorchExecutor, program: Program, names: tuple[str, ...]) -> Callable[..., dict[str, Tensor]]:
    run, batch = executor.bind(program), Batch({rows: (count,) for rows, count in program.fixed_counts.items()})
    return lambda *inputs: run(dict(zip(names, inputs, strict=True)), batch)
