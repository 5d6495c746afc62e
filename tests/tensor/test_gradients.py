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


@pytest.mark.parametrize("matmul", [F.linear, lambda x, w: x @ w.T, lambda x, w: F.linear(x, w * 1)])
def test_a_quantized_parameter_collects_a_float_gradient(matmul):
    x, w = torch.randn(3, 64), torch.nn.Parameter(qr.quantize(torch.randn(5, 64), "int4-g32"))
    for _ in range(2):
        matmul(x, w).sum().backward()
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


def test_autocast_lowers_the_matmul_as_it_does_for_float():
    x, q = leaf(3, 64), qr.quantize(torch.randn(5, 64), "int8")
    with torch.autocast("cpu", torch.bfloat16):
        y = F.linear(x, q)
        assert torch.equal(qr.linear(x.detach(), q), y)
    assert torch.equal(y, qr.linear(x.bfloat16(), q))
    y.sum().backward()
    assert x.grad.dtype == torch.float32


@pytest.mark.parametrize("stack", [(), (3,)])
@pytest.mark.parametrize("grid", [(), (16,), (16, 1), (16, 4)])
@pytest.mark.parametrize("compiled", [False, True])
def test_a_plain_scale_gets_its_gradient(stack, grid, compiled):
    x, ends = torch.randn(7, 64), torch.tensor([2, 2, 7])
    codes, scale = torch.randint(-127, 128, (*stack, 16, 64), dtype=torch.int8), leaf(*(grid and stack + grid))
    by_row = scale.reshape(*stack, 16, -1) if grid else scale.expand(*stack, 16, 1)
    w = codes * by_row.repeat_interleave(64 // by_row.shape[-1], -1)

    def run(scale):
        return qr.grouped_gemm(x, codes, scale, group_list=ends) if stack else qr.linear(x, codes, scale)

    torch.compiler.reset()
    run(scale.detach())  # The shortcut now knows this kind of call.
    found = (torch.compile(run, fullgraph=True, backend="aot_eager") if compiled else run)(scale)
    expected = torch.cat([x[:2] @ w[0].T, x[2:] @ w[2].T]) if stack else x @ w.T
    direction = torch.randn(7, 16)
    torch.testing.assert_close(
        *(torch.autograd.grad(y, scale, direction) for y in (found, expected)), rtol=1e-4, atol=0.02
    )


def test_plain_fp8_codes_get_their_gradient():
    x, scale = torch.randn(4, 32), torch.rand(8, 1) + 0.5
    codes = torch.randn(8, 32).to(torch.float8_e4m3fn).requires_grad_()
    qr.linear(x, codes, scale).sum().backward()
    torch.testing.assert_close(codes.grad.float(), x.sum(0) * scale, rtol=2**-4, atol=2**-9)


@pytest.mark.parametrize("how", ["eager", "compiled", "op"])
def test_the_scales_of_quant_gmm_get_their_gradients(how):
    x, w = (torch.randint(-9, 10, shape, dtype=torch.int8) for shape in ((7, 32), (3, 32, 8)))
    bias, counts, experts = (
        torch.randint(-9, 10, (3, 8), dtype=torch.int32),
        torch.tensor([2, 0, 4]),
        [0, 0, 2, 2, 2, 2],
    )
    scales = (torch.rand(3, 8) / 100).requires_grad_(), torch.rand(7, requires_grad=True)

    def run(scale, per_token):
        function = torch.ops.qruntime.npu_quant_gmm if how == "op" else qr.quant_gmm
        return function(
            x, w, scale, per_token_scale=per_token, bias=bias, group_list=counts, group_list_type=1, act_type=5
        )

    found = (torch.compile(run, fullgraph=True, backend="aot_eager") if how == "compiled" else run)(*scales)
    sums = (x[:6, None].float() @ w[experts].float())[:, 0] + bias[experts]
    expected = F.silu(sums * scales[0][experts] * scales[1][:6, None])
    torch.testing.assert_close(*(torch.autograd.grad(y.sum(), scales) for y in (found, expected)), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    "call",
    [
        lambda s: qr.linear(
            torch.randn(2, 8), qr.quantize(torch.randn(4, 8), "int8"), input_format="int8", input_scale=s
        ),
        lambda s: qr.quantize(torch.randn(2, 8), "int8-tensor", scale=s),
        lambda s: qr.QTensor.from_codes(torch.ones(2, 8, dtype=torch.int8), s, "int8"),
        lambda s: qr.QTensor.from_codes(torch.ones(2, 8, dtype=torch.uint8), 1.0, "uint4", offset=s),
        lambda s: qr.QTensor.from_codes(torch.ones(2, 16, dtype=torch.uint8), 1.0, "nvfp4", global_scale=s),
    ],
)
def test_a_scale_that_would_get_no_gradient_is_refused(call):
    scale = torch.tensor(0.1, requires_grad=True)
    with pytest.raises(ValueError, match="requires a gradient"):
        call(scale)
    with torch.no_grad():
        assert torch.equal(call(scale).isfinite(), call(scale.detach()).isfinite())
