"""`rotate=True`."""

import pytest
import torch
from torch import nn

import qruntime as qr
from qruntime._quant import transform
from qruntime.integrations.transformers import QRuntimeConfig
from tests.accuracy.models import FAMILIES, correlated, language_model, output_error, quantized, same_weights, tokens
from tests.optimize.families import errors


def with_outliers(rows, columns):
    return torch.randn(rows, columns) * torch.where(torch.arange(columns) % 61 == 7, 60, 1)


def deaf_to_outliers(weight):
    """As in a trained model, the loud inputs have small weights."""
    weight.data[..., 7::61] /= 60


def routed(rows, columns):
    return with_outliers(rows, columns), torch.rand(rows, 4).topk(2).indices, torch.rand(rows, 2)


@pytest.mark.parametrize("columns", [64, 100, 512, 577])
@pytest.mark.parametrize("scheme", ["w8a8", "w7a8"])
def test_outliers_do_less_harm(columns, scheme):
    layer, x = nn.Linear(columns, 48, bias=False), with_outliers(33, columns)
    deaf_to_outliers(layer.weight)
    (rotated, report), (plain, _) = (quantized(layer, scheme, rotate=rotate) for rotate in (True, False))
    assert output_error(layer, rotated, x) < 0.85 * output_error(layer, plain, x)
    assert "rotated in blocks of" in report.weights[0].reason
    assert (rotated.weight.dequantize() - layer.weight).norm() < 0.03 * layer.weight.norm()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("scheme", ["w8a8", "w4a8", "w8a16", "w8a8-fp8"])
@pytest.mark.parametrize("rows", [1, 70])
def test_the_cpu_rotates_in_its_kernels_as_torch_does(scheme, rows, dtype, monkeypatch):
    layer, experts = nn.Linear(200, 48).to(dtype), qr.nn.Experts(4, 200, 72, bias=True).to(dtype)
    x, ids, weights = routed(rows, 200)
    x, weights, ends = x.to(dtype), weights.to(dtype), torch.tensor([0, 1, rows, rows])
    for module in (layer, experts):
        qr.quantize_model(module, scheme, rotate=True)

    def results(x):
        stack = experts.gate_up
        return layer(x), experts(x, ids, weights), qr.grouped_gemm(x, stack, group_list=ends, input_format="int8")

    expected = results(x.clone().requires_grad_())  # With gradients, torch's own operators rotate.
    if scheme != "w8a8-fp8":  # No CPU kernel takes those inputs.
        monkeypatch.setattr(transform, "rotate", None)
    with torch.no_grad():
        for found, wanted in zip(results(x), expected, strict=True):
            assert found.dtype == dtype
            assert (found - wanted).float().norm() < (0.002 if dtype == torch.float32 else 0.03) * wanted.float().norm()


def test_a_backend_that_cannot_rotate_gives_the_same():
    layer, x = quantized(nn.Linear(100, 48), "w8a8", rotate=True)[0], with_outliers(6, 100).view(2, 3, 100)
    with torch.no_grad():
        expected = layer(x)
        with qr.use_backend("reference"):
            found = layer(x)
    assert (found - expected).norm() < 0.002 * expected.norm()


def test_experts_gain():
    experts, inputs = qr.nn.Experts(4, 200, 72), routed(64, 200)
    deaf_to_outliers(experts.gate_up)
    rotated, plain = (quantized(experts, "w8a8", rotate=rotate)[0] for rotate in (True, False))
    assert output_error(experts, rotated, *inputs) < 0.5 * output_error(experts, plain, *inputs)


def test_calibration_sees_the_rotated_inputs():
    layer, x = nn.Linear(96, 48), correlated(256, 96)
    calibrated, _ = quantized(layer, "w4a16", rotate=True, calibration=[correlated(2048, 96)])
    assert output_error(layer, calibrated, x) < 0.7 * output_error(layer, quantized(layer, "w4a16", rotate=True)[0], x)


@pytest.mark.parametrize("family", FAMILIES)
def test_language_models_are_saved_and_optimized(family, tmp_path):
    model, ids = language_model(family), tokens(1)[0]
    model.save_pretrained(tmp_path / "float")
    rotated, _ = quantized(model, "w8a8", rotate=True)
    config = QRuntimeConfig("w8a8", rotate=True)
    assert same_weights(type(model).from_pretrained(tmp_path / "float", quantization_config=config), rotated)
    qr.save(rotated, tmp_path / "rotated")
    loaded = qr.load(tmp_path / "rotated")
    assert output_error(rotated, loaded, ids) == 0
    assert qr.optimize(loaded).path == "native"
    with torch.no_grad():  # Medians, as a token may be routed to another expert.
        exact = model(ids).logits
        fast, eager = (errors(each(ids).logits, exact).median() for each in (loaded, rotated))
    assert fast < 1.2 * eager < 0.1


def test_convolutions_are_left_and_the_report_says_so():
    _, report = quantized(nn.Sequential(nn.Conv1d(64, 64, 1), nn.Linear(64, 8)), "w8a8", rotate=True)
    assert ["rotated" in weight.reason for weight in report.weights] == [False, True]
    assert "for 0.weight, nothing is rotated" in report.summary()


def test_only_a_bool_is_taken():
    with pytest.raises(TypeError, match="True or False"):
        qr.quantize_model(nn.Linear(64, 8), "w8a8", rotate=64)
