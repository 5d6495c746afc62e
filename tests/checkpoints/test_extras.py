"""Extras on layers that are not linear, as GPTQ and SDNQ checkpoints have them."""

import copy
import pickle

import pytest
import torch
from torch import nn

import qruntime as qr
from qruntime._checkpoints.files.entries import PlainEntry, QuantizedEntry, QuantizedWeight
from qruntime._checkpoints.files.source import Source
from qruntime._checkpoints.loader import Checkpoint, Loader
from qruntime._model.extras import Extras, set_extras
from qruntime._models import finish
from qruntime._tensor.qtensor import canonical
from tests.checkpoints.helpers import float_model, output, rewrite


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
    set_extras(layer, Extras(low_rank_up=up, low_rank_down=down))
    twin.load_state_dict({"weight": layer.weight + (up @ down).view_as(twin.weight), "bias": layer.bias})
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
        weight = QuantizedWeight(canonical(q), extras=Extras(input_permutation=order))
        entries.append(QuantizedEntry(name, stored.file, lambda expected, weight=weight: weight))
    Loader(model, Checkpoint(source, entries, False)).load()
    finish(model)
    rewrite(tmp_path / "float/model.safetensors", lambda tensors: tensors.update(values))
    result = output(model, inputs)
    torch.testing.assert_close(result, output(qr.load(tmp_path / "float"), inputs), atol=1e-4, rtol=1e-4)
    model.save_pretrained(tmp_path / "ours")
    assert torch.equal(output(qr.load(tmp_path / "ours"), inputs), result)
    assert torch.equal(output(type(model).from_pretrained(tmp_path / "ours"), inputs), result)
