"""The native conversions give the reference's very bits."""

import pytest
import torch

import qruntime as qr

ELEMENTS = [
    *(f"int{bits}" for bits in range(2, 9)),
    *(f"uint{bits}" for bits in range(1, 9)),
    *("fp8", "e5m2", "float8_e4m3fnuz", "float8_e5m2fnuz", "nf4", "mxfp4", "nvfp4"),
]
GRANULARITIES = ["channel", "tensor", "expert", "g32", "g7", "b5x24"]
DTYPES = [torch.float32, torch.bfloat16, torch.float16]


def hard_values(dtype, finite):
    """Rows of every magnitude, ties between codes, zeros, and rows of one sign."""
    x = torch.randn(2, 19, 75)
    if dtype != torch.float16:
        x[0] *= torch.logspace(-30, 30, 19).unsqueeze(1)
    x[1, 0] = torch.arange(-37, 38) / 4
    x[1, 1], x[1, 2], x[1, 3], x[1, 4] = 0, x[1, 2].abs() + 1, -x[1, 3].abs() - 1, 0.3
    if not finite:
        x[1, 6, 3], x[1, 11, 40], x[1, 17, 74] = torch.nan, torch.inf, -torch.inf
    return x.to(dtype)


def quantized_by(backend, x, format, scale=None):
    with qr.use_backend(backend):
        q = qr.quantize(x, format, scale=scale)
        return [q.codes, q.scale, q.offset, q.global_scale, *(q.dequantize(dtype) for dtype in DTYPES)]


def assert_same(backend, x, format, scale=None):
    for ours, reference in zip(*(quantized_by(b, x, format, scale) for b in (backend, "reference")), strict=True):
        assert (ours is None) == (reference is None)
        if ours is not None:
            assert ours.dtype == reference.dtype
            torch.testing.assert_close(ours.float(), reference.float(), rtol=0, atol=0, equal_nan=True, msg=format)


@pytest.mark.parametrize("element", ELEMENTS)
def test_dynamic_scales(backend, element):
    for index, granularity in enumerate(GRANULARITIES):
        for finite in (True, False):
            assert_same(backend, hard_values(DTYPES[(index + finite) % 3], finite), f"{element}-{granularity}")


@pytest.mark.parametrize("element", ELEMENTS)
def test_static_scales_on_every_16_bit_value(backend, element):
    """With a scale of one, this meets every tie, subnormal and limit of each element."""
    x = torch.arange(-(2**15), 2**15).short().view(torch.float16).view(-1, 128)
    format = qr.Format.parse(f"{element}-g32")
    for dtype in (torch.float32, torch.float16):
        assert_same(backend, x, format, torch.ones(format.scale_shape(x.shape), dtype=dtype))


@pytest.mark.parametrize("shape", [(1,), (77,), (1, 1), (2, 3, 5, 40)], ids=str)
@pytest.mark.parametrize("format", ["uint3-g16", "int8-expert", "nvfp4", "int5-b2x8"])
def test_any_rank(backend, shape, format):
    assert_same(backend, torch.randn(shape), format)


@pytest.mark.parametrize("format", ["fp8", "e5m2", "float8_e4m3fnuz", "float8_e5m2fnuz"])
@pytest.mark.parametrize("rows", [1, 40])
def test_matmuls_decode_every_fp8_code(backend, format, rows):
    codes = torch.zeros(256, 64, dtype=torch.uint8)
    codes[:, 5] = torch.arange(256)
    w = codes.view(qr.Format.parse(format).code_dtype)
    with qr.use_backend(backend):
        y = qr.linear(torch.ones(rows, 64), w, torch.ones(()))
    torch.testing.assert_close(y, w[:, 5].float().expand(rows, -1), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(
    "format", [*(f"int{bits}-g128" for bits in range(2, 8)), "uint1-g64", "mxfp4", "uint4-b128x128"]
)
def test_a_packed_weight_takes_only_its_bits_and_scales(format):
    q = qr.quantize(torch.randn(256, 512), format)
    assert q.nbytes == q.numel() * q.format.bits // 8 + q.scale.nbytes + (0 if q.offset is None else q.offset.nbytes)


@pytest.mark.parametrize("format", ["uint3-g32", "int4", "nvfp4", "uint1-g7"])
def test_picking_rows_and_experts_out_of_panels(format):
    table, stack = qr.quantize(torch.randn(50, 70), format), qr.quantize(torch.randn(3, 20, 70), format)
    for ids in (torch.tensor([49]), torch.randint(50, (2, 19))):
        assert torch.equal(torch.nn.functional.embedding(ids, table), table.dequantize()[ids])
    assert torch.equal(stack[2].dequantize(), stack.dequantize()[2])
