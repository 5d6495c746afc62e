"""Convolutions whose inputs are quantized."""

import copy

import pytest
import torch
import torch.nn.functional as F
from safetensors import safe_open
from torch import nn

import qruntime as qr
from qruntime_cpu import _native


@pytest.fixture
def native_calls(monkeypatch):
    calls, conv = [], _native.conv
    monkeypatch.setattr(_native, "conv", lambda *arguments: calls.append(1) or conv(*arguments))
    return calls


def converted(layer, scheme="w8a8", **options):
    qr.quantize_model(model := nn.Sequential(layer).eval(), scheme, **options)
    return model


def by_definition(layer, x):
    """Each pixel's channels are rounded, one group of the convolution at a time."""
    pixels = x.movedim(1, -1)
    rows = qr.quantize(pixels.reshape(-1, layer.in_channels // layer.groups), layer.weight.input_format).dequantize()
    return layer._conv_forward(rows.view(pixels.shape).movedim(-1, 1), layer.weight.dequantize(), layer.bias)


@pytest.mark.parametrize("scheme", ["w8a8", "w7a8", "w4a8"])
@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.Conv1d(32, 20, 5, stride=2, padding=2),
        lambda: nn.Conv2d(64, 32, 3, padding="same", dilation=2, groups=2, bias=False),
        lambda: nn.Conv2d(24, 7, 1),
        lambda: nn.Conv2d(16, 16, 3, padding=1, padding_mode="reflect"),
        lambda: nn.Conv3d(16, 16, (1, 3, 2), stride=(1, 2, 1)),
    ],
)
def test_layers_run_on_the_integer_kernels(make, scheme, native_calls):
    (layer,) = converted(make(), scheme)
    x = torch.randn(2, layer.in_channels, *[7] * len(layer.kernel_size))
    torch.testing.assert_close(layer(x), by_definition(layer, x), atol=1e-5, rtol=1e-5)
    with torch.inference_mode():
        torch.testing.assert_close(layer(x[0]), layer(x)[0])
    assert len(native_calls) == 3


@pytest.mark.parametrize(
    ("layer", "scheme"),
    [
        (nn.Conv2d(3, 16, 3), "w8a8"),
        (nn.Conv2d(32, 32, 3, groups=32), "w8a8"),
        (nn.ConvTranspose2d(32, 16, 3), "w8a8"),
        (nn.Conv2d(32, 16, 3), "w8a16"),
        (nn.Conv2d(32, 16, 3), "w8a8-fp8"),
    ],
)
def test_inputs_stay_float_where_that_is_faster(layer, scheme, native_calls, tmp_path):
    model = converted(layer, scheme)
    model(torch.randn(1, layer.in_channels, 5, 5))
    assert layer.weight.input_format is None and not native_calls
    qr.save(model, tmp_path)
    assert safe_open(tmp_path / "model.safetensors", "pt").metadata()["qruntime_format_version"] == "2"


def test_gradients_pass_straight_through():
    (layer,) = converted(nn.Conv2d(16, 8, 3))
    x = torch.randn(1, 16, 6, 6, requires_grad=True)
    in_float = F.conv2d(x, layer.weight.dequantize(), layer.bias)
    torch.testing.assert_close(*(torch.autograd.grad(y.sum(), (x, layer.bias)) for y in (layer(x), in_float)))


def test_compiling_saving_and_other_dtypes(tmp_path):
    model, x = converted(nn.Conv2d(16, 8, 3)), torch.randn(2, 16, 6, 6)
    assert torch.equal(torch.compile(model, backend="aot_eager", fullgraph=True)(x), model(x))
    qr.save(model, tmp_path)
    qr.load_into(loaded := nn.Sequential(nn.Conv2d(16, 8, 3)), tmp_path)
    assert torch.equal(loaded(x), model(x))
    assert safe_open(tmp_path / "model.safetensors", "pt").metadata()["qruntime_format_version"] == "2"
    with torch.autocast("cpu"):
        torch.testing.assert_close(model(x), loaded.bfloat16()(x.bfloat16()))


def test_calibration_sees_the_columns_in_their_stored_order():
    layer, sizes = nn.Conv2d(16, 16, 3, bias=False), torch.logspace(-1.5, 1.5, 16).view(16, 1, 1)
    x = torch.randn(8, 16, 24, 24) * sizes
    plain, calibrated = (converted(copy.deepcopy(layer), "w4a8", calibration=c)[0].weight for c in (None, [x]))
    errors = [F.conv2d(x, w.dequantize() - layer.weight).norm() for w in (plain, calibrated)]
    assert errors[1] < 0.8 * errors[0]


def static_network(layer, x):
    return converted(layer, calibration=[x], static_inputs=True)


@pytest.mark.parametrize("options", [{"padding": 1}, {"padding": "same", "padding_mode": "circular"}, {"stride": 2}])
def test_static_inputs_cover_the_range_that_was_seen(options, native_calls):
    x = torch.rand(2, 32, 9, 9) * 5 - 1
    (layer,) = static_network(nn.Conv2d(32, 24, 3, **options), x)
    scale, zero = layer.extras.input_scale, layer.extras.input_zero_point
    assert abs(scale * 255 - 5) < 0.01 and zero == -77
    rounded = ((2 * x * scale.reciprocal() + zero).round().clamp(-128, 127) - zero) * scale
    expected = layer._conv_forward(rounded, layer.weight.dequantize(), layer.bias)
    native_calls.clear()
    with torch.no_grad():
        torch.testing.assert_close(layer(2 * x), expected, atol=1e-4, rtol=0)
        torch.testing.assert_close(layer(2 * x[0]), expected[0], atol=1e-4, rtol=0)
    assert len(native_calls) == 2
    torch.testing.assert_close(layer(2 * x), expected)  # With gradients, which take the float convolution.


def test_static_inputs_are_saved_and_checked(tmp_path):
    x = torch.randn(2, 32, 9, 9)
    model = static_network(nn.Conv2d(32, 24, 3), x)
    qr.save(model, tmp_path / "good")
    loaded = qr.load_into(nn.Sequential(nn.Conv2d(32, 24, 3)), tmp_path / "good")
    assert torch.equal(loaded(x), model(x)) and loaded[0].extras.input_zero_point is not None
    model[0].extras.input_zero_point.fill_(torch.nan)
    qr.save(model, tmp_path / "bad")
    with pytest.raises(qr.CheckpointError, match="input_zero_point"):
        qr.load_into(nn.Sequential(nn.Conv2d(32, 24, 3)), tmp_path / "bad")


def test_a_convolution_with_an_outlier_keeps_dynamic_scales():
    x = torch.randn(8, 32, 16, 16)
    x[0, 0, 0, 0] = 1e3
    assert not hasattr(static_network(nn.Conv2d(32, 24, 1), x)[0], "extras")
