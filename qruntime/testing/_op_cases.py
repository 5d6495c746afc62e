"""Random nodes of each op of a program. A new op adds a method here, and its name to `PROGRAM_OPS`."""

import random
import zlib
from typing import Any

import torch
from torch import Tensor

from qruntime import _program as p
from qruntime._dispatch.interface import Backend
from qruntime._dispatch.layouts import relayout
from qruntime._program import Value
from qruntime._quant.format import Format
from qruntime._quant.packed import Packed
from qruntime.testing._cases import PROGRAM_OPS, Case
from qruntime.testing._data import Operands

VOCABULARY, _RANK = 50, 3


class ProgramMaker(Operands):
    """Two makers of one case make the same program, each in its own backend's layouts.

    The method for an op adds a node of it, and whatever that needs, to a value. The result has values of about 1.
    """

    def __init__(self, case: Case, backend: Backend, device: torch.device) -> None:
        super().__init__(case)
        self.backend, self.device, self.draw = backend, device, random.Random(zlib.crc32(str(case).encode()))
        self.kind, *self.features = (case.program or "").split("+")
        self.given: dict[str, Value] = {}
        self.nodes: list[p.Node] = []
        self.values: list[Value] = []

    def make(self) -> p.Program:
        x = self.fresh(self.case.k)
        self.values.append(x)
        for name in self.draw.choices(PROGRAM_OPS, k=12) if self.kind == "random" else [self.kind]:
            self.values.append(
                x := getattr(self, name)(x if self.draw.random() < 0.7 else self.draw.choice(self.values))
            )
        outputs = {"last": x, "other": self.draw.choice(self.values)}
        states = tuple(dict.fromkeys(node.op.state for node in self.nodes if node.op.state))
        return p.Program(self.given, tuple(self.nodes), outputs, states, device=self.device)

    def node(self, op: p.ProgramOp) -> Value:
        self.nodes.append(p.Node.of(op))
        return self.nodes[-1].outputs[0]

    def named(self, name: str, width: int = 1, dtype: torch.dtype = torch.int64, rows: str = p.TOKENS) -> Value:
        return self.given.setdefault(f"{name} {width}", Value(width, rows, dtype))

    def fresh(self, width: int) -> Value:
        return self.named(f"x{len(self.given)}", width, torch.float32)

    def sized(self, x: Value, width: int) -> Value:
        """In a random program it comes from x, as part of a wider value. A lone op gets an input."""
        if self.kind != "random":
            return self.fresh(width)
        wide = self.node(p.LinearOp(self.norm(x), self.projection(width + 5, x.width)))
        return self.node(p.SliceOp(wide, self.draw.randint(0, 5), width))

    def maybe(self, value: Any) -> Any:
        return value if self.draw.random() < 0.5 else None

    def vector(self, *shape: int, around: float = 0.0) -> Tensor:
        return (around + self.normal(*shape) / 4).to(self.device, self.case.dtype)

    def divisor(self, width: int, least: int = 1) -> int:
        return self.draw.choice([size for size in range(min(least, width), width + 1) if width % size == 0])

    def matrix(self, *shape: int, may_transpose: bool = True) -> Packed | Tensor:
        values = self.weight(*shape)
        if "float" in self.features:
            floats = values.values().to(self.device, self.case.dtype)
            return floats.mT.contiguous().mT if may_transpose and self.draw.random() < 0.3 else floats
        packed = Packed.from_quantized(values)
        packed = Packed(packed.encoding, packed.shape, tuple(part.to(self.device) for part in packed.parts))
        return relayout(packed, self.backend.layout_for(packed.encoding, packed.shape, self.device))

    def projection(self, *shape: int) -> p.Projection:
        case, (*stack, outputs, inputs) = self.case, shape
        options: dict[str, Any] = {"bias": self.maybe(self.vector(*stack, outputs))}
        if case.input_format:
            options["input_format"] = format = Format.parse(case.input_format)
            if case.input_mode == "static":
                options["input_scale"] = torch.tensor([3 / format.code_range[1]], device=self.device)
        if "transforms" in self.features:
            options |= {
                "channel_scale": self.vector(*stack, inputs, around=1),
                "permutation": self.normal(*stack, inputs).argsort().to(self.device),
                "rotation": self.draw.choice((0, 32, 64)),
                "down": self.vector(*stack, _RANK, inputs) / 2,
                "up": self.vector(*stack, outputs, _RANK) / 2,
            }
        return p.Projection(self.matrix(*shape), **options)

    def embedding(self, x: Value) -> Value:
        table = p.Projection(self.matrix(VOCABULARY, self.case.n, may_transpose=False))
        return self.node(p.EmbeddingOp(self.named("ids", self.draw.randint(1, 3)), table, self.case.n**0.5))

    def linear(self, x: Value) -> Value:
        if "heads" in self.features:
            return self.node(p.LinearOp(self.sized(x, 3 * self.case.k), self.projection(3, self.case.n, self.case.k)))
        return self.node(p.LinearOp(x, self.projection(self.case.n, x.width)))

    def routed(self, x: Value) -> tuple[Value, ...]:
        experts, groups = self.draw.choice(((5, 1), (12, 3), (40, 4)))
        options: dict[str, Any] = dict(score=self.draw.choice(("softmax", "sigmoid")), scale=self.draw.choice((1, 2.5)))
        options |= dict(renormalizes=bool(self.maybe(True)), epsilon=self.draw.choice((0, 1e-3)))
        options |= dict(bias=self.maybe(self.vector(experts)), expert_scales=self.maybe(self.vector(experts, around=1)))
        options |= dict(groups=groups, top_groups=self.draw.randint(1, groups))
        self.node(p.RouteOp(self.sized(x, experts), self.draw.randint(1, 4), **options))
        return self.nodes[-1].outputs

    def route(self, x: Value) -> Value:
        return self.routed(x)[1]

    def moe(self, x: Value) -> Value:
        ids, weights = self.routed(x)
        gating, inner = self.draw.choice(("none", "halves", "pairs")), self.case.n
        experts = self.nodes[-1].op.inputs["logits"].width
        up = self.projection(experts, inner * (1 if gating == "none" else 2), x.width)
        function = self.draw.choice(("silu", "gelu_tanh", "quick_gelu", "relu2"))
        return self.node(p.MoeOp(x, ids, weights, up, self.projection(experts, x.width, inner), function, gating, 1.5))  # type: ignore[arg-type]

    def norm(self, x: Value) -> Value:
        size = self.divisor(x.width, 8)
        weight = self.maybe(self.vector(self.draw.choice((size, x.width)), around=0.5))
        bias, is_centered = None if weight is None else self.maybe(self.vector(len(weight))), size > 4 and self.maybe(1)
        return self.node(
            p.NormOp(x, size, 1e-2, weight, bias, bool(is_centered), *self.draw.choice(((0, 1), (1, 0.7))))
        )

    def add(self, x: Value) -> Value:
        return self.node(p.AddOp(x, self.sized(x, x.width), self.draw.choice((1, -0.5))))

    def mul(self, x: Value) -> Value:
        return self.node(p.MulOp(x, self.sized(x, self.draw.choice((x.width, self.divisor(x.width))))))

    def dot(self, x: Value) -> Value:
        size = self.divisor(x.width, 8)
        return self.node(p.AffineOp(self.node(p.DotOp(x, self.sized(x, x.width), size)), size**-0.5))

    def affine(self, x: Value) -> Value:
        weight = self.maybe(self.vector(self.draw.choice((x.width, self.divisor(x.width))), around=1))
        return self.node(p.AffineOp(x, self.draw.choice((1, 0.8)), weight, self.maybe(self.vector(x.width))))

    def activation(self, x: Value) -> Value:
        function = self.case.activation or self.draw.choice(("silu", "gelu", "sigmoid", "softplus", "tanh"))
        return self.node(p.ActivationOp(x, function, self.maybe(self.sized(x, x.width))))

    def clamp(self, x: Value) -> Value:
        return self.node(p.ClampOp(x, -0.5, 1))

    def slice(self, x: Value) -> Value:
        return self.node(p.SliceOp(x, x.width // 4, max(x.width // 2, 1)))

    def take(self, x: Value) -> Value:
        y = self.maybe(self.sized(x, 9))
        width = x.width + (9 if y else 0)
        return self.node(p.TakeOp(x, (*range(0, width, 2), *range(width), 0, 0, width - 1, width // 2), y))

    def gather_rows(self, x: Value) -> Value:
        few = self.node(p.GatherRowsOp(x, "few", from_end=bool(self.maybe(True))))
        index = self.maybe(self.named("index", self.draw.randint(1, 2)))
        return self.node(p.GatherRowsOp(few, p.TOKENS, index, bool(self.maybe(True))))

    def concat_rows(self, x: Value) -> Value:
        few = self.node(p.GatherRowsOp(self.sized(x, x.width), "few"))
        return self.node(p.GatherRowsOp(self.node(p.ConcatRowsOp(few, x, "joint")), p.TOKENS))

    def rope(self, x: Value) -> Value:
        head_dim, axes = self.draw.choice((6, 24, 64)), self.draw.choice((1, 3))
        pairs = self.draw.choice((head_dim // 2, head_dim // 4))
        frequencies = self.uniform(0, 1, pairs).square().to(self.device, self.case.dtype)
        own_axes = tuple(self.draw.randrange(axes) for _ in range(pairs))
        table = self.node(p.RopeTableOp(self.named("positions", axes), frequencies, own_axes, 1.1))
        return self.node(p.RopeOp(self.sized(x, 3 * head_dim), table, head_dim))

    def attention(self, x: Value) -> Value:
        # Heads of 24 and 80 are not whole vectors on any processor.
        heads, kv_heads, key_dim, value_dim = self.draw.choice(
            ((6, 2, 24, 24), (2, 1, 64, 40), (8, 1, 32, 32), (2, 2, 80, 80))
        )
        q, k, v = (self.sized(x, size) for size in (heads * key_dim, kv_heads * key_dim, kv_heads * value_dim))
        window = self.draw.choice((None, None, 5, 100))
        options: dict[str, Any] = dict(window=window, sinks=self.maybe(self.vector(heads)))
        if "cross" in self.features and "uncached" in self.features:
            k, v = (self.node(p.GatherRowsOp(each, "few")) for each in (k, v))
            return self.node(p.AttentionOp(q, k, v, heads, kv_heads, key_dim**-0.5, causal=False))
        if "cross" in self.features:
            options |= dict(cache=p.KVCache(0, kv_heads, key_dim, value_dim), window=None, causal=False, cross=True)
            return self.node(p.AttentionOp(q, None, None, heads, kv_heads, key_dim**-0.5, **options))
        if self.maybe(True):
            options |= dict(bias=4 * self.vector(9, heads), buckets=tuple(self.draw.choices(range(9), k=41)))
        if "uncached" in self.features:
            options |= dict(causal=bool(self.maybe(True)), key_mask=self.maybe(self.named("mask", dtype=torch.bool)))
        else:
            options["cache"] = p.KVCache(len(self.nodes), kv_heads, key_dim, value_dim, window)
            options["ahead"] = self.named("ahead") if "ahead" in self.features else None
        y = self.node(p.AttentionOp(q, k, v, heads, kv_heads, key_dim**-0.5, **options))
        if "cache" in options and self.maybe(True):  # A later layer that shares this cache.
            y = self.node(p.AddOp(y, self.node(p.AttentionOp(q, None, None, heads, kv_heads, 0.1, **options))))
        return y

    def select_blocks(self, x: Value) -> Value:
        """Attention shows what was chosen. The indexer gets inputs of its own, so that no rounding tips a choice."""
        heads, dim, size, count = self.draw.choice(((4, 32, 4, 2), (1, 21, 3, 7), (2, 40, 1, 5), (3, 16, 70, 1)))
        keys = p.BlockKeys(len(self.nodes), dim, size)
        blocks = self.node(p.SelectBlocksOp(self.fresh(heads * dim), self.fresh(dim), keys, count))
        q, k, v = (self.sized(x, width) for width in (10 * 24, 2 * 24, 2 * 24))
        cache = p.KVCache(keys.layer, 2, 24, 24)
        return self.node(p.AttentionOp(q, k, v, 10, 2, 24**-0.5, cache, blocks=blocks, block_size=size))

    def causal_conv1d(self, x: Value) -> Value:
        taps, dilation = self.draw.choice(((4, 1), (3, 1), (7, 1), (4, 3)))
        x = self.sized(x, self.draw.choice((37, 600)))
        state = p.ConvState(len(self.nodes), (taps - 1) * dilation + self.draw.randint(0, 1), x.width)
        weight, bias = 2 * self.vector(x.width, taps), self.maybe(self.vector(x.width))
        return self.node(p.CausalConvOp(x, weight, state, bias, dilation, self.maybe("silu")))

    def recurrence(self, x: Value) -> Value:
        heads, key_heads, key_dim, value_dim = self.draw.choice(((4, 2, 16, 40), (3, 1, 7, 32), (1, 1, 128, 128)))
        q, k = (self.sized(x, key_heads * key_dim) for _ in range(2))
        q, k = (self.node(p.NormOp(each, key_dim, 1e-6, scale=key_dim**-0.5)) for each in (q, k))
        dt, beta = (self.node(p.ActivationOp(self.sized(x, heads), name)) for name in ("softplus", "sigmoid"))
        state, v = p.MatrixState(len(self.nodes), heads, key_dim, value_dim), self.sized(x, heads * value_dim)
        return self.node(
            p.RecurrenceOp(q, k, v, dt, beta, 8 * self.vector(heads, around=-0.2), state, bool(self.maybe(1)))
        )
