"""The ops of a program for ATen's operators. Each rule takes the node's own arguments, and may raise `Declined`."""

import functools
import math
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from qruntime import _program as p
from qruntime._lowering.segments import Declined, Partition, like
from qruntime._quant.format import Format
from qruntime._quant.packed import Encoding, Packed

aten, ours = torch.ops.aten, torch.ops.qruntime

_MOST_COPIED_WEIGHTS = 1 << 20  # A convolution in float keeps its dequantized weight, up to this size.
_RULES: dict[Any, Callable[..., None]] = {}


def lower_graph(
    graph: fx.Graph, executor: p.TorchExecutor, codes: Collection[int]
) -> tuple[Callable[..., Any], list[p.Program]]:
    """A function of the graph's inputs, and the programs that it runs. `codes` are the ids of QTensors' parts."""
    partition = Partition(executor, codes)
    for node in graph.nodes:
        partition.add(node, _RULES)
    return partition.finish()


def _rule(*targets: Any) -> Callable[[Callable[..., None]], Callable[..., None]]:
    def register(function: Callable[..., None]) -> Callable[..., None]:
        _RULES.update(dict.fromkeys(targets, function))
        return function

    return register


def _require(holds: object) -> None:
    if not holds:
        raise Declined


def _result(node: fx.Node) -> Tensor:
    return like(node if "like" in node.meta else next(iter(node.users)))


def _window(node: fx.Node, x: fx.Node, rank: int, *axes: Sequence[int]) -> p.Window:
    """From the kernel, stride, padding and dilation, of which each may have one number for all the axes."""
    _require(like(x).dim() == rank + 2)
    sizes = [tuple(each) * (rank // len(each)) for each in axes]
    return p.Window(len(like(x)), tuple(like(x).shape[2:]), tuple(_result(node).shape[2:]), *sizes)


def _conv_window(node: fx.Node, x: Any, kernel: Sequence[int], *axes: Sequence[int]) -> tuple[fx.Node, p.Window]:
    """With the input before any zeros were put around it, which the window then adds."""
    rank = len(kernel)
    stride, padding, dilation = (list(each) * (rank // len(each)) for each in axes)
    if x.target is aten.constant_pad_nd.default and not any(x.args[2:]):
        pads = [*x.args[1], *[0] * 2 * rank]
        if min(pads) >= 0 and not any(pads[2 * rank :]):
            x, padding = x.args[0], [own + pads[2 * (rank - 1 - axis)] for axis, own in enumerate(padding)]
    return x, _window(node, x, rank, kernel, stride, padding, dilation)


def _packed(g: Partition, parts: Sequence[fx.Node], tag: str, shape: Sequence[int]) -> Packed:
    _require(all(id(part.meta.get("tensor")) in g.codes for part in parts))
    return Packed(Encoding.from_tag(tag), tuple(shape), tuple(map(g.constant, parts)))


@_rule(ours.packed_conv.default)
def _integer_conv(g: Partition, node: fx.Node, x: Any, parts: Any, tag: str, shape: Any, bias: Any, *rest: Any) -> None:
    input_format, kernel, stride, padding, dilation, groups, _, *static = rest
    x, window = _conv_window(node, x, kernel, stride, padding, dilation)
    weight, static = _packed(g, parts, tag, shape), [g.constant(each) for each in static if each is not None]
    rows = g.op(p.QuantizeOp(g.rows(x), *static))[0] if static else g.rows(x)
    g.place(node, p.ConvOp(rows, window, weight, g.constant(bias), groups, Format.parse(input_format), *static))


@_rule(aten.convolution.default)
def _float_conv(g: Partition, node: fx.Node, x: Any, w: Any, bias: Any, *rest: Any) -> None:
    stride, padding, dilation, transposed, _, groups = rest
    _require(not transposed and like(w).numel() <= _MOST_COPIED_WEIGHTS)
    x, window = _conv_window(node, x, like(w).shape[2:], stride, padding, dilation)
    weight = g.constant(w, may_copy=True).movedim(1, -1).flatten(1).float().contiguous()
    g.place(node, p.ConvOp(g.rows(x), window, weight, g.constant(bias), groups))


@_rule(ours.packed_linear.default)
def _linear(g: Partition, node: fx.Node, x: Any, parts: Any, tag: str, shape: Any, bias: Any, *rest: Any) -> None:
    input_format, input_scale, _ = rest
    _require(x in g.placed)
    scale = g.constant(input_scale)
    _require(scale is None or (scale.numel() == 1 and scale.dtype == torch.float32))
    format = Format.parse(input_format) if input_format else None
    projection = p.Projection(_packed(g, parts, tag, shape), g.constant(bias), format, scale)
    g.place(node, p.LinearOp(g.rows(x, -1), projection), -1)


@_rule(aten.native_batch_norm.default)
def _batch_norm(
    g: Partition, node: fx.Node, x: Any, weight: Any, bias: Any, mean: Any, variance: Any, *rest: Any
) -> None:
    is_training, _, epsilon = rest
    _require(not is_training and mean is not None)
    mean, variance, weight, bias = map(g.constant, (mean, variance, weight, bias))
    rows = g.rows(x)
    g.place(node, p.ScaleOp(rows, *g.op(p.BatchNormOp(mean, variance, epsilon, weight, bias))))


@_rule(aten.native_group_norm.default)
def _group_norm(g: Partition, node: fx.Node, x: Any, weight: Any, bias: Any, images: int, *rest: Any) -> None:
    _, _, groups, epsilon = rest
    weight, bias, rows = g.constant(weight), g.constant(bias), g.rows(x)
    g.place(node, p.ScaleOp(rows, *g.op(p.GroupNormOp(rows, images, groups, epsilon, weight, bias))))


@_rule(aten.native_layer_norm.default)
def _layer_norm(g: Partition, node: fx.Node, x: Any, shape: Any, weight: Any, bias: Any, epsilon: float) -> None:
    _require(len(shape) == 1 and x in g.placed)
    g.place(node, p.NormOp(g.rows(x, -1), shape[0], epsilon, g.constant(weight), g.constant(bias), True), -1)


@_rule(aten.max_pool2d_with_indices.default, aten.max_pool2d.default)
def _max_pool(
    g: Partition,
    node: fx.Node,
    x: Any,
    kernel: Any,
    stride: Any = (),
    padding: Any = (0,),
    dilation: Any = (1,),
    *_: Any,
) -> None:
    window = _window(node, x, 2, kernel, stride or kernel, padding, dilation)
    g.place(node, p.PoolOp(g.rows(x), window, is_maximum=True))


@_rule(aten.avg_pool2d.default)
def _average_pool(
    g: Partition, node: fx.Node, x: Any, kernel: Any, stride: Any = (), padding: Any = (0,), *rest: Any
) -> None:
    options = [*rest, *[False, True, None][len(rest) :]]
    rounds_up, counts_padding, divisor = options
    window = _window(node, x, 2, kernel, stride or kernel, padding, (1,))
    covers_all = all(taps >= size for taps, size in zip(window.kernel, window.size, strict=True))
    if covers_all and window.out_size == (1, 1) and not any(padding) and divisor is None:
        return g.place(node, p.MeanOp(g.rows(x), window.images))
    # What a window covers beyond the padding never counts.
    _require(divisor is None and not (rounds_up and counts_padding and any(padding)))
    return g.place(node, p.PoolOp(g.rows(x), window, False, bool(counts_padding) and any(padding)))


@_rule(aten._adaptive_avg_pool2d.default)
def _adaptive_pool(g: Partition, node: fx.Node, x: Any, out_size: Sequence[int]) -> None:
    kernel, left_over = zip(*map(divmod, like(x).shape[-2:], out_size), strict=True)
    _require(not any(left_over))
    _average_pool(g, node, x, kernel)


@_rule(aten.mean.dim)
def _mean(g: Partition, node: fx.Node, x: Any, axes: Any, keepdim: bool = False, dtype: Any = None) -> None:
    rank = like(x).dim()
    _require(rank > 2 and g.channel_axis(x) is not None and dtype is None)
    _require(sorted(axis % rank for axis in axes or ()) == [*range(2, rank)])
    g.place(node, p.MeanOp(g.rows(x), len(like(x))))


@_rule(
    *(aten.upsample_nearest1d.default, aten.upsample_nearest2d.default, aten.upsample_nearest3d.default),
    *(aten._upsample_nearest_exact2d.default, aten.upsample_linear1d.default, aten.upsample_bilinear2d.default),
)
def _upsample(g: Partition, node: Any, x: Any, *rest: Any) -> None:
    """torch has many rules for where an output lies, so it is shown an image whose values are their own positions."""
    size, positions = like(x).shape[2:], []
    dtype = torch.float32 if "nearest" in node.target.name() else torch.float64
    for axis, length in enumerate(size):
        ramp = torch.arange(length, dtype=dtype, device="cpu").view(-1, *[1] * (len(size) - axis - 1))
        found = node.target(ramp.expand(1, 1, *size), *rest)[0, 0].movedim(axis, -1)
        positions.append(tuple(found.reshape(-1, found.shape[-1])[0].clamp(0, length - 1).tolist()))
    g.place(node, p.UpsampleOp(g.rows(x), len(like(x)), tuple(size), tuple(positions)))


def _open_rows(g: Partition, x: Any) -> tuple[p.Value, int]:
    """An op on single values is worth joining a segment, but not starting one."""
    if (axis := g.channel_axis(x)) is None:
        raise Declined
    return g.rows(x, axis), axis


def _activation(function: str, g: Partition, node: fx.Node, x: Any, approximate: str = "none") -> None:
    rows, axis = _open_rows(g, x)
    g.place(node, p.ActivationOp(rows, "gelu_tanh" if approximate == "tanh" else function), axis)


for _name in ("relu", "gelu", "silu", "sigmoid", "tanh", "hardswish", "hardsigmoid"):
    _RULES[getattr(aten, _name).default] = functools.partial(_activation, _name)


@_rule(aten.hardtanh.default)
def _hardtanh(g: Partition, node: fx.Node, x: Any, low: float = -1, high: float = 1) -> None:
    _clamp(g, node, x, low, high)


@_rule(aten.clamp.default)
def _clamp(g: Partition, node: fx.Node, x: Any, low: float | None = None, high: float | None = None) -> None:
    rows, axis = _open_rows(g, x)
    bounds = -math.inf if low is None else float(low), math.inf if high is None else float(high)
    g.place(node, p.ActivationOp(rows, "relu6") if bounds == (0, 6) else p.ClampOp(rows, *bounds), axis)


@_rule(aten.leaky_relu.default)
def _leaky_relu(g: Partition, node: fx.Node, x: Any, slope: float = 0.01) -> None:
    rows, axis = _open_rows(g, x)
    (scaled,), (positive,) = g.op(p.AffineOp(rows, slope)), g.op(p.ActivationOp(rows, "relu"))
    g.place(node, p.AddOp(scaled, positive, 1 - slope), axis)


@_rule(aten.clone.default)
def _same_values(g: Partition, node: fx.Node, x: Any, **_: Any) -> None:
    _require(x in g.placed and like(node).dtype == like(x).dtype)
    g.placed[node] = g.placed[x]


def _operands(g: Partition, node: fx.Node, x: Any, y: Any) -> tuple[p.Value, p.Value, int]:
    """x has the result's shape. So has y, or it has a row for each image or one for all."""
    shape, rank = like(node).shape, like(node).dim()
    axes = [g.channel_axis(each) if like(each).shape == shape else None for each in (x, y)]
    axis = next((axis for axis in axes if axis is not None), None)
    if axis is None or like(x).shape != shape:
        raise Declined
    own, whole = (each[(None,) * (rank - each.dim())].movedim(axis, -1).shape for each in (like(y), like(node)))
    _require(own[-1] == whole[-1] and any(own[:-1] == (*whole[:n], *[1] * (rank - 1 - n)) for n in range(rank)))
    return g.rows(x, axis), g.rows(y, axis, rank), axis


def _larger_first(node: fx.Node, x: Any, y: Any) -> tuple[Any, Any]:
    return (x, y) if like(x).shape == like(node).shape else (y, x)


@_rule(aten.add.Tensor)
def _add(g: Partition, node: fx.Node, x: Any, y: Any, alpha: float = 1) -> None:
    if isinstance(y, int | float):
        rows, axis = _open_rows(g, x)
        bias = torch.full((rows.width,), y * alpha, dtype=torch.float32, device="cpu")
        return g.place(node, p.AffineOp(rows, bias=bias), axis)
    _require(alpha == 1 or like(x).shape == like(y).shape)
    first, second, axis = _operands(g, node, *_larger_first(node, x, y))
    is_whole = first.rows == second.rows
    return g.place(node, p.AddOp(first, second, alpha) if is_whole else p.ScaleOp(first, shift=second), axis)


@_rule(aten.sub.Tensor)
def _subtract(g: Partition, node: fx.Node, x: Any, y: Any, alpha: float = 1) -> None:
    _add(g, node, x, y, -alpha)


@_rule(aten.mul.Tensor)
def _multiply(g: Partition, node: fx.Node, x: Any, y: Any) -> None:
    if isinstance(y, int | float):
        rows, axis = _open_rows(g, x)
        return _same_values(g, node, x) if y == 1 else g.place(node, p.AffineOp(rows, float(y)), axis)
    first, second, axis = _operands(g, node, *_larger_first(node, x, y))
    return g.place(node, p.MulOp(first, second) if first.rows == second.rows else p.ScaleOp(first, second), axis)


@_rule(aten.div.Tensor)
def _divide(g: Partition, node: fx.Node, x: Any, y: Any) -> None:
    _require(isinstance(y, int | float) and y != 0)
    _multiply(g, node, x, 1 / y)


@_rule(aten.cat.default)
def _concatenate(g: Partition, node: fx.Node, parts: Sequence[Any], axis: int = 0) -> None:
    axis %= like(node).dim()
    _require(len(parts) > 1 and axis in map(g.channel_axis, parts))
    joined, *others, last = (g.rows(part, axis) for part in parts)
    for other in others:
        (joined,) = g.op(p.TakeOp(joined, tuple(range(joined.width + other.width)), other))
    g.place(node, p.TakeOp(joined, tuple(range(joined.width + last.width)), last), axis)
