"""A rank reads only its own share of a checkpoint, and computes what the whole model does."""

import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import qruntime as qr
from qruntime._checkpoints.files.tensor_files import StoredTensor
from qruntime.distributed import load, load_into

ATTENTION = {"[qkv]_proj": "colwise", "o_proj": "rowwise"}
DENSE = ATTENTION | {"gate_proj": "colwise", "up_proj": "colwise", "down_proj": "rowwise"}
SPARSE = ATTENTION | {"experts": "experts"}


def block():
    mlp = nn.Sequential(nn.Linear(256, 1024), nn.GELU(), nn.Linear(1024, 256))
    return nn.ModuleDict({"mlp": mlp, "experts": qr.nn.Experts(4, 256, 128, bias=True)})


@torch.no_grad()
def half_is_read(mesh, folder):
    whole, sizes, read = qr.load_into(block(), folder), [], StoredTensor.read

    def counting_read(*arguments):
        tensor = read(*arguments)
        sizes.append(tensor.nbytes)
        return tensor

    with torch.device("meta"):
        mine = block()
    with mock.patch.object(StoredTensor, "read", counting_read):
        load_into(mine, folder, mesh, {"mlp.0": "colwise", "mlp.2": "rowwise", "experts": "experts"})
    assert 0.49 < sum(sizes) / (folder / "model.safetensors").stat().st_size < 0.51
    assert 0.49 < sum(p.nbytes for p in mine.parameters()) / sum(p.nbytes for p in whole.parameters()) < 0.51
    x, routes = torch.randn(6, 256), (torch.randint(4, (6, 2)), torch.rand(6, 2))
    assert_close(mine.mlp(x), whole.mlp(x))
    assert_close(mine.experts(x, *routes), whole.experts(x, *routes))


@pytest.mark.parametrize("scheme", ["w4a8", "w8a8", "int3-g32", "fp8-b128x128", None])
def test_each_of_two_ranks_reads_and_holds_half(two_ranks, tmp_path, scheme):
    model = block()
    if scheme:
        qr.quantize_model(model, scheme, method="round")
    qr.save(model, tmp_path)
    two_ranks(half_is_read, tmp_path)


@torch.no_grad()
def logits_match(mesh, folder, plan):
    ids, whole = torch.arange(9).unsqueeze(0), qr.load(folder, dtype=torch.float32)
    mine = load(folder, mesh, plan, dtype=torch.float32)
    assert_close(mine(ids).logits, whole(ids).logits)
    assert sum(p.nbytes for p in mine.parameters()) < sum(p.nbytes for p in whole.parameters())


@pytest.mark.full
def test_a_transformers_model(two_ranks, tmp_path):
    from transformers import MixtralConfig, MixtralForCausalLM

    sizes = {"hidden_size": 128, "intermediate_size": 64, "num_attention_heads": 4, "num_key_value_heads": 2}
    model = MixtralForCausalLM(MixtralConfig(vocab_size=101, num_hidden_layers=1, num_local_experts=3, **sizes))
    qr.quantize_model(model, "w4a16", method="round")
    qr.save(model, tmp_path)
    two_ranks(logits_match, tmp_path, SPARSE | {"lm_head": "colwise_gather_output"})


@pytest.mark.parametrize(
    ("name", "plan"),
    [("awq", DENSE), ("sdnq", DENSE), ("compressed_tensors_nvfp4", DENSE), ("compressed_tensors_int4", SPARSE)],
)
@pytest.mark.full
def test_checkpoints_of_other_libraries(two_ranks, tmp_path, name, plan):
    from tests.checkpoints.foreign.models import write_model  # The ranks import this file, and need none of that.

    write_model(name, tmp_path)
    two_ranks(logits_match, tmp_path, plan)


def test_the_example_starts_with_torchrun():
    example = Path(__file__).parents[2] / "examples" / "distributed.py"
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
    loopback = ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    variables = os.environ | {"GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0"}
    done = subprocess.run([*torchrun, *loopback, example], env=variables, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    assert all(f"rank {rank} holds 50% of the weights" in done.stdout for rank in range(2)), done.stdout
