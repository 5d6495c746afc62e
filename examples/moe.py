"""A mixture-of-experts block of one's own, quantized. The same code runs on any device.

python examples/moe.py [cpu | cuda | npu]
"""

import sys

import torch
from torch import Tensor, nn

import qruntime as qr


class MoeBlock(nn.Module):
    def __init__(self, hidden_size: int = 512, intermediate_size: int = 256, experts: int = 16, top_k: int = 2) -> None:
        super().__init__()
        self.top_k = top_k
        self.router = nn.Linear(hidden_size, experts, bias=False)
        self.experts = qr.nn.Experts(experts, hidden_size, intermediate_size)

    def forward(self, x: Tensor) -> Tensor:
        logits, ids = self.router(x).topk(self.top_k)
        return self.experts(x, ids, logits.softmax(-1))


@torch.no_grad()
def main(device: str = "cpu") -> None:
    torch.manual_seed(0)
    block = MoeBlock().to(device, torch.bfloat16)
    x = torch.randn(4, 32, 512).to(device, torch.bfloat16)
    exact = block(x).float()

    print(qr.quantize_model(block, "w8a8"))
    print(f"relative error: {(block(x).float() - exact).norm() / exact.norm():.3f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
