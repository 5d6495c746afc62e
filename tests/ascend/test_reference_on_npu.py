"""The reference is the fallback on an NPU, which has no float64 and can only store 8-bit floats."""

import dataclasses

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import qruntime as qr
import qruntime_reference
from qruntime._quant import values
from qruntime.testing import cases, check

FP8_ELEMENTS = ["float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "float8_e5m2fnuz"]


class OnlyWhatAnNpuHas(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        for tensor in tree_leaves((args, kwargs, result)):
            if isinstance(tensor, torch.Tensor) and tensor.is_floating_point():
                assert tensor.dtype != torch.float64, f"{func} uses float64"
                assert tensor.element_size() > 1 or func.is_view, f"{func} computes on {tensor.dtype}"
        return result


def restricted(kernel):
    def function(*arguments):
        with OnlyWhatAnNpuHas():
            return kernel.function(*arguments)

    return dataclasses.replace(kernel, function=function)


def test_the_reference_meets_the_contract_without_float64_or_fp8_arithmetic():
    reference = qruntime_reference.qruntime_backend()
    backend = dataclasses.replace(reference, name="restricted", kernels=list(map(restricted, reference.kernels)))
    for case in cases():
        outcome = check(case, backend)
        assert outcome.status == "passed", f"{case}: {outcome.detail}"


@pytest.mark.parametrize("element", ["nf4", "mxfp4", "nvfp4", "float8_e4m3fn"])
def test_tables_are_uploaded_once(monkeypatch, element):
    def round_trip():
        with qr.use_backend("reference"):
            return qr.quantize(torch.linspace(-1, 1, 64).view(2, 32), element).dequantize()

    values._resident.cache_clear()
    with torch.inference_mode(), torch.device("meta"):  # Whatever the first caller has switched on stays with it.
        values.widen(torch.zeros(1, dtype=torch.float8_e4m3fn, device="cpu"))
    expected = round_trip()
    monkeypatch.delattr(values, "_upload")
    assert torch.equal(round_trip(), expected)


@pytest.mark.parametrize("element", FP8_ELEMENTS)
def test_arithmetic_gives_the_bits_that_casts_give(element):
    format = qr.Format(element)
    codes = torch.arange(256, dtype=torch.uint8).view(format.code_dtype)
    torch.testing.assert_close(values.widen(codes), codes.float(), rtol=0, atol=0, equal_nan=True)
    # Every fp8 value and every tie is a bf16 value. Their fp32 neighbours lie just either side.
    bits = torch.arange(-(2**15), 2**15, dtype=torch.int32) << 16
    x = torch.cat([bits - 1, bits, bits + 1]).view(torch.float32)
    found, expected = values.nearest_codes(x, format), x.clamp(*format.code_range).to(format.code_dtype)
    assert torch.equal(found.float().isnan(), x.isnan())
    assert torch.equal(found.view(torch.uint8)[~x.isnan()], expected.view(torch.uint8)[~x.isnan()])
