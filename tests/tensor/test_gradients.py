import pytest
import torch
import torch.nn.functional as F

import qruntime as qr


def leaf(*shape):
    return torch.randn(shape, requires_grad=True)


def assert_same_gradients(found, found_inputs, expected, expected_inputs):
    direction = torch.randn(expected.shape)
    pairs = zip(
        torch.autograd.grad(found, found_inputs, direction),
        torch.autograd.grad(expected, expected_inputs, direction),
        strict=True,
    )
    for a, b in pairs:
        assert type(a) is torch.Tensor
        torch.testing.assert_close(a, b, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("input_format", [None, "int8-g32", "uint8"])
@pytest.mark.parametrize("format", ["int8", "uint4-g64"])
def test_linear_passes_gradients_straight_through(format, input_format):
    x, w, bias = leaf(2, 3, 100), leaf(20, 100), leaf(20)
    q = qr.quantize(w, format)
    rounded = (qr.quantize(x, input_format).dequantize() if input_format else x).detach().requires_grad_()
    values = q.dequantize().detach().requires_grad_()
    y = qr.linear(x, q, bias=bias, input_format=input_format)
    assert_same_gradients(y.relu_(), (x, w, bias), F.linear(rounded, values, bias).relu(), (rounded, values, bias))


@pytest.mark.parametrize("product", [F.linear, lambda x, w: x @ w.T, lambda x, w: F.linear(x, w * 1)])
def test_a_quantized_parameter_collects_a_float_gradient(product):
    x, w = torch.randn(3, 64), torch.nn.Parameter(qr.quantize(torch.randn(5, 64), "int4-g32"))
    for _ in range(2):
        product(x, w).sum().backward()
    torch.testing.assert_close(w.grad, 2 * x.sum(0).expand(5, 64))


def test_a_plain_weight_and_a_quantized_input():
    x, codes, scale = leaf(3, 64), torch.randint(-128, 128, (5, 64), dtype=torch.int8), torch.rand(5)
    qr.linear(qr.quantize(x, "int8"), codes, scale).sum().backward()
    torch.testing.assert_close(x.grad, (codes * scale[:, None]).sum(0).expand(3, 64))


def test_grouped_gemm():
    x, w, bias = leaf(7, 40), leaf(3, 8, 40), leaf(3, 8)
    q = qr.quantize(w, "uint4-g32")
    values = q.dequantize().detach().requires_grad_()
    expected = torch.cat([F.linear(x[:2], values[0], bias[0]), F.linear(x[2:6], values[2], bias[2]), torch.zeros(1, 8)])
    y = qr.grouped_gemm(x, q, None, bias, group_list=torch.tensor([2, 0, 4]), group_list_type=1)
    assert_same_gradients(y, (x, w, bias), expected, (x, values, bias))


def test_moe():
    x, weights, ids = leaf(5, 32), leaf(5, 2), torch.randint(0, 3, (5, 2))
    gate_up, down = (
        qr.quantize(torch.randn(shape) / 6, "int8").requires_grad_() for shape in ((3, 16, 32), (3, 32, 8))
    )
    first, second = (q.dequantize().detach().requires_grad_() for q in (gate_up, down))
    gate, up = torch.einsum("th,tkih->tki", x, first[ids]).chunk(2, -1)
    expected = torch.einsum("tki,tkhi,tk->th", F.silu(gate) * up, second[ids], weights)
    y = qr.moe(x, gate_up, down, ids, weights)
    assert_same_gradients(y, (x, weights, gate_up, down), expected, (x, weights, first, second))


def test_function_transforms():
    x, q = torch.randn(4, 3, 64), qr.quantize(torch.randn(5, 64), "int4-g32")
    assert torch.allclose(torch.vmap(lambda row: qr.linear(row, q))(x), qr.linear(x, q), atol=1e-5)
    gradient = torch.func.grad(lambda x: qr.linear(x, q).sum())(x)
    torch.testing.assert_close(gradient, q.dequantize().sum(0).expand_as(x))


def test_autocast_lowers_the_product_as_it_does_for_float():
    x, q = leaf(3, 64), qr.quantize(torch.randn(5, 64), "int8")
    with torch.autocast("cpu", torch.bfloat16):
        y = F.linear(x, q)
        assert torch.equal(qr.linear(x.detach(), q), y)
    assert torch.equal(y, qr.linear(x.bfloat16(), q))
    y.sum().backward()
    assert x.grad.dtype == torch.float32
