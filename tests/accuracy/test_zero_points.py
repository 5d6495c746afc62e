"""Grids with integer zero points, which the export for vLLM asks for."""

import copy

import pytest
import torch
from torch import nn

import qruntime as qr
from qruntime._conversion.driver import convert_model
from qruntime._model.recipe import Recipe


def converted(model, format, **options):
    convert_model(model := copy.deepcopy(model), Recipe(format, **options))
    return model


@pytest.mark.parametrize("format", ["uint4-g64", "uint4", "uint3-g32"])
@pytest.mark.parametrize(("method", "is_calibrated"), [("round", False), ("auto", False), ("auto", True)])
def test_they_cost_little_more_than_float_offsets(format, method, is_calibrated):
    """Rounding a grid's offsets once its codes are chosen would add about 40%."""
    model, x = nn.Sequential(nn.Linear(256, 128)), torch.randn(1024, 256) @ torch.randn(256, 256)
    nn.init.normal_(model[0].weight)
    options = dict(method=method, calibration=[x] if is_calibrated else None)
    usual, whole = (
        converted(model, format, **options),
        converted(model, format, output_format="compressed-tensors", **options),
    )
    assert whole[0].weight.format == qr.Format.parse(format) and whole[0].weight.zero_point is not None
    with torch.no_grad():
        assert (whole(x) - model(x)).norm() < 1.12 * (usual(x) - model(x)).norm()


@pytest.mark.parametrize(("method", "is_calibrated"), [("round", False), ("auto", False), ("auto", True)])
def test_rows_of_one_sign_of_zeros_and_of_any_size(method, is_calibrated):
    model, row = nn.Sequential(nn.Linear(80, 6)), torch.randn(80)
    weight = torch.stack([row.abs() + 5, -row.abs() - 5, row * 0, row * 0 + 3, row * 1e-30, row * 1e30])
    model[0].weight.data = weight
    calibration = [torch.randn(512, 80)] if is_calibrated else None
    options = {"output_format": "compressed-tensors", "method": method, "calibration": calibration}
    found = converted(model, "uint4-g32", **options)[0].weight
    step = (weight.amax(1).clamp(min=0) - weight.amin(1).clamp(max=0)) / 15
    assert ((found.dequantize() - weight).abs().amax(1) <= 1.5 * step).all()
