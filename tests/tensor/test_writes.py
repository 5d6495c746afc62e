"""A write lands or raises, through any view, and changes nothing else."""

import copy
import random
import subprocess
import sys
import warnings

import pytest
import torch
import torch.autograd.forward_ad as forward_ad
import torch.nn.functional as F
from torch.testing import assert_close

import qruntime as qr
from qruntime._quant.editing import per_group
from qruntime._quant.values import spread
from tests.tensor.transforms import ALL, weight_and_matrix

# Each takes a tensor, and a seeded source of choices.


def span(t, r, dim):
    start = r.choice([0, 0, 8, 16, r.randrange(t.shape[dim] + 1)])
    return (*[slice(None)] * dim, slice(start, start + r.choice([1, 3, 8, 16, 99]), r.choice([1, 1, 1, 2])))


def axis(t, r):
    return r.randrange(t.dim())


def floats(t, r, *shape):
    return torch.randn(shape or t.shape, generator=torch.Generator().manual_seed(r.getrandbits(30))).to(t.dtype)


VIEWS_AND_COPIES = [
    lambda t, r: t[span(t, r, axis(t, r))],
    lambda t, r: t[span(t, r, 0)],
    lambda t, r: t.select(dim := axis(t, r), r.randrange(t.shape[dim])),
    lambda t, r: t.transpose(axis(t, r), axis(t, r)),
    lambda t, r: t.view(-1),
    lambda t, r: t.reshape(-1, t.shape[-1]),
    lambda t, r: t.unsqueeze(axis(t, r)),
    lambda t, r: t.expand(2, *t.shape),
    lambda t, r: t.diagonal(0, -1, -2),
    lambda t, r: r.choice(t.split(r.choice([3, 8, 16]), axis(t, r))),
    lambda t, r: r.choice(t.unbind(axis(t, r))),
    lambda t, r: t.data,
    lambda t, r: t.contiguous(),
    lambda t, r: t.clone(),
    lambda t, r: copy.copy(t) if isinstance(t, qr.QTensor) else t.detach(),
    lambda t, r: t.index_select(0, torch.tensor([0, 0])),
    lambda t, r: torch.cat([t], axis(t, r)),
]
WRITES = [
    lambda t, r: t.copy_(floats(t, r)),
    lambda t, r: t.copy_(floats(t, r, 5, 5)),
    lambda t, r: t.add_(floats(t, r), alpha=-0.5),
    lambda t, r: t.sub_(floats(t, r, t.shape[-1])),
    lambda t, r: t.mul_(r.choice([0.5, -3, 1.1, 0])),
    lambda t, r: t.div_(2 + floats(t, r, *t.shape[:-1], 1).abs()),
    lambda t, r: t.mul_(1j),
    lambda t, r: t.zero_(),
    lambda t, r: t.fill_diagonal_(2),
    lambda t, r: t.clamp_(-0.2, 0.1),
    lambda t, r: t.__setitem__(span(t, r, axis(t, r)), r.choice([0.0, 7.0])),
    lambda t, r: t.__setitem__(floats(t, r) > 2, -4.0),
    lambda t, r: t.__setitem__(torch.tensor([0]), floats(t, r, 1, *t.shape[1:])),
    lambda t, r: t[1:].copy_(t[:-1]),
    lambda t, r: torch.neg(floats(t, r), out=t),
    lambda t, r: torch._foreach_add_([t], [floats(t, r)]),
]
# With the worst error of rounding, relative to the largest value in the tensor.
FORMATS = {
    "int8": 0.01,
    "uint4-g16": 0.08,
    "int3-g8": 0.2,
    "fp8-b8x16": 0.07,
    "int8-tensor": 0.01,
    "int5-expert": 0.04,
    "nvfp4": 0.2,
    "mxfp4": 0.3,
    "zero points": 0.08,
    ALL: 0.08,
    "order factors": 0.08,
}


def make(kind, shape):
    if kind == "zero points":
        grid = (*shape[:-1], 3)
        codes, zeros = torch.randint(0, 16, shape), torch.randint(4, 12, grid)
        return qr.QTensor.from_codes(codes, (torch.rand(grid) / 9 + 0.01).half(), "uint4-g16", zero_point=zeros)
    return weight_and_matrix(kind, *shape)[0] if "order" in kind else qr.quantize(torch.randn(shape), kind)


def attempt(action, tensor, seed):
    try:
        return action(tensor, random.Random(seed)), False
    except (IndexError, RuntimeError, ValueError):
        return None, True


def memory(twin):
    return twin.untyped_storage()._cdata


def assert_landed(q, twin, before, worst):
    """Then the twin takes q's values, so that errors do not add up."""
    after = q + 0
    if not isinstance(q, qr.QTensor):
        return assert_close(after, twin)
    stored = q._arrangement.store
    changed, moved = stored(twin != before), stored(after != before)
    if q._contents.transform:
        may_move = changed.any(-1, keepdim=True) | (q.format.granularity in ("tensor", "expert", "block"))
        assert ((stored(after - before).abs() < 1e-5) | may_move).all()
        worst *= 4
    else:
        assert not (moved & ~spread(per_group(changed, q.format, torch.any), q.format, changed.shape)).any() or (
            torch.allclose(after, twin, atol=1e-5)
        )
    if twin.numel():
        assert (after - twin).abs().max() <= worst * max(twin.abs().max(), before.abs().max() / 2) + 1e-6
    twin.copy_(after)


def run_sequence(kind, seed):
    r = random.Random(seed)
    torch.manual_seed(seed)
    q = make(kind, r.choice([(24, 40), (3, 18, 40)]))
    pairs = [(q, q.dequantize())]
    wholes = {memory(pairs[0][1]): pairs[0]}
    for _ in range(14):
        (ours, twin), choices, is_write = (
            r.choice([pairs[0], pairs[-1], r.choice(pairs)]),
            r.getrandbits(30),
            r.random() < 0.5,
        )
        action = r.choice(WRITES if is_write else VIEWS_AND_COPIES)
        before = {key: whole + 0 for key, (whole, _) in wholes.items()}
        (made, refused), (made_twin, twin_refused) = (attempt(action, each, choices) for each in (ours, twin))
        assert refused == twin_refused
        if not (is_write or refused):
            pairs.append((made, made_twin))
            wholes.setdefault(memory(made_twin), pairs[-1])
        for key, values in before.items():
            if is_write and not refused and key == memory(twin):
                assert_landed(*wholes[key], values, FORMATS[kind])
            else:
                assert torch.equal(wholes[key][0] + 0, values)
        for each, its_twin in pairs:
            assert_close(each + 0, its_twin, atol=1e-4, rtol=1e-4)


@pytest.mark.filterwarnings("ignore:most of a change", "ignore:Use of .* on expanded tensors")
@pytest.mark.parametrize("seeds", [range(8), pytest.param(range(8, 150), marks=pytest.mark.full)], ids=["few", "many"])
@pytest.mark.parametrize("kind", FORMATS)
def test_random_views_and_writes_beside_a_float_twin(kind, seeds):
    for seed in seeds:
        with torch.inference_mode(seed % 3 == 2):
            run_sequence(kind, seed)


@pytest.mark.parametrize("kind", ["zero points", "nvfp4", "int8-tensor", "fp8-b8x16"])
def test_a_value_within_its_groups_range_moves_no_other(kind):
    q = make(kind, (24, 40))
    before, size = q.dequantize(), q.nbytes
    q[5, 20] = before[5, 20] = before[5, 16:32].max() if before[5, 20] < 0 else before[5, 16:32].min()
    assert torch.equal(q.dequantize(), before) and q.nbytes == size


@pytest.mark.parametrize("kind", [kind for kind in FORMATS if kind != ALL])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_scaling_keeps_the_codes(kind, dtype):
    q = make(kind, (24, 40)).to(dtype)
    before, codes, size = q.dequantize(torch.float32), q.codes.float(), q.nbytes
    q.div_(4)  # As RWKV does for inference,
    assert torch.equal(q.dequantize(torch.float32), before / 4) and q.nbytes == size
    q *= 4  # and undoes for training.
    assert torch.equal(q.dequantize(torch.float32), before)
    q.data *= -0.999
    assert_close(q.dequantize(torch.float32), before * -0.999)
    assert torch.equal(q.codes.float(), codes)


def low_rank(q, rank, size=0.02):
    update = torch.randn(*q.shape[:-1], rank) @ torch.randn(*q.shape[:-2], rank, q.shape[-1])
    return update * (size * q.dequantize(torch.float32).norm() / update.norm())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize(("kinds", "shape"), [("", (96, 160)), ("", (3, 32, 48)), (ALL, (48, 64))])
def test_updates_of_low_rank_are_kept_and_can_be_undone_in_any_order(kinds, shape, dtype):
    q = weight_and_matrix(kinds, *shape)[0].to(dtype)
    before, codes, size = q.dequantize(torch.float32), q.codes, q.nbytes
    updates = [low_rank(q, rank) for rank in (min(shape[-2:]) * 2 // 5, 4)]
    for update in updates:
        q += update
    assert (q.dequantize(torch.float32) - before - sum(updates)).norm() < 0.01 * sum(updates).norm()
    for update in updates:
        q -= update.to(dtype)
    assert torch.equal(q.codes, codes) and q.nbytes == size
    assert (q.dequantize(torch.float32) - before).norm() <= (0.01 * updates[0].norm() if kinds else 0)


@pytest.mark.parametrize(
    "merge",
    [
        lambda q, u: q.copy_(q + u),
        lambda q, u: setattr(q, "data", q.data + u),
        lambda q, u: q.t().add_(u.t()),
        lambda q, u: [q[rows].add_(u[rows]) for rows in (slice(20), slice(20, None))],
        lambda q, u: q.addmm_(u, torch.eye(64)),
    ],
)
def test_other_ways_to_merge(merge):
    q = qr.quantize(torch.randn(48, 64), "int4-g32")
    expected = q.dequantize() + (update := low_rank(q, 4))
    merge(q, update)
    assert_close(q.dequantize(), expected)


def test_a_change_that_is_rounded_away_is_reported():
    q = qr.quantize(torch.randn(48, 64), "uint4-g32")
    q += low_rank(q, 2)
    before = q.dequantize()
    with warnings.catch_warnings(action="error"):
        q.copy_(before)
        q.clone().add_(torch.randn(48, 64) / 2)
    with pytest.warns(UserWarning, match="rounded away"):
        q += torch.randn(48, 64) / 1000
    assert (q.dequantize() - before).norm() < 0.01 * before.norm()


def test_uninitialized_values_do_not_show_through():
    q, values = qr.quantize(torch.randn(8, 32) * 1e30, "uint4-g16"), torch.randn(8, 32)
    q[:2] = float("nan")
    assert q[:2].isnan().all() and q[2:].isfinite().all()
    assert torch.equal(q.copy_(values).dequantize(), qr.quantize(values, "uint4-g16").dequantize())


@pytest.mark.parametrize("kind", ["fp8", "int8", "zero points", ALL])
@pytest.mark.parametrize("view", [lambda q: q, lambda q: q[8:]])
@pytest.mark.parametrize("write", [lambda q: q.data.normal_(), lambda q: q.mul_(2), lambda q: q.data.add_(1)])
def test_an_earlier_forward_keeps_its_gradient_or_raises(kind, view, write):
    q, x = make(kind, (24, 40)), torch.randn(2, 40, requires_grad=True)
    expected, loss = view(q).dequantize().sum(0).expand(2, 40), F.linear(x, view(q)).sum()
    write(q)
    try:
        loss.backward()
    except RuntimeError as error:
        assert "modified by an inplace operation" in str(error)
    else:
        assert_close(x.grad, expected)


@pytest.mark.parametrize(
    "write",
    [
        lambda q: q.t_(),
        lambda q: q.resize_(3),
        lambda q: q.set_(torch.ones(3)),
        lambda q: torch.ones(3).set_(q),
        lambda q: torch.neg(torch.ones(3), out=q),
        lambda q: q.requires_grad_().add_(1),
        lambda q: q.numpy().fill(0),
    ],
)
@pytest.mark.filterwarnings("ignore:An output with")
def test_writes_that_cannot_land_raise(write):
    q = qr.quantize(torch.randn(8, 32), "int8")
    before = q.dequantize()
    with pytest.raises((RuntimeError, ValueError)):
        write(q)
    assert torch.equal(q.dequantize(), before)


def test_a_write_in_a_compiled_function_lands():
    def merge(q, x, update):
        q.add_(update)
        return F.linear(x, q) + q[:, 3]

    torch.compiler.reset()
    q, x = qr.quantize(torch.randn(48, 64), "int4-g32"), torch.randn(2, 64)
    twin, update = q.dequantize(), low_rank(q, 2)
    assert_close(torch.compile(merge, backend="aot_eager")(q, x, update), merge(twin, x, update), atol=1e-4, rtol=1e-4)
    assert_close(q.dequantize(), twin)


@pytest.mark.parametrize("view", [lambda q: q[16:], lambda q: q[:, 3]])
def test_a_view_that_a_compiled_function_made_is_read_only(view):
    torch.compiler.reset()
    q = qr.quantize(torch.randn(48, 64), "int4-g32")
    made = torch.compile(view, backend="aot_eager", fullgraph=True)(q)
    assert torch.equal(made, view(q))
    with pytest.raises(RuntimeError, match="a compiled function made"):
        made.zero_()


def test_a_view_that_cannot_stay_quantized_serves_as_floats(tmp_path):
    q = qr.quantize(torch.randn(8, 32), "int4-g16")
    view, expected = q[:, 3:9], q.dequantize()[:, 3:9]
    torch.save(view, tmp_path / "view.pt")
    for each in (view.clone(), view.contiguous(), copy.deepcopy(view), torch.load(tmp_path / "view.pt")):
        assert type(each) is torch.Tensor and torch.equal(each, expected)
    assert type(torch.nn.Parameter(view)) is torch.nn.Parameter
    assert (view.tolist(), repr(view), f"{view[0, 0]:.2f}") == (
        expected.tolist(),
        repr(expected),
        f"{expected[0, 0]:.2f}",
    )


def test_nothing_crashes():
    program = """
import numpy, safetensors.torch, torch, qruntime as qr
whole = qr.quantize(torch.randn(32, 64), "int4-g32")
calls = [
    torch.from_dlpack, numpy.from_dlpack, lambda q: torch.from_dlpack(torch.utils.dlpack.to_dlpack(q)),
    torch.tensor, torch.asarray, numpy.array, lambda q: q.apply_(float), lambda q: q.map_(q, max),
    lambda q: (q + 0).map_(q, max), lambda q: (q + 0).map2_(q, q, max), lambda q: torch.Tensor.apply_(q, float),
    lambda q: [q.untyped_storage().tolist(), q.untyped_storage().clone(), q][-1],
    lambda q: torch.empty(0).set_(q.untyped_storage()), torch.Tensor, lambda q: q.as_subclass(torch.Tensor),
    lambda q: safetensors.torch.load(safetensors.torch.save({"q": q}))["q"], lambda q: q.share_memory_(),
    lambda q: setattr(plain := torch.ones(1), "data", q) or plain,
]
for q in (whole, whole.view(-1)):
    for number, call in enumerate(calls):
        print(number, flush=True)
        try:
            result = torch.as_tensor(call(q)) + 0
        except Exception:
            continue
        assert torch.equal(result, q + 0) or not result.numel()
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.returncode == 0, (done.stdout.split()[-1:], done.stderr[-500:])


@pytest.mark.parametrize("kinds", ["", ALL])
def test_forward_mode_ad(kinds):
    (q, w), x, bias = weight_and_matrix(kinds, 3, 32, 32), torch.randn(4, 32), torch.randn(32)
    ids, weights = torch.randint(0, 3, (4, 2)), torch.rand(4, 2)
    down, second = weight_and_matrix(kinds, 3, 32, 16)

    def float_moe(x):
        gate, up = torch.einsum("th,tkih->tki", x, w[ids]).chunk(2, -1)
        return torch.einsum("tki,tkhi,tk->th", F.silu(gate) * up, second[ids], weights)

    for ours, theirs, at in (
        (lambda x: x + F.linear(x, q[0], bias), lambda x: x + F.linear(x, w[0], bias), x),
        (lambda b: F.linear(x, q[0], b), lambda b: F.linear(x, w[0], b), bias),
        (lambda x: qr.moe(x, q, down, ids, weights), float_moe, x),
        (lambda x: qr.quantize(x, "int8").dequantize() + x, None, x),
    ):
        direction = torch.randn_like(at)
        with forward_ad.dual_level():
            if theirs is None:
                with pytest.raises(NotImplementedError):
                    ours(forward_ad.make_dual(at, direction))
                continue
            found = forward_ad.unpack_dual(ours(forward_ad.make_dual(at, direction))).tangent
        assert_close(found, torch.func.jvp(theirs, (at,), (direction,))[1], atol=1e-4, rtol=1e-4)
        assert_close(found, torch.func.jvp(ours, (at,), (direction,))[1])


@pytest.mark.parametrize("format", ["int4-g32", "int4-tensor", "fp8-b16x32"])
@pytest.mark.parametrize("cut", [lambda q: q.split(16), lambda q: q.split(5, 1), torch.unbind, lambda q: q.unbind(1)])
def test_pieces_are_unpacked_once_for_all(format, cut):
    class Work(torch.utils._python_dispatch.TorchDispatchMode):
        """Counts the elements that operators on plain tensors produce."""

        elements = 0

        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if any(issubclass(cls, qr.QTensor) for cls in types):
                return NotImplemented
            result = func(*args, **kwargs or {})
            leaves = [] if func.is_view else torch.utils._pytree.tree_leaves(result)
            self.elements += sum(t.numel() for t in leaves if torch.is_tensor(t) and not t.is_meta)
            return result

    q = qr.quantize(torch.randn(640, 128), format)
    with Work() as work:
        pieces = cut(q)
    assert 0 < work.elements < 20 * q.numel()
    assert torch.equal(pieces[-2] + 0, cut(q.dequantize())[-2])


def test_a_change_that_drowns_in_rounding_noise_is_reported():
    q = qr.quantize(torch.randn(48, 64), "uint4-g32")
    with pytest.warns(UserWarning, match="rounded away"):
        q += torch.randn(48, 64) / 10


def test_rescaled_rows_with_an_update_of_low_rank_are_kept():
    q = qr.quantize(torch.randn(48, 64), "uint4-g32")
    before, codes = q.dequantize(), q.codes
    expected = (before + low_rank(q, 4)) * (1 + torch.randn(48, 1) / 100)
    q.copy_(expected)
    assert torch.equal(q.codes, codes) and (q.dequantize() - expected).norm() < 0.01 * (expected - before).norm()


INDICES = [
    [1],
    [-1],
    [12],
    [[1, 2]],
    [1.0],
    [True],
    1,
    torch.ones(1, dtype=torch.int16),
    torch.ones(0, dtype=torch.long),
]
INDEXING = [
    *(lambda t, dim, i=i: t.index_select(dim, torch.as_tensor(i)) for i in INDICES),
    *(lambda t, dim, i=i: torch.embedding(t, torch.as_tensor(i)) for i in INDICES),
    *(lambda t, dim, i=i: t.select(dim, i) for i in (-13, -1, 12, 64)),
    *(lambda t, dim, span=span: torch.ops.aten.slice(t, dim, *span) for span in ((0, 2, 0), (2, 0, -1), (-99, 99, 1))),
    *(lambda t, dim, sizes=sizes: t.split(sizes, dim)[0] for sizes in (0, -1, 5, [13, -1], [1])),
    lambda t, dim: t.narrow(dim, 8, 8),
    lambda t, dim: t.unbind(dim)[0],
    lambda t, dim: t.transpose(0, dim),
    lambda t, dim: t.unsqueeze(dim),
    lambda t, dim: t.view(dim, 64),
    lambda t, dim: torch.cat([t, t[:1]], dim),
    lambda t, dim: torch.stack([t, t[:1]], dim),
    lambda t, dim: torch.stack([t, t], dim),
]


@pytest.mark.parametrize(
    ("format", "shape"), [("int4-g32", (12, 64)), ("int8-tensor", (12, 64)), ("int8", (2, 12, 64))]
)
def test_indices_are_refused_just_where_floats_refuse_them(format, shape):
    def outcome(call, *arguments):
        try:
            return (call(*arguments) + 0).tolist()
        except (IndexError, RuntimeError, ValueError):
            return None

    q = qr.quantize(torch.randn(shape), format)
    for number, call in enumerate(INDEXING):
        for dim in (-5, -4, -3, -2, -1, 0, 2, 3, 4):
            assert outcome(call, q, dim) == outcome(call, q.dequantize(), dim), (number, dim)
