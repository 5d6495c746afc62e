"""Transforms and extras, through files and state dicts."""

import copy
import json
import pickle

import pytest
import torch
from safetensors import safe_open
from torch import nn

import qruntime as qr
from qruntime._checkpoints.files.entries import PlainEntry, QuantizedEntry, QuantizedWeight
from qruntime._checkpoints.files.source import Source
from qruntime._checkpoints.loader import Checkpoint, Loader
from qruntime._frontend import finish
from qruntime._model.extras import Extras, set_extras
from qruntime._quant.transform import Transform
from qruntime._tensor.qtensor import canonical
from tests.checkpoints.helpers import edit_record, float_model, output, quantized_model, rewrite
from tests.tensor.transforms import ALL, set_transform, transform_weights


@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.Conv2d(4, 6, 3, padding=1, padding_mode="reflect"),
        lambda: nn.Conv1d(4, 6, 3, groups=2),
        lambda: nn.ConvTranspose2d(4, 6, 3, stride=2, output_padding=1),
    ],
)
def test_low_rank_factors_on_a_convolution(make, tmp_path):
    layer, twin = make(), make()
    qr.quantize_model(layer, "int4")
    up, down = torch.randn(len(layer.weight), 2), torch.randn(2, twin.weight[0].numel())
    twin.load_state_dict({"weight": layer.weight + (up @ down).view_as(twin.weight), "bias": layer.bias})
    set_transform(layer, up=up, down=down)
    torch.testing.assert_close(layer.weight.dequantize(), twin.weight)
    qr.save(layer, tmp_path)
    loaded = qr.load_into(make(), tmp_path)
    x = torch.randn(2, 4, *[5] * len(layer.kernel_size))
    for each in (loaded, copy.deepcopy(loaded), pickle.loads(pickle.dumps(loaded))):
        torch.testing.assert_close(each(x), twin(x))
    qr.save(twin, tmp_path)
    assert torch.equal(qr.load_into(loaded, tmp_path)(x), twin(x))


def test_each_expert_has_its_own_activation_order(tmp_path):
    import qruntime.integrations.transformers  # noqa: F401

    model, inputs = float_model("mixtral")
    model.save_pretrained(tmp_path / "float")
    source, entries, values, orders = Source(tmp_path / "float"), [], {}, {}
    for name, stored in source.tensors.items():
        if ".experts." not in name:
            entries.append(PlainEntry.of(stored))
            continue
        order = orders.setdefault(name.replace("w3", "w1"), torch.randperm(stored.shape[1]))  # They share their input.
        q = qr.quantize(stored.read()[:, order], "uint4-g16")
        values[name] = q.dequantize()[:, order.argsort()]
        weight = QuantizedWeight(canonical(q), transform=Transform(permutation=order))
        entries.append(QuantizedEntry(name, stored.file, lambda expected, weight=weight: weight))
    Loader(model, Checkpoint(source, entries, False)).load()
    finish(model)
    rewrite(tmp_path / "float/model.safetensors", lambda tensors: tensors.update(values))
    result = output(model, inputs)
    torch.testing.assert_close(result, output(qr.load(tmp_path / "float"), inputs), atol=1e-4, rtol=1e-4)
    model.save_pretrained(tmp_path / "ours")
    assert torch.equal(output(qr.load(tmp_path / "ours"), inputs), result)
    assert torch.equal(output(type(model).from_pretrained(tmp_path / "ours"), inputs), result)


@pytest.mark.parametrize(
    ("name", "kinds"),
    [
        ("mixtral", "order"),
        ("mixtral", "factors"),
        ("gpt2", "order"),
        ("gpt_oss", ALL),
        ("dit", "order factors"),
        ("dit", "rotation"),
    ],
)
def test_a_file_holds_its_transforms(name, kinds, tmp_path):
    model, inputs = quantized_model(name, "w4a16")
    result = output(transform_weights(model, kinds), inputs)
    qr.save(model, tmp_path / "ours")
    model.save_pretrained(tmp_path / "theirs")
    for folder in tmp_path.iterdir():
        assert json.loads((folder / "config.json").read_text())["quantization_config"]["format_version"] == 2
        with safe_open(next(folder.glob("*.safetensors")), "pt") as file:
            assert file.metadata()["qruntime_format_version"] == "2"
        for loaded in (qr.load(folder), type(model).from_pretrained(folder)):
            assert len(list(loaded.parameters())) == len(list(model.parameters()))
            assert torch.equal(output(loaded, inputs), result)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda t: t["weight.channel_scale"].zero_(), "nowhere zero"),
        (lambda t: t["weight.input_permutation"].add_(1), "not a permutation"),
        (lambda t: t.pop("weight.low_rank_up"), "only one"),
        (lambda t: edit_record(t, "weight", rotation=2**40), "power of 2"),
        (lambda t: edit_record(t, "weight", rotation="16"), "power of 2"),
    ],
)
def test_a_damaged_transform_is_refused(change, cause, tmp_path):
    qr.quantize_model(layer := nn.Linear(32, 8), "int8")
    qr.save(transform_weights(layer, ALL), tmp_path)
    rewrite(tmp_path / "model.safetensors", change)
    with pytest.raises(qr.CheckpointError, match=cause):
        qr.load_into(layer, tmp_path)


def test_state_dicts_hold_the_whole_map_and_take_the_old_keys():
    qr.quantize_model(layer := nn.Linear(32, 8, bias=False), "int8")
    twin, x, order = nn.Linear(32, 8, bias=False), torch.randn(4, 32), torch.randperm(32)
    old = {"weight": layer.weight.dequantize(), "extras.input_permutation": order}
    set_transform(layer, permutation=order)
    set_extras(layer, Extras())
    twin.load_state_dict(layer.state_dict())
    for state in (twin.state_dict(), old):
        layer.load_state_dict(state)
        torch.testing.assert_close(layer(x), twin(x), atol=1e-4, rtol=1e-4)
