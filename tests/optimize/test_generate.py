"""Everything that `generate` does, and the cache."""

import copy
import pickle
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers as tf

import qruntime as qr
from qruntime._program import Batch, LinearOp, Node, Program, Projection, Value
from qruntime_cpu import _native
from qruntime_cpu.backend import make_backend
from tests.optimize.families import (
    assert_close,
    bytes_of,
    language_model,
    native_calls,
    optimized_and_plain,
    padded_batch,
    tokens,
)

MODES = {
    "greedy": {},
    "sampled": dict(do_sample=True, top_k=5, num_return_sequences=2),
    "beams": dict(num_beams=3),
    "chunked": dict(prefill_chunk_size=7),
    "no cache": dict(use_cache=False),
}


def generated(model, **options):
    torch.manual_seed(1)
    return model.generate(max_new_tokens=16, suppress_tokens=[0], **options)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("name", ["llama", "gemma3", "qwen3_5"])
def test_generates_the_same_tokens(name, mode):
    (model, plain), options = optimized_and_plain(language_model(name)), padded_batch(20) | MODES[mode]
    with native_calls() as calls:
        assert torch.equal(generated(model, **options), generated(plain, **options))
    assert len(calls) >= 16


@pytest.mark.parametrize("name", ["llama", "gemma3", "qwen3_5"])
def test_speculative_decoding(name):
    (model, plain), ids = optimized_and_plain(language_model(name)), tokens(1, 6).repeat(1, 4)
    expected, (assistant, _) = generated(plain, inputs=ids), optimized_and_plain(language_model("mistral"))
    for options in (dict(prompt_lookup_num_tokens=4), dict(assistant_model=assistant)):
        with native_calls() as calls:
            assert torch.equal(generated(model, inputs=ids, **options), expected)
        assert calls


@pytest.mark.parametrize("name", ["llama", "gemma3", "qwen3_5"])
def test_a_cache_passes_between_turns_copies_and_models(name):
    (model, plain), ids = optimized_and_plain(language_model(name)), tokens(1, 500)
    expected, cache = plain(ids).logits, tf.DynamicCache(config=model.config)
    turns = (model, plain, model, model, plain, model)
    for runner, begin, end in zip(turns, (0, 20, 90, 91, 480, 481), (20, 90, 91, 480, 481, 500), strict=True):
        cache = pickle.loads(pickle.dumps(copy.deepcopy(cache)))
        with torch.inference_mode(begin == 90), torch.no_grad():
            assert_close(runner(ids[:, begin:end], cache=cache).logits, expected[:, begin:end])
    assert isinstance(cache, tf.Cache) and cache.get_seq_length() == 500


def test_a_cache_can_be_cropped_reordered_read_and_reset():
    (model, plain), ids = optimized_and_plain(language_model()), tokens(3, 70)
    results = []
    for runner in (model, plain):
        cache = runner(ids).cache
        cache.crop(-10)
        cache.batch_repeat_interleave(2)
        cache.reorder_cache(torch.tensor([5, 0, 0]))
        logits, keys = runner(ids[:, :5], cache=cache).logits, cache.layers[1].keys
        cache.reset()
        results.append((logits, keys, runner(ids[:1], cache=cache).logits))
    for found, expected in zip(*results, strict=True):
        assert_close(found, expected)


def test_a_sliding_window_lets_go_of_old_positions():
    model, _ = optimized_and_plain(language_model("gemma3"))
    cache = model(tokens(1, 4000), logits_to_keep=1).cache
    sliding, full = (bytes_of(cache, layer) for layer in (0, 1))
    assert sliding < full / 2
    with pytest.raises(RuntimeError, match="let go"):
        cache.crop(-1500)


@pytest.mark.parametrize("bad", [-1, 96, 2**40])
def test_a_bad_id_is_refused_and_leaves_the_cache(bad):
    (model, plain), ids = optimized_and_plain(language_model("gemma3")), tokens(1, 1300)
    cache, spoiled = model(ids[:, :30]).cache, ids[:, 30:].clone()
    spoiled[0, -1] = bad
    with pytest.raises(IndexError, match=f"the id {bad} is outside an embedding of 96 rows"):
        model(spoiled, cache=cache)
    assert_close(model(ids[:, 30:33], cache=cache).logits, plain(ids[:, :33]).logits[:, 30:])


def test_gpt2_refuses_positions_past_its_table():
    model, _ = optimized_and_plain(language_model("gpt2"))
    with pytest.raises(IndexError, match="1024 rows"):
        model(tokens(1, 1025))


@pytest.mark.parametrize("is_native", [False, True])
def test_the_cache_of_another_model_or_batch_is_refused(is_native):
    (model, _), other = optimized_and_plain(language_model()), language_model("qwen3")
    if is_native:
        qr.optimize(other)
    with pytest.raises(ValueError, match="another model's"):
        model(tokens(1, 1), cache=other(tokens(1, 5)).cache)
    cache = model(tokens(2, 5)).cache
    with pytest.raises(ValueError, match="holds 2 sequences"):
        model(tokens(3, 1), cache=cache)
    cache.layers.pop()
    with pytest.raises(ValueError, match="it has 1 layers"):
        model(tokens(2, 1), cache=cache)


def test_threads_share_a_model():
    model, _ = optimized_and_plain(language_model("mixtral", "w4a8"))
    prompts = [tokens(1, 10 + i) for i in range(6)]
    with ThreadPoolExecutor(3) as pool:
        answers = list(pool.map(lambda ids: model.generate(ids, max_new_tokens=20), prompts))
    assert all(
        torch.equal(answer, model.generate(ids, max_new_tokens=20))
        for ids, answer in zip(prompts, answers, strict=True)
    )


@pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="needs a timer signal")
def test_a_signal_ends_a_long_native_call(monkeypatch):
    x = Value(4096)
    nodes, weight = [], Projection(torch.eye(4096))
    for _ in range(3000):
        nodes.append(Node.of(LinearOp(nodes[-1].outputs[0] if nodes else x, weight)))
    run = make_backend().executor.bind(Program({"x": x}, tuple(nodes), {"y": nodes[-1].outputs[0]}))
    real, written = _native.run_plan, []

    def timed(*arguments):
        output = arguments[-1][-1].fill_(torch.nan)
        signal.setitimer(signal.ITIMER_REAL, 0.01)
        try:
            real(*arguments)
        finally:
            written.append(output.isfinite().sum())

    monkeypatch.setattr(_native, "run_plan", timed)
    previous = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            run({"x": torch.ones(1, 4096)}, Batch({"tokens": (1,)}))
    finally:
        signal.signal(signal.SIGALRM, previous)
    assert written == [0]


@pytest.mark.parametrize("name", ["gemma3", "qwen3_5"])
@pytest.mark.parametrize(("length", "finished_calls"), [(1, 1), (1300, 2)])
def test_an_interrupted_call_leaves_the_cache_as_it_was(monkeypatch, name, length, finished_calls):
    (model, plain), ids = optimized_and_plain(language_model(name)), tokens(1, 33)
    cache, real, calls = model(ids[:, :30]).cache, _native.run_plan, []

    def interrupted(*arguments):
        calls.append(real(*arguments))
        if len(calls) == finished_calls:
            raise KeyboardInterrupt

    monkeypatch.setattr(_native, "run_plan", interrupted)
    with pytest.raises(KeyboardInterrupt):
        model(tokens(1, length), cache=cache)
    assert_close(model(ids[:, 30:], cache=cache).logits, plain(ids).logits[:, 30:])


@pytest.mark.parametrize("name", ["llama", "gemma3", "qwen3_5"])
def test_copies_of_a_cache_go_their_own_ways(name):
    (model, plain), ids = optimized_and_plain(language_model(name)), tokens(1, 90)
    first = model(ids[:, :70]).cache
    shallow, deep = copy.copy(first), copy.deepcopy(first)
    shallow.layers = [copy.copy(layer) for layer in first.layers]
    branches = [(cache, torch.cat([ids[:, :70], tokens(1, 8)], 1)) for cache in (first, shallow, deep)]
    for begin, end in ((70, 75), (75, 78)):
        for cache, own in branches:
            assert_close(model(own[:, begin:end], cache=cache).logits, plain(own).logits[:, begin:end])


def test_a_saved_cache_holds_only_what_was_written():
    (model, plain), ids = optimized_and_plain(language_model("qwen3_5")), tokens(1, 3)
    ours, own = (len(pickle.dumps(each(ids).cache)) for each in (model, plain))
    assert ours <= own * 1.1


@pytest.mark.parametrize("name", ["gemma3", "qwen3_5"])
@pytest.mark.parametrize("is_read", [False, True])
def test_a_recording_cache_can_be_cropped(name, is_read):
    (model, plain), ids = optimized_and_plain(language_model(name)), tokens(2, 90)
    cache = model(ids[:, :80]).cache
    cache.activate_past_recording(recurrent_states_to_keep=4)
    model(torch.cat([ids[:, 80:82], tokens(2, 2)], 1), cache=cache)
    model(tokens(2, 1), cache=cache)
    cache = pickle.loads(pickle.dumps(cache)) if is_read else cache
    cache.crop(-3)
    assert_close(model(ids[:, 82:], cache=cache).logits, plain(ids).logits[:, 82:])


@pytest.mark.parametrize("name", ["llama", "gemma3", "qwen3_5"])
def test_a_padded_cache_passes_between_the_two_paths(name):
    (model, plain), batch = optimized_and_plain(language_model(name)), padded_batch()
    ids, mask = batch.values()
    expected, cache = plain(**batch).logits, None
    for runner, begin, end in zip((plain, model, plain, model), (0, 27, 30, 31), (27, 30, 31, 40), strict=True):
        output = runner(ids[:, begin:end], attention_mask=mask[:, :end], cache=cache)
        cache = output.cache
        assert_close(output.logits[:, -1], expected[:, end - 1])


def test_tokens_that_a_mask_hides_for_a_while_come_back():
    pair, ids, results = optimized_and_plain(language_model()), tokens(1, 22), []
    for model in pair:
        cache = model(ids[:, :20]).cache
        hiding = model(ids[:, 20:21], attention_mask=(torch.arange(21) % 3 != 0).long()[None], cache=cache).logits
        results.append(torch.cat([hiding, model(ids[:, 21:], cache=cache).logits], 1))
    assert_close(*results)


@pytest.mark.parametrize("name", ["gemma3", "qwen3_5"])
@pytest.mark.parametrize("options", [{}, dict(num_beams=2), dict(prompt_lookup_num_tokens=3)], ids=str)
def test_generate_never_copies_the_cache_out(monkeypatch, name, options):
    model, _ = optimized_and_plain(language_model(name))
    monkeypatch.setattr("qruntime._optimize.cache.export_layer", None)
    assert generated(model, inputs=tokens(1, 6).repeat(1, 4), **options).shape == (1, 40)
