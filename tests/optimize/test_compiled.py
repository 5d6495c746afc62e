"""`optimize(compile=True)`, for models with no native path."""

import copy
import dataclasses
import pickle

import pytest
import torch
import transformers as tf

import qruntime as qr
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
