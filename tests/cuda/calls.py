"""Calls of each op on blank tensors of real sizes, for the checks that only compile or launch."""

from dataclasses import dataclass

import torch

from qruntime.backend import Encoding, Format, Problem
from tests.cuda.compiler import blank_weight
from tests.cuda.machine import backend_for

BF16 = torch.bfloat16
CPU = torch.device("cpu")
EVERY_BUCKET = (1, 64, 256, 4096)


@dataclass(frozen=True)
class Call:
    op: str
    format: str
    input_format: str | None = None
    dtype: torch.dtype = BF16
    rows: tuple[int, ...] = EVERY_BUCKET
    """For each expert, where there are experts; 0 is then a single token."""
    n: int = 4096
    k: int = 4096
    scale_dtype: torch.dtype | None = None
    zero_point: bool = False
    main: bool = True
    """Whether it is one of the kernels that must not spill."""

    def __str__(self):
        sizes = f"{'+'.join(map(str, self.rows))}x{self.n}x{self.k}"
        words = (self.op, self.format, self.input_format, self.dtype, self.scale_dtype, sizes)
        return ",".join(str(word).removeprefix("torch.") for word in words if word) + ",zero_point" * self.zero_point


def launch_all(call, arch):
    """Bind the backend's Triton kernel for the call, and run it on blank tensors of each number of rows."""
    experts = 0 if call.op in ("linear", "quantize", "dequantize") else 64
    stack, inputs = (experts,) * bool(experts), call.input_format and Format.parse(call.input_format)
    options = {"scale_dtype": call.scale_dtype, "zero_point": call.zero_point}
    w = blank_weight(call.format, *stack, call.n * (2 if call.op == "moe" else 1), call.k, **options)
    down = blank_weight(call.format, *stack, call.k, call.n, **options)
    x_dtype = torch.int8 if call.op == "quant_gmm" else call.dtype
    extras = {"down_encoding": down.encoding, "down_shape": down.shape} if call.op == "moe" else {}
    encoding = Encoding.default(w.format) if call.op == "quantize" else w.encoding
    activation = {"moe": "silu", "quant_gmm": "gelu_tanh"}.get(call.op)
    problem = Problem(call.op, CPU, encoding, w.shape, x_dtype, call.dtype, inputs, activation=activation, **extras)
    run = next(kernel for kernel in backend_for(arch).kernels if kernel.name == f"triton_{call.op}").bind(problem)
    bias, groups = torch.empty(w.shape[:-1], dtype=BF16), torch.empty(experts, dtype=torch.int64, device="meta")
    for rows in call.rows:
        x = torch.empty(max(rows * experts * 2 // 3, rows, 1), call.k, dtype=x_dtype, device="meta")
        routing = (torch.empty(len(x), 1, dtype=torch.int64), torch.empty(len(x), 1))
        arguments = {
            "quantize": (x, None),
            "dequantize": (w,),
            "linear": (x, w, bias, None),
            "grouped_gemm": (x, w, bias, None, groups),
            "moe": (x, w, down, *routing, bias, None),
            "quant_gmm": (x, *w.parts, torch.empty(len(x)), bias.int(), groups),
        }
        run(*arguments[call.op])
