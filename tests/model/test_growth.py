"""Work grows in step with the layers of a container. Calls are counted, so the machine's speed plays no part."""

import cProfile
import pstats

import pytest
import torch
from torch import nn

import qruntime as qr


def calls(layers, is_tied, folder):
    model = nn.Sequential(*(nn.Linear(8, 8) for _ in range(layers)))
    for layer in model if is_tied else ():
        layer.weight = model[0].weight
    counts = []
    for step in (
        lambda: qr.quantize_model(model, "w8a8", calibration=[torch.randn(4, 8)], static_inputs=True),
        lambda: qr.save(model, folder),
        lambda: qr.load_into(model, folder),
    ):
        with cProfile.Profile() as profile:
            step()
        counts.append(pstats.Stats(profile).total_calls)
    return counts


@pytest.mark.parametrize("is_tied", [False, True])
def test_converting_saving_and_loading(is_tied, tmp_path):
    _, few, many = (calls(layers, is_tied, tmp_path) for layers in (2, 40, 200))
    assert all(more < 5.5 * fewer for fewer, more in zip(few, many, strict=True)), (few, many)
