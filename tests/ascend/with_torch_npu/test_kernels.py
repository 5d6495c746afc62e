"""What the contract suite leaves open: weights as `quantize` makes them, large sizes, limits and traced graphs."""

import pytest
import torch
import torch.nn.functional as F
from torch._dynamo.backends.common import aot_autograd

import qruntime as qr
from qruntime._ops.convert import repack
from qruntime_ascend.graph import tracing
from tests.ascend.vendor_models import RefusedError

BF16, I8 = torch.bfloat16, torch.int8
# A matmul rounds to bf16 at most six times, by at most 2**-8 each. The errors are independent, so their squares add.
MATMUL_ERROR = 6**0.5 * 2**-8
FORMATS = ["int8", "uint8", "int4", "uint4", "int4-g32", "uint4-g64", "uint4-b8x32", "int8-tensor", "uint4-expert"]


def assert_close(found, expected, error=MATMUL_ERROR):
    """Row by row, relative to the row's length."""
    assert found.shape == expected.shape
    assert ((found.float() - expected.float()).norm(dim=-1) <= error * expected.float().norm(dim=-1)).all()


def on_reference(function, *arguments, **options):
    with qr.use_backend("reference"):
        return function(*arguments, **options)


def weight(format, *shape):
    """Off centre and uneven, so that an offset or a scale from the wrong place shows."""
    return qr.quantize((torch.randn(shape) + 0.5) * (0.5 + torch.rand(*shape[:-1], 1)) / shape[-1] ** 0.5, format)


@pytest.mark.parametrize("input_format", [None, "int8", "int8-g64"])
@pytest.mark.parametrize("format", FORMATS)
def test_matmuls_are_as_close_to_the_reference_as_bfloat16_allows(calls, format, input_format):
    x, options = torch.randn(19, 150, dtype=BF16), {"input_format": input_format}
    w, bias = weight(format, 37, 150), torch.randn(37, dtype=BF16)
    assert_close(qr.linear(x, w, None, bias, **options), on_reference(qr.linear, x, w, None, bias, **options))
    w, bias = weight(format, 4, 37, 150), torch.randn(4, 37, dtype=BF16)
    options["group_list"] = torch.tensor([3, 3, 9, 16])
    assert_close(
        qr.grouped_gemm(x, w, None, bias, **options), on_reference(qr.grouped_gemm, x, w, None, bias, **options)
    )
    assert calls["npu_grouped_matmul"] and calls["npu_quant_matmul"] + calls["npu_weight_quant_batchmatmul"] == 1


@pytest.mark.parametrize(
    ("first", "second", "input_format"),
    [
        ("int8", "int8", "int8"),
        ("int8", "uint4-g32", "int8"),
        ("uint4-g64", "int8", "int8"),
        ("uint4-g64", "int4", None),
    ],
)
def test_moe_ignores_invalid_ids_whatever_their_weights(calls, first, second, input_format):
    x, ids, weights = torch.randn(9, 96, dtype=BF16), torch.randint(0, 4, (9, 3)), torch.rand(9, 3)
    ids[0], ids[1, 0], ids[2, 2] = -1, 4, 2**32
    weights[(ids < 0) | (ids > 3)] = torch.nan
    operands = (x, weight(first, 4, 144, 96), weight(second, 4, 96, 72), ids, weights)
    expected = on_reference(qr.moe, *operands, input_format=input_format)
    # Three matmuls' worth: gate and up multiply. A hidden value that rounds to the next code adds about as much again.
    assert_close(qr.moe(*operands, input_format=input_format), expected, 4 * MATMUL_ERROR)
    assert calls["npu_moe_init_routing_v2"] == calls["npu_moe_finalize_routing"] == 1


@pytest.mark.parametrize(
    ("machine", "format", "hidden", "inner", "top_k"),
    [
        ("A2", "int4-g256", 768, 512, 2),
        ("A2", "int4-g512", 768, 64, 2),
        ("A2", "int4", 64, 5184, 2),  # Too wide to fuse.
        ("A2 with NZ", "int8", 32, 5184, 2),
        ("A2 with NZ", "int8", 32, 10560, 2),
        ("A2", "int8", 10240, 8, 4),  # The vendor's weighted sum cuts such rows.
    ],
)
def test_moe_is_right_past_each_operators_limit(calls, format, hidden, inner, top_k):
    x, ids, weights = torch.randn(3, hidden, dtype=BF16), torch.randint(0, 2, (3, top_k)), torch.rand(3, top_k)
    operands = (x, weight(format, 2, 2 * inner, hidden), weight(format, 2, hidden, inner), ids, weights)
    expected = on_reference(qr.moe, *operands, input_format="int8")
    assert_close(qr.moe(*operands, input_format="int8"), expected, 4 * MATMUL_ERROR)


@pytest.mark.parametrize(("format", "shape"), [("int8", (64, 64)), ("uint8-g32", (5, 64)), ("int4", (2, 5, 64))])
def test_parts_in_the_first_layout_still_give_the_right_matmul(backend, calls, format, shape):
    """As a program that was exported with them passes them."""
    x, w = torch.randn(3, 64, dtype=BF16), weight(format, *shape)
    old = repack(w._contents.packed, "ascend-nd")
    operands = (x, old.parts, old.encoding.tag, shape, None, "int8", None, BF16)
    if len(shape) == 2:
        found, expected = torch.ops.qruntime.packed_linear(*operands), qr.linear(x, w, input_format="int8")
    else:
        found = torch.ops.qruntime.packed_grouped_gemm(*operands, torch.tensor([1, 3]), 0)
        expected = qr.grouped_gemm(x, w, group_list=torch.tensor([1, 3]), input_format="int8")
    assert w._contents.packed.encoding.layout == "ascend-v2" and torch.equal(found, expected)


@pytest.mark.parametrize("stack", [(), (2,)])
@pytest.mark.parametrize("format", ["uint4", "uint4-g32", "uint8"])
def test_constant_groups_keep_their_value_though_their_scale_is_zero(calls, format, stack):
    values = torch.tensor([0.0, 0.5, -3.0, 2.0**-80, 2.0**80]).unsqueeze(1).expand(*stack, 5, 64)
    w, x = qr.quantize(values, format), torch.ones(1, 64, dtype=BF16)
    assert not w.scale.any()
    y = qr.grouped_gemm(x, w, group_list=torch.tensor([0, 1])) if stack else qr.linear(x, w)
    assert_close(y.T / 2.0**40, values.sum(-1).view(-1, 5)[:1].T / 2.0**40)


def test_scales_below_the_range_of_float16_serve_float16_inputs(calls):
    x, w = torch.randn(3, 64, dtype=torch.float16) * 1000, qr.quantize(torch.randn(16, 64) * 1e-6, "int8")
    assert_close(qr.linear(x, w), on_reference(qr.linear, x, w))


@pytest.mark.parametrize(("format", "input_format"), [("int8", None), ("int8", "int8"), ("uint8-g32", None)])
def test_a_head_wider_than_the_vendors_limit_runs_in_slices(calls, format, input_format):
    operands = (torch.randn(2, 40, dtype=BF16), weight(format, 70_000, 40), None, torch.randn(70_000, dtype=BF16))
    expected = on_reference(qr.linear, *operands, input_format=input_format)
    assert_close(qr.linear(*operands, input_format=input_format), expected)
    assert calls["npu_quant_matmul"] + calls["npu_weight_quant_batchmatmul"] == 2


@pytest.mark.parametrize(("group_list", "list_type", "ends"), [([5, 2, 99], 0, [5, 5, 8]), ([-3, 6, 6], 1, [0, 6, 8])])
def test_a_bad_group_list_is_clamped_where_it_cannot_be_read(calls, monkeypatch, group_list, list_type, ends):
    x, w = torch.randn(8, 64, dtype=BF16), weight("int8", 3, 16, 64)
    expected = qr.grouped_gemm(x, w, group_list=torch.tensor(ends))
    monkeypatch.setattr(torch.Tensor, "is_cpu", False)
    assert torch.equal(qr.grouped_gemm(x, w, group_list=torch.tensor(group_list), group_list_type=list_type), expected)


@pytest.mark.parametrize(
    ("format", "shape", "dtype", "reason"),
    [
        ("fp8", (8, 64), BF16, "must have integer codes"),
        ("int4-g16", (8, 64), BF16, "multiple of 32"),
        ("int8", (8, 64), torch.float32, "cast the model to bfloat16"),
        ("int8", (1, 65536), BF16, "at most 65535"),
        ("int4", (65530, 2), BF16, "at most 65535"),
        ("int8", (1025, 2, 2), BF16, "at most 1024 experts"),
        ("int8-g32", (2, 8, 64), BF16, "one scale for each row"),
    ],
)
def test_what_the_ops_exclude_is_declined_with_the_reason(calls, format, shape, dtype, reason):
    x, w = torch.randn(3, shape[-1], dtype=dtype), weight(format, *shape)
    with pytest.raises(qr.BackendError, match=reason):
        qr.linear(x, w) if len(shape) == 2 else qr.grouped_gemm(x, w, group_list=torch.full(shape[:1], 3))


@pytest.mark.parametrize(
    ("machine", "format", "input_format"),
    [
        ("A2", "uint4-g64", "int8-g64"),
        *(pytest.param("A2 with NZ", format, "int8", marks=pytest.mark.full) for format in ("int8", "int4")),
    ],
)
def test_a_traced_graph_computes_what_the_eager_kernels_do(calls, monkeypatch, format, input_format):
    """GE cannot run here, so the graph that torchair is given runs on the CPU models instead."""
    monkeypatch.setattr(tracing, "_device_types", {"cpu"})
    qr.list_backends()

    def call(x, gate_up, down, table, ids, weights, group_list):
        y = qr.moe(x, gate_up, down, ids, weights, input_format=input_format)
        y = qr.grouped_gemm(
            y + F.embedding(ids[:, 0].abs(), table).to(BF16), gate_up, group_list=group_list, input_format=input_format
        )
        return y, qr.quantize(y, "uint3-g16").dequantize(), qr.quantize(y, "int8-tensor").dequantize()

    stacks = weight(format, 5, 128, 192), weight(format, 5, 192, 64), weight(format, 6, 192)
    operands = (torch.randn(7, 192, dtype=BF16), *stacks, torch.randint(-1, 6, (7, 2)), torch.rand(7, 2))
    expected, targets = call(*operands, torch.tensor([2, 2, 2, 2, 6])), []

    def run_as_it_is(graph, inputs):
        targets.extend(str(node.target) for node in graph.graph.nodes)
        return graph

    compiler = aot_autograd(fw_compiler=run_as_it_is)
    found = torch.compile(call, backend=compiler, fullgraph=True, dynamic=False)(
        *operands, torch.tensor([2, 1, 0, -1, 6])
    )
    assert all(map(torch.equal, found, expected))
    assert "npu.npu_grouped_matmul.default" in targets and not any(name.startswith("qruntime.") for name in targets)


def grouped(x_dtype=I8, experts=2, group_list=(2, 3), **options):
    options = {"split_item": 3, "group_type": 0, "output_dtype": BF16, **options}
    x, w = torch.ones(4, 32, dtype=x_dtype), torch.ones(experts, 32, 8, dtype=I8)
    return torch.ops.npu.npu_grouped_matmul.default([x], [w], group_list=torch.tensor(group_list), **options)[0]


def test_the_models_refuse_what_the_hardware_refuses_and_leave_rows_unwritten(calls):
    scale, x, w = torch.ones(2, 8, dtype=BF16), torch.ones(4, 64, dtype=BF16), torch.ones(64, 8, dtype=I8)
    y = grouped(scale=[scale])
    assert (y[:3] == 32).all() and y[3].isnan().all()
    for call, reason in [
        (lambda: grouped(scale=[scale.float()]), "scale cannot be"),
        (lambda: grouped(scale=[scale], group_list=(3, 2)), "decreases"),
        (lambda: grouped(scale=[scale], act_type=3), "act_type"),
        (lambda: grouped(experts=1, group_list=(4,), scale=[scale[:1]]), "from 2 to 1024"),
        (lambda: grouped(BF16, antiquant_scale=[scale]), "antiquant_offset is required"),
        (lambda: torch.ops.npu.npu_quant_matmul(x.to(I8), w, scale[0].half(), output_dtype=BF16), "scale cannot be"),
        (lambda: torch.ops.npu.npu_weight_quant_batchmatmul(x[None], w, scale[0]), "matrix"),
        (lambda: torch.ops.npu.npu_weight_quant_batchmatmul(x, w, scale, antiquant_group_size=48), "group size"),
        (lambda: torch.ops.npu.npu_dynamic_quant(x.float()), "x cannot be"),
    ]:
        with pytest.raises(RefusedError, match=reason):
            call()
