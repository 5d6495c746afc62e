import functools

import pytest
import torch
import torch.nn.functional as F

import qruntime as qr
from qruntime.backend import IMPLEMENTATIONS
from tests.ascend.lowering import attributes, describe, lower, node_types

E, M, K, N, TOP_K = 4, 24, 256, 128, 2
F16, BF16, F32, I8, I32, I64 = torch.float16, torch.bfloat16, torch.float32, torch.int8, torch.int32, torch.int64
PRESETS = {"w8a8": ("int8", "int8"), "w8a16": ("int8", None), "w4a16": ("uint4-g64", None)}
PRESETS["w4a8"] = ("uint4-g64", "int8-g64")
BF16_NUMBER = 15
FLOAT_MATMULS = {"MatMul", "MatMulV2", "BatchMatMul", "BatchMatMulV2"}
both_shapes = pytest.mark.parametrize("dynamic", [False, True], ids=["static", "dynamic"])

pytestmark = pytest.mark.usefixtures("on_meta")
npu_quant_gmm = torch.ops.qruntime.npu_quant_gmm


def empty(dtype, *shape):
    return torch.empty(shape, dtype=dtype, device="meta")


def weight(format, *shape):
    return qr.quantize(empty(BF16, *shape), format)


def gmm_operands(scale_dtype=F32, experts=E):
    by_column = (empty(scale_dtype, experts, N), empty(I32, experts, N))
    return empty(I8, M, K), empty(I8, experts, K, N), *by_column, empty(F32, M), empty(I64, experts)


@both_shapes
@pytest.mark.parametrize(
    ("dtype", "scale_dtype", "extras", "list_type", "act_type"),
    [(None, F32, False, 0, 0), (BF16, BF16, True, 1, 5), (F16, F32, True, 0, 2), (BF16, F32, False, 1, 0)],
)
def test_our_grouped_matmul_node_equals_the_vendors(dtype, scale_dtype, extras, list_type, act_type, dynamic):
    common = {"group_list_type": list_type, "act_type": act_type}

    def ours(x, w, scale, bias, tokens, group_list):
        optional = {"bias": bias, "per_token_scale": tokens} if extras else {}
        return npu_quant_gmm(x, w, scale, group_list=group_list, output_dtype=dtype, **optional, **common)

    def vendors(x, w, scale, bias, tokens, group_list):
        optional = {"bias": [bias], "per_token_scale": [tokens]} if extras else {}
        options = {"split_item": 3, "group_type": 0, "output_dtype": dtype or F16, **optional, **common}
        scale = scale.bfloat16() if dtype == BF16 else scale
        return torch.ops.npu.npu_grouped_matmul([x], [w], scale=[scale], group_list=group_list, **options)[0]

    graphs = [lower(function, *gmm_operands(scale_dtype), dynamic=dynamic) for function in (ours, vendors)]
    assert any("npu_quant_gmm" in str(node) for node in graphs[0].op), "it must be our converter that ran"
    (ports, *rest), (vendor_ports, *vendor_rest) = (describe(graph, "GroupedMatmul") for graph in graphs)
    # Dynamo numbers the inputs in the order of their first use.
    assert [(port, producer and producer[:3], *types) for port, producer, *types in ports] == [
        (port, producer and producer[:3], *types) for port, producer, *types in vendor_ports
    ]
    assert rest == vendor_rest


@pytest.mark.parametrize("list_type", [0, 1])
def test_the_nodes_that_clear_unwritten_rows_have_the_vendors_ports(list_type):
    """CANN's registry is absent here, so a misspelt port shows only against a node that torchair makes."""

    def ours(x, w, scale, bias, tokens, group_list):
        return npu_quant_gmm(x, w, scale, group_list=group_list, group_list_type=list_type)

    def the_same_nodes(x, group_list):
        rows = torch.arange(x.shape[0], device=x.device).unsqueeze(1)
        return torch.where(rows < group_list.sum() + group_list.max(), x, x.new_zeros(())), x.index_select(
            0, group_list
        )

    def ports(node):
        return [port.name for port in node.input_desc], [port.name for port in node.output_desc]

    vendors = {node.type: node for node in lower(the_same_nodes, empty(F16, M, N), empty(I64, E), dynamic=True).op}
    graph = lower(ours, *gmm_operands())
    assert {"SelectV2", "ReduceSum" if list_type else "ReduceMax"} <= set(node_types(graph))
    for node in graph.op:
        if node.type not in ("Data", "NetOutput", "GroupedMatmul"):
            assert ports(node) == ports(vendors[node.type])
            assert attributes(node).keys() <= attributes(vendors[node.type]).keys()


def test_int8_output_is_refused_in_graph_mode():
    def call(x, w, scale, bias, tokens, group_list):
        return npu_quant_gmm(x, w, scale, group_list=group_list, output_dtype=I8)

    with pytest.raises(Exception, match="no int8 output in graph mode"):
        lower(call, *gmm_operands())


def test_calls_that_one_grouped_matmul_cannot_take_still_lower():
    def call(x, w, scale, bias, tokens, group_list, encoded):
        one_expert = npu_quant_gmm(x, w[:1], scale[:1])
        no_token_scale = npu_quant_gmm(x, w, scale, group_list=group_list, act_type=1)
        return one_expert, no_token_scale, npu_quant_gmm(x, w, encoded, group_list=group_list)

    types = node_types(lower(call, *gmm_operands(), empty(I64, E, N)))
    assert (types.count("QuantBatchMatmulV3"), types.count("GroupedMatmul")) == (1, 2)


@both_shapes
def test_quant_gmm_lowers(dynamic):
    def call(x, w, scale, bias, tokens, group_list):
        return qr.quant_gmm(x, w, scale, per_token_scale=tokens, bias=bias, group_list=group_list, act_type=4)

    _, found, _ = describe(lower(call, *gmm_operands(), dynamic=dynamic), "GroupedMatmul")
    assert (found["dtype"], found["act_type"]) == (0, 4)


@pytest.mark.parametrize("dynamic", [False, True, "all"])
@pytest.mark.parametrize("preset", PRESETS)
def test_linear_lowers(preset, dynamic):
    format, input_format = PRESETS[preset]

    def call(x, w, bias):
        return qr.linear(x, w, bias=bias, input_format=input_format)

    types = node_types(lower(call, empty(BF16, M, 3, K), weight(format, N, K), empty(BF16, N), dynamic=dynamic))
    assert types.count("QuantBatchMatmulV3" if preset == "w8a8" else "WeightQuantBatchMatmulV2") == 1
    assert any(name.startswith("DynamicQuant") for name in types) == bool(input_format)
    assert not FLOAT_MATMULS & set(types)


def test_a_grouped_matmul_that_needs_padding_lowers_with_every_size_symbolic():
    operands = empty(F16, M, 200), weight("uint4-g64", E, 37, 200), empty(I64, E)
    graph = lower(lambda x, w, group_list: qr.grouped_gemm(x, w, group_list=group_list), *operands, dynamic="all")
    assert node_types(graph).count("GroupedMatmul") == 2


def moe_operands(format):
    return empty(BF16, M, K), weight(format, E, 2 * N, K), weight(format, E, K, N), empty(BF16, E, K)


def moe_block(x, gate_up, down, router, **options):
    weights, ids = F.linear(x, router).softmax(-1).topk(TOP_K)
    return x + qr.moe(x, gate_up, down, ids, weights, **options)


@both_shapes
@pytest.mark.parametrize("preset", PRESETS)
def test_a_whole_moe_block_lowers(preset, dynamic):
    format, input_format = PRESETS[preset]
    block = functools.partial(moe_block, input_format=input_format)
    types = node_types(lower(block, *moe_operands(format), dynamic=dynamic))
    assert types.count("GroupedMatmul") == (2 if format == "int8" else 4)  # int4's offsets take one more each.
    assert {"MoeInitRoutingV3", "DequantSwigluQuant" if input_format == "int8" else "SwiGlu"} <= set(types)
    assert "MoeFinalizeRoutingV2" in types
    assert sum(name in FLOAT_MATMULS for name in types) == 1  # The router.


@pytest.mark.parametrize(
    ("machine", "format", "mode", "dynamic"),
    [
        ("A2", "int4", 0, False),
        ("A2", "int4-g256", 1, True),
        ("A2 with NZ", "int8", 0, True),
        ("950", "int8", 0, False),
    ],
)
def test_a_moe_block_lowers_to_the_fused_matmul(machine, format, mode, dynamic):
    operands = (
        empty(BF16, M, 2 * K),
        weight(format, E, 2 * N, 2 * K),
        weight(format, E, 2 * K, N),
        empty(BF16, E, 2 * K),
    )
    block = functools.partial(moe_block, input_format="int8")
    graph = lower(block, *operands, dynamic=dynamic, chip="Ascend950" if machine == "950" else "Ascend910B1")
    inputs, found, _ = describe(graph, "GroupedMatmulSwigluQuantV2")
    assert [producer for _, producer, *_ in inputs[:3]] == ["MoeInitRoutingV3"] * 3 and found["dequant_mode"] == mode
    assert describe(graph, "GroupedMatmul")[0][0][:3] == ("x0", "GroupedMatmulSwigluQuantV2", "DT_INT8")
    assert describe(graph, "MoeFinalizeRoutingV2")[1]["drop_pad_mode"] == 3
    if format != "int8":  # The weight and its scales get the types that torchair gives those of the second matmul.
        ours, vendors = [attributes(node) for node in graph.op if node.type == "Bitcast"]
        assert ours == vendors and [port[1] for port in inputs[3:5]] == ["Bitcast", "Cast"]
        assert inputs[4][2] == "DT_UINT64"


def test_our_fused_node_equals_the_vendors():
    def ours(x, tokens, counts, w, scale):
        return torch.ops.qruntime_ascend.grouped_swiglu(x, tokens, w, scale, None, counts, False)

    def vendors(x, tokens, counts, w, scale):
        return torch.ops.npu.npu_grouped_matmul_swiglu_quant_v2(
            x, [w], [scale], tokens, counts, group_list_type=1, dequant_dtype=BF16_NUMBER
        )

    operands = empty(I8, M, K), empty(F32, M), empty(I64, E), empty(I8, E, K, N), empty(F32, E, N)
    assert [(y.shape, y.dtype) for y in ours(*operands)] == [(y.shape, y.dtype) for y in vendors(*operands)]
    (ports, found, outputs), (vendor_ports, expected, vendor_outputs) = (
        describe(lower(function, *operands), "GroupedMatmulSwigluQuantV2") for function in (ours, vendors)
    )
    assert [(port, *types) for port, _, *types in ports] == [(port, *types) for port, _, *types in vendor_ports]
    assert outputs == vendor_outputs
    # torchair leaves out what is 0, and cannot be asked for fp32, which is 0.
    assert found == expected | {"dequant_mode": 0, "dequant_dtype": 0}


def test_int4_experts_with_int8_inputs_lower():
    def call(x, w, group_list):
        return qr.grouped_gemm(x, w, group_list=group_list, input_format="int8")

    inputs, found, _ = describe(lower(call, empty(BF16, M, K), weight("int4", E, N, K), empty(I64, E)), "GroupedMatmul")
    dtypes = {port: dtype for port, _, dtype, _ in inputs}
    assert (dtypes["bias0"], dtypes["scale0"], found["group_list_type"]) == ("DT_FLOAT", "DT_UINT64", 1)


def test_scales_by_group_are_transposed_with_their_weight_in_a_graph():
    inputs, _, _ = describe(lower(qr.linear, empty(BF16, M, K), weight("uint8-g64", N, K)), "WeightQuantBatchMatmulV2")
    assert [port for port, producer, *_ in inputs if producer == "Transpose"] == [
        "weight",
        "antiquant_scale",
        "antiquant_offset",
    ]


@pytest.mark.parametrize("machine", ["950"])
def test_a_moe_block_lowers_for_the_950():
    assert node_types(lower(moe_block, *moe_operands("uint4-g64"), chip="Ascend950")).count("GroupedMatmul") == 4


def test_a_moe_block_with_its_own_activation_lowers():
    block = functools.partial(moe_block, activation=lambda y: y[:, :N] * y[:, N:].tanh(), input_format="int8")
    assert node_types(lower(block, *moe_operands("int8"), dynamic=True)).count("GroupedMatmul") == 2


def test_every_forward_op_lowers():
    def call(x, ids, matrix, stack, down, group_list, codes, scale):
        routes = ids.unsqueeze(1)
        return (
            qr.linear(qr.quantize(x, "int8-tensor"), matrix),
            qr.linear(x, codes[0].T.contiguous(), scale[0], input_format="int8", input_scale=scale[0, :1]),
            qr.quantize(x, "uint4-g64").dequantize(),
            matrix.dequantize(),
            F.embedding(ids, matrix),
            qr.grouped_gemm(x, stack, bias=scale, group_list=group_list, input_format="int8"),
            qr.moe(x, stack, down, routes, routes.float(), activation="gelu"),
            qr.quant_gmm(x.to(I8), codes, scale, group_list=group_list, output_dtype=I8),
            npu_quant_gmm(x.to(I8), codes, scale, group_list=group_list),
        )

    weights = weight("uint4-g64", N, K), weight("int8", E, N, K), weight("int4", E, K, N // 2)
    seen = set()
    with pytest.MonkeyPatch.context() as patch:
        for op, function in IMPLEMENTATIONS.items():
            patch.setitem(IMPLEMENTATIONS, op, lambda *a, op=op, run=function, **k: seen.add(op) or run(*a, **k))
        lower(call, empty(BF16, M, K), empty(I64, M), *weights, empty(I64, E), empty(I8, E, K, N), empty(F32, E, N))
    has_a_converter, is_for_training = npu_quant_gmm.default, torch.ops.qruntime.packed_grouped_gemm_backward.default
    is_for_the_cpu = torch.ops.qruntime.packed_conv.default
    assert set(IMPLEMENTATIONS) - seen == {has_a_converter, is_for_training, is_for_the_cpu}


@pytest.mark.parametrize(
    ("format", "input_format"),
    [
        ("fp8", "fp8"),
        *(
            pytest.param(*pair, marks=pytest.mark.full)
            for pair in [("nf4", None), ("int3-g16", "int8"), ("mxfp4", "mxfp4"), ("nvfp4", "uint8")]
        ),
    ],
)
def test_what_falls_back_to_the_reference_lowers_too(format, input_format):
    with qr.use_backend("reference"):
        block = functools.partial(moe_block, input_format=input_format)
        types = node_types(lower(block, *moe_operands(format), dynamic=True))
    assert sum(name in FLOAT_MATMULS for name in types) == 1 + 2 * E
