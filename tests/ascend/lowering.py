"""Compile with the real torchair, and stop at the graph that GE would be handed."""

from unittest import mock

import torch
import torch_npu
import torchair
from torchair._ge_concrete_graph import fx2ge_converter
from torchair._ge_concrete_graph.ge_ir_pb2 import DataType as ProtoType
from torchair.core import _torchair
from torchair.ge import DataType  # Not numbered like ProtoType.

_GE_TYPE_NAMES = {value: name for name, value in vars(DataType).items() if name.startswith("DT_")}


def lower(function, *arguments, dynamic=False, chip="Ascend910B1"):
    """With `dynamic`, the first argument's length is symbolic in each plain tensor; with "all", every size is."""
    graphs = []
    optimize = fx2ge_converter.GeConcreteGraph.optimize_graph_without_runtime

    def capture(self, *arguments, **options):
        optimize(self, *arguments, **options)
        graphs.append(self.graph)
        raise RuntimeError("stop before GE")

    if dynamic:
        arguments = [tensor.clone() if type(tensor) is torch.Tensor else tensor for tensor in arguments]
        for tensor in arguments:
            if type(tensor) is torch.Tensor and len(tensor) == len(arguments[0]):
                torch._dynamo.mark_dynamic(tensor, 0)  # Raises if anything pins the size.
    torch._dynamo.reset()
    with (  # The five questions that torchair would put to CANN, and the stop.
        mock.patch.object(fx2ge_converter, "initialize_graph_engine"),
        mock.patch.object(_torchair, "check_cann_compat", return_value=""),
        mock.patch.object(_torchair, "get_registered_ir_def", return_value=("SUCCESS", [], [], [])),
        mock.patch.object(torch_npu._C, "_is_gte_cann_version", return_value=True),
        mock.patch.object(torch_npu.npu, "get_device_name", return_value=chip),
        mock.patch.object(fx2ge_converter.GeConcreteGraph, "optimize_graph_without_runtime", capture),
        torch.no_grad(),
    ):
        backend = torchair.get_npu_backend(compiler_config=torchair.CompilerConfig())
        try:
            torch.compile(function, backend=backend, fullgraph=True, dynamic=dynamic == "all")(*arguments)
        except Exception:
            if not graphs:
                raise
    (graph,) = graphs
    rows_are_symbolic = any(-1 in node.output_desc[0].shape.dim for node in graph.op if node.type == "Data")
    assert rows_are_symbolic == bool(dynamic)
    return graph


def node_types(graph):
    return [node.type for node in graph.op]


def attributes(node):
    """Those that start with an underscore are torchair's own notes."""
    values = {name: value for name, value in node.attr.items() if not name.startswith("_")}
    fields = {name: value.WhichOneof("value") for name, value in values.items()}
    return {
        name: list(value.list.i) if fields[name] == "list" else getattr(value, fields[name])
        for name, value in values.items()
    }


def describe(graph, node_type):
    """The one node of this type: each input's `(port, producer, dtype, shape)`, the attributes, the outputs."""
    (node,) = [node for node in graph.op if node.type == node_type]
    by_name = {node.name: node for node in graph.op}
    inputs = []
    for port, edge in zip(node.input_desc, node.input, strict=True):
        name, _, index = edge.rpartition(":")
        if name not in by_name:  # An optional input that is left out.
            inputs.append((port.name, None, None, None))
            continue
        source = by_name[name]
        output = source.output_desc[int(index)]
        dtype, shape = ProtoType.Name(output.dtype), list(output.shape.dim)
        if source.type in ("Fill", "Cast"):  # A placeholder's dtype is on the Cast that feeds it.
            cast = by_name[source.input[1].rpartition(":")[0]] if source.type == "Fill" else source
            dtype, shape = _GE_TYPE_NAMES[cast.attr["dst_type"].i], None
        inputs.append((port.name, source.name if source.type == "Data" else source.type, dtype, shape))
    return inputs, attributes(node), [port.name for port in node.output_desc]
