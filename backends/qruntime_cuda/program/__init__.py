"""The kernels of a whole model's program. Each rule here says which ops one of them runs, and launches it."""

import functools
from collections.abc import Callable

from qruntime._program import Program, ProgramOp
from qruntime._program.device import Dataflow, DeviceExecutor, Fusion
from qruntime_cuda.gpu import Gpu, GpuOf
from qruntime_cuda.program.attention import attention
from qruntime_cuda.program.matmuls import linear, moe, router
from qruntime_cuda.program.recurrent import causal_conv, recurrence
from qruntime_cuda.program.rows import row_ops

_RULES = (linear, moe, router, attention, causal_conv, recurrence, row_ops)


def _on_gpu(
    rule: Callable[[Gpu, Dataflow, ProgramOp], Fusion | None], gpu_of: GpuOf, flow: Dataflow, op: ProgramOp
) -> Fusion | None:
    return rule(gpu_of(flow.program.device), flow, op)


class CudaExecutor(DeviceExecutor):
    def __init__(self, gpu_of: GpuOf) -> None:
        super().__init__("cuda", [functools.partial(_on_gpu, rule, gpu_of) for rule in _RULES])
        self.gpu_of = gpu_of

    def why_not(self, program: Program) -> str | None:
        return self.gpu_of(program.device).why_unsupported() or super().why_not(program)
