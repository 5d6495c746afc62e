"""The graph that a family's builder adds ops to. Its methods take the model's own layers."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from qruntime._lowering.adaptive_rope import adaptive_table
from qruntime._lowering.weights import Unsupported, Weights
from qruntime._model.added_bias import hooked_bias
from qruntime._ops.activations import activation_of
from qruntime._program import (
    TOKENS,
    ActivationOp,
    AddOp,
    AffineOp,
    ConvState,
    EmbeddingOp,
    LinearOp,
    MulOp,
    Node,
    NormOp,
    Program,
    ProgramError,
    ProgramOp,
    Projection,
    RopeOp,
    RopeTableOp,
    SliceOp,
    TakeOp,
    Value,
)

HostInput: TypeAlias = Callable[[Mapping[str, Tensor]], Tensor]
"""Computes an input of the program from a whole call's `input_ids` and `positions`, its optional inputs and other host
inputs. Each has a row for each token."""


@dataclass(frozen=True, eq=False)
class Expr:
    """A value of the graph, with the arithmetic that lets a builder read like the model's forward."""

    graph: "Graph"
    value: Value

    @property
    def width(self) -> int:
        return self.value.width

    def __add__(self, other: "Expr") -> "Expr":
        return self.add(other)

    def add(self, other: "Expr", scale: float = 1.0) -> "Expr":
        """`self + scale * other`"""
        return self.graph.op(AddOp, self, other, scale)

    def __mul__(self, other: "Expr | Tensor | float") -> "Expr":
        """Each value of a narrower factor multiplies a run of this, such as a head."""
        if isinstance(other, Expr):
            return self.graph.op(MulOp, self, other)
        if isinstance(other, Tensor):
            return self.graph.op(AffineOp, self, weight=self.graph.weights.floats(other))
        return self if other == 1 else self.graph.op(AffineOp, self, other)

    def plus(self, bias: Tensor) -> "Expr":
        return self.graph.op(AffineOp, self, bias=self.graph.weights.floats(bias))

    def copy(self) -> "Expr":
        """Linear layers with the same input run together. Those on a copy wait their turn, which saves memory."""
        return self.graph.op(AffineOp, self)

    def split(self, *widths: int) -> list["Expr"]:
        if sum(widths) != self.width:
            raise ProgramError(f"cannot split {self.width} values into {widths}")
        return [self.graph.op(SliceOp, self, sum(widths[:i]), width) for i, width in enumerate(widths)]

    def chunk(self, count: int) -> list["Expr"]:
        return self.split(*[self.width // count] * count)

    def split_heads(self, *widths: int) -> list["Expr"]:
        """Splits each head, of `sum(widths)` values."""
        if self.width % sum(widths):
            raise ProgramError(f"cannot split {self.width} values into heads of {widths}")
        parts = torch.arange(self.width, device="cpu").view(-1, sum(widths)).split(list(widths), 1)
        return [self.take(part.flatten().tolist()) for part in parts]

    def take(self, columns: Iterable[int], beside: "Expr | None" = None) -> "Expr":
        """Columns of this, or of this and another value side by side."""
        return self.graph.op(TakeOp, self, tuple(columns), beside)

    def repeat(self, count: int) -> "Expr":
        return self.take([*range(self.width)] * count)

    def concat(self, other: "Expr", heads: int = 1) -> "Expr":
        """Each head of this is followed by that of the other."""
        parts = torch.arange(self.width + other.width, device="cpu").split([self.width, other.width])
        return self.take(torch.cat([part.view(heads, -1) for part in parts], 1).flatten().tolist(), other)


class Graph:
    def __init__(self, weights: Weights, dtype: torch.dtype) -> None:
        self.weights, self.dtype = weights, dtype
        self.names = {module: name for name, module in weights.model.named_modules()}
        self.norm_offset = 0.0
        """What the family's RMS norms add to their weights."""
        self.layer = 0
        """The index of the layer that is being built."""
        self.inputs: dict[str, Value] = {}
        self.nodes: list[Node] = []
        self.host_inputs: dict[str, HostInput] = {}
        self.arguments: dict[str, Value] = {}
        """Values that an argument of the forward replaces, if the call has it."""
        self.optional: list[str] = []
        """Inputs that a call may lack."""
        self.id_histories: dict[str, tuple[ConvState, str]] = {}
        """What `recent_ids` was given, by the name that it returned."""
        self.padding_leaks = False
        """Whether padding changes what the model's own forward gives for other tokens."""
        self.layers: Sequence[nn.Module] = ()
        self.hidden_states: list[Value] = []
        """The input of each of those layers, and the output of the last."""
        self.stateful_modules: list[nn.Module] = []
        """Those that a host input calls, and that change their own attributes."""
        self._origin = ""

    def program(self, **outputs: Expr) -> Program:
        states = tuple(dict.fromkeys(node.op.state for node in self.nodes if node.op.state))
        states += tuple(state for state, _ in self.id_histories.values())
        values = {name: expr.value for name, expr in outputs.items()}
        return Program(self.inputs, tuple(self.nodes), values, states, self.dtype, self.weights.device)

    def ops(self, kind: type[ProgramOp], *arguments: Any, **options: Any) -> list[Expr]:
        def plain(argument: Any) -> Any:
            return argument.value if isinstance(argument, Expr) else argument

        op = kind(*map(plain, arguments), **{name: plain(option) for name, option in options.items()})
        self.nodes.append(Node.of(op, self._origin))
        return [Expr(self, value) for value in self.nodes[-1].outputs]

    def op(self, kind: type[ProgramOp], *arguments: Any, **options: Any) -> Expr:
        (result,) = self.ops(kind, *arguments, **options)
        return result

    def at(self, module: Any) -> Any:
        """Makes the module the origin of the next nodes, and returns it."""
        self._origin = self.names.get(module, self._origin)
        return module

    def input(self, name: str, width: int = 1, dtype: torch.dtype = torch.float32, rows: str = TOKENS) -> Expr:
        return Expr(self, self.inputs.setdefault(name, Value(width, rows, dtype)))

    def host_input(self, compute: HostInput, width: int, dtype: torch.dtype = torch.float32) -> Expr:
        name = f"host_{len(self.host_inputs)}"
        self.host_inputs[name] = compute
        return self.input(name, width, dtype)

    def argument(self, name: str, otherwise: Expr) -> Expr:
        self.arguments[name] = otherwise.value
        return otherwise

    def add_if_given(self, x: Expr, name: str) -> Expr:
        self.optional.append(name)
        return x + self.input(name, x.width)

    def recent_ids(self, state: ConvState, argument: str) -> str:
        """The name under which a host input finds the ids before each token, and then its own.

        They are those of `input_ids`, unless the call has this argument.
        """
        self.optional.append(argument)
        self.input(argument, dtype=torch.int64)
        self.id_histories[name := f"recent_ids.{state.layer}"] = state, argument
        return name

    def ids(self) -> Expr:
        return self.input("input_ids", dtype=torch.int64)

    def positions(self, axes: int = 1) -> Expr:
        return self.input("positions", axes, torch.int64)

    def stack(self, layers: Sequence[Any], x: Expr, build: Callable[[Any, Expr], Expr]) -> Expr:
        """Takes x through `build(layer, x)` for each of the model's layers."""
        self.layers = layers
        for self.layer, layer in enumerate(layers):
            self.hidden_states.append(x.value)
            x = build(self.at(layer), x)
        self.hidden_states.append(x.value)
        return x

    def embedding(self, layer: Any, ids: Expr) -> Expr:
        table, scale = self.weights.table(self.at(layer)), getattr(layer, "embed_scale", 1.0)
        scale = scale.to(layer.weight.dtype).item() if isinstance(scale, Tensor) else scale
        if table:
            return self.op(EmbeddingOp, ids, table, scale)
        name = next((name for name, value in self.inputs.items() if value is ids.value), None)
        if name is None:
            raise self.weights.refuse(
                layer, "has a transform or gaps between its rows, and ids that the model computes"
            )

        def look_up(inputs: Mapping[str, Tensor]) -> Tensor:
            return F.embedding(inputs[name].to(layer.weight.device), layer.weight).flatten(1).to(inputs[name].device)

        return self.host_input(look_up, ids.width * layer.embedding_dim) * scale

    def embed_tokens(self, layer: Any) -> Expr:
        return self.argument("inputs_embeds", self.embedding(layer, self.ids()))

    def linear(self, layer: Any, x: Expr) -> Expr:
        base, adapters = self.weights.lora(self.at(layer))
        p = self.weights.linear(base)
        if p.down is not None and p.up is not None and not p.output_format:  # They run best as an adapter does.
            adapters.append((Projection(p.down), Projection(p.up), 1.0))
            p = dataclasses.replace(p, down=None, up=None)
        y = self.op(LinearOp, x, p)
        for down, up, scale in adapters:
            y = y.add(self.op(LinearOp, self.op(LinearOp, x, down), up), scale)
        return y

    def norm(self, layer: Any, x: Expr, size: int | None = None, offset: float | None = None) -> Expr:
        """A layer norm or an RMS norm, over each run of `size` values: by default as many as its weight has."""
        if isinstance(self.at(layer), nn.Identity):
            return x
        if "Norm" not in type(layer).__name__:
            raise self.weights.refuse(layer, f"is a {type(layer).__name__}, and not a norm")
        weight, is_centered = self.weights.floats(getattr(layer, "weight", None)), isinstance(layer, nn.LayerNorm)
        size = size or getattr(layer, "group_size", None) or (x.width if weight is None else len(weight))
        epsilon = layer.variance_epsilon if hasattr(layer, "variance_epsilon") else layer.eps
        bias = self.weights.floats(layer.bias if is_centered else hooked_bias(layer))
        offset = 0.0 if is_centered else self.norm_offset if offset is None else offset
        return self.op(NormOp, x, size, epsilon, weight, bias, is_centered, offset)

    def function(self, activation: Any) -> str:
        """The name of an activation, which may be one already."""
        if isinstance(activation, str):
            return activation
        if name := activation_of(activation):
            return name
        raise Unsupported(f"{self._origin} has the activation {type(activation).__name__}, which is not supported")

    def activation(self, activation: Any, x: Expr, up: Expr | None = None) -> Expr:
        """With `up` it is a GLU: `activation(x) * up`."""
        return self.op(ActivationOp, x, self.function(activation), up)

    def soft_cap(self, x: Expr, cap: float | None) -> Expr:
        return x if cap is None else self.activation("tanh", x * (1 / cap)) * cap

    def rope_table(self, rotary: Any, layer_type: str | None = None) -> Expr:
        """From one of transformers' rotary embeddings. With a `layer_type`, that has a table for each."""
        prefix, kind = (f"{layer_type}_", (layer_type,)) if layer_type else ("", ())
        frequencies = self.weights.floats(getattr(self.at(rotary), f"{prefix}inv_freq"))
        pairs, axes = len(frequencies), [0] * len(frequencies)
        has_axes = hasattr(rotary, "mrope_section")
        if has_axes:  # Time, height and width. The layer says which pair takes which.
            labels = torch.arange(3, device="cpu").view(3, 1, 1, 1).repeat(1, 1, 1, pairs)
            axes = rotary.recomposition_frequencies(labels).flatten()[:pairs].tolist()
        positions, rope_type = (
            self.positions(3 if has_axes else 1),
            rotary.rope_type[layer_type] if kind else rotary.rope_type,
        )
        if "dynamic" not in rope_type and rope_type != "longrope":
            scale = getattr(rotary, f"{prefix}attention_scaling")
            return self.op(RopeTableOp, positions, frequencies, tuple(axes), scale)

        def own_table(positions: Tensor) -> Tensor:
            by_axis = positions.T
            cos, sin = rotary(by_axis.float(), by_axis.unsqueeze(1) if has_axes else by_axis, *kind)
            return torch.cat([cos[0, :, :pairs], sin[0, :, :pairs]], 1)

        self.stateful_modules.append(rotary)
        return self.host_input(lambda inputs: adaptive_table(own_table, inputs), 2 * pairs)

    def rope(self, x: Expr, table: Expr | None, head_dim: int) -> Expr:
        return x if table is None else self.op(RopeOp, x, table, head_dim)
