"""`optimize(compile=True)` under the real `npugraph_ex`. The graph that it would capture runs on the CPU models."""

import types

import torch

import qruntime as qr
from qruntime_ascend.graph import tracing
from tests.model.zoo import language_model


def test_the_compiled_step_goes_through_npugraph_ex(calls, monkeypatch):
    """For a model that has no program."""
    from npugraph_ex import npu_fx_compiler

    monkeypatch.setattr("qruntime._optimize.optimizing.family_of", lambda module: None)
    graphs = []
    monkeypatch.setattr(npu_fx_compiler, "_CompiledFxGraph", lambda graph, _: graphs.append(graph) or graph.fx_graph)
    monkeypatch.setattr(torch.npu, "current_stream", lambda: types.SimpleNamespace(stream_id=0))
    monkeypatch.setattr(torch.npu, "current_device", lambda: 0)
    monkeypatch.setattr(tracing, "_device_types", {"cpu"})
    model, ids = language_model("qwen3_moe").to(torch.bfloat16), torch.tensor([[3, 4, 5]])
    qr.quantize_model(model, "w8a8", method="round")
    options = {"max_new_tokens": 3, "do_sample": False}
    expected = model.generate(ids, **options)

    report = qr.optimize(model, compile=True)
    assert report.path == "graph", report.reason
    assert torch.equal(model.generate(ids, **options), expected)
    (graph,) = graphs
    assert any("npu_moe_init_routing" in str(node.target) for node in graph.fx_graph.graph.nodes)
    # What it does not take for a parameter, it copies on every step.
    codes = {index for index, tensor in enumerate(graph._meta_inputs) if tensor.dtype == torch.int8}
    assert codes and codes <= set(graph._aclgraph_cache_info.parameter_user_inputs)
