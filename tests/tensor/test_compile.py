import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils._python_dispatch import TorchDispatchMode

import qruntime as qr


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def calls():
    """Each takes x [rows, 64]."""
    q = qr.quantize(torch.randn(24, 64), "uint4-g32")
    codes, scale, bias = torch.randint(-128, 128, (24, 64), dtype=torch.int8), torch.rand(24), torch.randn(24)
    gate_up, down = qr.quantize(torch.randn(3, 32, 64), "int4-g32"), qr.quantize(torch.randn(3, 64, 16), "int8")
    ends, format = torch.tensor([1, 1, 2]), qr.Format.parse("int8-g32")
    stack, stack_scale = torch.randint(-128, 128, (3, 64, 8), dtype=torch.int8), torch.rand(3, 8) / 100

    def route(x):
        weights, ids = x[:, :3].topk(2)
        return ids, weights

    return {
        "linear": lambda x: qr.linear(x.unsqueeze(0), q, bias=bias, input_format=format),
        "plain": lambda x: qr.linear(x, codes, scale, input_format="int8", input_scale=0.02),
        "F.linear": lambda x: F.linear(x, q, bias),
        "matmul": lambda x: x @ q.t(),
        "round trip": lambda x: qr.quantize(x, "uint4-g32").dequantize(),
        "quantized input": lambda x: qr.linear(qr.quantize(x, "int8").relu().view(1, -1, 64), q),
        "grouped_gemm": lambda x: qr.grouped_gemm(x, gate_up, group_list=ends, input_format="int8"),
        "moe": lambda x: qr.moe(x, gate_up, down, *route(x), input_format="int8-g32"),
        "own gate": lambda x: qr.moe(x, gate_up, down, *route(x), activation=lambda h: h[:, ::2] * h[:, 1::2]),
        "quant_gmm": lambda x: qr.quant_gmm(x.to(torch.int8), stack, stack_scale, group_list=ends, act_type=5),
    }


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("name", calls())
def test_one_graph_serves_every_batch_size(name, mode):
    function, counter = calls()[name], CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(function, fullgraph=True, dynamic=True, backend=counter)
    with mode():
        for rows in (5, 7, 40):
            x = torch.randn(rows, 64)
            assert torch.equal(compiled(x), function(x))
    assert counter.frame_count == 1


@pytest.mark.parametrize("name", ["linear", "F.linear", "matmul", "round trip", "grouped_gemm", "moe"])
def test_compiled_gradients(name):
    function, x = calls()[name], torch.randn(5, 64, requires_grad=True)
    compiled = torch.compile(function, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(*(torch.autograd.grad(f(x).square().sum(), x) for f in (compiled, function)))


def test_inductor_as_the_very_first_call():
    program = """
import torch, qruntime as qr
def f(x, w):
    return qr.linear(x, qr.quantize(w, "uint4-g64"), input_format="int8-g64")
x, w = torch.randn(3, 128), torch.randn(16, 128)
assert torch.equal(torch.compile(f, fullgraph=True)(x, w), f(x, w))
"""
    subprocess.run([sys.executable, "-c", program], check=True)


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = {}

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.namespace == "qruntime":
            self.calls[func] = torch.utils._pytree.tree_map_only(torch.Tensor, torch.detach, args)
        return func(*args, **kwargs or {})


def test_opcheck_passes_on_every_kernel_op():
    with Recorder() as recorder:
        functions = calls()
        for function in functions.values():
            function(torch.randn(5, 64))
        functions["grouped_gemm"](torch.randn(5, 64, requires_grad=True)).sum().backward()
        table = qr.quantize(torch.randn(9, 64), "int4-g32")
        assert table.codes.shape == (9, 64)
    packed, ops = table._contents.packed, torch.ops.qruntime
    recorder.calls[ops.packed_select.default] = (packed.parts, packed.encoding.tag, packed.shape, torch.tensor([3, 8]))
    recorder.calls[ops.npu_quant_gmm.default] = (*(torch.ones(s).char() for s in ((2, 4), (1, 4, 3))), torch.rand(1, 3))
    weight = (packed.parts, packed.encoding.tag, packed.shape, None, "int8")
    recorder.calls[ops.packed_conv.default] = (torch.randn(2, 32, 7), *weight, [2], [1], [0], [1], 1, True)
    assert recorder.calls.keys() == qr.backend.IMPLEMENTATIONS.keys()
    for op, arguments in recorder.calls.items():
        torch.library.opcheck(op, arguments)


def test_opcheck_passes_on_every_public_op():
    ops, x = torch.ops.qruntime, torch.randn(5, 64, requires_grad=True)
    q, gate_up, down = (qr.quantize(torch.randn(shape), "int4-g32") for shape in ((8, 64), (2, 16, 64), (2, 64, 8)))
    for op, arguments in {
        ops.quantize: (x.detach(), "int4-g32"),
        ops.dequantize: (q,),
        ops.linear: (x, q),
        ops.layer_linear: (x, q),
        ops.layer_matmul: (x, q.t().clone()),
        ops.grouped_gemm: (x, gate_up, None, None, torch.tensor([2, 5])),
        ops.moe: (x, gate_up, down, torch.randint(0, 2, (5, 2)), torch.rand(5, 2)),
    }.items():
        torch.library.opcheck(op.default, arguments)


@pytest.mark.parametrize("format", ["int8", "uint4-g32", "nvfp4"])
def test_the_parts_of_a_tensor_that_the_graph_made(format):
    def parts(x):
        q = qr.quantize(x, format)
        return [None if part is None else part.float() for part in (q.codes, q.scale, q.offset, q.global_scale)]

    compiled = torch.compile(parts, fullgraph=True, backend="aot_eager")
    for x in (torch.randn(5, 64), torch.randn(9, 64)):  # The second makes the rows dynamic.
        torch.testing.assert_close(compiled(x), parts(x), rtol=0, atol=0)
