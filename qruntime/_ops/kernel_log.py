"""Which kernels a piece of code runs."""

import collections
from collections.abc import Sequence
from typing import Any

import torch

from qruntime._dispatch.selection import describe
from qruntime._ops.matmuls import matmul_problem
from qruntime._ops.moe import moe_problem
from qruntime._ops.registration import from_arguments
from qruntime._torch_internals import OpOverload, TorchDispatchMode


class KernelLog(TorchDispatchMode):
    """Counts the matmuls that run while it is entered, by backend, kernel and formats."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: collections.Counter[tuple[str, str, str, str, str | None]] = collections.Counter()

    def __torch_dispatch__(
        self, func: OpOverload, types: Sequence[type], args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        ops = torch.ops.qruntime
        if func is ops.packed_linear.default:
            problem = matmul_problem(args[0], from_arguments(*args[1:4]), *args[4:])
        elif func is ops.packed_grouped_gemm.default:
            bias, input_format, input_scale, out_dtype, _, list_type = args[4:]
            problem = matmul_problem(
                args[0], from_arguments(*args[1:4]), bias, input_format, input_scale, out_dtype, list_type
            )
        elif func is ops.packed_moe.default:
            problem = moe_problem(args[0], from_arguments(*args[1:4]), from_arguments(*args[4:7]), *args[7:])
        else:
            return func(*args, **kwargs or {})
        result = func(*args, **kwargs or {})  # First, since the kernel may fail its trial in this very call.
        rows = args[7].numel() if problem.op == "moe" else len(args[0])
        chosen, inputs = describe(problem, rows), problem.input_format
        self.calls[problem.op, chosen.backend, chosen.kernel, problem.format.name, inputs.name if inputs else None] += 1
        return result

    def as_records(self) -> list[dict[str, Any]]:
        names = ("op", "backend", "kernel", "weights", "inputs")
        return [dict(zip(names, key, strict=True), calls=calls) for key, calls in self.calls.most_common()]
