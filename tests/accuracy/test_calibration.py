"""Error compensation and static input scales, on every kind of layer and input."""

import math
import random

import pytest
import torch
from torch import nn

import qruntime as qr
from qruntime import _frontend
from qruntime._conversion import calibration as gathering
from qruntime._conversion import driver, recording
from qruntime._tensor.arrangement import BY_TAPS, Arrangement
from tests.accuracy.models import (
    FAMILIES,
    correlated,
    language_model,
    methods,
    output_error,
    quantized,
    same_weights,
    tokens,
)
from tests.model.zoo import diffusion_model


class Blocks(nn.Module):
    """Calls its blocks in a given order, and may carry a residual past them."""

    def __init__(self, order=(0, 1, 2, 3), residual=False):
        super().__init__()
        self.blocks = nn.ModuleList(nn.Sequential(nn.Linear(64, 64), nn.BatchNorm1d(64)) for _ in range(4))
        self.order, self.residual = order, residual

    def forward(self, x, gain=1.0):
        for index in self.order:
            x = self.blocks[index](x).relu_() * gain + (x if self.residual else 0)
        return x


def gain_of_calibration(model, samples, *new_inputs):
    calibrated, report = quantized(model, "uint3-g32", calibration=samples)
    assert methods(report) == {"gptq"} and not report.notes
    return output_error(model, calibrated, *new_inputs) / output_error(
        model, quantized(model, "uint3-g32")[0], *new_inputs
    )


@pytest.mark.parametrize("family", FAMILIES)
def test_language_models_gain(family):
    assert gain_of_calibration(language_model(family), tokens(8), torch.cat(tokens())) < 1


def test_experts_gain():
    def routed(rows):
        return correlated(rows, 64), torch.rand(rows, 4).topk(2).indices, torch.rand(rows, 2)

    assert gain_of_calibration(qr.nn.Experts(4, 64, 32, bias=True), [routed(2048)], *routed(256)) < 0.8


def test_an_expert_with_few_tokens_falls_back():
    experts, x, weights = qr.nn.Experts(3, 64, 32), correlated(200, 64), torch.ones(200, 1)
    ids = (torch.arange(200) < 5).long()[:, None]
    calibrated, report = quantized(experts, "w4a16", calibration=[(x, ids, weights)])
    assert all("2 of 3 saw too few tokens" in weight.reason for weight in report.weights)
    assert torch.equal(calibrated.down.codes[2], quantized(experts, "w4a16")[0].down.codes[2])


@pytest.mark.parametrize(
    ("conv", "shape"),
    [
        (nn.Conv1d(4, 6, 3, stride=2, padding=2, dilation=2, bias=False), (4, 21)),
        (nn.Conv2d(4, 6, (3, 2), padding="same", padding_mode="reflect", bias=False), (2, 4, 7, 5)),
        (nn.Conv3d(4, 6, 2, stride=(1, 2, 1), bias=False), (2, 4, 3, 5, 4)),
    ],
)
@pytest.mark.parametrize("arrangement", [Arrangement("conv"), BY_TAPS])
def test_patches_are_what_a_convolution_multiplies(conv, shape, arrangement):
    x = torch.randn(shape)
    expected = conv(x).movedim(-len(conv.kernel_size) - 1, -1).flatten(0, -2)
    torch.testing.assert_close(recording._patches(conv, arrangement, x) @ arrangement.store(conv.weight).T, expected)


def test_convolutions_gain_and_the_other_kinds_are_searched():
    def images(count):
        return correlated(count * 64, 16).view(count, 8, 8, 16).movedim(3, 1)

    assert gain_of_calibration(nn.Conv2d(16, 8, 3), [images(64)], images(4)) < 0.8
    model = nn.Sequential(nn.Conv2d(16, 8, 3, groups=2), nn.ConvTranspose2d(8, 8, 2))
    assert methods(qr.quantize_model(model, "w4a16", calibration=[images(4)])) == {"search"}


def test_torchs_own_encoder_layer():
    layer = nn.TransformerEncoderLayer(64, 2, 64, batch_first=True).eval()
    report = qr.quantize_model(layer, "w4a16", calibration=[torch.randn(4, 32, 64)])
    found = {weight.name: weight.method for weight in report.converted}
    assert found.pop("self_attn.out_proj.weight") == "search"
    assert found == dict.fromkeys(("self_attn.in_proj_weight", "linear1.weight", "linear2.weight"), "gptq")
    assert "for self_attn.out_proj.weight, the calibration gave fewer than" in report.summary()


def test_a_steady_first_token_is_spared():
    layer, x = nn.Linear(64, 64, bias=False), torch.randn(16, 128, 64)
    x[:, 0] = torch.randn(64)
    as_sequences, as_rows = (quantized(layer, "w4a16", calibration=[sample])[0] for sample in (x, x.flatten(0, 1)))
    assert output_error(layer, as_sequences, x[:, 0]) < 0.5 * output_error(layer, as_rows, x[:, 0])


def test_every_way_to_give_inputs_agrees():
    model, x = Blocks(), correlated(128, 64)
    expected, _ = quantized(model, "w4a16", calibration=[x])
    loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(x), 128)
    for calibration in ([(x, 1.0)], [{"x": x}], iter([x]), loader, x):
        assert same_weights(quantized(model, "w4a16", calibration=calibration)[0], expected)


def test_padding_is_left_out():
    model, (ids, noise) = language_model(), tokens(2)
    mask = torch.ones_like(ids).index_fill(1, torch.arange(20, 32), 0)
    samples = ({"input_ids": ids.where(mask == 1, padding), "attention_mask": mask} for padding in (0, noise))
    assert same_weights(*(quantized(model, "w4a16", calibration=[sample])[0] for sample in samples))


@pytest.mark.parametrize("kind", [*FAMILIES, "reversed", "repeated", "residual", "unused"])
def test_going_block_by_block_changes_nothing(kind, monkeypatch):
    orders = {"reversed": (3, 2, 1, 0), "repeated": (0, 1, 0, 2, 3, 1), "residual": (0, 1, 2, 3), "unused": (0, 2, 3)}
    if kind in orders:
        model, samples = Blocks(orders[kind], kind == "residual"), [correlated(64, 64) for _ in range(2)]
    else:
        model, samples = language_model(kind), tokens(2)
    expected, _ = quantized(model, "w4a16", calibration=samples)
    monkeypatch.setattr(gathering, "_CHUNK_BYTES", 1)
    assert same_weights(quantized(model, "w4a16", calibration=samples)[0], expected)


@pytest.mark.parametrize(("method", "expected"), [("search", [4, 4, 4]), ("auto", [13, 13, 9])])
def test_blocks_are_not_run_again_for_later_ones(method, expected, monkeypatch):
    """Error propagation runs a sample three times, or twice in the last block. One more run finds the blocks' order."""
    monkeypatch.setattr(gathering, "_CHUNK_BYTES", 1)
    model, runs = language_model(), []
    for layer in model.model.layers:
        layer.mlp.register_forward_hook(lambda module, *_: runs.append(module))
    # These two run a few more times, on excerpts.
    monkeypatch.setattr(driver._Conversion, "damage_check", lambda _: None)
    monkeypatch.setattr(driver, "output_hessians", lambda *_: {})
    qr.quantize_model(model, "w4a16", calibration=tokens(4), method=method)
    assert [runs.count(layer.mlp) for layer in model.model.layers] == expected


@pytest.mark.parametrize("kind", ["dead channels", "one row repeated", "zeros", "one loud channel", "one row"])
def test_degenerate_statistics(kind):
    layer, x = nn.Linear(64, 32), torch.randn(256, 64)
    sample = {
        "dead channels": x * (torch.arange(64) % 4 == 0),
        "one row repeated": x[:1].expand(256, -1),
        "zeros": x * 0,
        "one loud channel": x * torch.where(torch.arange(64) == 5, 100, 1),
        "one row": x[:1],
    }[kind]
    calibrated, rounded = (quantized(layer, "w4a16", calibration=[sample], method=m)[0] for m in ("auto", "round"))
    assert output_error(layer, calibrated, sample) <= output_error(layer, rounded, sample)
    assert output_error(layer, calibrated, x) < 2 * output_error(layer, rounded, x)


def state(model):
    modules = [
        {key: list(value.items()) if isinstance(value, dict) else value for key, value in vars(module).items()}
        for module in model.modules()
    ]
    values = [tensor.tolist() for tensor in model.state_dict().values()]
    identities = [id(tensor) for tensor in (*model.parameters(), *model.buffers())]
    return repr(modules), values, identities, torch.get_rng_state().tolist(), random.getstate()


@pytest.mark.parametrize("scheme", ["w4a16", "w8a8"])
@pytest.mark.parametrize(
    ("calibration", "message"),
    [
        ([], "calibration is empty"),
        ([torch.ones(0, 64)], "input 0 is empty"),
        ([torch.ones(4, 64), torch.ones(4, 63)], r"input 1 \(float32 \[4, 63\]\) failed"),
        ([torch.full((4, 64), math.nan)], "input 0 holds NaN"),
        ([torch.full((4, 64), math.inf)], "inputs of blocks.0.0.weight hold NaN or Inf"),
        ([(torch.ones(4, 64), math.nan)], "inputs of blocks.1.0.weight hold NaN or Inf"),
        (["some text"], "tokenize text first"),
        (3, "iterable of model inputs"),
    ],
)
def test_bad_data_is_refused_and_changes_nothing(scheme, calibration, message):
    model = Blocks()
    before = state(model)
    with pytest.raises((ValueError, TypeError), match=message):
        qr.quantize_model(model, scheme, calibration=calibration)
    assert state(model) == before


@pytest.mark.parametrize("moment", ["run", "swap"])
def test_ctrl_c_changes_nothing(moment, monkeypatch):
    def interrupt(*_):
        if moment == "run":
            torch.rand(1), random.random()
        raise KeyboardInterrupt

    model, samples = language_model("granitemoe").train(), tokens(1)
    if moment == "run":
        model.model.layers[2].self_attn.register_forward_hook(interrupt)
    else:
        monkeypatch.setattr(_frontend, "_attach", interrupt)
    before = state(model), dict(vars(model.config))
    with pytest.raises(KeyboardInterrupt):
        qr.quantize_model(model, "w4a8", calibration=samples, static_inputs=True)
    assert (state(model), vars(model.config)) == before


def test_success_leaves_modes_hooks_buffers_and_generators_alone():
    model, samples = Blocks(), [correlated(64, 64)]
    model.blocks[1].eval()
    handle = model.blocks[0].register_forward_hook(lambda _, x, y: y + torch.rand(1))
    generator = torch.get_rng_state()
    qr.quantize_model(model, "w4a16", calibration=samples)
    assert torch.equal(torch.get_rng_state(), generator)
    assert [block.training for block in model.blocks] == [True, False, True, True]
    assert not model.blocks[0][1].running_mean.any() and not any("forward" in vars(m) for m in model.modules())
    handle.remove()
    assert not model.blocks[0]._forward_hooks


@pytest.mark.parametrize(
    ("scheme", "options", "largest"),
    [
        ("w8a8", {"static_inputs": True}, 127),
        ("w8a8-fp8", {"static_inputs": True}, 448),
        ("W-int8-channel-sym-A-int8-tensor-sym-static", {}, 127),
    ],
)
def test_static_scales_cover_the_calibration_and_are_saved(scheme, options, largest, tmp_path):
    layer, samples = nn.Sequential(nn.Linear(64, 8)), [torch.randn(8, 64), 3 * torch.randn(8, 64)]
    model, _ = quantized(layer, scheme, calibration=samples, **options)
    assert model[0].extras.input_scale.item() == pytest.approx(samples[1].abs().max().item() / largest)
    assert output_error(layer, model, samples[1]) < 0.06 < output_error(layer, model, 10 * samples[1])
    qr.save(model, tmp_path)
    qr.load_into(layer, tmp_path)
    assert torch.equal(layer(samples[0]), model(samples[0]))


def test_experts_keep_dynamic_scales_and_the_report_says_so():
    model, report = quantized(language_model("granitemoe"), "w8a8", calibration=tokens(1), static_inputs=True)
    assert "input scales stay dynamic" in report.summary()
    assert str(model.model.layers[0].block_sparse_moe.experts.down_proj.input_format) == "int8"
    assert str(model.model.layers[0].self_attn.q_proj.weight.input_format) == "int8-tensor"


@pytest.mark.parametrize("name", ["unet", "dit"])
def test_a_diffusers_model_is_calibrated_and_keeps_its_config(name):
    model, inputs = diffusion_model(name)
    config = dict(model.config)
    with pytest.raises(ValueError, match="calibration input 0"):
        qr.quantize_model(model, "w4a16", calibration=[torch.ones(3)])
    assert dict(model.config) == config
    assert "gptq" in methods(qr.quantize_model(model, "w4a16", calibration=[inputs] * 2))
    assert config.items() <= model.config.items()
