"""Each function that takes a mesh runs on every rank, with tokens of its own."""

import copy

import pytest
import torch
from torch.testing import assert_close

import qruntime as qr
from qruntime.distributed import moe, parallelize, shard
from qruntime.nn import Experts
from tests.tensor.transforms import set_transform

ROUTINGS = ["even", "the last rank receives nothing", "the first rank has no tokens", "no tokens", "invalid ids"]


def block(experts, scheme):
    layer = Experts(experts, 128, 64, bias=True)
    if scheme:
        qr.quantize_model(layer, scheme, method="round")
    return layer


def tokens(mesh, experts, routing):
    rank = mesh.get_local_rank()
    torch.manual_seed(1 + rank)
    count = 0 if routing == "no tokens" or (routing, rank) == ("the first rank has no tokens", 0) else 5 + 4 * rank
    low, high = {"the last rank receives nothing": (0, 2), "invalid ids": (-2, experts + 2)}.get(routing, (0, experts))
    return torch.randn(count, 128), torch.randint(low, high, (count, 3)), torch.rand(count, 3)


@torch.no_grad()
def block_matches(mesh, experts, scheme, routing):
    whole = block(experts, scheme)
    mine = parallelize(copy.deepcopy(whole), mesh, {"": "experts"})
    inputs = tokens(mesh, experts, routing)
    assert_close(mine(*inputs), whole(*inputs))
    for name, part in mine.named_parameters():
        assert part.nbytes * experts <= -(-experts // mesh.size()) * whole.get_parameter(name).nbytes


@pytest.mark.parametrize("routing", ROUTINGS)
@pytest.mark.parametrize(("experts", "scheme"), [(8, "w4a8"), (8, "w8a8"), (5, "w4a16"), (4, None)])
def test_two_ranks_give_the_block_of_one(two_ranks, experts, scheme, routing):
    two_ranks(block_matches, experts, scheme, routing)


@pytest.mark.full
@pytest.mark.parametrize("routing", ROUTINGS)
def test_three_ranks_give_the_block_of_one(three_ranks, routing):
    three_ranks(block_matches, 7, "w4a8", routing)


@torch.no_grad()
def function_matches(mesh):
    whole = dict(block(5, "w8a16").named_parameters())
    mine = {name: shard(tensor, 0, mesh.get_local_rank(), mesh.size()) for name, tensor in whole.items()}
    x, ids, weights = tokens(mesh, 5, "invalid ids")
    options = {"x": x, "topk_ids": ids.int(), "topk_weights": weights, "activation": "gelu", "input_format": "int8"}
    assert_close(moe(**mine, **options, mesh=mesh, experts=5), qr.moe(**whole, **options))
    with pytest.raises(ValueError, match="of 5 experts, but gate_up has the shape"):
        moe(**whole, **options, mesh=mesh, experts=5)


def test_the_function(two_ranks):
    two_ranks(function_matches)


def gradients_match(mesh, routing):
    whole = block(4, "w8a16")
    mine = parallelize(copy.deepcopy(whole), mesh, {"": "experts"})
    x, ids, weights = tokens(mesh, 4, routing)
    leaves = (x.requires_grad_(), weights.requires_grad_())
    assert_close(*(torch.autograd.grad(model(x, ids, weights).square().sum(), leaves) for model in (mine, whole)))


@pytest.mark.parametrize("routing", ROUTINGS[:3])
def test_gradients_travel_back(two_ranks, routing):
    two_ranks(gradients_match, routing)


@torch.no_grad()
def mixtral_matches(mesh):
    from transformers import MixtralConfig, MixtralForCausalLM

    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2, "num_key_value_heads": 2}
    whole = MixtralForCausalLM(MixtralConfig(vocab_size=101, num_hidden_layers=2, num_local_experts=4, **sizes)).eval()
    with pytest.raises(ValueError, match="has to be quantized before"):
        parallelize(whole, mesh, {"experts": "experts"})
    qr.quantize_model(whole, "w4a16", method="round")
    orders = torch.rand(4, 64).argsort()  # As GPTQ's activation order gives each expert.
    set_transform(whole.model.layers[1].mlp.experts, "down_proj", permutation=orders)
    mine = parallelize(copy.deepcopy(whole), mesh, {"experts": "experts"})
    ids = torch.arange(3 + mesh.get_local_rank()).unsqueeze(0) + 10 * mesh.get_local_rank()
    assert_close(mine(ids).logits, whole(ids).logits)


@pytest.mark.full
def test_a_language_model(two_ranks):
    two_ranks(mixtral_matches)
