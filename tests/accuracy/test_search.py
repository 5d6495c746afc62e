"""The range search, on single weights."""

import functools

import pytest
import torch
from torch import nn

import qruntime as qr
from qruntime._accuracy import fit, search
from qruntime_cpu import _native
from qruntime_cpu.search import search_ranges
from tests.accuracy.models import correlated, output_error, quantized

FORMATS = [
    *("uint1-g32", "uint2-g64", "uint3-g64", "uint4-g64", "uint7-g32", "uint4", "uint4-b8x32", "uint3-tensor"),
    *("int2-g32", "int4-g128", "int6-g64", "int4", "int4-tensor", "int3-expert", "nf4", "mxfp4", "nvfp4"),
]


def layer_of(weight):
    layer = nn.Linear(weight.shape[1], weight.shape[0], bias=False, dtype=weight.dtype)
    layer.weight.data = weight
    return layer


def searched(weight, format, **options):
    return quantized(layer_of(weight), format, **options)[0].weight


def error(q, weight):
    return (q.dequantize(torch.float64) - weight.double()).norm().item()


@pytest.mark.parametrize("format", FORMATS)
def test_beats_plain_rounding_in_the_same_encoding(format):
    weight = torch.randn(37, 203)
    q, plain = searched(weight, format), qr.quantize(weight, format)
    assert error(q, weight) < error(plain, weight)
    assert q._contents.packed.encoding == plain._contents.packed.encoding and q.nbytes == plain.nbytes
    assert (q.scale.float() >= 0).all()


@pytest.mark.parametrize("format", FORMATS)
def test_calibration_beats_the_search_on_new_inputs(format):
    layer, x = nn.Linear(203, 37), correlated(256, 203)
    calibrated, _ = quantized(layer, format, calibration=[correlated(2048, 203)])
    assert output_error(layer, calibrated, x) < 0.8 * output_error(layer, quantized(layer, format)[0], x)


@pytest.mark.parametrize("format", ["uint4-g64", "int3-g32", "nf4", "mxfp4", "nvfp4"])
@pytest.mark.parametrize("calibrated", [False, True])
def test_groups_of_zeros_stay_exact(format, calibrated):
    weight = torch.randn(8, 192)
    weight[:, 64:128], weight[3] = 0, 0
    options = {"calibration": [correlated(512, 192)]} if calibrated else {}
    values = searched(weight, format, **options).dequantize()
    assert not values[:, 64:128].any() and not values[3].any() and values[0, :64].any()
    assert not searched(torch.zeros(8, 192), format, **options).dequantize().any()


@pytest.mark.parametrize("format", ["uint4-g64", "int4", "nf4", "mxfp4", "nvfp4"])
@pytest.mark.parametrize("size", [1e-30, 1e30])
def test_extreme_magnitudes(format, size):
    weight = torch.randn(8, 128) * size
    assert error(searched(weight, format), weight) <= error(qr.quantize(weight, format), weight)


@pytest.mark.parametrize("shape", [(1, 1), (3, 1), (1, 65), (5, 64)])
@pytest.mark.parametrize("spread", [0, 1e-3, 1])
def test_no_worse_than_rounding_far_from_zero(shape, spread):
    weight = 1000.3 + spread * torch.randn(shape)
    assert error(searched(weight, "uint4-g64"), weight) <= error(qr.quantize(weight, "uint4-g64"), weight) * 1.001


@pytest.mark.parametrize("format", ["int8", "fp8", "int8-g32", "fp8-b16x16"])
def test_8_bits_keep_absmax_scales(format):
    weight = torch.randn(32, 64)
    q, plain = searched(weight, format, calibration=[correlated(64, 64)]), qr.quantize(weight, format)
    assert torch.equal(q.scale, plain.scale) and torch.equal(q.dequantize(), plain.dequantize())


def test_the_round_method_is_quantize():
    weight = torch.randn(32, 64)
    assert torch.equal(searched(weight, "uint4-g64", method="round").codes, qr.quantize(weight, "uint4-g64").codes)


@pytest.mark.parametrize("format", ["uint4-g32", "int4-b8x32", "nvfp4"])
def test_working_in_pieces_loses_nothing(format, monkeypatch):
    weight = torch.randn(40, 100)
    whole = searched(weight, format)
    monkeypatch.setattr(fit, "_SEARCH_SLAB", 1700)
    monkeypatch.setattr(search, "_CPU_CHUNK", 300)
    assert error(searched(weight, format), weight) == pytest.approx(error(whole, weight), rel=1e-3)


@pytest.mark.parametrize("format", ["uint4-g32", "int4-tensor", "int4-expert", "int4-b8x32", "nvfp4"])
def test_stacks(format):
    experts = qr.nn.Experts(3, 40, 18)
    q = quantized(experts, format)[0].gate_up
    assert error(q, experts.gate_up) < error(qr.quantize(experts.gate_up, format), experts.gate_up)


@pytest.mark.parametrize("isa", sorted({_native.choose_kernels(cap)[0] for cap in ("scalar", "avx2", "avx512", "")}))
@pytest.mark.parametrize("format", ["uint1-g32", "uint4-g64", "uint5", "int3-g7", "int8", "nf4", "iq4-g64"])
def test_the_cpus_kernel_finds_the_grids_that_torch_does(isa, format, monkeypatch):
    weight, importance, format = torch.randn(37, 203).bfloat16(), torch.randn(203).exp(), qr.Format.parse(format)
    weight[5], weight[6] = 0, 3
    with monkeypatch.context() as patch:
        patch.setattr(search, "_search_grid", None)  # So the op has to reach a kernel.
        search.searched(weight, format, importance)
    found = []
    for kernel in (functools.partial(search_ranges, _native.choose_kernels(isa)[1]), search._search_in_torch):
        monkeypatch.setattr(torch.ops.qruntime, "search_ranges", kernel)
        found.append(
            (search.searched(weight, format, importance).to_quantized().values() - weight).square() @ importance
        )
    # The two sum in other orders, so a near tie between two candidates may go either way.
    assert torch.isclose(*found, rtol=1e-3, atol=1e-6).float().mean() > 0.85
    assert found[0].sum().item() == pytest.approx(found[1].sum().item(), rel=2e-3)


def test_iq4_groups_face_either_way():
    weight = torch.randn(64, 256)
    q = searched(weight, "iq4-g64")
    assert 0.3 < (q.scale < 0).float().mean() < 0.7
    assert error(searched(-weight, "iq4-g64"), -weight) == pytest.approx(error(q, weight), rel=0.01)


def test_autocast_changes_nothing():
    weight = torch.randn(16, 128)
    with torch.autocast("cpu"):
        q = searched(weight, "uint4-g64")
    assert torch.equal(q.codes, searched(weight, "uint4-g64").codes)
