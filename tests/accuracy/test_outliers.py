"""Inputs with a few very large channels."""

import pytest
import torch
from torch import nn

import qruntime as qr
from tests.accuracy.models import output_error, quantized
from tests.checkpoints.gguf.models import IDS, exported, tiny


def with_outliers():
    """It computes what it did, but two channels of one MLP's inputs are 100 times as large."""
    model = tiny("mistral", hidden_size=256, intermediate_size=128)
    block = model.model.layers[1]
    block.post_attention_layernorm.weight.data[3:5] *= 100
    for layer in (block.mlp.gate_proj, block.mlp.up_proj):
        layer.weight.data[:, 3:5] /= 100
    return model


def test_only_the_layers_with_outliers_get_finer_scales(tmp_path):
    model = with_outliers()
    converted, report = quantized(model, "w8a8")
    finer = {weight.name for weight in report.converted if weight.input_format != qr.Format("int8")}
    assert finer == {f"model.layers.1.mlp.{name}_proj.weight" for name in ("gate", "up")}
    error = output_error(model, converted, IDS)
    assert error < 0.6 * output_error(model, quantized(model, "w8a8", method="round")[0], IDS)
    qr.save(converted, tmp_path / "vllm", format="compressed-tensors")
    for path in (tmp_path / "vllm", exported(converted, tmp_path / "model.gguf")):
        assert output_error(model, qr.load(path), IDS) < 1.2 * error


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
