"""The native path gives what each family's own forward gives."""

import pytest
import torch
import transformers as tf

import qruntime as qr
from tests.optimize.families import (
    CLOSE,
    CONFIGS,
    assert_close,
    errors,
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
        inputs = dict(attention_mask=mask[:, :end], position_ids=positions[:, begin:end], past_key_values=cache)
        output = model(ids[:, begin:end], **inputs)
        cache = output.past_key_values
        found.append(output.logits)
    return torch.cat(found, 1)[mask.bool()]


def compare(model, **options):
    (model, plain), batch = optimized_and_plain(model, **options), padded_batch()
    with native_calls() as calls:
        found = logits_in_pieces(model, batch)
    assert len(calls) == 4
    return errors(found, logits_in_pieces(plain, batch))


@pytest.mark.parametrize("name", CONFIGS)
@pytest.mark.parametrize("scheme", ["w4a16", None])
def test_a_padded_batch_in_pieces(name, scheme):
    assert compare(language_model(name, scheme)).max() < CLOSE


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize(
    "name", [n if n in ("gemma3", "gpt2", "gpt_oss") else pytest.param(n, marks=pytest.mark.full) for n in CONFIGS]
)
def test_16_bit_models(name, dtype):
    """The model's own forward rounds after every step, and may then route a token elsewhere."""
    assert compare(language_model(name, dtype=dtype, skip="*.0.*")).median() < 8 * torch.finfo(dtype).eps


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
    assert compare(language_model(name, scheme, **options)).median() < 4 * step


def test_the_int8_cache_is_close_and_half_the_size():
    assert CLOSE / 8 < compare(language_model("qwen3"), cache_format="int8").median() < 4 / 127
    model, sizes = language_model("qwen3"), []
    for cache_format in (None, "int8"):
        qr.optimize(model, cache_format=cache_format)
        sizes.append(model(tokens(1, 9)).past_key_values.layers[1].tiles.memory.nbytes)
    assert sizes[1] / sizes[0] == (32 + 4) / 64  # Each head has a scale.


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
            results.append(
                torch.cat([prompt.logits, model(ids[:, -1:], past_key_values=prompt.past_key_values).logits], 1)
            )
    finally:
        torch.set_num_threads(before)
    assert all(torch.equal(result, results[0]) for result in results)


def test_other_libraries_checkpoints(shared_data):
    folders = [
        f for f in sorted((shared_data / "checkpoints").iterdir()) if "flux" not in f.name and "comfy" not in f.name
    ]
    for folder in folders:
        model = qr.load(folder, dtype=torch.float32)
        assert compare(model).median() < 1 / 8, folder.name  # Some round their inputs to 4 bits.
