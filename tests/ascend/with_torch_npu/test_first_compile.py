import subprocess
import sys
from pathlib import Path

# A new process, as a user would write it, except that the NPU is pretended and its tensors are fake.
PROGRAM = """
import sys
from unittest import mock

import torch
import torch_npu
from torch._subclasses.fake_tensor import FakeTensorMode
from torch_npu.contrib import transfer_to_npu  # MindSpeed imports it.

import qruntime as qr

with mock.patch.multiple(torch_npu.npu, is_available=lambda: True, get_device_name=lambda index: "Ascend910B3"):
    (status,) = [backend for backend in qr.list_backends() if backend.name == "ascend"]
assert status.available, status.reason
assert "torchair.npu_fx_compiler" not in sys.modules

from tests.ascend.lowering import lower, node_types


def call(x, w, codes, weight, scale, group_list):
    return qr.linear(x, w), torch.ops.qruntime.npu_quant_gmm(codes, weight, scale, group_list=group_list)


with FakeTensorMode():
    def empty(dtype, *shape):
        return torch.empty(shape, dtype=dtype, device="npu:0")

    x, w = empty(torch.bfloat16, 5, 128), qr.quantize(empty(torch.bfloat16, 16, 128), "uint4-g64")
    assert x.is_cuda and qr.explain(x, w).backend == "ascend"
    fallback = qr.explain(x, qr.quantize(x, "nf4"))
    assert fallback.backend == "reference" and "got nf4" in str(fallback)
    operands = empty(torch.int8, 5, 32), empty(torch.int8, 2, 32, 8), empty(torch.float32, 2, 8), empty(torch.int64, 2)
assert {"WeightQuantBatchMatmulV2", "GroupedMatmul"} <= set(node_types(lower(call, x, w, *operands)))
"""


def test_discovery_leaves_torchair_unloaded_and_the_first_compile_still_lowers():
    result = subprocess.run(
        [sys.executable, "-c", PROGRAM], cwd=Path(__file__).parents[3], capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
