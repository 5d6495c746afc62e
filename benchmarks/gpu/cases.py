"""The GPU benchmark's cases: our call, its peers, and the speed-up over each that is the target."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

import qruntime as qr
from benchmarks.gpu.device import DEVICE, INTERPRETED

Call = Callable[[int], Tensor]
"""Takes the turn. Each has other weights, or other experts, so that none is found in the L2 cache."""

TURNS = 1 if INTERPRETED else 12
_EXPERTS, _GATE_UP, _HIDDEN, _TOP_K = (2, 128, 128, 2) if INTERPRETED else (128, 1536, 2048, 8)


@dataclass(frozen=True)
class Peer:
    make: Callable[[], Call]
    """It or its call may raise, on a GPU or a torch that lacks the operator."""
    target: float | None = None
    """Our speed-up over it on an H100."""
    finish: Callable[[Tensor], Tensor] = Tensor.float
    """The work that the peer is spared, which makes its result of turn 0 comparable."""


@dataclass(frozen=True)
class Contest:
    ours: Call
    peers: dict[str, Peer]
    expected: Tensor
    """Of turn 0, from bf16 arithmetic on the dequantized weights."""
    kernel: str


def _randn(*shape: int) -> Tensor:
    return torch.randn(shape, dtype=torch.bfloat16, device=DEVICE)


def _int4pack_mm(x: Tensor, weights: list[qr.QTensor]) -> Call:
    """torch's own 4-bit kernel, whose weights are `(code - 8) * scale + zero` with codes from 0 to 15."""
    w = weights[0]
    codes, zero = (w.codes + 8, torch.zeros_like(w.scale)) if w.offset is None else (w.codes, w.offset + 8 * w.scale)
    grid = torch.stack([w.scale.T, zero.T], -1).bfloat16().contiguous()
    if INTERPRETED:
        packed, multiply = torch._convert_weight_to_int4pack_for_cpu(codes.int(), 8), torch._weight_int4pack_mm_for_cpu
    else:
        pairs = (codes[:, ::2] << 4 | codes[:, 1::2]).to(torch.uint8)
        packed, multiply = torch._convert_weight_to_int4pack(pairs, 8), torch._weight_int4pack_mm
    copies = [(packed.clone(), w.format.group_size, grid.clone()) for _ in weights]
    return lambda turn: multiply(x, *copies[turn])


def _int_mm(x: Tensor, weights: list[qr.QTensor]) -> Call:
    codes = [w.codes.t() for w in weights]
    return lambda turn: torch._int_mm(qr.quantize(x, "int8").codes, codes[turn])


def _scaled_mm(x: Tensor, weights: list[qr.QTensor]) -> Call:
    codes, scale = [w.codes.t() for w in weights], weights[0].scale.t().contiguous()

    def scaled_mm(turn: int) -> Tensor:
        q = qr.quantize(x, "fp8")
        return torch._scaled_mm(q.codes, codes[turn], q.scale, scale, out_dtype=x.dtype)

    return scaled_mm


def _linear(format: str, input_format: str | None, rows: int, target: float | None = None, side: int = 8192) -> Contest:
    rows, side = (min(rows, 32), 256 if "128" in format else 128) if INTERPRETED else (rows, side)
    x, first = _randn(rows, side), qr.quantize(_randn(side, side) * side**-0.5, format)
    weights = [first.clone() for _ in range(TURNS)]
    floats = [w.dequantize() for w in weights]
    peers = {"bf16 F.linear": Peer(lambda: lambda turn: F.linear(x, floats[turn]), target)}
    if first.format.bits == 4 and first.format.group_size and rows <= 32:  # It is a kernel for decoding.
        peers["_weight_int4pack_mm"] = Peer(lambda: _int4pack_mm(x, weights))
    # These two get our fused quantizing, and _int_mm is spared its scaling.
    if format == input_format == "int8":
        scales = qr.quantize(x, "int8").scale * first.scale.T
        peers["_int_mm"] = Peer(lambda: _int_mm(x, weights), 1.0, scales.mul)
    if format == input_format == "fp8":
        peers["_scaled_mm"] = Peer(lambda: _scaled_mm(x, weights), 1.0)
    kernel = qr.explain(x, first, input_format=input_format).kernel
    return Contest(lambda turn: qr.linear(x, weights[turn], input_format=input_format), peers, x @ floats[0].T, kernel)


def _moe(format: str, input_format: str | None, tokens: int, target: float | None = None) -> Contest:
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

    def gated(gate_and_up: Tensor) -> Tensor:
        gate, up = gate_and_up.chunk(2, 1)
        return F.silu(gate) * up

    def grouped_mm(turn: int) -> Tensor:
        return F.grouped_mm(gated(F.grouped_mm(rows[turn], first, offs=ends[turn])), second, offs=ends[turn])

    def weighted_sum(shares: Tensor) -> Tensor:
        return (shares[slots[0].argsort()].view(tokens, _TOP_K, -1) * weights.unsqueeze(-1)).sum(1)

    def ours(turn: int) -> Tensor:
        return qr.moe(x, gate_up, down, ids[turn], weights, input_format=input_format)

    groups = rows[0].tensor_split(ends[0][:-1].tolist())
    expected = weighted_sum(torch.cat([gated(group @ first[e]) @ second[e] for e, group in enumerate(groups)]))
    return Contest(ours, {"bf16 grouped_mm": Peer(lambda: grouped_mm, target, weighted_sum)}, expected, "triton_moe")


_WEIGHT_ONLY = {
    "w4a16": ("uint4-g64", 2.5),
    "w4a16-g128": ("int4-g128", 2.5),
    "w8a16": ("int8", 1.7),
    "fp8": ("fp8", 1.7),
}
_W4A8 = {"w4a8": ("uint4-g64", "int8-g64"), "w4a8-g128": ("int4-g128", "int8"), "w4a8-channel": ("int4", "int8")}
_BLOCK_FP8 = ("fp8-b128x128", "fp8-g128")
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
    # These have no target.
    "w4a16-4096x4096-m1": functools.partial(_linear, "uint4-g64", None, 1, side=4096),
    "w4a16-m4096": functools.partial(_linear, "uint4-g64", None, 4096),
    "w4a8-m1": functools.partial(_linear, *_W4A8["w4a8"], 1),
    **{f"{name}-m4096": functools.partial(_linear, *formats, 4096) for name, formats in _W4A8.items()},
    "block-fp8-m4096": functools.partial(_linear, *_BLOCK_FP8, 4096),
    "moe-block-fp8-m4096": functools.partial(_moe, *_BLOCK_FP8, 4096),
}
