import pytest
import torch

import qruntime as qr
from qruntime.testing._cases import ELEMENTS


@pytest.mark.parametrize(
    ("text", "name"),
    [
        ("INT4-G128", "int4-g128"),
        ("fp8", "float8_e4m3fn"),
        ("e4m3-token", "float8_e4m3fn"),
        ("E5M2-b128x64", "float8_e5m2-b128x64"),
        ("bool-expert", "uint1-expert"),
        ("nf4", "nf4-g64"),
        ("nf4-channel", "nf4-channel"),
        ("mxfp4", "mxfp4-g32"),
        ("nvfp4", "nvfp4-g16"),
    ],
)
def test_names_round_trip(text, name):
    format = qr.Format.parse(text)
    assert str(format) == name
    assert {qr.Format.parse(name)} == {format}


@pytest.mark.parametrize(
    ("format", "bits"),
    [("int4-g128", 4.125), ("uint4-g64", 4.5), ("int3-g32", 3.5), ("uint1-g64", 1.5), ("int8-g32", 9), ("mxfp4", 4.25)],
)
def test_a_weight_takes_its_bits_and_its_scales(format, bits):
    assert qr.quantize(torch.randn(64, 512), format).nbytes == 64 * 512 * bits / 8


@pytest.mark.parametrize(
    ("format", "shape"),
    [
        ("int8", (3, 10, 1)),
        ("int8-tensor", (1, 1, 1)),
        ("fp8-expert", (3, 1, 1)),
        ("uint4-g32", (3, 10, 3)),
        ("int4-b4x64", (3, 3, 2)),
    ],
)
def test_scales_count_the_blocks_along_each_axis(format, shape):
    q = qr.quantize(torch.randn(3, 10, 70), format)
    assert q.scale.shape == shape
    assert q.codes.shape == (3, 10, 70)
    assert q.offset.shape == shape if format.startswith("uint") else q.offset is None


def test_int8_rounds_half_to_even():
    q = qr.quantize(torch.tensor([[127, 0.5, 1.5, 2.5, -0.5, -126.5]]), "int8")
    assert (q.scale.item(), q.codes.tolist()) == (1, [[127, 0, 2, 2, 0, -126]])


def test_a_static_int8_scale_saturates_inf_and_zeroes_nan():
    q = qr.quantize(torch.tensor([torch.inf, -torch.inf, torch.nan, 1e9, 1.0]), "int8", scale=0.5)
    assert q.codes.tolist() == [127, -127, 0, 127, 2]


@pytest.mark.parametrize("element", ELEMENTS)
def test_zeros_are_exact_and_nan_spoils_only_its_group(element):
    w = torch.randn(4, 96)
    w[0, :32], w[1, 40], w[2, 70] = 0, torch.nan, torch.inf
    values = qr.quantize(w, f"{element}-g32").dequantize()
    assert not values[0, :32].any()
    assert not values[~w.isfinite()].isfinite().any()
    values[1, 32:64] = values[2, 64:] = 0
    assert values.isfinite().all()


@pytest.mark.parametrize("magnitude", [2.0**-100, 2.0**100])
@pytest.mark.parametrize("element", ELEMENTS)
def test_extreme_magnitudes_round_like_ordinary_ones(element, magnitude):
    w = torch.randn(4, 64)
    ordinary, extreme = (qr.quantize(values, f"{element}-g32").dequantize() for values in (w, w * magnitude))
    torch.testing.assert_close(extreme / magnitude, ordinary)


@pytest.mark.parametrize("shape", [(0, 64), (5, 0), (0,), (2, 0, 8)])
@pytest.mark.parametrize("format", ["int8", "uint3-g32", "nvfp4", "fp8-tensor"])
def test_empty_tensors(format, shape):
    q = qr.quantize(torch.empty(shape), format)
    assert q.dequantize().shape == q.codes.shape == shape


@pytest.mark.parametrize("format", ["uint4-g64", "int8-tensor", "fp8-b128x128", "nvfp4", "int3-expert"])
def test_the_references_chunks_do_not_show(format, monkeypatch):
    w = torch.randn(2, 300, 200)
    with qr.use_backend("reference"):
        whole = qr.quantize(w, format).dequantize()
        monkeypatch.setattr("qruntime_reference.chunks.CHUNK_ELEMENTS", 5000)
        assert torch.equal(qr.quantize(w, format).dequantize(), whole)


def test_from_codes_keeps_zero_points_and_scale_dtypes():
    codes, zero_point, scale = torch.randint(0, 16, (6, 64)), torch.randint(0, 17, (6, 2)), torch.rand(6, 2).half()
    q = qr.QTensor.from_codes(codes, scale, "uint4-g32", zero_point=zero_point)
    assert torch.equal(
        q.dequantize(), (codes - zero_point.repeat_interleave(32, 1)) * scale.float().repeat_interleave(32, 1)
    )
    assert torch.equal(q.offset, -zero_point * scale.float())
    assert q.scale.dtype == torch.float16


@pytest.mark.parametrize(
    ("format", "codes", "options", "message"),
    [
        ("int4", 8, {}, "from -8 to 7"),
        ("uint8", -1, {}, "from 0 to 255"),
        ("int4", 0, {"zero_point": 1}, "symmetric"),
        ("uint4", 0, {"zero_point": 1, "offset": 0.5}, "not both"),
        ("uint4-g2", 0, {"offset": torch.ones(2, 3)}, r"\(2, 2\)"),
    ],
)
def test_from_codes_names_what_is_wrong(format, codes, options, message):
    with pytest.raises(ValueError, match=message):
        qr.QTensor.from_codes(torch.full((2, 4), codes), 1.0, format, **options)
