"""The report's distance from the float model, and the warnings."""

import dataclasses

import pytest
import torch
import transformers as tf
from torch import nn

import qruntime as qr
from qruntime.integrations.transformers import QRuntimeConfig
from tests.accuracy.models import language_model, quantized, tokens

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def mlp():
    return nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 32))


def convolutions():
    return nn.Sequential(nn.Conv2d(32, 32, 3), nn.ReLU(), nn.Conv2d(32, 32, 3))


def test_the_error_is_that_of_the_outputs():
    model, x = mlp(), torch.randn(256, 64)
    converted, report = quantized(model, "w4a8", calibration=[x])
    expected = (converted(x) - model(x)).square().mean().sqrt() / model(x).std()
    assert report.distance.error == pytest.approx(expected.item(), rel=0.01) and report.distance.kl is None
    assert f"an error of {report.distance.error:.1%}" in report.summary()


def test_the_divergence_is_that_of_the_logits():
    model, [ids] = language_model(), tokens(1)
    converted, report = quantized(model, "w4a8", calibration=[ids])
    exact, found = (each(ids).logits.flatten(0, 1).log_softmax(-1) for each in (model, converted))
    expected = nn.functional.kl_div(found, exact, reduction="batchmean", log_target=True)
    assert report.distance.kl == pytest.approx(expected.item(), rel=0.02)


def test_a_language_model_needs_no_data():
    wide, narrow = (quantized(language_model(), scheme)[1] for scheme in ("w8a16", "w4a16"))
    assert 0 < 10 * wide.distance.kl < narrow.distance.kl and "on random tokens" in str(narrow)


def test_a_model_that_cannot_be_run_has_no_distance():
    assert qr.quantize_model(mlp(), "w4a8").distance is None


def test_the_warning_names_the_worst_layer_and_what_to_try():
    with pytest.warns(UserWarning, match=r"damaged.*worst layers are 2\.weight.*overrides=") as caught:
        qr.quantize_model(mlp(), "w8a16", overrides={"2": "uint1"}, method="round", calibration=[torch.randn(64, 64)])
    assert caught[0].filename == __file__


def test_a_layer_that_its_inputs_damage_is_named():
    model, x = mlp(), torch.randn(64, 64)
    model[0].bias.data[0], model[2].weight.data[:, 0] = 1000, 0
    with pytest.warns(UserWarning, match=r"worst layers are 2\.weight.*rotate=True"):
        qr.quantize_model(model, "w8a8", calibration=[x])


def test_a_damaged_language_model_is_told_to_calibrate():
    model = language_model()
    model.model.norm.weight.data *= 5
    with pytest.warns(UserWarning, match='KL divergence.*"self"'):
        qr.quantize_model(model, "uint2-g64")


def test_a_warning_that_is_raised_leaves_the_model_as_it_was():
    model = convolutions()
    with pytest.raises(UserWarning, match="can ruin a convolutional network"):
        qr.quantize_model(model, "w4a8")
    assert type(model[0].weight) is nn.Parameter


def test_convolutions_that_are_safe_or_checked_get_no_warning():
    assert quantized(convolutions(), "w8a8")[1].distance is None
    assert quantized(convolutions(), "w4a8", calibration=[torch.randn(8, 32, 12, 12)])[1].distance.error < 0.2
    assert quantized(nn.Sequential(nn.Conv2d(3, 64, 4, 4), mlp()), "w4a8")[1].distance is None


def test_from_pretrained_says_when_it_is_less_accurate(tmp_path):
    model = language_model()
    model.config.save_pretrained(tmp_path)
    options = {"config": model.config, "state_dict": model.state_dict()}
    with pytest.warns(UserWarning, match="less accurately than quantize_model"):
        type(model).from_pretrained(None, quantization_config=QRuntimeConfig("w4a8"), **options)
    type(model).from_pretrained(None, quantization_config=QRuntimeConfig("w8a8"), **options)


def test_the_limit_follows_the_scheme():
    model, x = mlp(), torch.randn(64, 64)
    model[0].bias.data[0], model[2].weight.data[:, 0] = 100, 0
    with pytest.warns(UserWarning, match="may be damaged"):
        distance = qr.quantize_model(model, "w8a8", input_format="int8", calibration=[x]).distance
    assert 0.12 < distance.error < 0.3 and not dataclasses.replace(distance, bits=4).is_large


def test_the_model_inside_a_wrapper_is_checked():
    assert qr.quantize_model(nn.Sequential(language_model()), "w4a16").distance.kl > 0


def test_a_second_conversion_says_that_it_did_nothing():
    model, _ = quantized(mlp(), "w8a16")
    with pytest.warns(UserWarning, match="already quantized: 3 weights stay int8"):
        report = qr.quantize_model(model, "w4a8")
    assert not report.converted and "already quantized" in report.summary()


@pytest.mark.parametrize("family", ["CLIP", "Siglip"])
def test_both_towers_of_a_dual_encoder_are_checked_and_searched_for_outliers(family):
    sizes = dict(hidden_size=256, intermediate_size=1024, num_hidden_layers=1, num_attention_heads=2)
    text = sizes | dict(vocab_size=96, pad_token_id=0, bos_token_id=1, eos_token_id=2)
    config = getattr(tf, f"{family}Config")(text_config=text, vision_config=sizes | dict(image_size=16, patch_size=8))
    model = getattr(tf, f"{family}Model")(config)
    for tower in (model.text_model, model.vision_model):
        layer = tower.encoder.layers[0]
        layer.layer_norm2.bias.data[0], layer.mlp.fc1.weight.data[:, 0] = 100, 0
    report = qr.quantize_model(model, "auto")
    assert report.distance.inputs.endswith("with a made-up image") and not report.notes
    assert {each.name.split(".")[0] for each in report.weights if "outliers" in each.reason} >= {
        "text_model",
        "vision_model",
    }
