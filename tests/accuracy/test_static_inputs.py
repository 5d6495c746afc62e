"""Static scales for inputs that one scale does not suit."""

import pytest
import torch
from torch import nn

import qruntime as qr
from tests.accuracy.models import output_error, quantized

LOUDNESS = torch.where(torch.arange(128) % 50 == 3, 200.0, 1.0)


@pytest.mark.parametrize(("scheme", "bound"), [("w8a8", 0.04), ("w4a8", 0.15)])
def test_loud_channels_move_into_the_weight(scheme, bound, tmp_path):
    layer, (sample, x) = nn.Sequential(nn.Linear(128, 32, bias=False)), torch.randn(2, 1024, 128) * LOUDNESS
    layer[0].weight.data /= LOUDNESS
    model, report = quantized(layer, scheme, input_format="int8", calibration=[sample], static_inputs=True)
    assert "static input scale; channels scaled" in report.weights[0].reason
    assert output_error(layer, model, x) < bound
    qr.save(model, tmp_path)
    qr.load_into(layer, tmp_path)
    assert torch.equal(layer(x), model(x))


def test_a_layer_with_loud_tokens_stays_dynamic_and_is_named():
    layer, x = nn.Sequential(nn.Linear(128, 32)), torch.randn(256, 128)
    x[0] *= 1000
    model, report = quantized(layer, "w8a8", calibration=[x], static_inputs=True)
    assert "for 0.weight, input scales stay dynamic" in report.summary()
    assert str(model[0].weight.input_format) == "int8" and output_error(layer, model, x[1:]) < 0.02


def test_even_inputs_leave_the_weight_plain():
    _, report = quantized(nn.Linear(128, 32), "w8a8", calibration=[torch.randn(256, 128)], static_inputs=True)
    assert report.weights[0].reason == "linear; static input scale"


def test_placeholders_are_refused_as_calibration():
    with pytest.raises(ValueError, match="need real inputs"):
        quantized(nn.Linear(128, 32), "w8a8", calibration=[torch.zeros(64, 128)], static_inputs=True)
