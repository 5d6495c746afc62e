"""Convolutions whose inputs are quantized, alone and under `optimize`."""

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


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = (nn.Sequential(nn.Conv2d(32, 32, 3, padding=1), nn.BatchNorm2d(32)) for _ in "ab")

    def forward(self, x):
        y = self.second(F.relu(self.first(x)))
        y += x
        return y.relu()


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Conv2d(3, 32, 3), nn.BatchNorm2d(32), nn.SiLU(), Residual(), nn.MaxPool2d(2))
        self.head = nn.Linear(32 * 3 * 3, 5)

    def forward(self, x):
        return self.head(self.body(x).view(x.shape[0], -1))


@pytest.fixture
def networks():
    """An optimized network, and its plain twin."""
    model = Network().eval()
    for norm in (module for module in model.modules() if isinstance(module, nn.BatchNorm2d)):
        for tensor in (norm.weight, norm.bias, norm.running_mean, norm.running_var):
            tensor.data.uniform_(0.5, 1.5)
    qr.quantize_model(model, "w8a8", skip=["head"])
    plain = copy.deepcopy(model)
    assert qr.optimize(model).path == "native"
    return model, plain


def assert_alike(model, plain, x):
    """Where two ways to round a value differ, a code of the next layer may too."""
    found, expected = model(x), plain(x)
    assert found.stride() == expected.stride() and (found - expected).norm() < 2e-3 * expected.norm()


@torch.no_grad()
def test_optimize_folds_norms_sums_and_activations(networks, monkeypatch):
    x = torch.randn(2, 3, 8, 8)
    assert_alike(*networks, x)
    norms, batch_norm = [], F.batch_norm
    monkeypatch.setattr(F, "batch_norm", lambda *arguments, **k: norms.append(1) or batch_norm(*arguments, **k))
    networks[0](x)
    assert not norms  # Not even the stem's, whose convolution is float.
    networks[1](x)
    assert len(norms) == 3


@pytest.mark.parametrize(
    "change",
    [
        lambda model: model.body[3].first[1].running_mean.add_(1),
        lambda model: model.body[3].first[0].weight.mul_(2),
        lambda model: model.body[3].second[0].weight.add_(torch.eye(32, 288).view(32, 32, 3, 3)),
        lambda model: model.body[3].first[1].register_forward_hook(lambda _, x, y: -y),
        lambda model: model.body.__setitem__(2, nn.Tanh()),
        lambda model: model.train(),
    ],
)
@pytest.mark.filterwarnings("ignore::qruntime.FallbackWarning")
@torch.no_grad()
def test_a_folded_network_is_never_stale(networks, change):
    x = torch.randn(2, 3, 8, 8)
    before = networks[0](x)
    for model in networks:
        change(model)
    assert_alike(*networks, x)
    assert not torch.allclose(networks[0](x), before, rtol=1e-2)


def test_a_folded_network_is_copied_and_trained_as_any_other(networks):
    x = torch.randn(2, 3, 8, 8, requires_grad=True)
    torch.testing.assert_close(*(torch.autograd.grad(model(x).sum(), x) for model in networks))
    assert networks[0].state_dict().keys() == networks[1].state_dict().keys()
    with torch.no_grad():
        assert_alike(copy.deepcopy(networks[0]), networks[1], x)
