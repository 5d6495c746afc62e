"""We have no bf16 tiles for AMX or Arm. There, torch's bf16 matmul of many rows beats our kernels, so this feeds it."""

import torch
from torch import Tensor

from qruntime.backend import Packed, Precision, Problem, Run
from qruntime_cpu import _native
from qruntime_cpu.describe import CPU, dtype_number, encoding_fields
from qruntime_cpu.kernels import NativeMatmul, is_weight_only_bf16
from qruntime_cpu.layout import PANEL_ROWS

# With fewer rows or weights, dequantizing costs more than the faster matmul saves.
MIN_ROWS = 32
_MIN_WEIGHTS = 1 << 16
# Dequantized at a time: few enough to be still in cache when torch reads them.
_SLICE_WEIGHTS = 1 << 21


def has_bf16_matrix_unit() -> bool:
    has: dict[str, object] = getattr(torch.cpu, "get_capabilities", dict)()
    return torch.backends.mkldnn.is_available() and any(has.get(name) for name in ("amx_bf16", "bf16"))


class Bf16Linear(NativeMatmul):
    """A weight-only matmul of bf16 inputs. From `MIN_ROWS` on, the weights are rounded to bf16 too."""

    def __init__(self, isa: str, kernels: "_native.Kernels") -> None:
        super().__init__("linear", isa, kernels)
        self.name += "_bf16"

    def offers(self, problem: Problem) -> bool:
        in_bf16 = is_weight_only_bf16(problem) and not problem.rotation
        return in_bf16 and problem.shape[0] * problem.shape[1] >= _MIN_WEIGHTS

    def precision(self, problem: Problem) -> Precision:
        return Precision(operands=2.0**-8)

    def bind(self, problem: Problem) -> Run:
        run_natively, (width, depth) = super().bind(problem), problem.shape
        fields, bf16 = encoding_fields(problem.encoding, problem.shape), dtype_number(torch.bfloat16)
        step = min(max(_SLICE_WEIGHTS // depth // PANEL_ROWS, 16) * PANEL_ROWS, width)

        def run(x: Tensor, w: Packed, bias: Tensor | None, input_scale: None) -> Tensor:
            if x.numel() < MIN_ROWS * depth:
                out: Tensor = run_natively(x, w, bias, None)
                return out
            rows, weights = x.detach().view(-1, depth), torch.empty(step, depth, dtype=torch.bfloat16, device=CPU)
            out = x.new_empty(*x.shape[:-1], width)
            with torch._C._DisableAutocast():
                for first in range(0, width, step):
                    count = min(step, width - first)
                    _native.dequantize(self.kernels, fields, w.parts, 0, first, count, weights, bf16)
                    part = None if bias is None else bias.detach()[first : first + count].bfloat16()
                    out.view(-1, width)[:, first : first + count] = torch.nn.functional.linear(
                        rows, weights[:count], part
                    )
            return out

        return run
