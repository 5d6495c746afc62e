"""A tensor-parallel MLP and an expert-parallel MoE block, with each rank loading only its own share.

    torchrun --standalone --nproc-per-node 2 examples/distributed.py [--device cuda]

The device decides how the ranks talk: gloo on the CPU, NCCL on cuda, HCCL on npu.
"""

import argparse
import gc
import tempfile

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh

import qruntime as qr

HIDDEN, EXPERTS, TOP_K = 512, 8, 2
PLAN = {"mlp.0": "colwise", "mlp.2": "rowwise", "experts": "experts"}


def build() -> nn.ModuleDict:
    mlp = nn.Sequential(nn.Linear(HIDDEN, 4 * HIDDEN), nn.GELU(), nn.Linear(4 * HIDDEN, HIDDEN))
    return nn.ModuleDict({"mlp": mlp, "experts": qr.nn.Experts(EXPERTS, HIDDEN, HIDDEN // 2)})


def size(model: nn.Module) -> int:
    return sum(parameter.nbytes for parameter in model.parameters())


@torch.no_grad()
def main(device: str) -> None:
    dist.init_process_group(dist.get_default_backend_for_device(device))
    mesh = init_device_mesh(device, (dist.get_world_size(),))  # This also gives each rank its own device.
    dtype = torch.float32 if device == "cpu" else torch.bfloat16

    # A real program has a checkpoint already. This one makes its own, and keeps the whole model to compare with.
    torch.manual_seed(0)
    whole = build().to(dtype)
    qr.quantize_model(whole, "w4a16")
    with tempfile.TemporaryDirectory() as folder:
        qr.save(whole, folder)
        with torch.device("meta"):
            mine = build().to(dtype)
        qr.distributed.load_into(mine, folder, mesh, PLAN)
    whole, mine = whole.to(device), mine.to(device)

    # In tensor parallelism every rank has the same tokens.
    x = torch.randn(16, HIDDEN).to(device, dtype)
    mlp_error = (mine["mlp"](x) - whole["mlp"](x)).abs().max()

    # In expert parallelism each has its own, and any number of them.
    torch.manual_seed(1 + dist.get_rank())
    x = torch.randn(8 + dist.get_rank(), HIDDEN).to(device, dtype)
    weights, ids = torch.randn(len(x), EXPERTS).to(device).softmax(-1).topk(TOP_K)
    moe_error = (mine["experts"](x, ids, weights) - whole["experts"](x, ids, weights)).abs().max()

    print(
        f"rank {dist.get_rank()} holds {size(mine) / size(whole):.0%} of the weights, "
        f"and differs from one process by {mlp_error:.1e} (MLP) and {moe_error:.1e} (MoE)"
    )
    dist.destroy_process_group()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", default="cpu", help="cpu, cuda or npu (default: cpu)")
    main(parser.parse_args().device)
    # The sharded layers keep the group's threads alive, and those can abort a Python that is already shutting down.
    gc.collect()
