"""Encoder-decoder models on the native path."""

import copy
import pickle

import pytest
import torch
import transformers as tf

import qruntime as qr
from tests.optimize.families import (
    assert_close,
    errors,
    falls_back,
    native_calls,
    optimized_and_plain,
    randomized,
    tokens,
)

T5 = dict(vocab_size=96, d_model=64, d_kv=24, d_ff=96, num_layers=3, num_decoder_layers=2, num_heads=4)
T5 |= dict(relative_attention_num_buckets=8, relative_attention_max_distance=20, decoder_start_token_id=0)
WHISPER = dict(vocab_size=96, d_model=64, encoder_layers=1, decoder_layers=2, max_source_positions=70, init_std=0.12)
WHISPER |= dict(encoder_attention_heads=4, decoder_attention_heads=2, encoder_ffn_dim=96, decoder_ffn_dim=96)
WHISPER |= dict(pad_token_id=0, bos_token_id=1, eos_token_id=2, decoder_start_token_id=1, begin_suppress_tokens=None)
MODELS = {
    "t5": lambda: tf.T5ForConditionalGeneration(tf.T5Config(**T5)),
    "mt5": lambda: tf.MT5ForConditionalGeneration(tf.MT5Config(**T5)),
    "umt5": lambda: tf.UMT5ForConditionalGeneration(tf.UMT5Config(**T5)),
    "whisper": lambda: tf.WhisperForConditionalGeneration(tf.WhisperConfig(**WHISPER)),
}


def pair(name, dtype=torch.float32, **options):
    model = randomized(MODELS[name]()).to(dtype)
    for title, parameter in model.named_parameters():
        if "relative_attention_bias" in title:
            parameter.data.normal_()
    qr.quantize_model(model, "w8a16", method="round")
    return optimized_and_plain(model, **options)


def source(model):
    if model.main_input_name == "input_features":
        return {"input_features": torch.randn(3, 80, 140, dtype=model.dtype)}
    mask = (torch.arange(70) < torch.tensor([[70], [9], [65]])).long()
    return {"input_ids": tokens(3, 70) * mask, "attention_mask": mask}


@pytest.mark.parametrize("name", ["t5", "umt5", "whisper", pytest.param("mt5", marks=pytest.mark.full)])
def test_matches_its_own_forward_over_steps(name):
    (model, plain), ids, cache = pair(name), tokens(3, 250), None
    inputs = source(model)
    assert {part.path for part in qr.optimize(model).parts.values()} == {"native"}
    expected = plain(**inputs, decoder_input_ids=ids, output_hidden_states=True)
    for start, end in ((0, 200), (200, 201), (201, 250)):
        with native_calls() as calls:
            found = model(**inputs, decoder_input_ids=ids[:, start:end], cache=cache)
        assert start == 0 or len(calls) == 2  # The encoder and the decoder: the context's keys are in the cache.
        assert_close(found.logits, expected.logits[:, start:end])
        cache = found.cache
    whole = model(**inputs, decoder_input_ids=ids, output_hidden_states=True, use_cache=False)
    assert whole.cache is None
    for pair_of_states in zip(whole.decoder_hidden_states, expected.decoder_hidden_states, strict=True):
        assert_close(*pair_of_states)
    loss, own_loss = (each(**inputs, labels=ids, return_dict=False)[0] for each in (model, plain))
    assert abs(loss - own_loss) < 2**-9 * own_loss


@pytest.mark.parametrize("name", ["t5", "whisper"])
def test_beams_share_one_context_and_caches_pass_both_ways(name):
    model, plain = pair(name)
    inputs, ids = source(model), tokens(12, 6)
    options = dict(num_beams=4, max_new_tokens=6, min_new_tokens=6, return_dict_in_generate=True, output_scores=True)
    found, expected = (tf.GenerationMixin.generate(each, **inputs, **options) for each in (model, plain))
    assert torch.equal(found.sequences, expected.sequences)
    assert len(set(found.cache.cross_attention_cache.layers[0].view.pasts)) == 3

    inputs = {key: value.repeat_interleave(4, 0) for key, value in inputs.items()} | {"decoder_input_ids": ids}
    logits = plain(**inputs, cache=copy.deepcopy(expected.cache)).logits
    for each, cache in (
        (model, copy.deepcopy(found.cache)),
        (model, expected.cache),
        (plain, copy.deepcopy(found.cache)),
    ):
        assert_close(each(**inputs, cache=cache).logits, logits)
    assert_close(model(**inputs, cache=pickle.loads(pickle.dumps(found.cache))).logits, logits)

    inputs = source(model) | {"decoder_input_ids": ids[:3]}
    cache = model(**source(model), decoder_input_ids=ids[3:6]).cache
    cache.reset()
    assert_close(model(**inputs, cache=cache).logits, plain(**inputs).logits)


def test_padding_in_the_decoder_and_calls_that_fall_back():
    model, plain = pair("t5")
    mask = (torch.arange(30) >= torch.tensor([[0], [7], [29]])).long()
    inputs = source(model) | {"decoder_input_ids": tokens(3, 30), "decoder_attention_mask": mask}
    assert_close(*(each(**inputs).logits[mask == 1] for each in (model, plain)))
    inputs["decoder_attention_mask"] = mask.flip(1)
    with falls_back(match="padding after a token"):
        assert_close(model(**inputs).logits, plain(**inputs).logits)
    del inputs["decoder_attention_mask"]
    for each in (model, plain):
        each.set_attn_implementation("eager")
    with falls_back(match="output_attentions"):
        found, expected = (each(**inputs, output_attentions=True).cross_attentions for each in (model, plain))
    assert torch.equal(found[1], expected[1])


def test_a_16_bit_model_with_an_int8_cache():
    model, plain = pair("whisper", torch.bfloat16, cache_format="int8")
    inputs = source(model) | {"decoder_input_ids": tokens(3, 5)}
    found = model(**inputs)
    assert errors(found.logits, plain(**inputs).logits).max() < 16 * torch.finfo(torch.bfloat16).eps
    assert set(found.cache.cross_attention_cache.layers[0].view.store.dtypes.values()) == {torch.int8}


def test_tokens_are_suppressed_without_a_search_of_the_vocabulary(monkeypatch):
    model, plain = pair("whisper")
    options = dict(suppress_tokens=[5, 40, 96, 500], begin_suppress_tokens=[7], min_new_tokens=2, max_new_tokens=4)
    options |= source(model) | dict(return_dict_in_generate=True, output_scores=True)
    expected = tf.GenerationMixin.generate(plain, **options).scores
    searched, isin = [], torch.isin
    monkeypatch.setattr(torch, "isin", lambda x, *rest: searched.append(x.numel()) or isin(x, *rest))
    for each in (model, copy.deepcopy(model)):
        found = tf.GenerationMixin.generate(each, **options).scores
        assert torch.equal(torch.stack(found).isinf(), torch.stack(expected).isinf())
    assert [int(scores[0].isinf().sum()) for scores in found] == [4, 3, 2, 2] and 96 not in searched
