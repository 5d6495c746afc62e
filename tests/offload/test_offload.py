import copy
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

import qruntime as qr
from qruntime._model.offload import stays_on_host
from tests.offload.models import IDS, tiny


def test_on_a_simulated_device():
    if not hasattr(torch.utils.backend_registration, "_setup_privateuseone_for_python_backend"):
        pytest.skip("this torch cannot simulate a device in Python")
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "-p",
        "no:cacheprovider",
        Path(__file__).with_name("on_a_device.py"),
    ]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-6000:] + done.stderr[-2000:]


@pytest.mark.parametrize(
    ("layers", "expected"),
    [(None, [0, 1, 2]), (1, [1]), (range(2), [0, 1]), ([-1], [2]), ("layers.[02]", [0, 2]), ([], [])],
)
def test_layers_are_indices_or_globs(layers, expected):
    model = qr.offload_experts(tiny(), layers)
    assert [i for i, layer in enumerate(model.model.layers) if stays_on_host(layer.mlp.experts)] == expected


@pytest.mark.parametrize(("layers", "error"), [([0, 3], ValueError), ([0, "x*"], ValueError), ([0, 1.0], TypeError)])
def test_a_bad_layer_changes_nothing(layers, error):
    with pytest.raises(error, match="layer"):
        qr.offload_experts(model := tiny(), layers)
    assert not any(map(stays_on_host, model.modules()))


def test_a_dense_model_is_refused():
    with pytest.raises(ValueError, match="no experts"):
        qr.offload_experts(nn.Linear(4, 4))


def test_on_the_cpu_it_changes_nothing():
    model, twin = qr.offload_experts(tiny()), tiny()
    for each in (model, twin):
        qr.quantize_model(each, "w4a8", calibration=[IDS])
    assert torch.equal(copy.deepcopy(model)(IDS).logits, twin(IDS).logits)
    assert qr.optimize(model).path == "native"
