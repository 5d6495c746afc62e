"""What the public matmuls do around their kernels. The contract suite checks the numbers."""

import pytest
import torch

import qruntime as qr

CODES = torch.randint(-128, 128, (6, 64), generator=torch.Generator().manual_seed(0)).to(torch.int8)


@pytest.fixture
def q():
    return qr.quantize(torch.randn(6, 64), "uint4-g32")


@pytest.mark.parametrize("shape", [(), (1,), (6,), (6, 1), (6, 4)])
def test_every_shape_of_plain_scale(shape):
    x, scale = torch.randn(3, 64), torch.rand(shape)
    weights = CODES * (scale.repeat_interleave(64 // shape[1], 1) if len(shape) == 2 else scale.view(-1, 1))
    torch.testing.assert_close(qr.linear(x, CODES, scale), x @ weights.T, atol=1e-3, rtol=1e-5)


def test_a_plain_weight_is_not_cached():
    x, codes, scale = torch.randn(1, 64), CODES.clone(), torch.ones(6)
    first = qr.linear(x, codes, scale)
    scale *= 2
    codes[0] = 0
    assert torch.equal(qr.linear(x, codes, scale), 2 * first * torch.tensor([0, 1, 1, 1, 1, 1]))


@pytest.mark.parametrize("input_format", [None, "int8"])
def test_any_rank_and_any_strides(q, input_format):
    x = torch.randn(2, 3, 64)
    y = qr.linear(x, q, input_format=input_format)
    for pick in (lambda t: t[0, 0], lambda t: t.transpose(0, 1), lambda t: t[:1].expand(4, -1, -1), lambda t: t[:, :0]):
        torch.testing.assert_close(qr.linear(pick(x), q, input_format=input_format), pick(y))
    assert torch.equal(qr.linear(x.mT.contiguous().mT, q, input_format=input_format), y)


@pytest.mark.parametrize("format", ["int8", "uint4-g32", "fp8-b4x16", "int3-tensor", "nvfp4"])
def test_a_transposed_view_serves_as_a_weight(format):
    x, w = torch.randn(3, 37), qr.quantize(torch.randn(37, 100), format).T
    torch.testing.assert_close(qr.linear(x, w), x @ w.dequantize().T, atol=1e-4, rtol=1e-5)


def test_no_inputs_or_no_outputs():
    assert qr.linear(torch.randn(3, 64), CODES[:0], torch.ones(0)).shape == (3, 0)
    assert torch.equal(qr.linear(torch.randn(3, 0), CODES[:, :0], torch.ones(6), torch.ones(6)), torch.ones(3, 6))


@pytest.mark.parametrize(
    "input_format", ["int8", "fp8-tensor", "int8-b2x32", "int8-expert", "uint8", "int4-g32", "mxfp4"]
)
def test_an_input_format_means_quantize_then_multiply(q, input_format):
    x = torch.randn(2, 3, 64)
    rounded = qr.quantize(x, input_format)
    expected = rounded.dequantize() @ q.dequantize().T
    torch.testing.assert_close(qr.linear(x, q, input_format=input_format), expected, atol=1e-4, rtol=1e-5)
    torch.testing.assert_close(qr.linear(rounded, q), expected, atol=1e-4, rtol=1e-5)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x, q: qr.linear(x[:, :60], q), ValueError, r"\(3, 60\).*\(6, 64\)"),
        (lambda x, q: qr.linear(x[0, 0], q), ValueError, "last size must be 64"),
        (lambda x, q: qr.linear(x.double(), q), TypeError, "float64"),
        (lambda x, q: qr.linear(x.to(torch.int8), q), TypeError, "int8"),
        (lambda x, q: qr.linear(x.tolist(), q), TypeError, "x must be a tensor"),
        (lambda x, q: qr.linear(x.to_sparse(), q), TypeError, "dense"),
        (lambda x, q: qr.linear(x.to("meta"), q), ValueError, "cpu.*meta"),
        (lambda x, q: qr.linear(x, q, torch.ones(6)), ValueError, "holds its own scales"),
        (lambda x, q: qr.linear(x, q, bias=torch.ones(5)), ValueError, r"bias.*\(6,\).*\(5,\)"),
        (lambda x, q: qr.linear(x, q, input_scale=0.5), ValueError, "needs an input_format"),
        (lambda x, q: qr.linear(x, q, input_format="int8", input_scale=0.0), ValueError, "positive"),
        (lambda x, q: qr.linear(x, q, input_format=["int8"]), TypeError, "list"),
        (lambda x, q: qr.linear(x, q, out_dtype=torch.int32), TypeError, "out_dtype"),
        (lambda x, q: qr.linear(x, q.dequantize(), torch.ones(6)), TypeError, "QTensor, or an int8"),
        (lambda x, q: qr.linear(x, CODES), ValueError, "needs a scale"),
        (lambda x, q: qr.linear(x, CODES, torch.ones(6, 5)), ValueError, r"\(6, 5\)"),
        (lambda x, q: qr.linear(x, CODES, torch.ones(6, dtype=torch.int32)), TypeError, "scale"),
        (lambda x, q: qr.linear(x, CODES[0], torch.ones(1)), ValueError, r"\[N, K\]"),
    ],
)
def test_bad_arguments_are_named(q, call, error, message):
    x = torch.randn(3, 64)
    qr.linear(x, q)  # A good call of the same kind must not let a bad one through.
    with pytest.raises(error, match=message):
        call(x, q)


@pytest.mark.parametrize(
    ("group_list", "list_type", "error", "message"),
    [
        ([3, 2, 4], 0, ValueError, "decreases from 3 to 2"),
        ([1, -1, 2], 1, ValueError, "negative"),
        ([1, 2, 5], 0, ValueError, "covers 5 rows"),
        ([2**62, 2**62, 2**62], 1, ValueError, "covers"),
        ([1, 2], 0, ValueError, r"\(3,\)"),
        ([1.0, 2.0, 3.0], 0, TypeError, "float32"),
        ([1, 2, 3], 2, ValueError, "group_list_type"),
    ],
)
def test_malformed_group_lists(group_list, list_type, error, message):
    groups = {"group_list": torch.tensor(group_list), "group_list_type": list_type}
    x, w = torch.ones(4, 8, dtype=torch.int8), torch.ones(3, 8, 8, dtype=torch.int8)
    with pytest.raises(error, match=message):
        qr.grouped_gemm(x.float(), w, torch.ones(3, 8), **groups)
    with pytest.raises(error, match=message):
        qr.quant_gmm(x, w, torch.ones(3, 8), **groups)


def test_zero_tokens_and_tokens_with_no_expert():
    gate_up, down = qr.quantize(torch.randn(3, 16, 32), "int4-g32"), qr.quantize(torch.randn(3, 32, 8), "int8")
    assert qr.grouped_gemm(torch.empty(0, 32), gate_up, group_list=torch.zeros(3, dtype=torch.int32)).shape == (0, 16)
    assert not qr.grouped_gemm(torch.full((2, 32), torch.nan), gate_up, group_list=torch.zeros(3).long()).any()
    for activation in ("silu", lambda hidden: hidden[:, :8] + 1):
        none = qr.moe(
            torch.empty(0, 32), gate_up, down, torch.empty(0, 2).long(), torch.empty(0, 2), activation=activation
        )
        assert none.shape == (0, 32)
        ids, weights = torch.tensor([[-1, 3]]), torch.full((1, 2), torch.nan)
        assert not qr.moe(torch.randn(1, 32), gate_up, down, ids, weights, activation=activation).any()


def test_quant_gmm_defaults_and_refusals():
    x, w, scale = torch.ones(2, 5, dtype=torch.int8), torch.ones(1, 5, 4, dtype=torch.int8), torch.full((1, 4), 0.5)
    assert torch.equal(qr.quant_gmm(x, w, scale), torch.full((2, 4), 2.5, dtype=torch.float16))
    assert qr.quant_gmm(x, w, scale, output_dtype=torch.int8).unique().tolist() == [2]
    assert qr.quant_gmm(x, w, -scale * 1000, output_dtype=torch.int8).unique().tolist() == [-128]
    for dtype in (None, torch.bfloat16, torch.int8):
        real, fake = (qr.quant_gmm(x.to(d), w.to(d), scale.to(d), output_dtype=dtype) for d in ("cpu", "meta"))
        assert (fake.shape, fake.dtype) == (real.shape, real.dtype)
    for options, message in (({"offset": scale}, "reserved"), ({"act_type": 3}, "act_type")):
        with pytest.raises(ValueError, match=message):
            qr.quant_gmm(x, w, scale, **options)
    with pytest.raises(ValueError, match="one expert"):
        qr.quant_gmm(x, w.expand(2, -1, -1), scale.expand(2, -1))


@pytest.mark.full
def test_a_stack_of_more_than_two_billion_elements():
    experts, n, k = 130, 4096, 4096
    w = torch.zeros(experts, n, k, dtype=torch.int8)
    w[-1] = torch.randint(-128, 128, (n, k), dtype=torch.int8)
    x, scale, counts = torch.randint(-3, 4, (2, k)).float(), torch.ones(experts, n), torch.zeros(experts).long()
    counts[-1] = 2
    groups = {"group_list": counts, "group_list_type": 1}
    assert torch.equal(qr.grouped_gemm(x, w, scale, **groups), x @ w[-1].float().T)
    assert torch.equal(qr.quant_gmm(x.to(torch.int8), w, scale / 64, **groups), (x @ w[-1].float() / 64).half())
    q = qr.QTensor.from_codes(w.bitwise_right_shift_(4), scale, "int4")
    assert torch.equal(qr.grouped_gemm(x, q, **groups), x @ w[-1].float().T)
