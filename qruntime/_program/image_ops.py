"""The ops on images. A batch of them is a value with a row for each pixel, and a column for each channel."""

import math
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from qruntime._dispatch.convolution import Convolution
from qruntime._dispatch.interface import Problem
from qruntime._ops.conv import conv_problem, packed_conv, static_codes, static_values
from qruntime._ops.convert import dequantize_packed
from qruntime._ops.registration import as_arguments
from qruntime._program.batch import Batch, fixed_count, fixed_rows
from qruntime._program.program import ProgramOp, Value, is_dense
from qruntime._quant.format import Format
from qruntime._quant.packed import Packed


@dataclass(frozen=True)
class Window:
    """How a kernel slides over a batch. Each tuple has an item for each of the 1 to 3 spatial axes."""

    images: int
    size: tuple[int, ...]
    out_size: tuple[int, ...]
    kernel: tuple[int, ...]
    stride: tuple[int, ...]
    padding: tuple[int, ...]
    """Before the input. After it, there is as much as the outputs reach."""
    dilation: tuple[int, ...]

    @staticmethod
    def pointwise(images: int, size: tuple[int, ...], out_size: tuple[int, ...] | None = None) -> "Window":
        ones = (1,) * len(size)
        return Window(images, size, out_size or size, ones, ones, (0,) * len(size), ones)

    @property
    def taps(self) -> int:
        return math.prod(self.kernel)

    def result(self, op: ProgramOp, x: Value, width: int) -> Value:
        axes = (self.size, self.out_size, self.kernel, self.stride, self.dilation)
        op.require(1 <= len(self.size) <= 3 and {*map(len, axes)} == {len(self.padding)}, "its axes differ in number")
        op.require(min(self.images, *map(min, axes)) > 0 <= min(self.padding), "its window has a size below 1")
        op.require(x.rows == fixed_rows(self.images * math.prod(self.size)), "its input lacks a row for each pixel")
        return Value(width, fixed_rows(self.images * math.prod(self.out_size)))

    def padded(self, x: Tensor, value: float = 0.0) -> Tensor:
        """From rows to `[images, channels, *size]`, padded or cut to what the outputs reach."""
        axes = zip(self.size, self.out_size, self.kernel, self.stride, self.padding, self.dilation, strict=True)
        pads = [(pad, (out - 1) * step + (k - 1) * apart + 1 - pad - n) for n, out, k, step, pad, apart in axes]
        images = x.reshape(self.images, *self.size, -1).movedim(-1, 1)
        return F.pad(images, [pad for pair in reversed(pads) for pad in pair], value=value)

    def unfolded(self, x: Tensor, value: float) -> Tensor:
        """`[images, channels, *out_size, taps]`"""
        x = self.padded(x, value)
        for axis, (k, step, apart) in enumerate(zip(self.kernel, self.stride, self.dilation, strict=True)):
            x = x.unfold(axis + 2, (k - 1) * apart + 1, step)[..., ::apart]
        return x.flatten(-len(self.kernel))


def _as_rows(images: Tensor) -> Tensor:
    return images.movedim(1, -1).reshape(-1, images.shape[1])


def _count_images(op: ProgramOp, x: Value, images: int | None) -> None:
    rows = fixed_count(x.rows)
    op.require_floats(x)
    op.require(rows and images and rows % images == 0, "its rows are not the pixels of whole images")


@dataclass(frozen=True, eq=False)
class QuantizeOp(ProgramOp):
    """int8 codes, which stand for `(code - zero_point) * scale`. Both of those are one fp32 number."""

    name = "quantize"
    x: Value
    scale: Tensor
    zero_point: Tensor

    def results(self) -> tuple[Value, ...]:
        _count_images(self, self.x, 1)
        self.require(all(map(_is_number, (self.scale, self.zero_point))), "its scale is not one fp32 number")
        return (replace(self.x, dtype=torch.int8),)

    def reference(self, batch: Batch, x: Tensor) -> Tensor:
        return static_codes(x, self.scale, self.zero_point).to(torch.int8)


def _is_number(tensor: Tensor | None) -> bool:
    return tensor is not None and tensor.numel() == 1 and is_dense(tensor, *tensor.shape, dtypes=(torch.float32,))


@dataclass(frozen=True, eq=False)
class ConvOp(ProgramOp):
    """x is float, and rounded pixel by pixel if there is an `input_format`; or it has the codes of a `QuantizeOp`."""

    name = "conv"
    rowwise_inputs = None
    x: Value
    window: Window
    weight: Packed | Tensor
    """`[outputs, taps * channels]`, where `channels` are one group's. A float one is fp32, and may be copied."""
    bias: Tensor | None = None
    groups: int = 1
    input_format: Format | None = None
    input_scale: Tensor | None = None
    input_zero_point: Tensor | None = None

    @property
    def convolution(self) -> Convolution:
        """For an input that has been padded."""
        return Convolution(
            self.window.kernel, self.window.stride, (0,) * len(self.window.size), self.window.dilation, self.groups
        )

    def results(self) -> tuple[Value, ...]:
        w, x, is_static = self.weight, self.x, self.input_scale is not None
        fits = (
            len(w.shape) == 2
            and w.shape[0] > 0 < self.groups
            and w.shape[0] % self.groups == x.width % self.groups == 0
        )
        self.require(fits and w.shape[1] == x.width // self.groups * self.window.taps > 0, "its weight does not fit")
        self.require_tensor("bias", self.bias, w.shape[0])
        self.require(x.dtype == (torch.int8 if is_static else torch.float32), f"its input cannot be {x.dtype}")
        self.require(not is_static or all(map(_is_number, (self.input_scale, self.input_zero_point))), "a bad scale")
        if isinstance(w, Packed):
            self.require(self.input_format, "a quantized weight needs quantized inputs")
        else:
            is_float = is_dense(w, *w.shape, dtypes=(torch.float32,)) and not (self.input_format or is_static)
            self.require(is_float, "a float weight must be contiguous fp32, and takes float inputs")
        return (self.window.result(self, x, w.shape[0]),)

    def problem(self) -> Problem:
        """What the backend's kernel for a quantized weight is asked."""
        assert isinstance(self.weight, Packed) and self.input_format
        c = self.convolution
        shape = (1, self.x.width, *((k - 1) * apart + 1 for k, apart in zip(c.kernel, c.dilation, strict=True)))
        is_static = self.input_scale is not None
        return conv_problem(
            shape, torch.float32, self.weight.device, self.weight, self.bias, self.input_format.name, c, is_static
        )

    def reference(self, batch: Batch, x: Tensor) -> Tensor:
        w, c = self.weight, self.convolution
        if self.input_scale is not None and self.input_zero_point is not None:
            x = static_values(x.float(), self.input_scale, self.input_zero_point)
        elif isinstance(w, Packed) and self.input_format:
            operands = (self.window.padded(x), *as_arguments(w), self.bias, self.input_format.name)
            y = packed_conv(*operands, c.kernel, c.stride, c.padding, c.dilation, c.groups, True)
            return _as_rows(y)
        w = dequantize_packed(w, torch.float32) if isinstance(w, Packed) else w
        weight, bias = w.view(len(w), *c.kernel, -1).movedim(-1, 1), None if self.bias is None else self.bias.float()
        geometry = (c.stride, c.padding, c.dilation, False, c.padding, c.groups)
        return _as_rows(torch.convolution(self.window.padded(x), weight, bias, *geometry))


@dataclass(frozen=True, eq=False)
class PoolOp(ProgramOp):
    """The maximum or the mean of each window."""

    name = "pool"
    rowwise_inputs = None
    x: Value
    window: Window
    is_maximum: bool
    counts_padding: bool = True

    def results(self) -> tuple[Value, ...]:
        self.require_floats(self.x)
        return (self.window.result(self, self.x, self.x.width),)

    def reference(self, batch: Batch, x: Tensor) -> Tensor:
        if self.is_maximum:
            return _as_rows(self.window.unfolded(x, -math.inf).amax(-1))
        counts = self.window.unfolded(torch.ones_like(x[:, :1]), float(self.counts_padding)).sum(-1)
        return _as_rows(self.window.unfolded(x, 0.0).sum(-1) / counts)


@dataclass(frozen=True, eq=False)
class UpsampleOp(ProgramOp):
    """Along each axis, each output lies at a position of the input. Between two pixels, it is interpolated linearly."""

    name = "upsample"
    rowwise_inputs = None
    x: Value
    images: int
    size: tuple[int, ...]
    positions: tuple[tuple[float, ...], ...]

    @property
    def window(self) -> Window:
        return Window.pointwise(self.images, self.size, tuple(map(len, self.positions)))

    def results(self) -> tuple[Value, ...]:
        self.require_floats(self.x)
        result = self.window.result(self, self.x, self.x.width)
        inside = (0 <= at <= n - 1 for along, n in zip(self.positions, self.size, strict=True) for at in along)
        self.require(all(inside), "a position is outside its input")
        return (result,)

    def reference(self, batch: Batch, x: Tensor) -> Tensor:
        y = x.reshape(self.images, *self.size, -1)
        for axis, along in enumerate(self.positions, 1):
            at = torch.tensor(along, dtype=torch.float64, device="cpu")
            before, after = (y.index_select(axis, index.long().to(x.device)) for index in (at.floor(), at.ceil()))
            fractions = at.frac().float().view(-1, *[1] * (y.dim() - axis - 1)).to(x.device)
            y = before.lerp(after, fractions) if at.frac().any() else before
        return y.flatten(0, -2)


@dataclass(frozen=True, eq=False)
class MeanOp(ProgramOp):
    """One row for each image: the mean of its pixels."""

    name = "mean"
    rowwise_inputs = None
    x: Value
    images: int

    def results(self) -> tuple[Value, ...]:
        _count_images(self, self.x, self.images)
        return (Value(self.x.width, fixed_rows(self.images)),)

    def reference(self, batch: Batch, x: Tensor) -> Tensor:
        return x.unflatten(0, (self.images, -1)).mean(1)


@dataclass(frozen=True, eq=False)
class GroupNormOp(ProgramOp):
    """For each image, the factors and the shifts with which a `ScaleOp` applies the norm."""

    name = "group_norm"
    rowwise_inputs = None
    x: Value
    images: int
    groups: int
    epsilon: float
    weight: Tensor | None = None
    bias: Tensor | None = None

    def results(self) -> tuple[Value, ...]:
        _count_images(self, self.x, self.images)
        self.require(self.groups > 0 and self.x.width % self.groups == 0, "its groups do not divide its channels")
        self.require_tensor("weight", self.weight, self.x.width)
        self.require_tensor("bias", self.bias, self.x.width)
        return tuple(Value(self.x.width, fixed_rows(self.images)) for _ in range(2))

    def reference(self, batch: Batch, x: Tensor) -> tuple[Tensor, Tensor]:
        size = self.x.width // self.groups
        statistics = torch.var_mean(x.reshape(self.images, -1, self.groups, size), (1, 3), correction=0)
        variance, mean = (each.repeat_interleave(size, 1) for each in statistics)
        return _normalizing(mean, variance, self.epsilon, self.weight, self.bias)


@dataclass(frozen=True, eq=False)
class BatchNormOp(ProgramOp):
    """One row of the factors, and one of the shifts, with which a `ScaleOp` applies the norm."""

    name = "batch_norm"
    mean: Tensor
    variance: Tensor
    epsilon: float
    weight: Tensor | None = None
    bias: Tensor | None = None

    def results(self) -> tuple[Value, ...]:
        for name in ("mean", "variance", "weight", "bias"):
            self.require_tensor(name, getattr(self, name), self.mean.numel())
        return tuple(Value(self.mean.numel(), fixed_rows(1)) for _ in range(2))

    def reference(self, batch: Batch) -> tuple[Tensor, Tensor]:
        return _normalizing(self.mean[None].float(), self.variance[None].float(), self.epsilon, self.weight, self.bias)


def _normalizing(
    mean: Tensor, variance: Tensor, epsilon: float, weight: Tensor | None, bias: Tensor | None
) -> tuple[Tensor, Tensor]:
    factor = (variance + epsilon).rsqrt() * (1 if weight is None else weight)
    return factor, (0 if bias is None else bias) - mean * factor


@dataclass(frozen=True, eq=False)
class ScaleOp(ProgramOp):
    """`x * factor + shift`, where those two have one row for each image, or one for all."""

    name = "scale"
    rowwise_inputs = None
    x: Value
    factor: Value | None = None
    shift: Value | None = None

    @property
    def images(self) -> int:
        return fixed_count((self.factor or self.shift or self.x).rows)

    def results(self) -> tuple[Value, ...]:
        given = [value for value in (self.factor, self.shift) if value]
        self.require(given and all(value.width == self.x.width for value in given), "its operands differ in width")
        self.require_floats(*given)
        _count_images(self, self.x, self.images)
        return (replace(self.x),)

    def reference(self, batch: Batch, x: Tensor, factor: Tensor | None = None, shift: Tensor | None = None) -> Tensor:
        y = x.unflatten(0, (self.images, -1))
        y = y if factor is None else y * factor.unsqueeze(1)
        return (y if shift is None else y + shift.unsqueeze(1)).flatten(0, 1)
