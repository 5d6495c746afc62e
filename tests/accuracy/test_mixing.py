"""Overrides by name, and the size budget."""

import pytest
import torch
from torch import nn

import qruntime as qr
from tests.accuracy.models import language_model, output_error, quantized, tokens


class Branches(nn.Module):
    """Four equal layers, of which the third counts a hundred times as much."""

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(64, 64) for _ in range(4))

    def forward(self, x):
        return sum(gain * layer(x) for gain, layer in zip((1, 1, 100, 1), self.layers, strict=True))


def formats(report):
    return [str(weight.format) for weight in report.weights]


def test_the_first_override_that_matches_decides():
    overrides = {"layers.0.*.down_proj": "w8a8", "mlp": "int3-g32", "lm_head": "uint6-g64"}
    report = qr.quantize_model(language_model(), "w4a16", overrides=overrides)
    found = {w.name.removeprefix("model."): f"{w.format} {w.input_format}" for w in report.weights}
    assert found["layers.0.mlp.down_proj.weight"] == "int8 int8"
    assert found["layers.1.mlp.down_proj.weight"] == "int3-g32 None"
    assert found["layers.1.self_attn.q_proj.weight"] == "uint4-g64 None"
    assert found["embed_tokens.weight"] == "uint6-g64 None"


def test_an_override_that_matches_nothing_warns_the_caller():
    with pytest.warns(UserWarning, match="overrides.*typo") as caught:
        qr.quantize_model(Branches(), "w4a16", overrides={"typo": "int8"})
    assert caught[0].filename == __file__


def test_the_budget_goes_to_the_sensitive_layer():
    _, report = quantized(Branches(), "uint4-g64", bits_per_weight=5, calibration=[torch.randn(64, 64)])
    assert formats(report) == ["uint4-g64", "uint4-g64", "uint6-g64", "uint4-g64"]
    assert report.bits_per_weight == 5 and not report.notes


def test_overrides_count_toward_the_budget_and_keep_their_scheme():
    options = {"calibration": [torch.randn(64, 64)], "overrides": {"layers.2": "uint2-g64"}}
    _, report = quantized(Branches(), "uint4-g64", bits_per_weight=4.75, **options)
    assert formats(report) == ["uint5-g64", "uint5-g64", "uint2-g64", "uint5-g64"]


@pytest.mark.parametrize("family", ["llama", "gpt2", "granitemoe"])
def test_a_budget_needs_no_data_for_a_language_model(family):
    model, ids = language_model(family), torch.cat(tokens())
    mixed, report = quantized(model, "uint3-g32", bits_per_weight=4.5)
    assert 4.3 < report.bits_per_weight <= 4.5 and not report.notes
    assert output_error(model, mixed, ids) < output_error(model, quantized(model, "uint3-g32")[0], ids)


def test_a_budget_without_any_inputs_is_kept_and_the_report_says_what_it_lacked():
    _, report = quantized(Branches(), "nf4", bits_per_weight=4.6)
    assert 4.25 < report.bits_per_weight <= 4.6 and "sensitivity is unknown" in report.summary()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"bits_per_weight": 4.2}, "less than the 4.500"),
        ({"bits_per_weight": float("nan")}, "positive number"),
        ({"method": "best"}, "unknown method"),
        ({"overrides": {"layers.0": "int9"}}, "unknown scheme"),
        ({"overrides": ["layers.0"]}, "maps globs"),
        ({"static_inputs": True, "input_format": "int8"}, "need calibration"),
        ({"static_inputs": True, "calibration": [torch.ones(1, 64)]}, "needs quantized inputs"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        qr.quantize_model(Branches(), "w4a16", **options)
