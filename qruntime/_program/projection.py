"""A linear layer as a program holds it."""

from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from qruntime._ops.convert import dequantize_packed, quantize_packed
from qruntime._ops.groups import expert_of_each
from qruntime._ops.matmuls import kernels_take, packed_grouped_gemm, packed_linear
from qruntime._ops.registration import as_arguments
from qruntime._program.program import ProgramOp, is_dense
from qruntime._quant.format import Format
from qruntime._quant.packed import Packed
from qruntime._quant.rotation import rotate


@dataclass(frozen=True, eq=False)
class Projection:
    """A linear layer, or a stack of them with a leading axis on every tensor but the two static scales.

    y = quantize(weight @ quantize(rotate((x * channel_scale)[permutation])) + bias + up @ down @ x)
    """

    weight: Packed | Tensor
    """`[N, K]`. A float one may be the transposed view of a contiguous tensor."""
    bias: Tensor | None = None
    input_format: Format | None = None
    input_scale: Tensor | None = None
    """One static fp32 scale, here and in `output_scale`."""
    channel_scale: Tensor | None = None
    permutation: Tensor | None = None
    rotation: int = 0
    """The size of the blocks that are rotated, or 0."""
    down: Tensor | None = None
    up: Tensor | None = None
    output_format: Format | None = None
    output_scale: Tensor | None = None

    @property
    def outputs(self) -> int:
        return self.weight.shape[-2]

    @property
    def inputs(self) -> int:
        return self.weight.shape[-1]

    @property
    def stack(self) -> tuple[int, ...]:
        return tuple(self.weight.shape[:-2])

    @property
    def is_float_stack(self) -> bool:
        return isinstance(self.weight, Tensor) and self.weight.dim() == 3 and len(self.weight) > 0

    def matrix(self, index: int) -> "Projection":
        """One of a plain float stack."""
        assert isinstance(self.weight, Tensor)
        return replace(self, weight=self.weight[index], bias=None if self.bias is None else self.bias[index])

    @property
    def is_plain(self) -> bool:
        """Whether it is only a matmul and a bias, with dynamic input scales if any."""
        extras = (self.input_scale, self.channel_scale, self.permutation, self.down, self.output_format)
        return not self.rotation and all(extra is None for extra in extras)

    @property
    def couples_rows(self) -> bool:
        """Whether rows share a scale that is measured from them all."""
        pairs = ((self.input_format, self.input_scale), (self.output_format, self.output_scale))
        return any(format and scale is None and _spans_rows(format) for format, scale in pairs)

    def check(self, op: ProgramOp) -> None:
        w, stack = self.weight, self.stack
        op.require(len(w.shape) in (2, 3) and 0 not in w.shape, f"a weight has the shape {tuple(w.shape)}")
        if isinstance(w, Tensor):
            op.require(is_dense(w, *w.shape) or is_dense(w.mT, *w.mT.shape), "a weight is not a dense float tensor")
        op.require_tensor("bias", self.bias, *stack, self.outputs)
        op.require_tensor("channel scale", self.channel_scale, *stack, self.inputs)
        order = self.permutation
        op.require(order is None or is_dense(order, *stack, self.inputs, dtypes=(torch.int64,)), "a bad permutation")
        op.require(0 <= self.rotation <= 4096 and self.rotation & (self.rotation - 1) == 0, "a bad size of rotation")
        op.require((self.down is None) == (self.up is None), "it has one low-rank factor without the other")
        if self.down is not None:
            op.require_tensor("down factor", self.down, *stack, rank := self.down.shape[-2], self.inputs)
            op.require_tensor("up factor", self.up, *stack, self.outputs, rank)
        for scale in (self.input_scale, self.output_scale):
            is_number = scale is None or (scale.numel() == 1 and is_dense(scale, *scale.shape, dtypes=(torch.float32,)))
            op.require(is_number, "a static scale is not one fp32 number")

    def apply(self, x: Tensor, ends: Tensor | None = None) -> Tensor:
        """On the device's kernels. For a stack, x is sorted by matrix, and `ends` says where each one's rows end."""
        matrices = None if ends is None or self.is_plain else expert_of_each(len(x), ends)

        def own(tensor: Tensor) -> Tensor:
            return tensor if matrices is None else tensor[matrices]

        moved = x if self.channel_scale is None else x * own(self.channel_scale).to(x.dtype)
        moved = moved if self.permutation is None else moved.gather(1, own(self.permutation).expand_as(moved))
        moved = rotate(moved.float(), self.rotation).to(x.dtype) if self.rotation else moved
        format, scale = self.input_format, self.input_scale
        if isinstance(self.weight, Tensor) or (format and not kernels_take(format)):
            moved, format = _through(moved, format, scale), None
        if isinstance(self.weight, Tensor):
            y = _float_matmul(moved, self.weight, self.bias, ends)
        else:
            scale = _expanded(scale, format, moved) if format else None
            arguments = (moved, *as_arguments(self.weight), self.bias, format.name if format else None, scale, x.dtype)
            y = packed_linear(*arguments) if ends is None else packed_grouped_gemm(*arguments, ends, 0)
        if self.down is not None and self.up is not None:
            y = y + _float_matmul(_float_matmul(x, self.down, None, ends), self.up, None, ends)
        return _through(y, self.output_format, self.output_scale)


def _spans_rows(format: Format) -> bool:
    return format.has_global_scale or (format.block[0] > 1 if format.block else format.granularity != "channel")


def _expanded(scale: Tensor | None, format: Format, x: Tensor) -> Tensor | None:
    return None if scale is None else scale.reshape(()).expand(format.scale_shape(x.shape)).contiguous()


def _through(x: Tensor, format: Format | None, scale: Tensor | None) -> Tensor:
    return x if format is None else dequantize_packed(quantize_packed(x, format, _expanded(scale, format, x)), x.dtype)


def _float_matmul(x: Tensor, weight: Tensor, bias: Tensor | None, ends: Tensor | None) -> Tensor:
    if ends is None:
        return F.linear(x, weight.to(x.dtype), None if bias is None else bias.to(x.dtype))
    parts = enumerate(x.tensor_split(ends[:-1].tolist()))
    return torch.cat([_float_matmul(rows, weight[i], None if bias is None else bias[i], None) for i, rows in parts])
