import onnx
import onnxruntime
import pytest
import torch
import transformers as tf
from torch import nn

import qruntime as qr

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore:.*4 bits or fewer")
T = onnx.TensorProto


def exported(model, x, opset=21, **options):
    program = torch.onnx.export(model.eval(), (x,), opset_version=opset, verbose=False, **options).model_proto
    onnx.checker.check_model(program, full_check=True)
    return program


def weights_of(program):
    """The stored codes and the block size of each dequantized constant."""
    stored = {tensor.name: tensor for tensor in program.graph.initializer}
    nodes = [node for node in program.graph.node if node.op_type == "DequantizeLinear" and node.input[0] in stored]
    return [(stored[n.input[0]], next((a.i for a in n.attribute if a.name == "block_size"), 0)) for n in nodes]


def assert_same_outputs(program, model, x, tolerance=1e-5):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL  # Its fusions round again.
    session = onnxruntime.InferenceSession(program.SerializeToString(), options)
    found = torch.from_numpy(session.run(None, {program.graph.input[0].name: x.numpy()})[0])
    exact = model(x)
    exact = exact if isinstance(exact, torch.Tensor) else exact[0]
    assert (found - exact).norm() <= tolerance * exact.norm()


def full(*case):
    return pytest.param(*case, marks=pytest.mark.full)


@pytest.mark.parametrize(
    ("scheme", "options", "opset", "codes", "block"),
    [
        ("w4a8", {}, 21, T.UINT4, 64),
        ("w8a8", {}, None, T.INT8, 0),
        ("int4-g32", {}, 21, T.INT4, 32),
        full("w8a8", {"rotate": True}, 21, T.INT8, 0),
        full("w8a8", {"static_inputs": True}, 21, T.INT8, 0),
        full("int8-tensor", {"input_format": "int8-tensor"}, 21, T.INT8, 0),
        full("uint8", {}, 21, T.UINT8, 0),
        full("w8a8-fp8", {}, 21, T.FLOAT8E4M3FN, 0),
        full("fp8-b32x32", {}, 21, T.FLOAT8E4M3FN, 32),
    ],
)
def test_a_linear_layer_becomes_standard_nodes(scheme, options, opset, codes, block):
    model, x = nn.Sequential(nn.Linear(200, 72)), torch.randn(3, 5, 200)
    qr.quantize_model(model, scheme, calibration=[x], **options)
    program = exported(model, x, opset, dynamic_shapes=({0: "batch"},))
    [(stored, found_block)] = weights_of(program)
    assert (stored.data_type, found_block) == (codes, block)
    assert len(stored.raw_data) == 200 * 72 * model[0].weight.format.bits // 8
    assert {node.domain for node in program.graph.node} == {""}
    assert_same_outputs(program, model, torch.cat([x, 2 * x, 0 * x]), 1e-4)


def test_zero_points_stay_integers():
    model, x = nn.Linear(64, 8), torch.randn(2, 64)
    codes, zero_point = torch.randint(16, (8, 64), dtype=torch.uint8), torch.randint(16, (8, 2), dtype=torch.uint8)
    weight = qr.QTensor.from_codes(codes, torch.rand(8, 2), "uint4-g32", zero_point=zero_point)
    model.weight = nn.Parameter(weight, requires_grad=False)
    program = exported(model, x)
    assert [len(node.input) for node in program.graph.node if node.op_type == "DequantizeLinear"] == [3]
    assert_same_outputs(program, model, x)


def test_convolutions():
    layers = nn.Conv2d(3, 32, 3), nn.Conv2d(32, 32, 3, 2, 1, groups=2), nn.ConvTranspose2d(32, 8, 2)
    model, x = nn.Sequential(*layers), torch.randn(2, 3, 11, 9)
    qr.quantize_model(model, "w8a8")
    program = exported(model, x)
    assert len(weights_of(program)) == 3
    assert_same_outputs(program, model, x, 1e-3)


def test_a_language_model_with_a_tied_head():
    config = tf.GPT2Config(vocab_size=96, n_embd=64, n_layer=1, n_head=2, use_cache=False)
    model, ids = tf.GPT2LMHeadModel(config).eval(), torch.randint(96, (2, 7))
    qr.quantize_model(model, "w4a16")
    qr.optimize(model)
    torch.export.export(model, (ids,))  # Where this fails, the exporter quietly tries other ways.
    program = exported(model, ids)
    assert len(weights_of(program)) == 6
    assert_same_outputs(program, model, ids, 1e-3)


@pytest.mark.parametrize(
    ("scheme", "options", "message"),
    [
        ("nf4", {}, "nf4.* cannot be exported to ONNX"),
        ("int4-g32", {"opset": 20}, "pass opset_version=21"),
        ("int8", {"dynamo": False, "opset": 20, "f": "unused.onnx"}, "dynamo=True"),
    ],
)
def test_what_onnx_lacks_is_refused_by_name(scheme, options, message):
    model = nn.Sequential(nn.Linear(64, 8))
    qr.quantize_model(model, scheme)
    with pytest.raises(RuntimeError, match=message):
        exported(model, torch.randn(2, 64), **options)
