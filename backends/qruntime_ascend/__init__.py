"""The Ascend backend: torch-npu's quantized operators, eagerly and in torchair's graph mode.

Nothing here imports torch_npu. On a working machine `import torch` has loaded it, and elsewhere loading it fails.
"""

import re
import sys
from importlib.util import find_spec

import torch

from qruntime._program.device import is_capturing
from qruntime.backend import Backend, Unavailable, hookimpl
from qruntime_ascend.limits import ASCEND_950, ATLAS_A2, Chip, for_release

NOTE = "calls and graphs are checked against torch-npu, and have never run on an NPU"

# A bare "Ascend910B" is a chip of the generation before A2. The 950 has two names.
_CHIPS = {r"Ascend(910B[0-9]|910_93)": ATLAS_A2, r"Ascend(910_95|950)": ASCEND_950}


def make_backend(device_type: str = "npu", chip: Chip = ATLAS_A2) -> Backend:
    """The backend, for any device on which the `npu::` operators have an implementation."""
    from qruntime_ascend.dense import IntegerLinear, WeightOnlyLinear
    from qruntime_ascend.grouped import Int4GroupedGemm, IntegerGroupedGemm, WeightOnlyGroupedGemm
    from qruntime_ascend.inputs import Int8Quantize
    from qruntime_ascend.layout import PlainLayout, RefinedLayout
    from qruntime_ascend.moe import RoutedMoe
    from qruntime_ascend.program import AscendExecutor
    from qruntime_ascend.quant_gmm import NpuQuantGmm

    grouped = (IntegerGroupedGemm(), Int4GroupedGemm(chip), WeightOnlyGroupedGemm())
    return Backend(
        "ascend",
        api_version=1,
        device_type=device_type,
        kernels=(Int8Quantize(), IntegerLinear(), WeightOnlyLinear(), *grouped, RoutedMoe(chip), NpuQuantGmm()),
        layouts=(RefinedLayout(), PlainLayout()),
        half_inputs=True,
        compile_options={"backend": "npugraph_ex"},  # It replays the eager operators, and so needs no converters.
        note=NOTE,
        executor=AscendExecutor(chip),
        can_wait=lambda device: not is_capturing(device),
    )


def _chip_or_reason() -> Chip | str:
    if "torch_npu" not in sys.modules:
        if find_spec("torch_npu") is None:
            return "torch-npu is not installed; it comes with qruntime[ascend], and needs CANN"
        return "torch_npu is installed but not loaded; import it before the first call to qruntime"
    npu = torch.get_device_module("npu")
    if not npu.is_available():
        return "torch_npu finds no NPU"
    name = npu.get_device_name(0)
    for pattern, chip in _CHIPS.items():
        if re.match(pattern, name):
            return for_release(chip, sys.modules["torch_npu"].__version__)
    reason = f"the kernels need an Atlas A2 (910B1 and later), an Atlas A3 or an Ascend 950, and this is an {name}"
    if name.startswith("Ascend310P"):
        return f"{reason}, which has no bfloat16, and other int8 operators that take only float16 and NZ weights"
    return reason


@hookimpl
def qruntime_backend() -> Backend | Unavailable:
    if "torch_npu" in sys.modules:  # Graphs can be built without the kernels, and even without a device.
        from qruntime_ascend.graph.tracing import trace_kernels_on

        trace_kernels_on("npu")
    found = _chip_or_reason()
    if isinstance(found, str):
        return Unavailable("ascend", found, device_type="npu", note=NOTE)
    return make_backend(chip=found)
