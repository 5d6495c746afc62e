"""The GPU benchmark's cases: our call, its peers, and the speed-up over each that is the target."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

import qruntime as qr
from tests.cuda.machine import DEVICE, INTERPRETED

Call = Callable[[int], Tensor]
"""Takes the turn. Each has other weights, or other experts, so that none is found in the L2 cache."""

TURNS = 1 if INTERPRETED else 12
_SIDE = 64 if INTERPRETED else 8192
_EXPERTS, _GATE_UP, _HIDDEN, _TOP_K = (2, 64, 64, 2) if INTERPRETED else (128, 1536, 2048, 8)


@dataclass(frozen=True)
class Contest:
    ours: Call
    peers: dict[str, tuple[Call, float]]
    expected: Tensor
    """Of turn 0, from bf16 arithmetic on the dequantized weights."""
    kernel: str


def _randn(*shape: int) -> Tensor:
    return torch.randn(shape, dtype=torch.bfloat16, device=DEVICE)


def _linear(format: str, input_format: str | None, rows: int, target: float) -> Contest:
    x = _randn(min(rows, 32) if INTERPRETED else rows, _SIDE)
    first = qr.quantize(_randn(_SIDE, _SIDE) * _SIDE**-0.5, format)
    weights = [first.clone() for _ in range(TURNS)]
    floats = [w.dequantize() for w in weights]
    peers: dict[str, tuple[Call, float]] = {"bf16 F.linear": (lambda turn: F.linear(x, floats[turn]), target)}
    if input_format:
        codes, scale = [w.codes.t() for w in weights], first.scale.t().contiguous()

        # Both get our fused quantizing, and _int_mm is spared its scaling.
        def int_mm(turn: int) -> Tensor:
            return torch._int_mm(qr.quantize(x, "int8").codes, codes[turn])

        def scaled_mm(turn: int) -> Tensor:
            q = qr.quantize(x, "fp8")
            return torch._scaled_mm(q.codes, codes[turn], q.scale, scale, out_dtype=x.dtype)

        peers |= {"_int_mm": (int_mm, 1.0)} if format == "int8" else {"_scaled_mm": (scaled_mm, 1.0)}
    kernel = qr.explain(x, first, input_format=input_format).kernel
    return Contest(lambda turn: qr.linear(x, weights[turn], input_format=input_format), peers, x @ floats[0].T, kernel)


def _moe(format: str, input_format: str | None, tokens: int, target: float) -> Contest:
    tokens = min(tokens, 4) if INTERPRETED else tokens
    shapes = ((_GATE_UP, _HIDDEN), (_HIDDEN, _GATE_UP // 2))
    gate_up, down = (qr.quantize(_randn(_EXPERTS, n, k) * k**-0.5, format) for n, k in shapes)
    first, second = gate_up.dequantize().mT, down.dequantize().mT
    x, weights = _randn(tokens, _HIDDEN), torch.rand(tokens, _TOP_K, device=DEVICE)
    ids = [torch.rand(tokens, _EXPERTS, device=DEVICE).topk(_TOP_K).indices for _ in range(TURNS)]
    # The peer is spared the routing, the gathering and the weighted sum, all of which our time includes.
    slots = [chosen.flatten().argsort(stable=True) for chosen in ids]
    ends = [chosen.flatten().bincount(minlength=_EXPERTS).cumsum(0).int() for chosen in ids]
    rows = [x[order // _TOP_K] for order in slots]

    def grouped_mm(turn: int) -> Tensor:
        gate, up = F.grouped_mm(rows[turn], first, offs=ends[turn]).chunk(2, 1)
        return F.grouped_mm(F.silu(gate) * up, second, offs=ends[turn])

    def ours(turn: int) -> Tensor:
        return qr.moe(x, gate_up, down, ids[turn], weights, input_format=input_format)

    expected = (grouped_mm(0)[slots[0].argsort()].view(tokens, _TOP_K, -1) * weights.unsqueeze(-1)).sum(1)
    return Contest(ours, {"bf16 grouped_mm": (grouped_mm, target)}, expected, "triton_moe")


_WEIGHT_ONLY = {
    "w4a16": ("uint4-g64", 2.5),
    "w4a16-g128": ("int4-g128", 2.5),
    "w8a16": ("int8", 1.7),
    "fp8": ("fp8", 1.7),
}
CASES: dict[str, Callable[[], Contest]] = {
    **{
        f"{name}-m{rows}": functools.partial(_linear, format, None, rows, target)
        for name, (format, target) in _WEIGHT_ONLY.items()
        for rows in (1, 16)
    },
    "w8a8-m4096": functools.partial(_linear, "int8", "int8", 4096, 1.5),
    "w8a8-fp8-m4096": functools.partial(_linear, "fp8", "fp8", 4096, 1.5),
    **{f"moe-w4a16-m{tokens}": functools.partial(_moe, "uint4-g64", None, tokens, 2.5) for tokens in (1, 16, 64)},
    "moe-fp8-m4096": functools.partial(_moe, "fp8", "fp8", 4096, 1.4),
}
