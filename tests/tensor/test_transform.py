"""A QTensor is the whole map: whatever reads one sees its transform."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import qruntime as qr
from qruntime._ops.groups import _in_tiles, float_grouped_gemm
from qruntime._quant.transform import Transform
from qruntime._tensor.qtensor import with_transform
from qruntime.distributed import shard
from tests.tensor.test_qtensor import COPIES
from tests.tensor.transforms import ALL, KINDS, weight_and_matrix

each_kind = pytest.mark.parametrize("kinds", KINDS)


@each_kind
def test_every_reading_gives_the_map(kinds):
    (q, w), x, bias = weight_and_matrix(kinds, 24, 72), torch.randn(2, 3, 72), torch.randn(24)
    for matmul in (F.linear, lambda x, w, b: x @ w.T + b, lambda x, w, b: torch.addmm(b, x[0], w.t())):
        assert_close(matmul(x, q, bias), matmul(x, w, bias))
    assert_close(q.dequantize(), w)
    assert_close(q.relu() + 0, w.relu())
    assert_close(qr.linear(x, q, bias=bias), F.linear(x, w, bias))
    assert_close(qr.linear(bias, q.t()), bias @ w)
    assert_close(qr.linear(rounded := qr.quantize(x, "int8"), q), F.linear(rounded.dequantize(), w))
    assert_close(F.embedding(ids := torch.tensor([[23, 0], [5, 5]]), q), w[ids])
    assert_close(qr.linear(x.bfloat16(), q), F.linear(x, w).bfloat16(), atol=0.1, rtol=0.02)
    assert qr.explain(x, q).backend == "cpu"
    with torch.autocast("cpu", torch.bfloat16):
        assert_close(q.dequantize(), w)
        assert F.linear(x, q).dtype == torch.bfloat16
    with pytest.raises(ValueError, match="last size must be 72"):
        qr.linear(torch.randn(2, 80), q)


def test_inputs_are_rounded_after_they_are_moved_and_the_factors_see_them_whole():
    (q, _), x = weight_and_matrix(ALL, 24, 64), torch.randn(5, 64)
    t, codes = q._contents.transform, with_transform(q, Transform()).dequantize()
    expected = qr.quantize(t.moved(x), "int8").dequantize() @ codes.T + x @ t.down.T @ t.up.T
    assert_close(qr.linear(x, q, input_format="int8"), expected)


@pytest.mark.parametrize("how", COPIES)
def test_copies_keep_it(how):
    q, _ = weight_and_matrix(ALL, 24, 72)
    twin = COPIES[how](q)
    assert twin.nbytes == q.nbytes > with_transform(q, Transform()).nbytes
    assert torch.equal(twin.dequantize(), q.dequantize())
    assert qr.linear(torch.empty(3, 72, device="meta"), q.to("meta")).shape == (3, 24)


# With the kinds of transform that each cannot keep quantized.
VIEWS = [
    (lambda t: t[1], ""),
    (lambda t: t[1:, 5:20:2], ""),
    (lambda t: t.index_select(0, torch.tensor([2, 0])), ""),
    (lambda t: t[0].index_select(0, torch.tensor([7, 7, 1])), ""),
    (lambda t: t.mT[2, :, 3:9], ""),
    (lambda t: t[None].transpose(0, 1), ""),
    (lambda t: t.split(10, 1)[2], ""),
    (lambda t: t.unbind()[1], ""),
    (lambda t: t[..., 16:], "order"),
    (lambda t: t[..., 16:40], "order rotation"),
    (lambda t: t[0, 3], "scale order factors"),
    (lambda t: t.flatten(0, 1), "scale order factors"),
    (lambda t: t.transpose(0, 1), "scale order factors"),
    (lambda t: torch.cat([t, t[:1]]), ""),
    (lambda t: torch.cat([t, t[:, 2:7]], 1), ""),
    (lambda t: torch.cat([t[0], t[1]]), "scale order"),
    (lambda t: torch.stack([t[2], t[0]]), ""),
    (lambda t: torch.cat([t, t], -1), "scale order rotation factors"),
]


@each_kind
def test_views_and_joins(kinds):
    q, w = weight_and_matrix(kinds, 3, 24, 72)
    for index, (view, lost) in enumerate(VIEWS):
        assert isinstance(view(q), qr.QTensor) == set(lost.split()).isdisjoint(kinds.split()), index
        assert_close(view(q) + 0, view(w))


@pytest.mark.parametrize("dim", [0, 1, 2])
@pytest.mark.parametrize("kinds", ["scale order factors", "factors", "rotation"])
def test_joining_a_weight_with_one_that_has_no_transform(kinds, dim):
    pairs = [weight_and_matrix(each, 2, 8, 32) for each in (kinds, "", kinds)]
    joined = torch.cat([q for q, _ in pairs], dim)
    assert isinstance(joined, qr.QTensor) == (kinds == "factors" or ("order" in kinds and dim != 1))
    assert_close(joined + 0, torch.cat([w for _, w in pairs], dim))


def test_weights_with_a_scale_each_are_joined_by_row():
    first, second = (qr.quantize(torch.randn(rows, 32), "fp8-tensor") for rows in (3, 5))
    joined = torch.cat([first, second])
    assert joined.format == qr.Format.parse("fp8")
    assert torch.equal(joined.dequantize(), torch.cat([first.dequantize(), second.dequantize()]))


def test_shards():
    q, w = weight_and_matrix("scale rotation factors", 24, 80, format="int8")
    for dim in (0, 1):
        assert_close(torch.cat([shard(q, dim, rank, 2).dequantize() for rank in (0, 1)], dim), w)
    with pytest.raises(ValueError, match="reorders its inputs"):
        shard(weight_and_matrix("order", 24, 80)[0], 1, 0, 2)


def grouped(x, w, ends):
    *groups, rest = x.tensor_split(ends.tolist())
    return torch.cat([*(rows @ w[e].T for e, rows in enumerate(groups)), x.new_zeros(len(rest), w.shape[1])])


@each_kind
def test_stacks_and_their_gradients(kinds):
    (q, w), (down, second) = weight_and_matrix(kinds, 3, 32, 48), weight_and_matrix(kinds, 3, 48, 16)
    x, ends = torch.randn(9, 48, requires_grad=True), torch.tensor([3, 3, 8])
    ids, weights = torch.randint(0, 3, (9, 2)), torch.rand(9, 2)
    with torch.no_grad():
        gate, up = torch.einsum("th,tkih->tki", x, w[ids]).chunk(2, -1)
        expected = torch.einsum("tki,tkhi,tk->th", F.silu(gate) * up, second[ids], weights)
        assert_close(qr.moe(x, q, down, ids, weights), expected, atol=1e-4, rtol=1e-4)
        counts = torch.tensor([3, 0, 5], dtype=torch.int32)
        assert_close(qr.grouped_gemm(x, q, group_list=counts, group_list_type=1), grouped(x, w, ends))
    q.requires_grad_(), w.requires_grad_()
    for found, expected in (
        (qr.grouped_gemm(x, q, group_list=ends), grouped(x, w, ends)),
        (F.linear(x, q[1]), F.linear(x, w[1])),
    ):
        direction = torch.randn_like(expected)
        assert_close(*(torch.autograd.grad(y, (x, t), direction) for y, t in ((found, q), (expected, w))))


@pytest.mark.parametrize("ends", [[0, 0, 0], [1, 1, 2], [0, 0, 5], [7, 20, 38], [0, 40, 40], [1, 2, 39]])
def test_float_experts_in_static_shapes(ends):
    """What devices other than the CPU run."""
    ends, w, bias = torch.tensor(ends), torch.randn(3, 5, 8), torch.randn(3, 5)
    x = torch.randn(5 if ends[-1] <= 5 else 40, 8)
    assert_close(float_grouped_gemm(x, w, ends), grouped(x, w, ends))
    assert_close(_in_tiles(x, w, ends, bias), float_grouped_gemm(x, w, ends, bias))
    assert float_grouped_gemm(*(t.to("meta") for t in (x, w, ends))).shape == (len(x), 5)  # It reads no value.


class Layers(torch.nn.Module):
    def __init__(self):
        super().__init__()
        shapes = {"w": (32, 32), "gate_up": (2, 32, 32), "down": (2, 32, 16)}
        for name, shape in shapes.items():
            setattr(self, name, torch.nn.Parameter(weight_and_matrix(ALL, *shape)[0], requires_grad=False))

    def forward(self, x):
        weights, ids = x[:, :2].topk(1)
        return qr.moe(F.linear(x, self.w), self.gate_up, self.down, ids, weights)


def test_compiling_and_exporting():
    torch.compiler.reset()
    model, x = Layers(), torch.randn(5, 32)
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend="aot_eager")
    program = torch.export.export(model, (x,), dynamic_shapes=({0: torch.export.Dim("rows", max=4096)},))
    for run in (compiled, program.module(), program.run_decompositions().module(), pickle.loads(pickle.dumps(model))):
        assert_close(run(x), model(x), atol=1e-4, rtol=1e-4)
        with torch.compiler.set_stance("fail_on_recompile"):
            assert_close(run(more := torch.randn(21, 32)), copy.deepcopy(model)(more), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("transform", "cause"),
    [
        (Transform(rotation=24), "power of 2"),
        (Transform(channel_scale=torch.ones(8)), "channel_scale"),
        (Transform(permutation=torch.arange(31)), "not a permutation"),
        (Transform(up=torch.ones(8, 2)), "only one"),
        (Transform(up=torch.ones(8, 2), down=torch.ones(3, 32)), "do not fit"),
    ],
)
def test_a_transform_has_to_fit(transform, cause):
    with pytest.raises(ValueError, match=cause):
        with_transform(qr.quantize(torch.randn(8, 32), "int8"), transform)
