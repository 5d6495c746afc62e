"""Fold batch norms, residual sums and activations into the convolutions before them, and keep channels last between."""

import functools
import operator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx, nn

from qruntime._api.conv import is_integer_convolution
from qruntime._dispatch.convolution import Convolution, Finish
from qruntime._dispatch.interface import Run
from qruntime._dispatch.selection import backend_for
from qruntime._lowering.weights import Unsupported, Weights
from qruntime._model.experts import activation_of
from qruntime._ops.activations import ACTIVATIONS
from qruntime._ops.conv import conv_kernel, conv_problem, in_memory_order, is_channels_last
from qruntime._optimize.guards import Reliance
from qruntime._optimize.replacement import Faster, Replacement
from qruntime._optimize.tracing import OtherBranch, trace
from qruntime._optimize.unaltered import check_no_hooks, is_replaced_by_others
from qruntime._quant.packed import Shape
from qruntime._tensor.qtensor import QTensor, float_values

_MOST_SHAPES = 64
_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)
_ACTIVATIONS = {F.relu: "relu", torch.relu: "relu", "relu": "relu", F.silu: "silu", F.gelu: "gelu"}


class _Fused:
    """A convolution, and what follows it."""

    def __init__(self, reader: Weights, conv: Any, norm: Any, activation: str | None, is_last: bool) -> None:
        self.layers, self.activation, self.is_last = (conv, norm), activation, is_last
        outputs, w = conv.out_channels, conv.weight
        self.bias, self.norm = reader.floats(conv.bias, outputs), None
        if norm is not None:
            tensors = (norm.weight, norm.bias, norm.running_mean, norm.running_var)
            self.norm = (*(reader.floats(tensor, outputs) for tensor in tensors), norm.eps)
        if is_integer_convolution(w) and conv.padding_mode == "zeros" and not isinstance(conv.padding, str):
            self.geometry = Convolution(tuple(w.shape[2:]), conv.stride, conv.padding, conv.dilation, conv.groups)
            self.packed, self.input_format, self.dtype = w._contents.packed, w.input_format.name, w.dtype
        self.kernel_for = functools.lru_cache(_MOST_SHAPES)(self._kernel_for)

    def _kernel_for(self, shape: Shape, dtype: torch.dtype, device: torch.device) -> tuple[Run | None, object]:
        """With the shape, dtype and device of its result."""
        if not hasattr(self, "packed") or dtype != self.dtype or 0 in shape:
            return None, None
        try:
            problem = conv_problem(shape, dtype, device, self.packed, self.bias, self.input_format, self.geometry)
        except (TypeError, ValueError):  # The layer itself takes such an input, or says what is wrong with it.
            return None, None
        return conv_kernel(problem), (
            (shape[0], self.packed.shape[0], *self.geometry.output_size(shape[2:])),
            dtype,
            device,
        )

    def apply(self, x: Tensor, residual: Any, channels_last: bool | None) -> Tensor:
        """With `channels_last` None, it runs the layers as the model does."""
        if channels_last is None or type(x) is not Tensor or x.is_neg():
            return self._in_turn(x, residual)
        run, result = self.kernel_for(x.shape, x.dtype, x.device)
        if run is None:
            return self._in_float(in_memory_order(x, True), residual) if x.dim() == 4 else self._in_turn(x, residual)
        if residual is not None:
            if (
                type(residual) is not Tensor
                or (residual.shape, residual.dtype, residual.device) != result
                or residual.is_neg()
            ):
                return self._in_turn(x, residual)
            residual = in_memory_order(residual, True)
        finish = Finish(channels_last or not self.is_last, self.norm, residual, self.activation)
        y: Tensor = run(x if x.is_contiguous() else in_memory_order(x, True), self.packed, self.bias, finish)
        return y

    def _in_float(self, x: Tensor, residual: Any) -> Tensor:
        """For a small weight, such as a stem's, the norm costs less in the weight than in the result."""
        conv, w = self.layers[0], self.layers[0].weight
        is_plain = isinstance(w, QTensor) and not is_integer_convolution(w) and conv.padding_mode == "zeros"
        if not (is_plain and self.norm and type(conv) is nn.Conv2d and x.dtype == w.dtype == torch.float32):
            return self._in_turn(x, residual)
        gain, shift, mean, variance, epsilon = self.norm
        factor = (variance + epsilon).rsqrt() * (1 if gain is None else gain)
        bias = factor * (-mean if self.bias is None else self.bias - mean) + (0 if shift is None else shift)
        weight = float_values(w).mul_(factor.view(-1, 1, 1, 1))
        y = F.conv2d(x, weight, bias, conv.stride, conv.padding, conv.dilation, conv.groups)
        if residual is not None:
            is_alike = type(residual) is Tensor and (residual.shape, residual.dtype) == (y.shape, y.dtype)
            y = y.add_(residual) if is_alike else y + residual
        return y.relu_() if self.activation == "relu" else ACTIVATIONS[self.activation](y) if self.activation else y

    def _in_turn(self, x: Tensor, residual: Any) -> Tensor:
        conv, norm = self.layers
        y: Tensor = conv(x) if norm is None else norm(conv(x))
        y = y if residual is None else y + residual
        return ACTIVATIONS[self.activation](y) if self.activation else y


class _Folding:
    """Rewrites one graph."""

    def __init__(self, reader: Weights, graph: fx.Graph) -> None:
        self.reader, self.graph = reader, graph
        self.fused: list[_Fused] = []
        self.layers = {
            node.target: reader.model.get_submodule(node.target) for node in graph.find_nodes(op="call_module")
        }
        with graph.inserting_after(next(iter(graph.nodes))):
            self.order = graph.placeholder("channels_last")
        for node in list(graph.nodes):
            if self._is_layer(node, (nn.Identity,)):
                node.replace_all_uses_with(node.args[0])
                graph.erase_node(node)
        for node in list(graph.nodes):
            if self._is_layer(node, _CONVOLUTIONS):
                self._fold_into(node)
            elif node.op == "call_method" and node.target == "view":  # It counts on the usual order in memory.
                with graph.inserting_before(node):
                    node.update_arg(0, graph.call_method("contiguous", node.args[:1]))

    def _is_layer(self, node: fx.Node | None, classes: tuple[type, ...]) -> bool:
        return bool(
            node and node.op == "call_module" and len(node.args) == 1 and type(self.layers[node.target]) in classes
        )

    def _activation(self, node: fx.Node | None) -> str | None:
        if node is None or len(node.args) != 1 or node.kwargs.keys() - {"inplace"}:
            return None
        return activation_of(self.layers[node.target]) if node.op == "call_module" else _ACTIVATIONS.get(node.target)

    def _fold_into(self, conv: fx.Node) -> None:
        chain, norm, residual = [conv], None, None

        def following() -> Any:
            return next(iter(chain[-1].users)) if len(chain[-1].users) == 1 else None

        layer = self.layers[node.target] if self._is_layer(node := following(), _NORMS) else None
        if layer is not None and not layer.training and layer.running_mean is not None:
            norm = layer
            chain.append(node)
        node = following()
        if node and node.target in (operator.add, torch.add) and not node.kwargs and len(node.all_input_nodes) == 2:
            (residual,) = set(node.args) - {chain[-1]}
            chain.append(node)
        if activation := self._activation(following()):
            chain.append(following())
        is_last = following() is not None and following().op == "output"
        self.fused.append(fused := _Fused(self.reader, self.layers[conv.target], norm, activation, is_last))

        def call(*arguments: Any) -> Tensor:  # A graph cannot name a method.
            return fused.apply(*arguments)

        with self.graph.inserting_after(chain[-1]):
            chain[-1].replace_all_uses_with(self.graph.call_function(call, (conv.args[0], residual, self.order)))
        for node in reversed(chain):
            self.graph.erase_node(node)


class FoldedForward(Replacement):
    """Its result lies in memory as its input does."""

    def prepare(self) -> tuple[Faster, Reliance]:
        check_no_hooks(self.module)
        backend = backend_for(next(self.module.parameters()).device)
        if backend is None or is_replaced_by_others(self.module):
            raise Unsupported("its forward has been replaced, or its device has no backend")
        folding = _Folding(Weights(self.module, backend, next(self.module.parameters()).device), trace(self.module))
        if not any(fused.norm or fused.activation for fused in folding.fused):
            raise Unsupported("no batch norm or activation follows its convolutions")
        graph, name = fx.GraphModule(folding.layers, folding.graph), next(iter(self.__signature__.parameters))
        is_faithful: bool | None = None

        def run(options: dict[str, Any]) -> Tensor | None:
            nonlocal is_faithful
            x = options.get(name)
            if (
                type(x) is not Tensor
                or len(options) > 1
                or x.dim() < 3
                or (x.requires_grad and torch.is_grad_enabled())
            ):
                return None
            try:
                if is_faithful is None:
                    is_faithful = self._is_faithful(graph, x)
                if not is_faithful:
                    return None
                y = graph.forward(x, channels_last := is_channels_last(x))
            except OtherBranch:
                return None
            return y if not isinstance(y, Tensor) or channels_last else y.contiguous()

        return run, Reliance()

    def _is_faithful(self, graph: fx.GraphModule, x: Tensor) -> bool:
        """Whether, before anything is folded, it gives the very bits that the module does and leaves its input alone.

        Tracing misses what code does only to real tensors, and writes in place that another name sees.
        """
        mine, theirs = x.clone(), x.clone()
        own, traced = self.__wrapped__(theirs), graph.forward(mine, None)
        is_same = isinstance(own, Tensor) and own.dtype == traced.dtype and torch.equal(own, traced)
        return is_same and torch.equal(theirs, x) and torch.equal(mine, x)


def folded_forwards(module: nn.Module) -> list[FoldedForward]:
    """One for each outermost module that can be traced, and has something to fold."""
    if not any(isinstance(layer, _CONVOLUTIONS) for child in module.children() for layer in child.modules()):
        return []
    forward = FoldedForward(module)
    try:
        forward.prepare()
    except Unsupported:
        return [found for child in module.children() for found in folded_forwards(child)]
    return [forward]
