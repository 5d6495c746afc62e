import copy

import pytest
import torch
import transformers as tf
from torch import nn

import qruntime as qr
from qruntime.integrations.transformers import QRuntimeConfig

pytestmark = pytest.mark.filterwarnings("ignore:.*4 bits or fewer")


def block(inputs, outputs, kernel=3):
    return nn.Conv2d(inputs, outputs, kernel, bias=False), nn.BatchNorm2d(outputs), nn.ReLU()


@pytest.mark.parametrize("scheme", ["int8", "int7", "uint4-g64", "int4-g32"])
def test_rounding_errors_cancel_on_the_mean_that_a_batch_norm_gives(scheme):
    model = nn.Sequential(nn.BatchNorm2d(64), nn.ReLU(), nn.Conv2d(64, 32, 3)).eval()
    nn.init.uniform_(model[0].bias, 0, 6)
    x, unaware = torch.randn(4, 64, 9, 9), copy.deepcopy(model)
    exact = model(x)
    qr.quantize_model(model, scheme)
    qr.quantize_model(unaware[2], scheme)
    assert model[2].weight.format == unaware[2].weight.format
    assert (model(x) - exact).norm() < 0.5 * (unaware(x) - exact).norm()


def network():
    layers = *block(3, 16), *block(16, 16, 1), *block(16, 16, 1), *block(16, 128), *block(128, 128)
    model = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(128, 10)).eval()
    model[1].bias.data[3] = 40
    return model


@pytest.mark.parametrize(
    ("scheme", "options", "expected"),
    [
        ("w4a8", {}, "int8 int8 int8+ uint4+ uint4+ int8+"),
        ("w7a8", {}, "int8 int8 int7+ int7+ int7+ int7+"),
        ("w4a8", {"method": "round"}, "uint4 uint4+ uint4+ uint4+ uint4+ uint4+"),
        ("w4a8", {"overrides": {"3": "w7a8"}}, "int8 int7+ int8+ uint4+ uint4+ int8+"),
    ],
)
def test_the_first_convolutions_and_the_classifier_get_finer_schemes(scheme, options, expected):
    report = qr.quantize_model(network(), scheme, **options)
    assert [w.format.element + "+" * bool(w.input_format) for w in report.converted] == expected.split()
    assert ("finer than was asked" in report.summary()) == ("method" not in options)


def test_from_pretrained_makes_the_same_choices(tmp_path):
    config = tf.ResNetConfig(embedding_size=16, hidden_sizes=[64, 256], depths=[1, 2], num_labels=4)
    model, x = tf.ResNetForImageClassification(config).eval(), torch.randn(1, 3, 32, 32)
    model.resnet.embedder.embedder.normalization.bias.data.uniform_(0, 30)
    model.save_pretrained(tmp_path)
    loaded = type(model).from_pretrained(tmp_path, quantization_config=QRuntimeConfig("w7a8"))
    qr.quantize_model(model, "w7a8")
    assert torch.equal(loaded(x).logits, model(x).logits)
