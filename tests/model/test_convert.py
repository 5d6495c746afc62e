import copy
import subprocess
import sys

import pytest
import torch
from torch import nn

import qruntime as qr
from tests.model.zoo import language_model, quantized_with_twin


def quantized_names(model):
    return {name for name, p in model.named_parameters(remove_duplicate=False) if isinstance(p, qr.QTensor)}


@pytest.mark.parametrize(
    ("scheme", "weights", "inputs"),
    [
        ("w8a16", "int8", None),
        ("w8a8", "int8", "int8"),
        ("w8a8-fp8", "fp8", "fp8"),
        ("w4a16", "uint4-g64", None),
        ("W4A8", "uint4-g64", "int8-g64"),
        ("int5-g32", "int5-g32", None),
        (qr.Format.parse("nf4"), "nf4-g64", None),
        ("W-fp8-channel-sym-A-fp8-channel-sym-dynamic-Vllm", "fp8", "fp8"),
        ("W-int8-channel-sym-A-int8-channel-sym-dynamic-Sgl-ActVllm", "int8", "int8"),
        ("W-fp8-block128-sym-A-fp8-channel-group128-sym-dynamic-Deepgemm-ActSgl", "fp8-b128x128", "fp8-g128"),
        ("W-int4-group128-sym-Marlin", "int4-g128", None),
        ("W-int4-group64-asym", "uint4-g64", None),
        ("W-nvfp4-A-nvfp4-dynamic", "nvfp4", "nvfp4"),
        ("int8-q8f", "int8", "int8"),
    ],
)
def test_schemes(scheme, weights, inputs):
    layer, x = nn.Linear(100, 20), torch.randn(3, 100)
    qr.quantize_model(layer, scheme)
    assert isinstance(layer, nn.Linear)
    assert isinstance(layer.weight, nn.Parameter)
    assert layer.weight.format == qr.Format.parse(weights)
    assert torch.equal(layer(x), qr.linear(x, layer.weight, bias=layer.bias, input_format=inputs))


def test_a_parametrized_bias_still_applies():
    layer, x = nn.Linear(64, 8), torch.randn(3, 64)
    qr.quantize_model(layer, "w8a8")
    nn.utils.parametrize.register_parametrization(layer, "bias", nn.Sigmoid())
    with torch.no_grad():
        assert torch.equal(layer(x), qr.linear(x, layer.weight, bias=layer.bias, input_format="int8"))


def test_input_format_replaces_the_schemes_own_and_only_layers_obey_it():
    layer, x = nn.Linear(64, 8, bias=False), torch.randn(3, 64)
    qr.quantize_model(layer, "w8a8", input_format="int8-g32")
    assert torch.equal(layer(x), qr.linear(x, layer.weight, input_format="int8-g32"))
    assert not torch.equal(layer(x), qr.linear(x, layer.weight))


@pytest.mark.parametrize("scheme", ["w4a4", "int9", "int4-g0", "W-fp8-channel-asym", "", "W-int8-A"])
def test_an_unknown_scheme_is_named(scheme):
    with pytest.raises(ValueError, match="unknown scheme"):
        qr.quantize_model(nn.Linear(4, 4), scheme)


@pytest.mark.parametrize("name", ["llama", "gpt2"])
def test_a_tied_head_goes_to_int8_and_stays_tied(name):
    model, ids = language_model(name), torch.randint(3, 96, (2, 9))
    twin = quantized_with_twin(model)
    assert model.lm_head.weight is model.get_input_embeddings().weight
    assert model.lm_head.weight.format == qr.Format.parse("int8")
    torch.testing.assert_close(model(ids).logits, twin(ids).logits, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("skip", ["lm_head", ["*embed_tokens"], ("model.embed_tokens",)])
def test_skipping_either_side_of_a_tie_leaves_both(skip):
    model = language_model("llama")
    qr.quantize_model(model, "w8a8", skip=skip)
    assert all("_proj" in name for name in quantized_names(model))
    assert model.lm_head.weight is model.model.embed_tokens.weight


def test_skip_takes_globs_and_whole_subtrees():
    model = language_model("llama")
    with pytest.warns(UserWarning, match="no weight matches.*atention"):
        qr.quantize_model(model, "int8", skip=["model.layers.0", "*.mlp.*", "q_proj", "lm_head", "atention"])
    assert quantized_names(model) == {f"model.layers.1.self_attn.{p}_proj.weight" for p in "kvo"}


def test_a_number_skips_one_child_only():
    model = nn.Sequential(nn.Linear(8, 8), nn.Sequential(nn.Linear(8, 8)))
    qr.quantize_model(model, "int8", skip=["0"])
    assert quantized_names(model) == {"1.0.weight"}


def test_untied_embeddings_are_opt_in():
    model, ids = nn.Sequential(nn.Embedding(50, 96, padding_idx=0), nn.Linear(96, 8)), torch.tensor([[0, 49, 7]])
    qr.quantize_model(model, "w4a16")
    assert quantized_names(model) == {"1.weight"}
    qr.quantize_model(model, "w4a16", embeddings=True)
    assert torch.equal(model[0](ids), model[0].weight.dequantize()[ids])


CONVOLUTIONS = {
    "1d": lambda: (nn.Conv1d(6, 10, 3, padding=1, padding_mode="circular"), (2, 6, 9)),
    "2d grouped": lambda: (nn.Conv2d(8, 12, (3, 2), stride=2, groups=4), (2, 8, 9, 9)),
    "3d": lambda: (nn.Conv3d(4, 5, 3, dilation=2, bias=False), (1, 4, 6, 6, 6)),
    "1d transposed": lambda: (nn.ConvTranspose1d(6, 10, 4, stride=2), (2, 6, 5)),
    "2d transposed, grouped": lambda: (nn.ConvTranspose2d(8, 6, 3, groups=2), (2, 8, 4, 4)),
    "3d transposed": lambda: (nn.ConvTranspose3d(3, 5, 2), (1, 3, 3, 3, 3)),
}


@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_convolutions_have_a_scale_for_each_output_channel(name):
    layer, shape = CONVOLUTIONS[name]()
    x = torch.randn(shape, requires_grad=True)
    exact, twin = layer(x), quantized_with_twin(layer, "int8")
    assert layer.weight.scale.flatten().shape == (layer.out_channels,)
    assert layer.weight.codes.shape == layer.weight.shape
    assert torch.equal(layer(x), twin(x))
    assert (layer(x) - exact).norm() < 0.02 * exact.norm()
    assert torch.equal(*(torch.autograd.grad(m(x).sum(), x)[0] for m in (layer, twin)))


def test_a_large_weight_that_stays_float_earns_a_warning():
    with pytest.warns(UserWarning, match="weight_ih_l0"):
        qr.quantize_model(nn.LSTM(32, 32), "int8")


def test_the_report_accounts_for_every_weight():
    model = language_model("mixtral")
    before = {name: p.nbytes for name, p in model.named_parameters()}
    report = qr.quantize_model(model, "w4a8", skip=["o_proj"])
    assert {w.name for w in report.weights} == {name for name, p in model.named_parameters() if p.dim() > 1}
    assert {w.name for w in report.converted} == quantized_names(model)
    assert {w.reason.split()[0] for w in report.left} == {"skipped", "routers", "embeddings"}
    assert report.bytes_before == sum(before.values())
    assert report.bytes_after == sum(p.nbytes for p in model.parameters()) < report.bytes_before / 2
    assert all(w.name in str(report) for w in report.weights)


def test_a_large_weight_that_is_left_is_named_in_a_warning():
    model = nn.Linear(8, 8)
    model.mystery = nn.Parameter(torch.randn(4, 512, 512))
    with pytest.warns(UserWarning, match="mystery"):
        report = qr.quantize_model(model, "int8")
    assert [w.name for w in report.left] == ["mystery"]


def test_a_failed_conversion_changes_nothing():
    model = nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 64))
    model[1].weight.data[3, 3] = torch.nan
    before = list(model.parameters())
    with pytest.raises(ValueError, match=r"1\.weight"):
        qr.quantize_model(model, "w4a8")
    assert all(a is b for a, b in zip(model.parameters(), before, strict=True))


def test_converting_twice_changes_nothing_more():
    model = language_model("llama")
    qr.quantize_model(model, "w8a8")
    first = copy.deepcopy(model.state_dict())
    assert not qr.quantize_model(model, "w4a8").converted
    assert all(torch.equal(value, first[name]) for name, value in model.state_dict().items())


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_the_process_keeps_no_copy_of_the_weights():
    program = """
import psutil, torch, qruntime as qr
def build(layers):
    return torch.nn.Sequential(*(torch.nn.Linear(2048, 2048, bias=False) for _ in range(layers)))
def peak():
    return int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]) * 1024
def resident():
    return psutil.Process().memory_info().rss
warm = build(1)
qr.quantize_model(warm, "w4a8", method="round")
warm(torch.randn(64, 2048))
idle, model = resident(), build(24)
report = qr.quantize_model(model, "w4a8", method="round")
print(report.bytes_before, report.bytes_after, peak() - idle, resident() - idle)
for rows in (1, 64):
    model(torch.randn(rows, 2048))
print(resident() - idle)
"""
    output = subprocess.run([sys.executable, "-c", program], check=True, capture_output=True, text=True).stdout
    floats, packed, peak, converted, used = map(int, output.split())
    assert packed == 24 * 2048 * 2048 * 4.5 / 8
    assert peak < 1.3 * floats
    assert max(converted, used) < 1.5 * packed  # A second copy, even a packed one, would double it.
