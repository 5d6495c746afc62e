import copy
import io
import pickle

import pytest
import torch
import torch.nn.functional as F

import qruntime as qr

FORMATS = ["int8", "uint4-g64", "int3-g32", "fp8-b16x32", "int8-tensor", "nvfp4", "mxfp4"]


@pytest.fixture(params=FORMATS)
def q(request):
    return qr.quantize(torch.randn(37, 100), request.param)


def saved_and_loaded(value):
    file = io.BytesIO()
    torch.save(value, file)
    return torch.load(io.BytesIO(file.getvalue()))


COPIES = {
    "clone": torch.clone,
    "detach": torch.detach,
    "copy": copy.copy,
    "deepcopy": copy.deepcopy,
    "pickle": lambda q: pickle.loads(pickle.dumps(q)),
    "torch.load": saved_and_loaded,
    "to": lambda q: q.to("cpu", copy=True),
    "half and back": lambda q: q.half().float(),
    "double and back": lambda q: q.double().float(),
    "transposed twice": lambda q: q.t().contiguous().t(),
    "parameter": torch.nn.Parameter,
    "empty_like": lambda q: torch.empty_like(q).copy_(q),
}


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("how", COPIES)
def test_copies_stay_quantized_and_exact(q, how, mode):
    with mode():
        twin = COPIES[how](q)
        assert isinstance(twin, qr.QTensor)
        assert (twin.format, twin.nbytes, twin.scale.dtype) == (q.format, q.nbytes, q.scale.dtype)
        assert torch.equal(twin.dequantize(), q.dequantize())
        x = torch.randn(3, 100)
        assert torch.equal(qr.linear(x, twin), qr.linear(x, q))


def test_a_clone_owns_its_memory(q):
    before = q.dequantize()
    q.clone().copy_(torch.zeros(37, 100))
    assert torch.equal(q.dequantize(), before)


def test_other_reads_dequantize(q):
    values = q.dequantize()
    for read in (
        torch.sum,
        torch.exp,
        lambda t: t * 2 + t,
        lambda t: t[3, 5] + 0,
        lambda t: t.flip(1),
        torch.ones_like,
    ):
        assert type(read(q)) is torch.Tensor
        assert torch.equal(read(q), read(values))
    assert q.tolist() == values.tolist()
    assert (q.numpy() == values.numpy()).all()
    assert q.to(torch.int32).dtype == torch.int32
    assert repr(q) == f"QTensor({q.format}, shape=(37, 100), dtype=torch.float32)"


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_torch_matmuls_run_the_kernel(q, mode):
    x, bias = torch.randn(2, 3, 100), torch.randn(37)
    with mode():
        y = qr.linear(x, q)
        for matmul in (F.linear(x, q), x @ q.T, torch.matmul(x, q.t()), torch.mm(x.view(6, 100), q.t()).view(y.shape)):
            assert torch.equal(matmul, y)
        assert torch.equal(torch.addmm(bias, x[0], q.t()), qr.linear(x[0], q, bias=bias))
        torch.testing.assert_close(y @ q, y @ q.dequantize())


def test_writes_requantize_and_reach_every_alias(q):
    new, alias = torch.randn(37, 100), q.t()
    q.data.copy_(new)
    assert torch.equal(alias.dequantize().T, qr.quantize(new, q.format).dequantize())
    expected = qr.quantize(q.dequantize() + new, q.format).dequantize()
    q.data += new
    assert torch.equal(q.dequantize(), expected)
    q[:16] = 0
    assert not q.dequantize()[:16].any()


def test_a_write_may_change_the_encoding():
    codes = torch.randint(0, 16, (8, 64))
    q = qr.QTensor.from_codes(codes, torch.ones(8, 1).half(), "uint4-g64", zero_point=8)
    x, new = torch.randn(2, 64), torch.randn(8, 64)
    qr.linear(x, q)
    q.detach().copy_(new)
    assert torch.equal(qr.linear(x, q), qr.linear(x, qr.quantize(new, "uint4-g64")))


def test_assigning_data_replaces_the_contents(q):
    parameter, other = torch.nn.Parameter(q), qr.quantize(torch.randn(5, 8).half(), "int5")
    parameter.data = other
    assert (parameter.format, parameter.shape, parameter.dtype) == (other.format, other.shape, torch.float16)
    new = torch.randn(6, 8)
    parameter.data = new
    assert torch.equal(parameter.dequantize(), qr.quantize(new, "int5").dequantize())


def test_the_meta_device(q):
    meta = q.to("meta")
    assert (meta.format, meta.shape, meta.is_meta) == (q.format, q.shape, True)
    assert qr.linear(torch.empty(3, 100, device="meta"), meta).shape == (3, 37)
    assert qr.quantize(torch.empty(37, 100, device="meta"), q.format).scale.shape == q.scale.shape
    assert torch.equal(torch.empty_like(meta, device="cpu").copy_(q).dequantize(), q.dequantize())


QUANTIZED_VIEWS = {
    "int8": [
        lambda t: t.view(6, 4, 64),
        lambda t: t.reshape(-1, 64),
        lambda t: t.transpose(1, 2),
        lambda t: t.mT,
        lambda t: t.permute(1, 0, 3, 2),
        lambda t: t.unsqueeze(0).squeeze(0),
        lambda t: t[1, :, 1:3],
        lambda t: t[..., 5:40],
        lambda t: t.chunk(2, -1)[1],
        lambda t: t.unbind(1)[2],
        lambda t: t.index_select(1, torch.tensor([2, 0])),
        lambda t: torch.cat([t, t[:1]]),
        lambda t: torch.cat([t, t], -1),
        lambda t: torch.stack([t, t], 1),
        torch.relu,
        F.relu,
    ],
    "fp8-tensor": [
        lambda t: t.view(-1),
        lambda t: t.permute(3, 1, 0, 2),
        lambda t: t[..., ::2],
        lambda t: t[..., 3],
        torch.relu,
    ],
    "uint4-g16": [lambda t: t[..., 16:50], lambda t: torch.cat([t, t[..., :5]], -1), lambda t: t[0, 1].T[32:]],
    "int4-b2x16": [lambda t: t[:, :, 2:], lambda t: t[1], lambda t: torch.cat([t, t], 2), lambda t: t[0].mT[1]],
    "nvfp4": [lambda t: t[0, 1, 1:], lambda t: t.flatten(0, 2), lambda t: torch.cat([t, t], 1)],
}


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("format", QUANTIZED_VIEWS)
def test_views_stay_quantized_where_scales_allow(format, mode):
    q = qr.quantize(torch.randn(2, 3, 4, 64), format)
    for index, view in enumerate(QUANTIZED_VIEWS[format]):
        with mode():
            assert isinstance(view(q), qr.QTensor), index
            assert torch.equal(view(q).dequantize(), view(q.dequantize())), index


@pytest.mark.parametrize("format", QUANTIZED_VIEWS)
def test_every_view_has_the_right_values(format):
    q, other = (qr.quantize(torch.randn(2, 3, 4, 64), format) for _ in range(2))
    for view in [view for views in QUANTIZED_VIEWS.values() for view in views]:
        assert torch.equal(view(q) + 0, view(q.dequantize()))
    for dim in range(4):
        assert torch.equal(torch.cat([q, other], dim) + 0, torch.cat([q.dequantize(), other.dequantize()], dim))


def test_embedding_gives_the_rows_asked_for(q):
    ids = torch.tensor([[36, 0], [17, 17]])
    assert torch.equal(F.embedding(ids, q), q.dequantize()[ids])
    with pytest.raises(IndexError):
        F.embedding(torch.tensor([37]), q)
