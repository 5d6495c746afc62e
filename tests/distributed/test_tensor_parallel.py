"""Each function that takes a mesh runs on every rank, and compares with the whole model in the same process."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.testing import assert_close

import qruntime as qr
from qruntime._model.extras import Extras, set_extras
from qruntime.distributed import parallelize
from tests.tensor.transforms import set_transform, transform_weights

MLP_PLAN = {"gate": "colwise", "up": "colwise", "down": "rowwise"}
LLAMA_PLAN = {"[qkv]_proj": "colwise", "o_proj": "rowwise", "gate_proj": "colwise", "up_proj": "colwise"}
LLAMA_PLAN |= {"down_proj": "rowwise", "lm_head": "colwise_gather_output"}


class Mlp(nn.Module):
    def __init__(self, hidden=128, inner=512):
        super().__init__()
        self.gate, self.down, self.up = nn.Linear(hidden, inner), nn.Linear(inner, hidden), nn.Linear(hidden, inner)

    def forward(self, x):
        return self.down(F.silu(self.gate(x)) * self.up(x))


def quantized(model, scheme, input_format=None):
    if scheme:
        qr.quantize_model(model, scheme, input_format=input_format, method="round")
    return model


def held_bytes(model):
    parts = (part for p in model.parameters() for part in (p._contents.packed.parts if hasattr(p, "codes") else [p]))
    return sum(part.untyped_storage().nbytes() for part in parts)


@torch.no_grad()
def mlp_matches(mesh, scheme, input_format, inner):
    whole = quantized(Mlp(inner=inner), scheme, input_format)
    mine = parallelize(copy.deepcopy(whole), mesh, MLP_PLAN)
    for shape in ((1, 128), (2, 9, 128), (128,), (0, 128)):
        x = torch.randn(shape)
        assert_close(mine(x), whole(x))
    assert isinstance(mine.down, nn.Linear) and mine.down.in_features == mine.up.out_features < inner
    if inner % (128 * mesh.size()) == 0:
        assert held_bytes(mine) < (1 / mesh.size() + 0.02) * held_bytes(whole)


@pytest.mark.parametrize("inner", [512, 330])
@pytest.mark.parametrize(
    ("scheme", "input_format"),
    [
        *((scheme, None) for scheme in (None, "w8a16", "w8a8", "w8a8-fp8", "w4a16", "w4a8", "nvfp4")),
        ("fp8-b128x128", "fp8-g128"),
        ("int3-g32", "int8-g64"),
        ("int8", "int8-tensor"),
    ],
)
def test_two_ranks_give_the_mlp_of_one(two_ranks, scheme, input_format, inner):
    two_ranks(mlp_matches, scheme, input_format, inner)


@pytest.mark.full
@pytest.mark.parametrize("inner", [768, 330])
@pytest.mark.parametrize("scheme", ["w8a8", "w4a8"])
def test_three_ranks_give_the_mlp_of_one(three_ranks, scheme, inner):
    three_ranks(mlp_matches, scheme, None, inner)


@torch.inference_mode()
def lone_layers_match(mesh):
    for style in ("colwise_gather_output", "rowwise_split_input"):
        for dtype in (torch.float32, torch.bfloat16):
            whole = quantized(nn.Linear(203, 37, dtype=dtype), "int4-g32", "int8")
            x = torch.randn(5, 203, dtype=dtype)
            x[1], x[2, -1], x[3, 0] = 0, torch.nan, torch.inf
            assert_close(parallelize(copy.deepcopy(whole), mesh, {"": style})(x), whole(x), equal_nan=True)


def test_a_lone_layer_takes_and_returns_whole_tensors(two_ranks):
    two_ranks(lone_layers_match)


def gradients_match(mesh):
    lone = {"gate": "colwise_gather_output", "down": "rowwise_split_input"}
    for plan in (MLP_PLAN, lone):
        whole, x = quantized(Mlp(inner=330), "w4a16"), torch.randn(4, 128, requires_grad=True)
        mine = parallelize(copy.deepcopy(whole), mesh, plan)
        assert_close(*(torch.autograd.grad(model(x).square().sum(), (x, model.down.bias)) for model in (mine, whole)))


def test_gradients_reach_the_input(two_ranks):
    two_ranks(gradients_match)


@torch.no_grad()
def extras_match(mesh):
    whole, x = quantized(Mlp(), "int8", "int8-tensor"), torch.randn(3, 128)
    low_rank = {"down": torch.randn(4, 128) / 8, "up": torch.randn(512, 4) / 8}
    set_transform(whole.up, permutation=torch.randperm(128), **low_rank)
    low_rank = {"down": torch.randn(4, 512) / 8, "up": torch.randn(128, 4) / 8}
    scales = {"input_scale": torch.tensor(0.01), "output_scale": torch.tensor(0.05)}
    set_transform(whole.down, **low_rank)
    set_extras(whole.down, Extras("int8-tensor", **scales))
    assert_close(parallelize(copy.deepcopy(whole), mesh, MLP_PLAN)(x), whole(x))
    set_transform(whole.down, permutation=torch.randperm(512))
    set_extras(whole.down, None)
    with pytest.raises(ValueError, match=r"down cannot be rowwise.*reorders its inputs"):
        parallelize(whole, mesh, MLP_PLAN)


@torch.no_grad()
def transforms_match(mesh, folder):
    whole, x = transform_weights(quantized(Mlp(), "int8", "int8"), "scale rotation factors"), torch.randn(3, 128)
    qr.save(whole, own := f"{folder}/{mesh.get_local_rank()}")
    for mine in (
        parallelize(copy.deepcopy(whole), mesh, MLP_PLAN),
        qr.distributed.load_into(Mlp(), own, mesh, MLP_PLAN),
    ):
        assert_close(mine(x), whole(x))


def test_transforms_are_cut_with_their_weights(two_ranks, tmp_path):
    two_ranks(transforms_match, tmp_path)


def test_what_a_checkpoint_adds_to_a_layer_is_kept_or_refused(two_ranks):
    two_ranks(extras_match)


@torch.no_grad()
def transformers_match(mesh):
    from transformers import GPT2Config, GPT2LMHeadModel, LlamaConfig, LlamaForCausalLM

    # Three key heads of 16, each for two queries: the ranks get two and one, since o_proj's groups are 32 wide.
    sizes = {"hidden_size": 96, "intermediate_size": 160, "num_attention_heads": 6, "num_key_value_heads": 3}
    llama = LlamaForCausalLM(LlamaConfig(vocab_size=101, num_hidden_layers=2, **sizes))
    gpt2 = GPT2LMHeadModel(GPT2Config(vocab_size=101, n_embd=64, n_layer=1, n_head=2))
    ids = torch.randint(101, (2, 7))
    for model, plan in ((llama, LLAMA_PLAN), (gpt2, {"mlp.c_fc": "colwise", "mlp.c_proj": "rowwise"})):
        whole = quantized(model.eval(), "int4-g32")
        assert_close(parallelize(copy.deepcopy(whole), mesh, plan)(ids).logits, whole(ids).logits)
    with pytest.raises(ValueError, match=r"lm_head\.weight is tied"):
        parallelize(gpt2, mesh, {"lm_head": "colwise_gather_output"})


@pytest.mark.full
def test_language_models(two_ranks):
    two_ranks(transformers_match)


def bad_plans_are_refused(mesh):
    model, x = quantized(Mlp(inner=64), "w4a16"), torch.randn(2, 128)
    before = model(x)
    for plan, error, cause in (
        (MLP_PLAN, ValueError, "multiples of 64, is too small for 2 ranks"),
        ({"gate": "colwise", "upp": "colwise"}, ValueError, "no module matches 'upp'"),
        ({"gate": "columns"}, ValueError, "unknown style"),
        ({"gate": "colwise", "g*": "rowwise"}, ValueError, "both colwise and rowwise"),
        ({"down": "colwise", "": "rowwise"}, TypeError, "is for linear layers"),
        ({"gate": "experts"}, TypeError, "not a module of fused experts"),
        ({"gate": "colwise", "up": "rowwise"}, ValueError, r"have \[128, 64\]"),
        (["gate"], TypeError, "a plan maps"),
    ):
        with pytest.raises(error, match=cause):
            parallelize(model, mesh, plan)
    assert torch.equal(model(x), before)
    with pytest.raises(TypeError, match="must be a DeviceMesh"):
        parallelize(model, None, MLP_PLAN)
    grid = init_device_mesh("cpu", (1, 2), mesh_dim_names=("dp", "tp"))
    with pytest.raises(ValueError, match="one dimension"):
        parallelize(model, grid, MLP_PLAN)
    assert_close(parallelize(model, grid["tp"], {"up": "colwise_gather_output"})(x), before)
    with pytest.raises(ValueError, match="up is already parallel"):
        parallelize(model, mesh, {"up": "colwise"})


def test_a_bad_plan_leaves_the_model_as_it_was(two_ranks):
    two_ranks(bad_plans_are_refused)


@torch.no_grad()
def compiled_matches(mesh):
    for scheme in ("w4a8", "w8a8"):
        whole, x = quantized(Mlp(), scheme), torch.randn(3, 128)
        mine = parallelize(copy.deepcopy(whole), mesh, MLP_PLAN)
        assert_close(torch.compile(mine, backend="aot_eager", fullgraph=True)(x), whole(x))


@pytest.mark.full
def test_a_parallel_mlp_compiles_whole(two_ranks):
    two_ranks(compiled_matches)
