"""What every family must do. By default each check takes the families that differ most, and `--full` takes all."""

import copy
import dataclasses
import pickle

import pytest
import torch

import qruntime as qr
from qruntime._optimize import lowered
from qruntime._program import TorchExecutor
from tests.optimize.families import (
    CLOSE,
    assert_close,
    errors,
    falls_back,
    families,
    language_model,
    native_calls,
    optimized_and_plain,
    padded_batch,
    tokens,
)
from tests.optimize.test_families import compare, logits_in_pieces


def assert_mostly_close(found, expected):
    """The cache's rounding may tip a token to another expert."""
    assert errors(found, expected).quantile(0.9) < CLOSE


@families("gemma4", "lfm3", "nemotron_h", "glm4_moe_lite", "qwen4_moe")
def test_the_torch_executor(name, monkeypatch):
    runs = []

    class Counting(TorchExecutor):
        def bind(self, program):
            run = super().bind(program)
            return lambda *arguments: (runs.append(program), run(*arguments))[1]

    backend = dataclasses.replace(lowered.backend_for(torch.device("cpu")), executor=Counting())
    monkeypatch.setattr(lowered, "backend_for", lambda device: backend)
    model, batch = language_model(name), padded_batch()
    expected = logits_in_pieces(model, batch)
    assert qr.optimize(model).path == "graph"
    runs.clear()
    assert errors(logits_in_pieces(model, batch), expected).max() < CLOSE / 16  # Its cache is fp32.
    assert len(runs) == 4


@families("gemma4", "lfm2", "granite4", "glm4_moe_lite", "qwen4_moe")
def test_generate_with_beams_and_drafts_never_copies_the_cache_out(name, monkeypatch):
    (model, plain), batch = optimized_and_plain(language_model(name)), padded_batch(20)
    monkeypatch.setattr("qruntime._optimize.cache.export_layer", None)
    ids, options = tokens(1, 5).repeat(1, 4), dict(max_new_tokens=8, suppress_tokens=[0], eos_token_id=None)
    with native_calls() as calls:
        assert torch.equal(*(each.generate(**batch, **options, num_beams=2) for each in (model, plain)))
        assert torch.equal(model.generate(ids, **options, prompt_lookup_num_tokens=3), plain.generate(ids, **options))
    assert len(calls) > 8


@families("gemma4", "lfm3", "nemotron_h", "deepseek_v3", "qwen4_moe")
def test_a_padded_cache_passes_to_and_from_the_models_own_forward(name):
    (model, plain), batch = optimized_and_plain(language_model(name)), padded_batch()
    (ids, mask), caches = batch.values(), [None, None]
    turns = zip((model, plain, model, plain, model), (0, 26, 29, 30, 31), (26, 29, 30, 31, 40), strict=True)
    for runner, begin, end in turns:
        pairs = zip((runner, plain), caches, strict=True)
        outputs = [each(ids[:, begin:end], attention_mask=mask[:, :end], cache=cache) for each, cache in pairs]
        caches = [output.cache for output in outputs]
        assert_close(*(output.logits[:, -1] for output in outputs))


@families("lfm2", "granite4", "qwen4_moe")
def test_a_recording_cache_can_be_cropped_before_and_after_it_is_read(name):
    (model, plain), ids = optimized_and_plain(language_model(name)), tokens(2, 15)
    ids = ids if name in ("llama-dynamic", "phi3") else tokens(2, 72)  # Those change their RoPE with the length.
    cache, kept = model(ids[:, :-10]).cache, ids[:, -10:-8]
    cache.activate_past_recording(recurrent_states_to_keep=4)
    model(torch.cat([kept, tokens(2, 2)], 1), cache=cache)
    model(tokens(2, 1), cache=cache)
    for each in (copy.deepcopy(cache), pickle.loads(pickle.dumps(cache))):
        each.crop(-3)
        assert_mostly_close(model(ids[:, -8:], cache=each).logits, plain(ids).logits[:, -8:])


@families("gemma4", "nemotron_h", "glm4_moe_lite", "qwen4_moe")
def test_in_bf16_with_int8_inputs_a_sequence_has_its_own_bits(name):
    if name in ("llama-dynamic", "phi3"):
        pytest.skip("its RoPE follows the length of each call")
    model, _ = optimized_and_plain(language_model(name, "w4a8", torch.bfloat16))
    ids, cache, pieces = tokens(1, 200), None, []
    for piece in ids.split([1, 130, 1, 1, 7, 60], 1):
        output = model(piece, cache=cache)
        cache, pieces = output.cache, [*pieces, output.logits]
    batch = torch.cat([tokens(2, 220), torch.nn.functional.pad(ids, (20, 0))])
    mask = (torch.arange(220) >= torch.tensor([[0], [150], [20]])).long()
    options = dict(attention_mask=mask, position_ids=(mask.cumsum(1) - 1).clamp(min=0))
    assert torch.equal(model(batch, **options).logits[2:, 20:], torch.cat(pieces, 1))
    assert torch.equal(model(batch, **options, logits_to_keep=3).logits[2], pieces[-1][0, -3:])


@families("gemma4_moe", "glm4_moe_lite")
def test_calibrated_saved_and_loaded(name, tmp_path):
    model, ids = language_model(name, None), tokens(2, 30)
    qr.quantize_model(model, "w4a8", calibration=[tokens(4, 64)])
    qr.save(model, tmp_path)
    loaded, plain = optimized_and_plain(qr.load(tmp_path))
    assert torch.equal(plain(ids).logits, model(ids).logits)
    assert qr.optimize(model).path == "native" and torch.equal(loaded(ids).logits, model(ids).logits)


@pytest.mark.parametrize(
    ("scheme", "options", "bound"),
    [
        ("w4a8", {}, 8 / 127),
        ("w8a8", {"static_inputs": True, "calibration": [torch.arange(90).view(2, 45)]}, 8 / 64),
        ("nvfp4", {}, CLOSE),
        ("fp8-b128x128", {}, CLOSE),
        ("int4-g32", {"rotate": True}, CLOSE),
    ],
)
def test_latent_attention_with_any_format(scheme, options, bound):
    """Its absorbed form rounds other values to int8 than the model's own forward does."""
    assert compare(language_model("glm4_moe_lite", scheme, **options)).median() < bound


@pytest.mark.parametrize("scheme", ["w4a16", None])
def test_latent_attention_follows_writes_and_adapters(scheme):
    import peft

    pair, ids = optimized_and_plain(language_model("deepseek_v3", scheme)), tokens(2, 9)
    before = pair[0](ids).logits

    def write(model):
        model.model.layers[0].self_attn.kv_b_proj.weight.mul_(2)

    def adapt(model):
        torch.manual_seed(1)
        peft.inject_adapter_in_model(peft.LoraConfig(target_modules=["kv_b_proj"], init_lora_weights=False), model)

    for change in (write, adapt):
        for model in pair:
            change(model)
        with native_calls() as calls:
            found = pair[0](ids).logits
        assert_close(found, pair[1](ids).logits)
        assert calls and errors(found, before).max() > 4 * CLOSE
        before = found


def test_an_adapter_on_the_experts_is_left_eager_by_name():
    import peft

    config = peft.LoraConfig(target_modules=[], target_parameters=["experts.down_proj"])
    report = qr.optimize(peft.get_peft_model(language_model("qwen3_moe"), config).eval())
    assert report.path == "eager" and "experts has a LoRA adapter on its parameters" in report.reason


def test_a_bias_that_lets_padding_into_a_convolution_sends_padded_calls_to_the_own_forward():
    model = language_model("lfm2", None)
    model.model.layers[0].conv.in_proj.bias = torch.nn.Parameter(torch.randn(192))
    (model, plain), batch, ids = optimized_and_plain(model), padded_batch(), tokens(2, 9)
    assert_close(model(ids).logits, plain(ids).logits)
    with falls_back(match="through a bias"):
        assert torch.equal(model(**batch).logits, plain(**batch).logits)


def test_a_limit_on_mambas_time_step_is_left_eager_by_name():
    model = language_model("granite4", None)
    model.model.layers[0].mamba.time_step_limit = (0.0, 0.5)
    report = qr.optimize(model)
    assert report.path == "eager" and "layers.0.mamba has a time_step_limit" in report.reason
