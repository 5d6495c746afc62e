"""A weight with sub-scales behaves as its twin with flat fp32 scales does, and stays small where it can."""

import dataclasses
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import qruntime as qr
from qruntime._dispatch.registry import get_backend
from qruntime._quant.packed import Packed
from qruntime._tensor.qtensor import wrap
from qruntime.testing import Case
from qruntime.testing._data import Operands

# With the bits that GGUF's type of the same values takes for each.
FILE_BITS = {"uint2-g16": 2.625, "int3-g16": 3.4375, "uint4-g32": 4.5, "int6-g16": 6.5625, "iq4-g32": 4.25}


def twins(format, *shape):
    values = Operands(Case("linear", format, scale_dtype=torch.int8)).weight(*shape)
    return wrap(values.packed, torch.float32), wrap(Packed.from_quantized(values), torch.float32)


def has_sub_scales(q):
    return q._contents.packed.encoding.has_sub_scales


@pytest.mark.parametrize("format", FILE_BITS)
def test_values_matmuls_and_size(format):
    q, flat = twins(format, 48, 512)
    assert 8 * q.nbytes / q.numel() <= 1.1 * FILE_BITS[format]
    assert torch.equal(q.dequantize(), flat.dequantize()) and torch.equal(q.scale, flat.scale)
    assert torch.equal(F.embedding(ids := torch.tensor([40, 3]), q), F.embedding(ids, flat))
    for x in (torch.randn(1, 512), torch.randn(20, 512)):
        assert qr.explain(x, q, input_format="int8-g32").backend == "cpu"
        assert torch.equal(*(qr.linear(x, w, input_format="int8-g32") for w in (q, flat)))


@pytest.mark.parametrize("format", ["uint2-g16", "uint4-g32", "int6-g16"])
@pytest.mark.parametrize(
    ("change", "stays"),
    [
        (lambda q: q[1], True),
        (lambda q: q[1, 5], True),
        (lambda q: q[:, 3:9], True),
        (lambda q: q[..., 256:], True),
        (lambda q: q[..., 224:288], False),
        (lambda q: q.view(2, 4, 5, 512), True),
        (lambda q: torch.cat([q, q], 1), True),
        (lambda q: torch.cat([q, q], 2), True),
        (lambda q: torch.cat([q, q[..., :64]], 2), False),
        (lambda q: pickle.loads(pickle.dumps(q)), True),
        (lambda q: q.clone().mul_(3), False),
        (lambda q: q.clone().index_fill_(1, torch.tensor([2]), 0.01), False),
    ],
)
def test_views_copies_and_writes(format, change, stays):
    found, expected = map(change, twins(format, 2, 20, 512))
    assert torch.equal(found.dequantize(), expected.dequantize())
    assert has_sub_scales(found) == stays


def test_saving_keeps_them(tmp_path):
    model, loaded = (nn.Sequential(nn.Linear(512, 48)) for _ in range(2))
    model[0].weight = nn.Parameter(twins("uint2-g16", 48, 512)[0], requires_grad=False)
    qr.save(model, tmp_path)
    qr.load_into(loaded, tmp_path)
    assert has_sub_scales(loaded[0].weight) and torch.equal(loaded(x := torch.randn(3, 512)), model(x))


def test_a_backend_that_does_not_take_them_never_meets_them():
    made_before = twins("uint4-g32", 48, 512)[0]
    with qr.use_backend(dataclasses.replace(get_backend("cpu"), sub_scales=False)):
        q, flat = twins("uint4-g32", 48, 512)
        assert not has_sub_scales(q) and torch.equal(q.dequantize(), flat.dequantize())
        with pytest.raises(qr.BackendError, match="no sub-scales"):
            qr.linear(torch.randn(1, 512), made_before)
