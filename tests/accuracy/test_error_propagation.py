"""Layers that add to the residual stream take back some of the earlier layers' error."""

import pytest
import torch
from torch import nn

from qruntime._accuracy import fit
from qruntime._accuracy.error_propagation import corrected_weight
from qruntime._accuracy.statistics import InputStats
from qruntime._conversion.residuals import Residuals
from qruntime._model.targets import find_targets
from tests.accuracy.models import language_model, methods, output_error, quantized, tokens


def adding_layers(model, *inputs):
    residuals = Residuals([target for target in find_targets(model, (), False) if target.role == "linear"])
    with torch.no_grad():
        return {addition.name.split(".")[-2] for addition in residuals.of(lambda: model(*inputs))}


@pytest.mark.parametrize(
    ("family", "expected"), [("llama", {"o_proj", "down_proj"}), ("gpt2", {"c_proj"}), ("granitemoe", set())]
)
def test_the_layers_are_found_by_what_the_model_does(family, expected):
    assert adding_layers(language_model(family), tokens(1)[0]) == expected


@pytest.mark.parametrize(
    ("join", "counts"),
    [
        (lambda x, y: x + y, True),
        (lambda x, y: y.add_(x), True),
        (lambda x, y: x + 2 * y, False),
        (lambda x, y: x + y.mul_(2), False),
        (lambda x, y: torch.add(x, y, alpha=2), False),
        (lambda x, y: y + y**3, False),
        (lambda x, y: y + x[0], False),
    ],
)
def test_only_a_plain_sum_counts(join, counts):
    class Block(nn.Sequential):
        def forward(self, x):
            return join(x, self[0](x))

    assert bool(adding_layers(Block(nn.Linear(64, 64)), torch.randn(4, 64))) == counts


def test_a_weight_moves_halfway_to_what_explains_the_error_but_never_far():
    x, weight, error = torch.randn(8192, 16), 10 * torch.randn(8, 16), torch.randn(8, 16)
    weight[3] = error[3] = 0
    stats = InputStats.of(x, True)
    stats.add_residual_error(x, x @ error.T + 0.1 * torch.randn(8192, 8))
    found = corrected_weight(weight, stats)
    torch.testing.assert_close(found, weight + error / 2, atol=0.02, rtol=0)
    assert not found[3].any()
    small = weight / 100
    torch.testing.assert_close((corrected_weight(small, stats) - small).norm(dim=0), small.norm(dim=0) / 4)


@pytest.mark.parametrize(
    ("family", "dtype", "rotate"),
    [("llama", torch.float32, False), ("llama", torch.bfloat16, True), ("gpt2", torch.float32, False)],
)
def test_new_text_comes_out_closer(family, dtype, rotate, monkeypatch):
    model, samples, new = language_model(family, dtype), tokens(32), torch.cat(tokens(8))
    corrected, _ = quantized(model, "uint3-g32", calibration=samples, rotate=rotate)
    monkeypatch.setattr(fit, "corrected_weight", lambda weight, _: weight)
    without, _ = quantized(model, "uint3-g32", calibration=samples, rotate=rotate)
    assert output_error(model, corrected, new) < output_error(model, without, new)


def test_a_model_that_reads_an_early_block_again_is_still_calibrated():
    model, kept = language_model(), []
    model.model.layers[0].register_forward_hook(lambda _, x, y: kept.append(y))
    model.model.layers[2].register_forward_pre_hook(lambda _, x: (x[0] + kept[-1], *x[1:]))
    assert methods(quantized(model, "w4a16", calibration=tokens(4))[1]) == {"gptq"}
