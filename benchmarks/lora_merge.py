"""How much of a LoRA update survives merging into a quantized weight, by the update's size.

    python benchmarks/lora_merge.py

"kept" is the merged change's component along the update; "noise" is the rest, relative to the weight.
"""

import torch

import qruntime as qr
from qruntime._cli.common import table

SIZES = (0.01, 0.03, 0.1, 0.3)


def merge(format: str, size: float) -> str:
    torch.manual_seed(0)
    q = qr.quantize(torch.randn(1024, 1024), format)
    before, update = q.dequantize(), torch.randn(1024, 16) @ torch.randn(16, 1024)
    update *= size * before.norm() / update.norm()
    change = q.add_(update).dequantize() - before
    kept = (change * update).sum() / update.square().sum()
    return f"{kept:.0%} kept, {(change - kept * update).norm() / before.norm():.1%} noise"


if __name__ == "__main__":
    rows = [(format, *(merge(format, size) for size in SIZES)) for format in ("int8", "uint4-g64")]
    print(table(("update / weight", *(f"{size:.0%}" for size in SIZES)), rows))
