"""`mps` and `xpu` have no backend, so the reference serves them. They may lack float64, and only store 8-bit floats."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import qruntime as qr
from qruntime._ops.registration import IMPLEMENTATIONS, PLAIN_TYPES
from tests.model.zoo import language_model

aten = torch.ops.aten
FORMATS = ["int8", "uint3-g32", "nf4", "mxfp4", "nvfp4", "fp8", "float8_e5m2-b16x16"]


def is_fp8(tensor):
    return tensor.is_floating_point() and tensor.element_size() == 1


def only_moves_bytes(func, tensors):
    """Metal copies memory without asking what it holds, but a gather from strides is a typed kernel."""
    if func.is_view or func in (aten.empty.memory_format, aten.empty_like.default):
        return True
    is_copy = func in (aten.clone.default, aten._to_copy.default, aten.copy_.default)
    return is_copy and all(t.dtype == tensors[0].dtype and t.is_contiguous() for t in tensors)


class NoFloat64OrFp8(TorchDispatchMode):
    """It follows calls into QTensors and into our ops, down to the operators that a device would get."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if any(kind not in PLAIN_TYPES for kind in types):
            return NotImplemented
        if func in IMPLEMENTATIONS:
            with self:
                return IMPLEMENTATIONS[func](*args)
        with self:
            if (result := func.decompose(*args, **kwargs or {})) is not NotImplemented:
                return result
        result = func(*args, **kwargs or {})
        tensors = [leaf for leaf in tree_leaves((args, kwargs, result)) if isinstance(leaf, torch.Tensor)]
        if any(tensor.dtype == torch.float64 for tensor in tensors):
            raise TypeError(f"{func} uses float64")
        if any(map(is_fp8, tensors)) and not only_moves_bytes(func, tensors):
            raise TypeError(f"{func} computes on 8-bit floats")
        return result


@pytest.fixture(autouse=True)
def only_the_reference(monkeypatch):
    monkeypatch.setenv("QRUNTIME_BACKEND", "reference")


def assert_same_without_those_dtypes(compute):
    torch.manual_seed(1)
    with NoFloat64OrFp8():
        found = compute()
    torch.manual_seed(1)
    torch.testing.assert_close(found, compute(), rtol=1e-4, atol=1e-4)


def test_the_mode_sees_into_a_kernel(monkeypatch):
    q = qr.quantize(torch.randn(8, 32), "fp8")
    for cast, cause in ((torch.Tensor.float, "8-bit floats"), (lambda t: t.view(torch.uint8).double(), "float64")):
        monkeypatch.setattr("qruntime._quant.values.widen", cast)
        with NoFloat64OrFp8(), pytest.raises(TypeError, match=cause):
            F.linear(torch.randn(2, 32), q)


@pytest.mark.parametrize("format", FORMATS)
def test_tensors(format):
    def compute():
        x = torch.randn(6, 64, requires_grad=True)
        w, stack = qr.quantize(torch.randn(32, 64), format), qr.quantize(torch.randn(2, 128, 64), format)
        down, (weights, ids) = qr.quantize(torch.randn(2, 64, 64), format), torch.rand(6, 2).topk(2)
        results = [qr.linear(x, w, input_format=inputs) for inputs in (None, "int8-g32", "fp8")]
        results += [
            qr.moe(x, stack, down, ids, weights, input_format="fp8"),
            qr.grouped_gemm(x, down, group_list=torch.tensor([2, 6])),
        ]
        results += torch.autograd.grad(sum(y.sum() for y in results), x)
        extras = dict(offset=w.offset, global_scale=w.global_scale)
        others = [w[16:], w[:, 32:], w.T, torch.cat([w, w]), stack[1], copy.deepcopy(w), w.to(torch.bfloat16)]
        others += [stack[:, 16:], stack[None].expand(2, -1, -1, -1).clone(), qr.quantize(x.detach().T, format)]
        others += [qr.QTensor.from_codes(w.codes, w.scale, format, **extras)]
        return [*results, F.embedding(ids, w), *(other + 0 for other in others)]

    assert_same_without_those_dtypes(compute)


@pytest.mark.parametrize(
    ("name", "scheme", "calibrates"),
    [
        ("llama", "nvfp4", True),
        ("mixtral", "w4a8", True),
        ("gpt2", "fp8", False),
        *(pytest.param("gpt_oss", scheme, True, marks=pytest.mark.full) for scheme in ("mxfp4", "nf4", "fp8", "w8a8")),
    ],
)
def test_models(name, scheme, calibrates, tmp_path):
    original, ids = language_model(name, num_hidden_layers=1), torch.randint(3, 96, (2, 9))

    def compute():
        model = copy.deepcopy(original)
        qr.quantize_model(model, scheme, calibration=[ids] if calibrates else None)
        qr.save(model, tmp_path)
        with torch.no_grad():
            return qr.load(tmp_path)(ids).logits

    assert_same_without_those_dtypes(compute)
