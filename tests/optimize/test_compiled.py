"""`optimize(compile=True)`, for models with no native path."""

import copy
import dataclasses
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers as tf
from torch.torch_version import TorchVersion

import qruntime as qr
from qruntime._optimize import compiled
from qruntime_cpu.backend import make_backend
from tests.optimize.families import SIZES, WINDOW, falls_back, language_model, padded_batch, randomized, tokens


def starcoder(layers=2):
    model = randomized(
        tf.Starcoder2ForCausalLM(tf.Starcoder2Config(**SIZES | {"num_hidden_layers": layers}, sliding_window=WINDOW))
    )
    qr.quantize_model(model, "w4a16", method="round")
    return model


def generated(model, **options):
    return model.generate(max_new_tokens=12, **options)


@pytest.fixture
def graphs():
    """The graphs that get compiled, on a backend that only records them and has no native path."""
    found = []

    def compiler(graph, _, **options):
        found.append(graph)
        return graph.forward

    with qr.use_backend(dataclasses.replace(make_backend(), executor=None, compile_options={"backend": compiler})):
        yield found


def test_two_models_each_compile_one_step(graphs):
    models, batch = [starcoder(1), language_model("mixtral")], padded_batch(20)
    expected = [generated(model, **batch) for model in models]
    for model in models:
        report = qr.optimize(model, compile=True)
        assert report.path == "graph" and report.reason
    for _ in range(2):
        assert all(torch.equal(generated(model, **batch), own) for model, own in zip(models, expected, strict=True))
    assert len(graphs) == 2 and all("numbered_layer" in graph.code for graph in graphs)
    assert models[0].generation_config.cache_implementation is None


def test_other_calls_copies_and_changes(graphs):
    model, ids = starcoder(1), tokens(1, 5).repeat(1, 3)
    plain = copy.deepcopy(model)
    qr.optimize(model, compile=True)
    assert torch.equal(generated(model, inputs=ids, prompt_lookup_num_tokens=3), generated(plain, inputs=ids))
    assert torch.equal(generated(pickle.loads(pickle.dumps(model)), inputs=ids), generated(plain, inputs=ids))
    assert not graphs
    assert torch.equal(generated(model, inputs=ids, num_beams=2), generated(plain, inputs=ids, num_beams=2))
    assert len(graphs) == 1
    for each in (model, plain):
        each.model.layers[0].mlp.register_forward_hook(lambda *call: call[2] * -3)
    with falls_back(match="has a hook"):
        assert torch.equal(generated(model, inputs=ids), generated(plain, inputs=ids))


def test_what_cannot_be_compiled_says_why(graphs):
    assert "torch.compile takes" in qr.optimize(torch.nn.Linear(2, 2), compile=True).reason
    report = qr.optimize(language_model("llama-dynamic"), compile=True)
    assert report.path == "eager" and "does not compile whole" in report.reason


def test_the_native_path_comes_first():
    assert qr.optimize(language_model(), compile=True).path == "native"


@pytest.mark.full
def test_inductor():
    model, ids = starcoder(), tokens(1, 20)
    expected = generated(model, inputs=ids)
    assert qr.optimize(model, compile=True).path == "graph"
    assert torch.equal(generated(model, inputs=ids), expected)


def test_guidance_and_a_cache_that_grows(graphs, monkeypatch):
    model, ids = starcoder(1), tokens(1, 5)
    plain = copy.deepcopy(model)
    assert qr.optimize(model, compile=True).path == "graph"
    assert torch.equal(*(generated(each, inputs=ids, guidance_scale=1.5) for each in (model, plain)))
    monkeypatch.setattr("qruntime._optimize.compiled._SHORTEST_CACHE", 8)
    monkeypatch.setattr("qruntime._optimize.compiled._LONGEST_GUESS", 1)
    expected = generated(plain, inputs=ids)
    stop = [lambda written, _: torch.tensor([written.shape[1] == expected.shape[1]])]
    assert torch.equal(model.generate(ids, max_new_tokens=10**9, stopping_criteria=stop), expected)


def test_every_step_of_every_call_finds_its_cache_at_the_same_addresses(graphs, monkeypatch):
    """At any other, a GPU would record another graph, and keep it."""
    model, seen, compiled_step = starcoder(1), [], compiled._CompiledReplica._compiled

    def watched(twin, inputs, ids, cache):
        step = compiled_step(twin, inputs, ids, cache)
        seen.extend(value for value in vars(cache.layers[0]).values() if isinstance(value, torch.Tensor))
        return step

    plain = copy.deepcopy(model)
    qr.optimize(model, compile=True)
    monkeypatch.setattr(compiled._CompiledReplica, "_compiled", watched)
    for ids in (tokens(1, 5), tokens(1, 9)):
        assert torch.equal(*(generated(each, inputs=ids, num_beams=2) for each in (model, plain)))
    assert len({tensor.data_ptr() for tensor in seen}) <= 3 < len(seen)


def test_on_older_torch_another_thread_compiles_without_cuda_graphs(monkeypatch):
    monkeypatch.setattr(torch, "__version__", TorchVersion("2.11.0"))
    asked, ids = [], tokens(1, 5)

    def compiler(graph, _, options=None):
        asked.append((options or {}).get("triton.cudagraphs"))
        return graph.forward

    options = {"backend": compiler, "options": {"triton.cudagraphs": True}}
    backend, model = dataclasses.replace(make_backend(), executor=None, compile_options=options), starcoder(1)

    def answer():
        with qr.use_backend(backend):
            return generated(model, inputs=ids)

    with qr.use_backend(backend):
        qr.optimize(model, compile=True)
    expected = answer()
    with ThreadPoolExecutor(1) as thread:
        assert torch.equal(thread.submit(answer).result(), expected)
    assert asked == [True, False]


def test_the_mask_has_a_row_for_each_query_as_older_torch_npu_demands(monkeypatch):
    def attention(query, keys, values, mask, scale):
        assert mask.shape[2] == query.shape[2] == 3
        return query

    monkeypatch.setattr(compiled.F, "scaled_dot_product_attention", attention)
    query, keys = torch.ones(2, 6, 1, 8), torch.ones(2, 2, 5, 8)
    assert compiled._one_token_attention(None, query, keys, keys, torch.ones(2, 1, 1, 5))[0].shape == (2, 1, 6, 8)
