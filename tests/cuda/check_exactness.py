"""Sharper checks than the contract's bounds, which are wide for 16-bit inputs. In the interpreter, or on the GPU."""

import pytest
import torch

import qruntime as qr
from benchmarks.gpu.device import DEVICE, INTERPRETED
from qruntime._quant.elements import ELEMENTS, Element
from qruntime.backend import Format
from tests.cuda.machine import backend, gpu

FLOAT8 = ("float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "float8_e5m2fnuz")
NARROW = (*(f"int{bits}" for bits in range(2, 8)), *(f"uint{bits}" for bits in range(1, 8)), "nf4", "mxfp4", "nvfp4")
ARCHS = (80, 89, 90, "gfx942") if INTERPRETED else (90,)
VENDORS = (90, "gfx942") if INTERPRETED else (90,)
IQ4 = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)


def on_the_backend(q):
    extras = {name: getattr(q, name) for name in ("offset", "global_scale") if getattr(q, name) is not None}
    extras = {name: tensor.to(DEVICE) for name, tensor in extras.items()}
    return qr.QTensor.from_codes(q.codes.to(DEVICE), q.scale.to(DEVICE), q.format, **extras)


def reference_weight(values, format):
    with qr.use_backend("reference"):
        q = qr.quantize(values, format)
        return q, q.dequantize(torch.float32)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("element", [*NARROW, "int8", "uint8", *FLOAT8])
def test_the_identity_reads_out_every_weight(element, dtype):
    q, expected = reference_weight(torch.randn(24, 208), f"{element}-g32")
    columns = torch.randperm(208)[:64]
    with qr.use_backend(backend()):
        w = on_the_backend(q)
        assert torch.equal(w.dequantize().cpu(), expected)
        found = qr.linear(torch.eye(208, dtype=dtype)[columns].to(DEVICE), w, out_dtype=torch.float32)
    # Roundings of the table or scale, of the matmul, and of the sum with the offset, each at the group's range.
    bound = 3 * torch.finfo(dtype).eps / 2 * (expected.amax(1) - expected.amin(1))
    assert ((found.cpu() - expected.T[columns]).abs() <= bound).all()


@pytest.mark.parametrize("format", ["uint4-g64", "int8-g32", "mxfp4", "uint3"])
def test_fp16_inputs_take_weights_far_outside_fp16(format):
    sizes = torch.tensor([1e-30, 1e-7, 1.0, 1e6, 1e30]).unsqueeze(1)
    q, values = reference_weight(torch.randn(5, 256) * sizes, format)
    x = torch.randn(3, 256).half()
    with qr.use_backend(backend()):
        found = qr.linear(x.to(DEVICE), on_the_backend(q), out_dtype=torch.float32).cpu()
    assert ((found - x.float() @ values.T).abs() <= 2.0**-9 * (x.float().abs() @ values.abs().T)).all()


@pytest.mark.parametrize("arch", ARCHS)
@pytest.mark.parametrize("element", FLOAT8)
def test_every_fp8_code_decodes(element, arch):
    codes = torch.arange(256, dtype=torch.uint8).view(2, 128).view(getattr(torch, element))
    with qr.use_backend(backend(arch)):
        found = qr.QTensor.from_codes(codes.to(DEVICE), torch.ones(2, 1, device=DEVICE), element).dequantize()
    torch.testing.assert_close(found.cpu(), codes.float(), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(("format", "arch"), [("mxfp4", 90), ("nvfp4", 90), ("nvfp4", 80)])
def test_every_8_bit_scale_decodes(format, arch):
    format = Format.parse(format)
    scale = torch.arange(256, dtype=torch.uint8).view(256, 1).view(format.scale_dtype)
    ones = torch.full((256, 16), 2, dtype=torch.uint8, device=DEVICE)
    extras = {"global_scale": torch.ones((), device=DEVICE)} if format.element == "nvfp4" else {}
    with qr.use_backend(backend(arch)):
        found = qr.QTensor.from_codes(ones, scale.to(DEVICE), format, **extras).dequantize()
    torch.testing.assert_close(found.cpu()[:, :1], scale.float(), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("arch", ARCHS)
@pytest.mark.parametrize("element", ["int8", *FLOAT8])
def test_ties_and_their_neighbours_round_as_in_the_reference(element, arch):
    levels = torch.arange(256, dtype=torch.uint8).view(Format(element).code_dtype).float()
    levels = levels[levels.isfinite()].sort().values
    ties = (levels[1:] + levels[:-1]) / 2
    special = torch.tensor([torch.inf, -torch.inf, torch.nan, -0.0, 1e-40, -1e-40, 1e30])
    x = torch.cat([levels, ties, ties.nextafter(levels[1:]), ties.nextafter(levels[:-1]), special])
    x, scale = torch.stack([x, x * 0.3]), torch.tensor([[1.0], [0.3]])
    with qr.use_backend("reference"):
        expected = qr.quantize(x, element, scale=scale).codes
    with qr.use_backend(backend(arch)):
        found = qr.quantize(x.to(DEVICE), element, scale=scale.to(DEVICE)).codes
    torch.testing.assert_close(found.cpu().float(), expected.float(), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(
    ("format", "input_format"), [("uint4-g64", None), ("int8", "int8"), ("fp8-b128x128", "fp8-g128"), ("nvfp4", "int8")]
)
def test_moe_is_close_to_the_reference(format, input_format):
    (gate_up, _), (down, _) = (reference_weight(torch.randn(4, *s) / 12, format) for s in ((288, 160), (160, 144)))
    operands = [torch.randn(9, 160).half(), torch.randint(-1, 5, (9, 3)), torch.rand(9, 3)]
    with qr.use_backend("reference"):
        expected = qr.moe(operands[0], gate_up, down, *operands[1:], input_format=input_format).float()
    x, ids, weights = (tensor.to(DEVICE) for tensor in operands)
    with qr.use_backend(backend()):
        found = qr.moe(x, on_the_backend(gate_up), on_the_backend(down), ids, weights, input_format=input_format)
    # Two roundings in each of three weights, and one each in the hidden values, the shares and both results.
    errors = (found.cpu() - expected).norm(dim=1) / expected.norm(dim=1).clamp(min=1e-30)
    assert errors.median() <= 10 * torch.finfo(x.dtype).eps / 2
    # In a few rows they also move a hidden value to the next 8-bit code, which is at most an eighth away.
    assert errors.max() <= (1 / 8 if input_format else 10 * torch.finfo(x.dtype).eps / 2)


@pytest.mark.parametrize("arch", (*VENDORS, *["gfx1100"] * INTERPRETED))
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("element", ["new_table", "tiny_table", "int6"])
def test_new_tables_and_negative_fp32_scales_in_groups_of_16(monkeypatch, element, dtype, arch):
    """A table element is one row of the core's table, and nothing here knows its name."""
    for name, unit in (("new_table", 1.0), ("tiny_table", 2.0**-10)):
        monkeypatch.setitem(ELEMENTS, name, Element("table", 4, tuple(unit * value for value in IQ4)))
    format, scale = Format(element, "group", (1, 16)), torch.randn(24, 5) * torch.logspace(-6, 6, 24).unsqueeze(1)
    codes = torch.randint(16, (24, 80)).to(format.code_dtype)
    expected = (torch.tensor(format.table)[codes.long()] if format.table else codes) * scale.repeat_interleave(16, 1)
    with qr.use_backend(backend(arch)):
        w = qr.QTensor.from_codes(codes.to(DEVICE), scale.to(DEVICE), format)
        assert torch.equal(w.dequantize(torch.float32).cpu(), expected)
        found = qr.linear(torch.eye(80, dtype=dtype, device=DEVICE), w, out_dtype=torch.float32).cpu()
    # 16 bits round the scale and the matmul, and TF32 cuts the weight and the sum.
    # fp16 has fewer bits for weights that are far below their row's largest.
    bound = max(1.01 * torch.finfo(dtype).eps, 2.0**-20) * expected.abs() + 2.0**-30 * expected.abs().amax(1, True)
    assert ((found.T - expected).abs() <= bound).all()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("element", ["int8", "float8_e4m3fn", "float8_e5m2"])
def test_every_8_bit_code_meets_16_bit_inputs_exactly(element, dtype):
    codes = torch.arange(256, dtype=torch.uint8).view(256, 1).view(Format(element).code_dtype)
    x, scale = torch.ones(1, 1, dtype=dtype, device=DEVICE), torch.ones(256, device=DEVICE)
    with qr.use_backend(backend()):
        found = qr.linear(x, codes.to(DEVICE), scale, out_dtype=torch.float32)
    torch.testing.assert_close(found.cpu(), codes.float().T, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("arch", VENDORS)
def test_every_e4m3_code_meets_fp8_inputs_exactly(arch):
    """gfx942 multiplies them as fnuz, in which minus zero's bits are a NaN."""
    codes = torch.arange(256, dtype=torch.uint8).view(256, 1).view(torch.float8_e4m3fn)
    x = torch.tensor([[1.0], [-0.0], [-448.0], [2.0**-9]])
    options = {"input_format": "fp8-tensor", "input_scale": torch.ones(1, 1, device=DEVICE)}
    with qr.use_backend(backend(arch)):
        found = qr.linear(x.to(DEVICE), codes.to(DEVICE), torch.ones(256, device=DEVICE), **options)
    torch.testing.assert_close(found.cpu(), x @ codes.float().T, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("arch", VENDORS)
@pytest.mark.parametrize("format", ["uint4-g64", "int4-g128", "uint4", "int4"])
@pytest.mark.parametrize("input_format", ["int8-g64", "fp8"])
def test_w4a8_rounds_nothing_to_16_bits(format, input_format, arch):
    """As the 16-bit matmul would, by 2**-9 of each weight and input."""
    if input_format == "fp8" and not (INTERPRETED and arch != gpu().arch) and not gpu().float8_operand("float8_e4m3fn"):
        pytest.skip("this GPU has no fp8 tensor cores")
    (q, values), columns = reference_weight(torch.randn(24, 256), format), torch.randperm(256)[:48]
    x = (torch.eye(256)[columns] * torch.randn(48, 1)).bfloat16()
    with qr.use_backend(backend(arch)):
        found = qr.linear(x.to(DEVICE), on_the_backend(q), input_format=input_format, out_dtype=torch.float32).cpu()
    assert ((found - x.float() @ values.T).abs() <= 2.0**-19 * x.abs().amax(1, True) * values.abs().amax(1)).all()


@pytest.mark.parametrize("shape", [(0, 64), (4, 0)])
@pytest.mark.parametrize("format", ["int8-tensor", "fp8"])
def test_empty_tensors_convert(format, shape):
    with qr.use_backend(backend()):
        q = qr.quantize(torch.empty(shape, device=DEVICE), format)
        assert q.scale.isfinite().all() and q.dequantize().shape == shape


def test_int8_sums_do_not_wrap_past_int32():
    x = torch.full((1, 2**17 + 128), -128, dtype=torch.int8, device=DEVICE)
    one = torch.ones(1, 1, device=DEVICE)
    with qr.use_backend(backend()):
        y = qr.linear(qr.QTensor.from_codes(x, one, "int8"), x, one)
    assert y.item() == x.numel() * 2**14
