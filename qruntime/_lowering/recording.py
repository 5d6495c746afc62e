"""From a graph that Dynamo has captured to one of ATen operators for given shapes, with no writes in place.

`make_fx` does the same, but takes ten times as long, and patches every module of the process meanwhile.
"""

import operator
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.utils.weak import WeakIdKeyDictionary

from qruntime._lowering.weights import Unsupported
from qruntime._ops.registration import PLAIN_TYPES
from qruntime._torch_internals import TorchDispatchMode, tree_map_only, written_arguments

aten = torch.ops.aten


class _Recorder(TorchDispatchMode):
    """A node's `meta["like"]` has its shape, strides and dtype. A constant is a placeholder with `meta["tensor"]`."""

    def __init__(self, inputs: Sequence[Tensor]) -> None:
        super().__init__()
        self.graph, self.nodes = fx.Graph(), WeakIdKeyDictionary()
        self.inputs = [self._add(tensor, self.graph.placeholder("x")) for tensor in inputs]

    def _add(self, tensor: Tensor, node: fx.Node) -> fx.Node:
        if type(tensor) not in PLAIN_TYPES or tensor.layout != torch.strided or not tensor.is_cpu:
            raise Unsupported(f"it computes with a {type(tensor).__name__} that is not dense, or not on the CPU")
        node.meta["like"] = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")
        self.nodes[tensor] = node
        return node

    def node_of(self, tensor: Tensor) -> fx.Node:
        if tensor not in self.nodes:
            self._add(tensor, self.graph.placeholder("constant")).meta["tensor"] = tensor
        node: fx.Node = self.nodes[tensor]
        return node

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(kind not in PLAIN_TYPES for kind in types):  # A QTensor comes back as operators on its parts.
            return NotImplemented
        func, kwargs = aten.clone.default if func is aten.lift_fresh.default else func, kwargs or {}
        masks = func is aten.index.Tensor and any(i is not None and i.dtype.itemsize == 1 for i in args[1])
        is_sized_by_values = masks if func is aten.index.Tensor else torch.Tag.dynamic_output_shape in func.tags
        if is_sized_by_values or torch.Tag.data_dependent_output in func.tags:
            raise Unsupported(f"what it does depends on the values of a tensor ({func})")
        node = self.graph.call_function(func, *tree_map_only(Tensor, self.node_of, (args, kwargs)))
        if func is aten.as_strided_.default and self.nodes[args[0]].op == "call_function":
            node.target = aten.as_strided.default  # Pooling restrides its own result where the channels are last.
        elif written_arguments(func, args, kwargs):
            # All that is left of the writes to an input is one copy at the end. Another input might have seen them.
            if func is not aten.copy_.default or self.inputs != [node.args[0]]:
                raise Unsupported("it writes to a tensor of its own, or to one of several inputs")
            return args[0]
        result = func(*args, **kwargs)
        if isinstance(result, Tensor):
            self._add(result, node)
        for index, item in enumerate(result) if isinstance(result, tuple | list) else ():
            if isinstance(item, Tensor):
                self._add(item, self.graph.call_function(operator.getitem, (node, index)))
        return result


def record(function: Callable[..., Any], arguments: Sequence[Any], inputs: Collection[int]) -> fx.Graph:
    """Runs the function once, to no effect. The arguments at `inputs` become the graph's first placeholders."""
    plain = {index: each for index, each in enumerate(arguments) if type(each) in PLAIN_TYPES}

    def call(given: dict[int, Tensor]) -> Any:
        return function(*(given.get(index, each) for index, each in enumerate(arguments)))

    recorder = _Recorder([arguments[index] for index in inputs])
    with torch.inference_mode(False), torch.no_grad(), torch.random.fork_rng([], device_type="cpu"), recorder:
        result = torch.func.functionalize(call)(plain)
    recorder.graph.output(tree_map_only(Tensor, recorder.node_of, result))
    recorder.graph.eliminate_dead_code()
    return recorder.graph
