"""`calibration="self"`, and the answers that an encoder-decoder writes for its inputs."""

import math

import pytest
import torch
from torch import nn

import qruntime as qr
from qruntime._conversion import self_calibration
from tests.accuracy.models import FAMILIES, language_model, methods, output_error, quantized, same_weights, whisper


@pytest.fixture(autouse=True)
def _less_text(monkeypatch):
    monkeypatch.setattr(self_calibration, "_SEQUENCES", 32)
    monkeypatch.setattr(self_calibration, "_LENGTH", 48)


@pytest.mark.parametrize("family", [FAMILIES[0], *(pytest.param(f, marks=pytest.mark.full) for f in FAMILIES[1:])])
def test_it_beats_the_search(family):
    model = language_model(family)
    ids = torch.cat(self_calibration.write(model, 16, 32, seed=5))
    calibrated, report = quantized(model, "uint3-g32", calibration="self")
    assert methods(report) == {"gptq"} and not report.notes
    assert output_error(model, calibrated, ids) < output_error(model, quantized(model, "uint3-g32")[0], ids)


def test_it_is_seeded_and_ignores_the_models_settings():
    first, second = language_model(), language_model()
    second.generation_config.update(repetition_penalty=2.0, max_new_tokens=3, do_sample=True, top_k=2)
    qr.quantize_model(first, "w4a8", calibration="self")
    generator = torch.manual_seed(9).get_state()
    qr.quantize_model(second, "w4a8", calibration="self")
    assert same_weights(first, second) and torch.equal(torch.get_rng_state(), generator)
    assert second.generation_config.top_k == 2 and "forward" not in vars(second)


def test_tokens_are_drawn_as_the_model_predicts():
    model = language_model()
    model.model.norm.weight.data *= 5  # Sharp predictions, so that other ways of drawing would show.
    ids = torch.cat(self_calibration.write(model, 64, 32, seed=0))
    with torch.no_grad():
        scores = model(ids).logits[:, 1:-1].log_softmax(-1)
    surprise, entropy = -scores.gather(2, ids[:, 2:, None]).mean(), -(scores.exp() * scores).sum(-1).mean()
    assert surprise.item() == pytest.approx(entropy.item(), rel=0.08) and entropy < 0.75 * math.log(128)


@pytest.mark.parametrize("make", [lambda: nn.Linear(64, 8), whisper, lambda: language_model().model])
def test_a_model_that_cannot_write_is_refused(make):
    model = make()
    with pytest.raises(ValueError, match="is for causal language models"):
        qr.quantize_model(model, "w4a8", calibration="self")
    assert not any(isinstance(p, qr.QTensor) for p in model.parameters())


def test_a_speech_model_transcribes_its_calibration():
    model = whisper()
    report = qr.quantize_model(model, "w4a8", calibration=[{"input_features": torch.randn(4, 16, 64)}])
    assert {weight.method for weight in report.converted if "decoder.layers" in weight.name} == {"gptq"}
    assert report.distance.kl is not None
