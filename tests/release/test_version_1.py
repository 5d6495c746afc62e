"""Release 0.1.0 wrote the folder of that name. Its files have to open for ever, so never write them again."""

import copy
import json
import pickle
from pathlib import Path

import pytest
import torch

import qruntime as qr
from qruntime.readers import Extras
from tests.release.models import layers
from tests.release.surface import REQUIRED, SNAPSHOT, breaks, surface

FOLDER = Path(__file__).parent / "0.1.0"
EXPECTED = torch.load(FOLDER / "expected.pt")


def unpickled(name):
    return torch.load(FOLDER / f"{name}.pt", weights_only=False)


def assert_same(found, expected, name):
    """Another order of summing may move one rounded activation by a step, and so change one row a little."""
    assert found.shape == expected.shape, name
    rows = torch.isclose(found, expected, atol=1e-4, rtol=1e-4).reshape(-1, found.shape[-1]).all(1)
    assert (~rows).sum() <= 1 and (found - expected).abs().max() < 0.05, name


@torch.no_grad()
def assert_calls(model, calls):
    for name, (arguments, expected) in calls.items():
        assert any(isinstance(weight, qr.QTensor) for weight in model[name].parameters())
        assert_same(model[name](*arguments), expected, name)


def test_a_pickled_model_runs_and_can_be_copied_and_saved(tmp_path):
    model = unpickled("layers")
    qr.save(model, tmp_path)
    for each in (model, copy.deepcopy(model), qr.load_into(layers(), tmp_path)):
        assert_calls(each, EXPECTED["layers"])
    assert model.everything.extras.output_format == "int8-tensor"
    assert sorted(model.permuted.extras.input_permutation.tolist()) == list(range(32))


@torch.no_grad()
def test_unpickled_weights_are_the_whole_map_before_any_call():
    model, twin = unpickled("layers"), layers()
    assert torch.nn.Module.__setstate__.__module__.startswith("torch.")
    twin.load_state_dict(model.state_dict(), strict=False)
    for name in ("permuted", "low_rank", "gpt2", "low_rank_conv", "low_rank_transposed_conv"):
        arguments, expected = EXPECTED["layers"][name]
        assert_same(twin[name](*arguments), expected, name)


def test_only_the_unpickling_of_old_extras_patches_torch():
    own, extras = torch.nn.Module.__setstate__, Extras(input_scale=torch.ones(()))
    copies = [copy.deepcopy(extras), pickle.loads(pickle.dumps(extras))]
    assert torch.nn.Module.__setstate__ is own
    extras.register_buffer("input_permutation", None)  # As a release pickled them, here with no layer to wait for.
    copies.append(pickle.loads(pickle.dumps(extras)))
    assert torch.nn.Module.__setstate__ is own and all(each.input_scale == 1 for each in copies)


def test_a_folder_with_every_kind_of_extras():
    assert_calls(qr.load_into(layers(), FOLDER / "layers"), EXPECTED["layers"])


@pytest.mark.parametrize("assign", [False, True])
@pytest.mark.parametrize("source", ["pickle", "folder"])
def test_a_pickled_state_dict_replaces_weights_and_extras(source, assign):
    model = unpickled("layers") if source == "pickle" else qr.load_into(layers(), FOLDER / "layers")
    model.load_state_dict(torch.load(FOLDER / "state_dict.pt"), assign=assign)
    assert_calls(model, EXPECTED["state_dict"])


def test_a_pickled_report():
    assert str(unpickled("report")) == EXPECTED["report"]


@pytest.mark.parametrize("form", ["", "_decomposed"])
@pytest.mark.parametrize("name", ["linear", "experts"])
def test_an_exported_program(name, form):
    arguments, expected = EXPECTED["programs"][name]
    program = torch.export.load(FOLDER / f"{name}{form}.pt2").module()
    assert_same(program(*arguments), expected, name)
    if name == "linear":  # Exported for any number of rows.
        assert_same(program(arguments[0][:3]), expected[:3], name)


@pytest.mark.parametrize("name", ["mixtral", "gpt_oss"])
def test_a_folder_whose_experts_reorder_their_inputs(name):
    arguments, expected = EXPECTED["models"][name]
    assert_same(qr.load(FOLDER / name)(*arguments)[0], expected, name)


@pytest.mark.parametrize("name", ["mixtral", "gpt_oss", "autoencoder"])
def test_a_pickled_model_of_another_library(name, tmp_path):
    model, (arguments, expected) = unpickled(name), EXPECTED["models"][name]
    model.save_pretrained(tmp_path)
    for each in (model, qr.load(tmp_path)):
        assert_same(each(*arguments)[0], expected, name)


def test_no_documented_name_parameter_op_or_flag_is_lost_or_changed():
    assert breaks(json.loads(SNAPSHOT.read_text()), surface()) == []


@pytest.mark.parametrize(
    ("change", "is_break"),
    [
        (dict(positional=["x", "y", "z"], defaults=dict(x=REQUIRED, y="1", z="2")), False),
        (dict(defaults=dict(x="0", y="1")), False),
        (dict(choices=["a", "b"]), False),
        (dict(positional=["y", "x"]), True),
        (dict(defaults=dict(x=REQUIRED)), True),
        (dict(defaults=dict(x=REQUIRED, y="2")), True),
        (dict(defaults=dict(x=REQUIRED, y=REQUIRED)), True),
        (dict(defaults=dict(x=REQUIRED, y="1", z=REQUIRED)), True),
        (dict(choices=["b"]), True),
        (dict(abstract=["run"]), True),
    ],
)
def test_additions_pass_and_changes_do_not(change, is_break):
    old = dict(positional=["x", "y"], defaults=dict(x=REQUIRED, y="1"), choices=["a"])
    assert bool(breaks({"f": old}, {"f": old | change, "g": {}})) == is_break
    assert breaks({"f": old}, {}) == ["f is gone"]
