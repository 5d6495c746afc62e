"""Release 88ba6d5 wrote the folder of that name. Its files have to open for ever, so never write them again."""

import copy
import json
from pathlib import Path

import pytest
import torch

import qruntime as qr
from tests.release.models import version_2_layers
from tests.release.test_version_1 import assert_calls, assert_same

FOLDER = Path(__file__).parent / "88ba6d5"
EXPECTED = torch.load(FOLDER / "expected.pt")


def unpickled(name):
    return torch.load(FOLDER / f"{name}.pt", weights_only=False)


def test_a_folder_of_version_2():
    assert json.loads((FOLDER / "layers/config.json").read_text())["quantization_config"]["format_version"] == 2
    assert_calls(qr.load_into(version_2_layers(), FOLDER / "layers"), EXPECTED["layers"])


def test_pickled_layers_run_and_can_be_copied_and_saved(tmp_path):
    model = unpickled("layers")
    qr.save(model, tmp_path)
    for each in (model, copy.deepcopy(model), qr.load_into(version_2_layers(), tmp_path)):
        assert_calls(each, EXPECTED["layers"])


def test_a_pickled_state_dict():
    model = qr.load_into(version_2_layers(), FOLDER / "layers")
    model.load_state_dict(torch.load(FOLDER / "state_dict.pt"), assign=True)
    assert_calls(model, EXPECTED["layers"])


@pytest.mark.parametrize("form", ["", "_decomposed"])
@pytest.mark.parametrize("name", ["rotated", "by_taps", "experts", "factored"])
def test_an_exported_program(name, form):
    arguments, expected = EXPECTED["layers"][name]
    assert_same(torch.export.load(FOLDER / f"{name}{form}.pt2").module()(*arguments), expected, name)


@torch.no_grad()
@pytest.mark.parametrize("source", ["pickle", "folder"])
@pytest.mark.parametrize("name", EXPECTED["models"])
def test_a_language_model(name, source):
    model = unpickled(name) if source == "pickle" else qr.load(FOLDER / name)
    ids, expected = EXPECTED["models"][name]
    assert any(isinstance(weight, qr.QTensor) for weight in model.parameters())
    # The optimized model's logits came through an fp16 KV cache, which has 11 bits.
    tolerance = 4 * 2**-11 * expected.abs().max().item() if name == "optimized" else 1e-4
    torch.testing.assert_close(model(ids).logits, expected, atol=tolerance, rtol=1e-4)
    assert model.generate(ids, max_new_tokens=2, min_new_tokens=2, pad_token_id=0).shape == (2, 8)


@torch.no_grad()
def test_pickled_optimized_models_can_be_optimized_again():
    network, (image, expected) = unpickled("folded"), EXPECTED["folded"]
    assert_same(network(image), expected, "folded")
    assert qr.optimize(unpickled("optimized")).path == "native"


def test_pickled_reports():
    report, optimization = unpickled("reports")
    assert str(report) == EXPECTED["report"]
    assert (optimization.path, optimization.reason) == ("native", "")
