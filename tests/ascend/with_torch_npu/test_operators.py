"""Which operators a call launches. docs/ascend.md gives these counts."""

import copy
import re
from pathlib import Path

import pytest
import torch

import qruntime as qr
from qruntime._ops.convert import quantize_packed
from qruntime._ops.groups import float_grouped_gemm
from qruntime.backend import group_ends, sort_by_expert
from tests.ascend.operators import Operators
from tests.ascend.vendor_models.rules import is_nz

E, M, K, N, BF16 = 4, 5, 512, 256, torch.bfloat16
MACHINES = ("A2 with NZ", "A2", "950")
GUARD, ROUTE, SUM = ["clamp", "to_copy"], "npu_moe_init_routing_v2", "npu_moe_finalize_routing"
MATMUL, FUSED = "npu_grouped_matmul", "npu_grouped_matmul_swiglu_quant_v2"
with_nz = pytest.mark.parametrize("machine", ["A2 with NZ"])


def weight(format, *shape):
    return qr.quantize(torch.randn(shape) / shape[-1] ** 0.5, format)


def launched(function, *arguments, **options):
    with Operators() as operators:
        function(*arguments, **options)
    assert operators.slow == []
    return operators.names


def moe_operands(format):
    stacks = weight(format, E, 2 * N, K), weight(format, E, K, N)
    return torch.randn(M, K, dtype=BF16), *stacks, torch.randint(-1, E + 1, (M, 2)), torch.rand(M, 2)


@pytest.mark.parametrize(
    ("machine", "format", "first_half"),
    [
        ("A2 with NZ", "int8", [FUSED]),
        ("950", "int8", [FUSED]),
        ("A2", "int8", [MATMUL, "npu_dequant_swiglu_quant"]),
        ("A2", "int4", [FUSED]),
        ("A2", "int4-g256", [FUSED]),
    ],
)
def test_a_moe_with_int8_inputs_is_four_or_five_of_the_vendors_operators(calls, format, first_half):
    assert launched(qr.moe, *moe_operands(format), input_format="int8") == [*GUARD, ROUTE, *first_half, MATMUL, SUM]


def documented_counts():
    page = (Path(__file__).parents[3] / "docs" / "ascend.md").read_text()
    rows = re.findall(
        r"^\| `(linear|moe)` \| `(\S+)` \| (\S+) \| (.*) \|$", page.partition("### Operator counts")[2], re.M
    )
    assert len(rows) >= 8
    return rows


@pytest.mark.filterwarnings("ignore:these int8 experts")
@pytest.mark.parametrize("machine", MACHINES)
def test_the_counts_are_as_documented(calls, machine):
    for op, format, inputs, counts in documented_counts():
        operands = moe_operands(format) if op == "moe" else (torch.randn(M, K, dtype=BF16), weight(format, N, K))
        names = launched(getattr(qr, op), *operands, input_format=None if inputs == "float" else inputs.strip("`"))
        vendors = sum(name.startswith("npu_") for name in names)
        assert f"{vendors} + {len(names) - vendors}" == counts.split(" | ")[MACHINES.index(machine)], (
            op,
            format,
            names,
        )


@pytest.mark.parametrize("machine", ["A2", "A2 with NZ"])
@pytest.mark.parametrize(
    ("format", "input_format"), [("int8", "int8"), ("int4", "int8"), ("uint8", None), ("uint4-g64", "int8-g64")]
)
def test_no_matmul_takes_the_ai_cpu(calls, format, input_format):
    x, gate_up, down, ids, weights = moe_operands(format)
    bias, options = torch.randn(E, 2 * N, dtype=BF16), {"input_format": input_format}
    launched(qr.linear, x, weight(format, N, K), None, bias[0, :N], **options)
    launched(qr.moe, x, gate_up, down, ids, weights, gate_up_bias=bias, down_bias=bias, activation="gelu", **options)
    for list_type in (0, 1):
        groups = {"group_list": torch.ones(E, dtype=torch.int64), "group_list_type": list_type}
        launched(qr.grouped_gemm, x, gate_up, None, bias, **groups, **options)
        codes = torch.ones(E, K, 2 * N, dtype=torch.int8)
        launched(qr.quant_gmm, x.to(torch.int8), codes, bias.float(), output_dtype=torch.int8, **groups)


def test_sorting_and_clamping_groups_do_not_take_the_ai_cpu():
    launched(sort_by_expert, torch.randint(-1, E + 1, (M, 2)), E)
    launched(float_grouped_gemm, torch.ones(M, 8), torch.ones(E, 2, 8), torch.arange(E))
    launched(group_ends, torch.tensor([3, 1, 9]), 0, M)


@pytest.mark.parametrize("format", ["uint4-g64", "uint8-g64"])
def test_unpacking_does_not_take_the_ai_cpu(backend, calls, format):
    packed = weight(format, N, K)._contents.packed
    (layout,) = [layout for layout in backend.layouts if layout.name == packed.encoding.layout]
    launched(layout.unpack, packed)
    launched(layout.unpack_selected, packed, torch.tensor([3, 0]))


def test_the_list_of_slow_operators_catches_them():
    numbers = torch.arange(4)
    with Operators() as operators:
        numbers.cummax(0), numbers.int().cumsum(0), torch.searchsorted(numbers, numbers), numbers.sort()
        numbers.byte() ^ 1, numbers >> 1, int(numbers[0]), numbers.cumsum(0, dtype=torch.int32)
    assert operators.slow == ["cummax", "cumsum", "searchsorted", "sort", "bitwise_xor", "rshift", "local_scalar_dense"]


def test_int4_is_packed_from_copies_on_the_host(backend, calls, monkeypatch):
    with qr.use_backend("reference"):
        canonical = quantize_packed(torch.randn(E, N, K), qr.Format("int4"))
    expected = [part.clone() for part in backend.layouts[0].pack(canonical)]
    copies = {id(part): part.clone() for part in canonical.parts}
    for part in canonical.parts:
        part.zero_()  # What stays on the device must not be read.
    monkeypatch.setattr(torch.Tensor, "cpu", lambda tensor: copies[id(tensor)])
    assert all(map(torch.equal, backend.layouts[0].pack(canonical), expected))


@with_nz
@pytest.mark.parametrize(
    ("format", "shape", "expected"),
    [
        ("int8", (N, K), True),
        ("int8", (E, N, K), True),
        ("int8", (N + 1, K), False),
        ("int8", (32_000, 32), False),
        ("int8-g64", (N, K), False),
    ],
)
def test_int8_weights_of_whole_tiles_are_nz_and_unpack_from_it(calls, format, shape, expected):
    codes = torch.randint(-128, 128, shape, dtype=torch.int8)
    q = qr.QTensor.from_codes(codes, torch.ones(qr.Format.parse(format).scale_shape(shape)), format)
    assert is_nz(q._contents.packed.parts[0]) == expected
    assert torch.equal(q.codes, codes) and not is_nz(q.codes)
    launched(q.index_select, 0, torch.tensor([1]))


@with_nz
def test_a_copy_that_has_lost_its_tiles_gives_the_same_result_unfused(calls):
    operands = moe_operands("int8")
    copies = copy.deepcopy(operands)
    assert FUSED not in launched(qr.moe, *copies, input_format="int8")
    assert torch.equal(qr.moe(*copies, input_format="int8"), qr.moe(*operands, input_format="int8"))


@with_nz
def test_tiled_experts_serve_float_inputs_with_a_warning(calls):
    operands = moe_operands("int8")
    with pytest.warns(UserWarning, match="allow_internal_format = False"):
        assert torch.equal(qr.moe(*operands), qr.moe(*copy.deepcopy(operands)))


@with_nz
def test_a_plain_weight_is_not_rearranged_on_each_call(calls):
    x, codes, scale = torch.randn(M, K, dtype=BF16), torch.ones(E, N, K, dtype=torch.int8), torch.ones(E, N, 1)
    names = launched(qr.grouped_gemm, x, codes, scale, group_list=torch.arange(E), input_format="int8")
    names += launched(qr.linear, x, codes[0], scale[0], input_format="int8")
    assert not {"clone", "npu_format_cast"} & set(names)
