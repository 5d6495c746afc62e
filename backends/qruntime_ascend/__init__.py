"""The Ascend backend: torch-npu's quantized operators, eagerly and in torchair's graph mode.

Nothing here imports torch_npu. On a working machine `import torch` has loaded it, and elsewhere loading it fails.
"""

import re
import sys
from importlib.util import find_spec

import torch

from qruntime.backend import Backend, Unavailable, hookimpl

NOTE = "calls and graphs are checked against torch-npu, and have never run on an NPU"

# Atlas A2, Atlas A3, and the 950 by both of its names. A bare "Ascend910B" is a chip of the generation before A2.
_SUPPORTED_CHIPS = re.compile(r"Ascend(910B[0-9]|910_93|910_95|950)")


def make_backend(device_type: str = "npu") -> Backend:
    """The backend, for any device on which the `npu::` operators have an implementation."""
    from qruntime_ascend.dense import IntegerLinear, WeightOnlyLinear
    from qruntime_ascend.grouped import IntegerGroupedGemm, WeightOnlyGroupedGemm
    from qruntime_ascend.inputs import Quantize
    from qruntime_ascend.layout import AscendLayout
    from qruntime_ascend.moe import RoutedMoe
    from qruntime_ascend.quant_gmm import QuantGmm

    products = (IntegerLinear(), WeightOnlyLinear(), IntegerGroupedGemm(), WeightOnlyGroupedGemm())
    return Backend(
        "ascend",
        api_version=1,
        device_type=device_type,
        kernels=(Quantize(), *products, RoutedMoe(), QuantGmm()),
        layouts=(AscendLayout(),),
        half_inputs=True,
        note=NOTE,
    )


def _why_unavailable() -> str | None:
    if "torch_npu" not in sys.modules:
        if find_spec("torch_npu") is None:
            return "torch-npu is not installed; it comes with qruntime[ascend], and needs CANN"
        return "torch_npu is installed but not loaded; import it before the first call to qruntime"
    npu = torch.get_device_module("npu")
    if not npu.is_available():
        return "torch_npu finds no NPU"
    chip = npu.get_device_name(0)
    if not _SUPPORTED_CHIPS.match(chip):
        return f"the kernels need an Atlas A2 (910B1 and later), an Atlas A3 or an Ascend 950, and this is an {chip}"
    return None


@hookimpl
def qruntime_backend() -> Backend | Unavailable:
    if "torch_npu" in sys.modules:  # Graphs can be built without the kernels, and even without a device.
        from qruntime_ascend.graph.tracing import trace_kernels_on

        trace_kernels_on("npu")
    reason = _why_unavailable()
    return Unavailable("ascend", reason, device_type="npu", note=NOTE) if reason else make_backend()
