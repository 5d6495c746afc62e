"""The native path gives what each family's own forward gives."""

import pytest
import torch
import transformers as tf

import qruntime as qr
from tests.optimize.families import (
    CLOSE,
    CONFIGS,
    SIZES,
    assert_close,
    bytes_of,
    errors,
    falls_back,
    language_model,
    native_calls,
    optimized_and_plain,
    padded_batch,
    randomized,
    tokens,
)


def logits_in_pieces(model, batch, ends=(25, 29, 30, 40)):
    """Of the tokens that are not padding: a prompt past the window, then a few tokens, one, and more."""
    ids, mask = batch["input_ids"], batch["attention_mask"]
    positions, cache, found = (mask.cumsum(1) - 1).clamp(min=0), None, []
    for begin, end in zip((0, *ends), ends, strict=False):
        inputs = dict(attention_mask=mask[:, :end], position_ids=positions[:, begin:end], cache=cache)
        output = model(ids[:, begin:end], **inputs)
        cache = output.cache
        found.append(output.logits)
    return torch.cat(found, 1)[mask.bool()]


def compare(model, **options):
    (model, plain), batch = optimized_and_plain(model, **options), padded_batch()
    with native_calls() as calls:
        found = logits_in_pieces(model, batch)
    assert len(calls) == 4
    return errors(found, logits_in_pieces(plain, batch))


def worst(token_errors, model, rerouted):
    """Of all tokens. But a rounding may flip a router's or an indexer's choice, for up to the share `rerouted`."""
    chooses = any("expert" in name or "indexer" in name for name, _ in model.named_parameters())
    return token_errors.quantile(1 - rerouted if chooses else 1)


@pytest.mark.parametrize("name", CONFIGS)
@pytest.mark.parametrize("scheme", ["w4a16", pytest.param(None, marks=pytest.mark.full)])
def test_a_padded_batch_in_pieces(name, scheme):
    assert compare(language_model(name, scheme)).max() < CLOSE


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize(
    "name", [n if n in ("gemma3", "gpt2", "gpt_oss") else pytest.param(n, marks=pytest.mark.full) for n in CONFIGS]
)
def test_16_bit_models(name, dtype):
    """The model's own forward rounds after every step, and may then route a token elsewhere."""
    model = language_model(name, dtype=dtype, skip="*.0.*")
    assert worst(compare(model), model, rerouted=0.5) < 8 * torch.finfo(dtype).eps


@pytest.mark.parametrize(
    ("scheme", "options", "step"),
    [
        ("w4a8", {}, 1 / 127),
        ("w8a8", {"embeddings": True}, 1 / 127),
        ("int5-g32", {"input_format": "int8-g32", "overrides": {"*.k_proj": "nf4", "*.v_proj": "w8a8"}}, 1 / 127),
        ("w8a8", {"static_inputs": True, "calibration": [torch.arange(90).view(2, 45)]}, 1 / 64),
        ("mxfp4", {"input_format": "int8-tensor", "skip": "*.experts.down_proj"}, 1 / 64),
        ("w8a8-fp8", {}, 1 / 32),
    ],
)
@pytest.mark.parametrize("name", ["qwen3", "mixtral"])
def test_quantized_inputs_and_mixed_formats(name, scheme, options, step):
    """An input near a tie may round the other way, which moves it by one step."""
    found = compare(model := language_model(name, scheme, **options))
    assert found.quantile(0.9) < 4 * step and worst(found, model, rerouted=0.05) < 8 * step


def test_the_int8_cache_is_close_and_half_the_size():
    found = compare(language_model("qwen3"), cache_format="int8")
    assert found.median() > CLOSE / 8 and found.max() < 4 / 127
    model, sizes = language_model("qwen3"), []
    for cache_format in (None, "int8"):
        qr.optimize(model, cache_format=cache_format)
        sizes.append(bytes_of(model(tokens(1, 9)).cache, 1))
    assert sizes[1] / sizes[0] == (32 + 4) / (64 + 4)  # Each head has a scale.


@pytest.mark.parametrize("name", ["gemma3", "gpt2", "olmoe"])
def test_a_prompt_that_takes_several_pieces(name):
    (model, plain), ids = optimized_and_plain(language_model(name)), tokens(2, 700)
    with native_calls() as calls:
        whole, last = model(ids).logits, model(ids, logits_to_keep=300).logits
    assert len(calls) > 2
    assert errors(whole, plain(ids).logits).quantile(0.99) < CLOSE
    assert errors(last, whole[:, -300:]).quantile(0.99) < CLOSE


@pytest.mark.parametrize("name", ["granite", "gemma3", "gpt2"])
def test_embeddings_in_place_of_ids(name):
    (model, plain), x = optimized_and_plain(language_model(name)), torch.randn(2, 9, 64)
    with native_calls() as calls:
        assert_close(model(inputs_embeds=x).logits, plain(inputs_embeds=x).logits)
    assert calls


def test_other_heads_and_labels_use_the_base_models_path():
    classifier = randomized(tf.LlamaForSequenceClassification(CONFIGS["llama"]()))
    for (model, plain), options in (
        (optimized_and_plain(classifier), {}),
        (optimized_and_plain(language_model()), {"labels": tokens(2, 9)}),
    ):
        ids = tokens(2, 9)
        with native_calls() as calls:
            assert_close(model(ids, **options).logits, plain(ids, **options).logits)
        assert len(calls) == 1


def test_multimodal_gemma_on_text():
    vision = dict(
        hidden_size=16, intermediate_size=16, num_hidden_layers=1, num_attention_heads=2, image_size=8, patch_size=4
    )
    config = tf.Gemma3Config(text_config=CONFIGS["gemma3"]().to_dict(), vision_config=vision, mm_tokens_per_image=4)
    (model, plain), ids = optimized_and_plain(randomized(tf.Gemma3ForConditionalGeneration(config))), tokens(1, 20)
    with native_calls() as calls:
        assert_close(model(ids, token_type_ids=torch.zeros_like(ids)).logits, plain(ids).logits)
    assert len(calls) == 1


def test_the_same_bits_on_any_number_of_threads():
    model = tf.LlamaForCausalLM(
        tf.LlamaConfig(
            vocab_size=96,
            hidden_size=256,
            intermediate_size=512,
            num_hidden_layers=2,
            num_attention_heads=4,
            num_key_value_heads=2,
        )
    ).eval()
    qr.quantize_model(model, "w4a8", method="round")
    assert qr.optimize(model).path == "native"
    ids, before, results = tokens(1, 400), torch.get_num_threads(), []
    try:
        for threads in (1, 2, 5):
            torch.set_num_threads(threads)
            prompt = model(ids[:, :-1])
            results.append(torch.cat([prompt.logits, model(ids[:, -1:], cache=prompt.cache).logits], 1))
    finally:
        torch.set_num_threads(before)
    assert all(torch.equal(result, results[0]) for result in results)


@pytest.mark.parametrize("name", ["llama", "gemma3", "mixtral", "qwen3_5_moe", "gpt_oss"])
@pytest.mark.parametrize("scheme", ["w4a8", "w8a8"])
def test_a_sequence_has_the_same_bits_however_it_is_batched_or_cut(name, scheme):
    model, _ = optimized_and_plain(language_model(name, scheme))
    ids = tokens(1, 400)
    whole, cache, pieces = model(ids).logits, None, []
    for piece in ids.split([1, 130, 1, 1, 7, 250, 10], 1):
        output = model(piece, cache=cache)
        cache, pieces = output.cache, [*pieces, output.logits]
    assert torch.equal(torch.cat(pieces, 1), whole)
    batch = torch.cat([tokens(2, 420), torch.nn.functional.pad(ids, (20, 0))])
    mask = (torch.arange(420) >= torch.tensor([[0], [300], [20]])).long()
    found = model(batch, attention_mask=mask, position_ids=(mask.cumsum(1) - 1).clamp(min=0), logits_to_keep=3).logits
    assert torch.equal(found[2], whole[0, -3:])


def test_padding_is_not_computed_unless_its_results_count():
    (model, plain), batch = optimized_and_plain(language_model()), padded_batch()
    with native_calls() as calls:
        logits = model(**batch).logits
    assert calls[0][1][0] == (40, 33, 15) and not logits[batch["attention_mask"] == 0].any()
    with falls_back(match="labels that follow padding"):
        assert torch.equal(*(each(**batch, labels=batch["input_ids"]).loss for each in (model, plain)))
    flipped = {name: x.flip(1) for name, x in batch.items()}
    with falls_back(match="padded on the right"):
        assert torch.equal(*(each(**flipped, logits_to_keep=1).logits for each in (model, plain)))


@pytest.mark.parametrize("name", ["llama", "granite", "qwen3_5"])
@pytest.mark.parametrize("wanted", [True, -1, [0, 1]], ids=str)
def test_hidden_states(name, wanted):
    (model, plain), ids = optimized_and_plain(language_model(name)), tokens(2, 9)
    with native_calls() as calls:
        found, expected = (each(ids, output_hidden_states=wanted, logits_to_keep=1) for each in (model, plain))
    assert len(calls) == 1 and found.keys() == expected.keys()
    for ours, own in zip(found.hidden_states, expected.hidden_states, strict=True):
        assert ours is None if own is None else errors(ours, own).max() < CLOSE


@pytest.mark.parametrize("factor", [2.0**20, 2.0**-20])
def test_values_outside_the_range_of_fp16(factor):
    model = language_model("mistral", None)
    model.model.layers[0].self_attn.v_proj.weight *= factor
    model.model.layers[0].self_attn.o_proj.weight /= factor
    assert compare(model).max() < CLOSE


def test_the_int8_cache_keeps_keys_with_a_large_bias_in_16_bits():
    model = language_model("gpt2", None)
    model.transformer.h[0].attn.c_attn.bias.view(3, 4, 16)[1, :, 5] += 200
    assert compare(model, cache_format="int8").max() < 8 / 127
    assert list(model(tokens(1, 3)).cache.layers[0].view.store.dtypes.values()) == [torch.float16, torch.int8]


def test_an_unmerged_adapter_follows_peft():
    import peft

    pair, ids = optimized_and_plain(language_model("qwen3_5")), tokens(2, 9)
    for model in pair:
        torch.manual_seed(1)
        configs = [peft.LoraConfig(r=r, target_modules="all-linear", init_lora_weights=False) for r in (4, 16)]
        model.wrapper = [peft.get_peft_model(model, configs[0])]
        model.wrapper[0].add_adapter("other", configs[1])
    seen = []

    def check():
        with native_calls() as calls:
            found, expected = (model.wrapper[0](input_ids=ids).logits for model in pair)
        assert len(calls) == 1 and all(errors(found, other).max() > 4 * CLOSE for other in seen)
        assert_close(found, expected)
        seen.append(found)

    check()
    with pair[0].wrapper[0].disable_adapter(), pair[1].wrapper[0].disable_adapter():
        check()
    for change in (lambda m: m.set_adapter("other"), lambda m: m.model.model.layers[0].mlp.up_proj.scale_layer(9)):
        for model in pair:
            change(model.wrapper[0])
        check()


def test_the_report_says_how_each_part_runs():
    sizes = dict(d_model=64, encoder_layers=1, decoder_layers=2, max_source_positions=40, encoder_ffn_dim=96)
    config = tf.WhisperConfig(
        **sizes, encoder_attention_heads=4, decoder_attention_heads=4, vocab_size=96, pad_token_id=0
    )
    holder = torch.nn.ModuleDict({"text": tf.Starcoder2Model(tf.Starcoder2Config(**SIZES | {"num_hidden_layers": 4}))})
    holder["speech"] = tf.models.whisper.modeling_whisper.WhisperEncoder(config).eval()
    report = qr.optimize(holder)
    assert {name: part.path for name, part in report.parts.items()} == {"text": "eager", "speech": "native"}
    assert report.path == "eager" and "Starcoder2Model is of no family" in report.reason
    assert list(qr.optimize(language_model()).parts) == [""]


def test_gemma_with_an_image():
    vision = dict(hidden_size=16, intermediate_size=16, num_hidden_layers=1, num_attention_heads=2)
    config = tf.Gemma3Config(
        text_config=CONFIGS["gemma3"]().to_dict(),
        vision_config=vision | dict(image_size=8, patch_size=4),
        mm_tokens_per_image=4,
        image_token_index=2,
    )
    model = randomized(tf.Gemma3ForConditionalGeneration(config))
    model.model.multi_modal_projector.mm_input_projection_weight.normal_()
    (model, plain), batch = optimized_and_plain(model), padded_batch()
    batch["input_ids"][:, 30:34] = 2
    batch |= dict(token_type_ids=(batch["input_ids"] == 2).long(), pixel_values=torch.randn(3, 3, 8, 8))
    with native_calls() as calls:
        assert_close(*(each(**batch).logits[batch["attention_mask"].bool()] for each in (model, plain)))
        assert torch.equal(*(each.generate(**batch, max_new_tokens=5, do_sample=False) for each in (model, plain)))
    assert len(calls) >= 6
