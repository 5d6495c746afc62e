"""Inputs with a few very large channels."""

import pytest
import torch
import transformers as tf
from torch import nn

import qruntime as qr
from tests.accuracy.models import output_error, quantized
from tests.checkpoints.gguf.models import IDS, exported, tiny

pytestmark = pytest.mark.filterwarnings("ignore:the quantized model may be damaged")


def with_outliers():
    """It computes what it did, but two channels of one MLP's inputs are 100 times as large."""
    model = tiny("mistral", hidden_size=256, intermediate_size=128, num_hidden_layers=4)
    block = model.model.layers[1]
    block.post_attention_layernorm.weight.data[3:5] *= 100
    for layer in (block.mlp.gate_proj, block.mlp.up_proj):
        layer.weight.data[:, 3:5] /= 100
    return model


def treated(report):
    plain = qr.Format("int8")
    return {weight.name for weight in report.converted if weight.input_format != plain or "rotated" in weight.reason}


def test_only_the_layers_with_outliers_are_treated_and_the_model_still_exports(tmp_path):
    model = with_outliers()
    converted, report = quantized(model, "w8a8")
    assert treated(report) == {f"model.layers.1.mlp.{name}_proj.weight" for name in ("gate", "up")}
    plain_error = output_error(model, quantized(model, "w8a8", method="round")[0], IDS)
    assert output_error(model, converted, IDS) < 0.6 * plain_error
    qr.save(model, tmp_path / "vllm", format="compressed-tensors", scheme="w8a8")
    for path in (tmp_path / "vllm", exported(converted, tmp_path / "model.gguf")):
        assert output_error(model, qr.load(path), IDS) < 0.7 * plain_error


def test_rotated_weights_of_8_bits_are_exported_without_their_rotation(tmp_path):
    model = tiny("mistral")
    converted, _ = quantized(model, "w8a8", rotate=True)
    with pytest.warns(UserWarning, match="rounded again"):
        qr.save(converted, tmp_path / "vllm", format="compressed-tensors")
    assert converted.model.layers[0].mlp.up_proj.weight._contents.transform.rotation
    for path in (tmp_path / "vllm", exported(converted, tmp_path / "model.gguf")):
        assert output_error(model, qr.dequantize_model(qr.load(path)), IDS) < 1.2 * output_error(model, converted, IDS)
    with pytest.raises(qr.CheckpointError, match="a rotation"):
        exported(quantized(model, "int4-g32", rotate=True)[0], tmp_path / "narrow.gguf")


def test_a_rotated_encoder_with_no_last_norm_runs_natively():
    config = tf.BertConfig(vocab_size=128, hidden_size=256, num_hidden_layers=1, num_attention_heads=4)
    model = quantized(tf.BertModel(config).eval(), "w8a8", rotate=True)[0]
    assert qr.optimize(model).path == "native"


def test_an_input_format_that_was_asked_for_stays():
    report = qr.quantize_model(with_outliers(), "w8a8", input_format="int8")
    assert {str(weight.input_format) for weight in report.converted} == {"int8"}


@pytest.mark.parametrize("loudness", [1, 3000])
def test_calibration_leaves_a_weight_usable_for_other_inputs(loudness):
    model, x = nn.Sequential(nn.Linear(192, 96, bias=False)), torch.randn(320, 24) @ torch.randn(24, 192)
    x[:, 100] *= loudness
    converted, _ = quantized(model, "int4-g64", calibration=list(x.split(64)))
    assert output_error(model, converted, torch.eye(192)) < 0.2
    assert output_error(model, converted, x) < output_error(model, quantized(model, "int4-g64")[0], x)
