"""Language models with no data."""

import pytest
import torch
import transformers

import qruntime as qr
from qruntime._conversion import driver
from qruntime._conversion.driver import convert_model
from qruntime._model.recipe import Recipe
from qruntime._model.targets import find_targets
from tests.accuracy.models import FAMILIES, language_model, methods, output_error, quantized, same_weights, tokens


@pytest.mark.parametrize("family", FAMILIES)
def test_the_probe_beats_the_plain_search(family, monkeypatch):
    model, ids = language_model(family), torch.cat(tokens())
    probed, report = quantized(model, "uint4-g64", skip="lm_head")
    assert methods(report) == {"weighted search"} and not report.notes
    monkeypatch.setattr(driver, "can_probe", lambda model: False)
    plain, report = quantized(model, "uint4-g64", skip="lm_head")
    assert methods(report) == {"search"}
    assert output_error(model, probed, ids) < output_error(model, plain, ids)


@pytest.mark.parametrize("family", ["bert", "t5"])
def test_encoders_are_probed(family):
    sizes = {"vocab_size": 99, "hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    sizes |= {"intermediate_size": 32} if family == "bert" else {"d_ff": 32, "num_decoder_layers": 1}
    model = transformers.AutoModel.from_config(transformers.AutoConfig.for_model(family, **sizes))
    assert methods(qr.quantize_model(model, "w4a16")) == {"weighted search"}


def test_a_probe_that_fails_falls_back_and_says_so():
    model = language_model()
    model.model.layers[1].register_forward_pre_hook(lambda *_: 1 / 0)
    report = qr.quantize_model(model, "w4a16")
    assert methods(report) == {"search"}
    assert "probing with random tokens failed" in report.summary() and "division by zero" in str(report)


def test_results_ignore_the_seed_the_mode_and_inference_mode():
    first, second = language_model("gpt2"), language_model("gpt2").train()
    qr.quantize_model(first, "w4a8")
    torch.manual_seed(7)
    with torch.inference_mode():
        qr.quantize_model(second, "w4a8")
    assert same_weights(first, second) and second.training


def test_16_bit_models_run_in_fp32_and_stay_16_bit():
    model, seen = language_model(dtype=torch.bfloat16), []
    model.model.layers[0].mlp.register_forward_hook(lambda _, x, y: seen.append(y.dtype))
    assert methods(qr.quantize_model(model, "w4a16")) == {"weighted search"}
    assert seen[:-1] == [torch.float32] * 2  # The last run is the quantized model's.
    assert {p.dtype for p in model.parameters()} == {torch.bfloat16}


def test_meta_models_are_sized_without_running():
    model = language_model()
    expected = quantized(model, "w4a8")[1]
    model.to("meta").tie_weights()
    report = qr.quantize_model(model, "w4a8")
    assert report.bytes_after == expected.bytes_after and not report.notes


@pytest.mark.parametrize("options", [{}, {"calibration": tokens(2)}, {"bits_per_weight": 5.5}])
def test_reading_weights_on_demand_gives_the_same_model(options):
    model, hollow = language_model(dtype=torch.bfloat16), language_model(dtype=torch.bfloat16)
    stored = {}
    for target in find_targets(hollow):
        stored[target.name], empty = target.weight, torch.nn.Parameter(target.weight.to("meta"))
        for owner in target.owners:
            setattr(owner.module, owner.attribute, empty)
    report = convert_model(hollow, Recipe("w4a8", **options), lambda target: stored[target.name])
    assert same_weights(hollow, quantized(model, "w4a8", **options)[0]) and not report.notes


@pytest.mark.parametrize("calibrated", [False, True])
@pytest.mark.parametrize(
    "broken", ["recording.Recorder._add", "stages.CalibrationStage.fetch", "backward._random_loss"]
)
def test_an_error_of_ours_is_never_taken_for_the_models(broken, calibrated, monkeypatch):
    def bug(*arguments):
        raise KeyError("ours")

    model = language_model()
    monkeypatch.setattr(f"qruntime._conversion.{broken}", bug)
    with pytest.raises(KeyError, match="ours"):
        qr.quantize_model(
            model,
            "w4a16",
            bits_per_weight=5.5 if "loss" in broken else None,
            calibration=tokens(1) if calibrated else None,
        )
    assert same_weights(model, language_model())


def test_a_lack_of_memory_is_raised():
    model = language_model()
    model.model.layers[1].register_forward_pre_hook(lambda *_: torch.empty(1 << 60, dtype=torch.uint8))
    with pytest.raises(RuntimeError, match="allocate"):
        qr.quantize_model(model, "w4a16")


def test_a_model_that_runs_only_in_float_is_left_in_float():
    model = language_model()
    layer = model.model.layers[1].mlp.up_proj
    layer.register_forward_pre_hook(lambda layer, _: layer.weight.detach().__dlpack__() and None)
    with pytest.raises(RuntimeError, match="the quantized one fails"):
        qr.quantize_model(model, "w8a16")
    assert type(layer.weight) is torch.nn.Parameter
