"""Everything that `generate` does, and the cache."""

import copy
import pickle
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers as tf

import qruntime as qr
from qruntime_cpu import _native
from tests.optimize.families import (
    assert_close,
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
    return model.generate(max_new_tokens=16, **options)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("name", ["llama", "gemma3"])
def test_generates_the_same_tokens(name, mode):
    (model, plain), options = optimized_and_plain(language_model(name)), padded_batch(20) | MODES[mode]
    with native_calls() as calls:
        assert torch.equal(generated(model, **options), generated(plain, **options))
    assert len(calls) >= 16


@pytest.mark.parametrize("name", ["llama", "gemma3"])
def test_speculative_decoding(name):
    (model, plain), ids = optimized_and_plain(language_model(name)), tokens(1, 6).repeat(1, 4)
    expected, (assistant, _) = generated(plain, inputs=ids), optimized_and_plain(language_model("mistral"))
    for options in (dict(prompt_lookup_num_tokens=4), dict(assistant_model=assistant)):
        with native_calls() as calls:
            assert torch.equal(generated(model, inputs=ids, **options), expected)
        assert calls


@pytest.mark.parametrize("name", ["llama", "gemma3"])
def test_a_cache_passes_between_turns_copies_and_models(name):
    (model, plain), ids = optimized_and_plain(language_model(name)), tokens(1, 500)
    expected, cache = plain(ids).logits, tf.DynamicCache(config=model.config)
    turns = (model, plain, model, model, plain, model)
    for runner, begin, end in zip(turns, (0, 20, 90, 91, 480, 481), (20, 90, 91, 480, 481, 500), strict=True):
        cache = pickle.loads(pickle.dumps(copy.deepcopy(cache)))
        with torch.inference_mode(begin == 90), torch.no_grad():
            assert_close(runner(ids[:, begin:end], past_key_values=cache).logits, expected[:, begin:end])
    assert isinstance(cache, tf.Cache) and cache.get_seq_length() == 500


def test_a_cache_can_be_cropped_reordered_read_and_reset():
    (model, plain), ids = optimized_and_plain(language_model()), tokens(3, 70)
    results = []
    for runner in (model, plain):
        cache = runner(ids).past_key_values
        cache.crop(-10)
        cache.batch_repeat_interleave(2)
        cache.reorder_cache(torch.tensor([5, 0, 0]))
        logits, keys = runner(ids[:, :5], past_key_values=cache).logits, cache.layers[1].keys
        cache.reset()
        results.append((logits, keys, runner(ids[:1], past_key_values=cache).logits))
    for found, expected in zip(*results, strict=True):
        assert_close(found, expected)


def test_a_sliding_window_lets_go_of_old_positions():
    model, _ = optimized_and_plain(language_model("gemma3"))
    cache = model(tokens(1, 2000), logits_to_keep=1).past_key_values
    sliding, full = (layer.tiles.memory.nbytes for layer in cache.layers)
    assert sliding < full / 2
    with pytest.raises(RuntimeError, match="let go"):
        cache.crop(-1500)


@pytest.mark.parametrize("bad", [-1, 96, 2**40])
def test_a_bad_id_is_refused_and_leaves_the_cache(bad):
    (model, plain), ids = optimized_and_plain(language_model("gemma3")), tokens(1, 1300)
    cache, spoiled = model(ids[:, :30]).past_key_values, ids[:, 30:].clone()
    spoiled[0, -1] = bad
    with pytest.raises(IndexError, match=f"the id {bad} is outside an embedding of 96 rows"):
        model(spoiled, past_key_values=cache)
    assert_close(model(ids[:, 30:33], past_key_values=cache).logits, plain(ids[:, :33]).logits[:, 30:])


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
        model(tokens(1, 1), past_key_values=other(tokens(1, 5)).past_key_values)
    cache = model(tokens(2, 5)).past_key_values
    with pytest.raises(ValueError, match="holds 2 sequences"):
        model(tokens(3, 1), past_key_values=cache)
    cache.layers.pop()
    with pytest.raises(ValueError, match="it has 1 layers"):
        model(tokens(2, 1), past_key_values=cache)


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
    model, _ = optimized_and_plain(language_model(scheme=None))
    model.model.layers = torch.nn.ModuleList(list(model.model.layers) * 2000)
    model.config.num_hidden_layers, real, lengths = 4000, _native.blocks, []

    def timed(plan, step):
        step[-1].fill_(torch.nan)
        signal.setitimer(signal.ITIMER_REAL, 0.01)
        try:
            real(plan, step)
        finally:
            lengths.append(step[-1].isfinite().sum())

    monkeypatch.setattr(_native, "blocks", timed)
    previous, cache = signal.signal(signal.SIGALRM, signal.default_int_handler), tf.DynamicCache()
    try:
        with pytest.raises(KeyboardInterrupt):
            model(tokens(1, 570), past_key_values=cache)
    finally:
        signal.signal(signal.SIGALRM, previous)
    assert lengths == [0] and cache.get_seq_length() == 0
