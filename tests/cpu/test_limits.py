"""Inputs that would overflow a careless kernel's sums or indices."""

import pytest
import torch

import qruntime as qr


@pytest.mark.parametrize("bits", range(2, 9))
@pytest.mark.parametrize("rows", [1, 20])
@pytest.mark.parametrize("x_code", [-128, -127, 127])
def test_the_largest_codes_sum_exactly(backend, bits, rows, x_code):
    depth, ends = 1024, torch.tensor([-(2 ** (bits - 1)), 2 ** (bits - 1) - 1])
    w = qr.QTensor.from_codes(ends.to(torch.int8).unsqueeze(1).repeat(1, depth), torch.ones(2, 1), f"int{bits}")
    x = torch.full((rows, depth), float(x_code))
    with qr.use_backend(backend):
        if x_code == -128:  # Only codes from outside can be -128.
            y = qr.linear(qr.QTensor.from_codes(x.to(torch.int8), torch.ones(rows, 1), "int8"), w)
        else:
            y = qr.linear(x, w, input_format="int8")
    assert torch.equal(y, (ends * x_code * depth).float().expand(rows, -1))


def test_sums_beyond_int32(backend):
    depth = 2**17 + 64
    codes, one = torch.full((1, depth), -128, dtype=torch.int8), torch.ones(1, 1)
    with qr.use_backend(backend):
        assert qr.linear(qr.QTensor.from_codes(codes, one, "int8"), codes, one).item() == depth * 2**14
        assert qr.quant_gmm(codes, codes.view(1, depth, 1), one / 2**20).item() == torch.tensor(depth / 64).half()


@pytest.mark.parametrize("format", ["int8", "uint4-g64", "int3", "fp8", "nvfp4", "mxfp4"])
@pytest.mark.parametrize("input_format", [None, "int8-g64"])
@pytest.mark.parametrize(("x_size", "w_size"), [(1e30, 1e-30), (1e-30, 1e30), (1e30, 1), (1, 1e-30)])
def test_extreme_magnitudes_survive(backend, format, input_format, x_size, w_size):
    w = qr.quantize(torch.randn(20, 128) * w_size, format)
    for rows in (1, 20):
        x = torch.randn(rows, 128) * x_size
        rounded = qr.quantize(x, input_format).dequantize() if input_format else x
        exact = rounded.double() @ w.dequantize().double().T
        with qr.use_backend(backend):
            y = qr.linear(x, w, input_format=input_format)
        # Every weight's terms are below twice the largest, and a sum has 128 additions and 8 other roundings.
        bound = 136 * 2.0**-24 * rounded.double().abs().sum(1, keepdim=True) * 4 * w.dequantize().abs().max()
        assert ((y - exact).abs() <= bound).all()


def test_a_stack_of_more_than_2_to_the_31_codes():
    """Only the last expert is ever touched, so the rest costs no memory: one without rows must never be read."""
    experts, width, depth = 2050, 1024, 1024
    w, scale = torch.empty(experts, width, depth, dtype=torch.int8), torch.ones(experts, width)
    w[-1] = torch.randint(-8, 8, (width, depth))
    x, counts = torch.randint(-8, 8, (3, depth)).float(), torch.tensor([0] * (experts - 1) + [3])
    groups = {"group_list": counts, "group_list_type": 1}
    with qr.use_backend("cpu"):
        assert torch.equal(qr.grouped_gemm(x, w, scale, **groups), x @ w[-1].float().T)
        assert torch.equal(qr.quant_gmm(x.to(torch.int8), w, scale, **groups), (x @ w[-1].float()).half())
