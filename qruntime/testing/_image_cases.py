"""Random programs of one op on images, and of those that a backend may fuse with it."""

import math

import torch
from torch import Tensor

from qruntime import _program as p
from qruntime._program import Value
from qruntime._program.batch import fixed_rows
from qruntime._quant.format import Format
from qruntime.testing._op_cases import ProgramMaker


class ImageMaker(ProgramMaker):
    """A new op on images adds a method here, and its name to `IMAGE_OPS`."""

    def make(self) -> p.Program:
        self.window = window = self.random_window()
        y = getattr(self, self.kind)(self.pixels(self.case.k, window.images * math.prod(window.size)))
        if self.maybe(True):
            mean, variance = self.vector(y.width), self.vector(y.width, around=1).square()
            self.node(p.BatchNormOp(mean, variance, 0.1, *self.affine_pair(y.width)))
            y = self.node(p.ScaleOp(y, *self.nodes[-1].outputs))
        if self.maybe(True):
            y = self.node(p.AddOp(y, self.named("residual", y.width, torch.float32, y.rows)))
        if function := self.draw.choice((None, "relu", "relu6", "silu", "hardswish", "hardsigmoid", "gelu")):
            y = self.node(p.ActivationOp(y, function))
        count = self.draw.randint(0, 3)
        outputs = {f"codes {i}": self.node(p.QuantizeOp(y, *self.static_scale())) for i in range(count)}
        outputs |= {"floats": y} if not outputs or self.maybe(True) else {}
        return p.Program(self.given, tuple(self.nodes), outputs, device=self.device)

    def random_window(self) -> p.Window:
        """Every window holds some of the input, which a pool needs."""
        rank, is_plain, axes = self.draw.choice((1, 2, 2, 2, 3)), self.maybe(True), []
        for size in (3, 9, self.case.rows)[-rank:]:
            kernel, stride = self.draw.choice((1, 2, 3, 3)), 1 if is_plain else self.draw.randint(1, 3)
            padding, dilation = self.draw.randint(0, kernel // 2), self.draw.randint(1, 1 + (size > 3))
            out_size = (size + 2 * padding - (kernel - 1) * dilation - 1) // stride + 1
            axes.append((size, out_size, kernel, stride, padding, dilation))
        return p.Window(self.draw.randint(1, 3), *zip(*axes, strict=True))

    def pixels(self, width: int, count: int) -> Value:
        return self.named(f"x{len(self.given)}", width, torch.float32, fixed_rows(count))

    def affine_pair(self, width: int) -> tuple[Tensor | None, Tensor | None]:
        return self.maybe(self.vector(width, around=1)), self.maybe(self.vector(width))

    def static_scale(self) -> tuple[Tensor, Tensor]:
        """A power of two, which divides exactly. Some values saturate."""
        numbers = self.draw.choice((1 / 16, 1 / 64)), self.draw.choice((0.0, -128.0, 37.0))
        return torch.tensor(numbers[0], device=self.device), torch.tensor(numbers[1], device=self.device)

    def conv(self, x: Value, *static: Tensor) -> Value:
        groups = 2 if self.case.n == 64 and x.width == 32 else 1
        weight = self.matrix(self.case.n, self.window.taps * x.width // groups)
        bias = self.maybe(self.vector(self.case.n))
        return self.node(p.ConvOp(x, self.window, weight, bias, groups, Format("int8"), *static))

    def static_conv(self, x: Value) -> Value:
        static = self.static_scale()
        return self.conv(self.node(p.QuantizeOp(x, *static)), *static)

    def float_conv(self, x: Value, groups: int = 1) -> Value:
        outputs, columns = self.case.n if groups == 1 else groups, self.window.taps * x.width // groups
        weight = (self.normal(outputs, columns) / columns**0.5).to(self.device)
        return self.node(p.ConvOp(x, self.window, weight, self.maybe(self.vector(outputs)), groups))

    def depthwise(self, x: Value) -> Value:
        return self.float_conv(x, x.width)

    def pool(self, x: Value) -> Value:
        return self.node(p.PoolOp(x, self.window, bool(self.maybe(True)), bool(self.maybe(True))))

    def upsample(self, x: Value) -> Value:
        ramps = (torch.linspace(0, size - 1, size + 3) for size in self.window.size)
        positions = tuple(tuple((ramp.floor() if self.maybe(True) else ramp).tolist()) for ramp in ramps)
        return self.node(p.UpsampleOp(x, self.window.images, self.window.size, positions))

    def mean(self, x: Value) -> Value:
        return self.node(p.MeanOp(x, self.window.images))

    def group_norm(self, x: Value) -> Value:
        self.node(p.GroupNormOp(x, self.window.images, self.divisor(x.width), 1e-2, *self.affine_pair(x.width)))
        return self.node(p.ScaleOp(x, *self.nodes[-1].outputs))

    def scale(self, x: Value) -> Value:
        count = self.draw.choice((1, self.window.images))
        factor = self.maybe(True) and self.pixels(x.width, count)
        return self.node(p.ScaleOp(x, factor, self.pixels(x.width, count) if not factor or self.maybe(True) else None))
