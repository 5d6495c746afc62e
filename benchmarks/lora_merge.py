"""How much of an update survives being added to a quantized weight, by the update's size and rank.

    python benchmarks/lora_merge.py

"kept" is the change's component along the update; "noise" is the rest, relative to the weight.
"""

import warnings

import torch

import qruntime as qr
from qruntime._cli.common import table

SIZES = (0.01, 0.03, 0.1, 0.3)
SIDE = 1024


def merge(format: str, rank: int, size: float) -> str:
    torch.manual_seed(0)
    q = qr.quantize(torch.randn(SIDE, SIDE), format)
    before, update = q.dequantize(), torch.randn(SIDE, rank) @ torch.randn(rank, SIDE)
    update *= size * before.norm() / update.norm()
    with warnings.catch_warnings(record=True, action="always") as warned:
        change = q.add_(update).dequantize() - before
    kept = (change * update).sum() / update.square().sum()
    return f"{kept:.0%} kept, {(change - kept * update).norm() / before.norm():.1%} noise{', warns' if warned else ''}"


if __name__ == "__main__":
    cases = [(format, rank) for rank in (16, SIDE) for format in ("int8", "uint4-g64")]
    rows = [(f"{format}, rank {rank}", *(merge(format, rank, size) for size in SIZES)) for format, rank in cases]
    print(table(("update / weight", *(f"{size:.0%}" for size in SIZES)), rows))
