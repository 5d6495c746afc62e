"""Seeded properties over formats, shapes, strides and group lists, on the backend that users get."""

import copy
import dataclasses
import itertools
import pickle

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import qruntime as qr
from qruntime.backend import ACTIVATIONS, pack_bits, unpack_bits
from qruntime.testing import Case, check
from qruntime.testing._cases import ELEMENTS

sizes = st.integers(1, 70) | st.sampled_from([127, 128, 129, 255, 256, 257, 384])
sides = st.integers(1, 40) | st.sampled_from([32, 64, 96, 128, 1000, 2**31 - 1])
granularities = st.one_of(
    st.sampled_from(["channel", "tensor", "expert"]), sides.map("g{}".format), st.builds("b{}x{}".format, sides, sides)
)
formats = st.builds("{}-{}".format, st.sampled_from(list(ELEMENTS)), granularities)
input_formats = st.none() | st.builds(
    "{}-{}".format,
    st.sampled_from(["int8", "int8", "fp8", "e5m2"]),
    st.sampled_from(["token", "tensor"]) | sides.map("g{}".format),
)
dtypes = st.sampled_from([torch.float32, torch.bfloat16, torch.float16])
shapes = st.lists(st.integers(0, 5), max_size=2).flatmap(lambda leading: st.tuples(*map(st.just, leading), sizes))
stridings = st.sampled_from(["reversed axes", "every other", "unaligned", "lazily negated"])


def restrided(tensor, striding):
    """The same values, elsewhere in memory."""
    if striding == "reversed axes":
        axes = list(reversed(range(tensor.dim())))
        return tensor.permute(axes).contiguous().permute(axes)
    if striding == "every other":
        return torch.stack([tensor, tensor], -1)[..., 1]
    if striding == "lazily negated" and tensor.element_size() > 1:
        return (-tensor)._neg_view()
    return torch.cat([tensor.new_zeros(1), tensor.flatten()])[1:].view(tensor.shape)


@st.composite
def contract_cases(draw, op):
    format = draw(formats)
    case = Case(op, format, draw(st.integers(1, 40)), draw(sizes), draw(sizes), draw(dtypes))
    options = {"zero_point": op != "quantize" and format.startswith("uint") and draw(st.booleans())}
    if op in ("quantize", "dequantize"):
        options |= {"experts": draw(st.integers(0, 2)), "hard_values": op == "quantize" and draw(st.booleans())}
        return dataclasses.replace(case, n=min(case.n, 20), **options)
    options |= {"input_format": draw(input_formats), "bias": draw(st.booleans())}
    if op != "linear":
        routing = draw(st.sampled_from(["uneven", "one expert", "short"]))
        options |= {"experts": draw(st.integers(1, 4)), "routing": routing}
    if op == "moe":
        options["activation"] = draw(st.sampled_from(list(ACTIVATIONS)))
    elif options["input_format"]:
        options["input_mode"] = draw(st.sampled_from(["dynamic", "static", "quantized"]))
    return dataclasses.replace(case, **options)


@pytest.mark.parametrize("op", ["quantize", "dequantize", "linear", "grouped_gemm", "moe"])
@pytest.mark.parametrize(
    ("backend", "examples"),
    [("cpu", 60), *(pytest.param(backend, 600, marks=pytest.mark.full) for backend in ("cpu", "reference"))],
)
def test_any_format_and_shape_meets_the_contract(op, backend, examples):
    @settings(max_examples=examples)
    @given(contract_cases(op))
    def meets_it(case):
        outcome = check(case, backend)
        assert outcome.status == "passed", outcome.detail

    meets_it()


@given(st.integers(1, 8), shapes)
def test_bit_streams_round_trip(bits, shape):
    codes = torch.randint(1 << bits, shape, dtype=torch.uint8)
    data = pack_bits(codes, bits)
    assert data.shape == (*shape[:-1], -(-shape[-1] * bits // 8))
    assert torch.equal(unpack_bits(data, bits, shape[-1]), codes)


@given(formats, shapes, dtypes, stridings)
def test_a_qtensor_survives_strides_copies_and_its_own_codes(format, shape, dtype, striding):
    x = torch.randn(shape).to(dtype)
    q = qr.quantize(x, format)
    parts = {"offset": q.offset, "global_scale": q.global_scale}
    twins = (
        qr.quantize(restrided(x, striding), format),
        qr.QTensor.from_codes(restrided(q.codes, striding), q.scale, format, dtype=dtype, **parts),
        pickle.loads(pickle.dumps(q)),
        copy.deepcopy(q),
    )
    assert q.scale.shape == q.format.scale_shape(shape)
    for twin in twins:
        assert twin.format == q.format and torch.equal(twin.dequantize(), q.dequantize())


@given(formats, st.lists(sizes, min_size=2, max_size=2), st.integers(0, 3), st.data())
def test_a_slice_holds_the_values_of_the_whole(format, shape, experts, data):
    q = qr.quantize(torch.randn(*[experts][:experts], *shape), format)
    q = q.mT if data.draw(st.booleans()) else q
    index = tuple(data.draw(st.slices(size).filter(lambda s: (s.step or 1) > 0)) for size in q.shape)
    assert torch.equal(q[index] + 0, q.dequantize()[index])


@given(formats, input_formats, shapes, sizes, dtypes, stridings)
def test_linear_ignores_strides_and_leading_axes(format, input_format, shape, n, dtype, striding):
    x, bias, w = torch.randn(shape).to(dtype), torch.randn(n).to(dtype), qr.quantize(torch.randn(n, shape[-1]), format)
    expected = qr.linear(x.reshape(-1, shape[-1]), w, bias=bias, input_format=input_format)
    found = qr.linear(restrided(x, striding), w, bias=restrided(bias, striding), input_format=input_format)
    assert torch.equal(found, expected.view(*shape[:-1], n))


@given(st.sampled_from(["int8", "fp8", "int8-g8"]), input_formats, sizes, sizes, stridings)
def test_a_plain_weight_of_any_strides_is_its_qtensor(format, input_format, n, groups, striding):
    x, q = torch.randn(3, 8 * groups), qr.quantize(torch.randn(n, 8 * groups), format)
    found = qr.linear(x, restrided(q.codes, striding), restrided(q.scale, striding), input_format=input_format)
    torch.testing.assert_close(found, qr.linear(x, q, input_format=input_format), rtol=1e-4, atol=1e-3)


@given(formats, st.lists(st.integers(0, 9), min_size=1, max_size=9), st.integers(0, 3), st.integers(0, 1), stridings)
def test_each_group_gets_its_own_expert(format, counts, spare, list_type, striding):
    x, w = torch.randn(sum(counts) + spare, 40), qr.quantize(torch.randn(len(counts), 19, 40) / 8, format)
    group_list = torch.tensor(counts if list_type else list(itertools.accumulate(counts)), dtype=torch.int32)
    x_view, list_view = restrided(x, striding), restrided(group_list, striding)
    found = qr.grouped_gemm(x_view, w, group_list=list_view, group_list_type=list_type)
    matmuls = [rows @ matrix.T for rows, matrix in zip(x[: sum(counts)].split(counts), w.dequantize(), strict=True)]
    torch.testing.assert_close(found, torch.cat([*matmuls, torch.zeros(spare, 19)]))


wild_integers = st.integers(-2, 8) | st.sampled_from([-(2**63), 2**31, 2**32, 2**32 + 1, 2**62, 2**63 - 1])


@given(st.lists(wild_integers, min_size=4, max_size=4), st.integers(0, 1))
def test_a_group_list_is_valid_or_refused(values, list_type):
    ends = list(itertools.accumulate(values)) if list_type else values
    groups = {"group_list": torch.tensor(values), "group_list_type": list_type}
    codes, x = torch.ones(4, 8, 8, dtype=torch.int8), torch.ones(8, 8)
    for matmul, rows in ((qr.grouped_gemm, x), (qr.quant_gmm, x.to(torch.int8))):
        if [0, *ends, 8] == sorted([0, *ends, 8]):
            assert matmul(rows, codes, torch.ones(4, 8), **groups).sum() == ends[-1] * 64
        else:
            with pytest.raises(ValueError, match="group_list"):
                matmul(rows, codes, torch.ones(4, 8), **groups)


@given(st.lists(wild_integers, min_size=6, max_size=6), stridings)
def test_expert_ids_out_of_range_add_nothing(values, striding):
    gate_up, down = qr.quantize(torch.randn(4, 64, 32) / 6, "int4-g32"), qr.quantize(torch.randn(4, 32, 32) / 6, "int8")
    x, ids, weights = torch.randn(3, 32), torch.tensor(values).view(3, 2), torch.rand(3, 2)
    is_valid = (ids >= 0) & (ids < 4)
    x_view, *routes = (restrided(t, striding) for t in (x, ids, weights.where(is_valid, torch.nan)))
    expected = qr.moe(x, gate_up, down, ids * is_valid, weights * is_valid)
    torch.testing.assert_close(qr.moe(x_view, gate_up, down, *routes), expected)
