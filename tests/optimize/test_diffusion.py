"""Diffusion transformers on the native path."""

import pytest
import torch

import qruntime as qr
from tests.optimize.families import errors, falls_back, native_calls, optimized_and_plain, randomized

diffusers = pytest.importorskip("diffusers")

HEADS = dict(num_attention_heads=2, attention_head_dim=24, num_layers=2)
JOINT = HEADS | dict(in_channels=16, joint_attention_dim=32, axes_dims_rope=(4, 10, 10))
WAN = HEADS | dict(in_channels=4, out_channels=4, text_dim=32, freq_dim=16, ffn_dim=64)
FP32_ERROR = 2**-16


def flux():
    model = diffusers.FluxTransformer2DModel(
        **JOINT, num_single_layers=2, pooled_projection_dim=8, guidance_embeds=True
    )
    inputs = dict(hidden_states=torch.randn(3, 400, 16), encoder_hidden_states=torch.randn(3, 9, 32))
    inputs |= dict(pooled_projections=torch.randn(3, 8), timestep=torch.rand(3), guidance=torch.rand(3))
    return model, inputs | dict(img_ids=torch.randint(40, (400, 3)), txt_ids=torch.zeros(9, 3))


def qwen_image(**options):
    inputs = dict(hidden_states=torch.randn(2, 82, 16), encoder_hidden_states=torch.randn(2, 9, 32))
    inputs |= dict(timestep=torch.rand(2), img_shapes=[[(1, 7, 10), (1, 3, 4)]] * 2)
    inputs["encoder_hidden_states_mask"] = (torch.arange(9) < torch.tensor([[9], [4]])).long()
    return diffusers.QwenImageTransformer2DModel(**JOINT, out_channels=4, **options), inputs


def wan(timesteps=(2,), **options):
    inputs = dict(hidden_states=torch.randn(2, 4, 3, 10, 12), timestep=torch.randint(1000, timesteps))
    inputs["encoder_hidden_states"] = torch.randn(2, 512 if options else 9, 32)
    inputs["encoder_hidden_states_image"] = torch.randn(2, 5, 8) if options else None
    return diffusers.WanTransformer3DModel(**WAN, **options), inputs


MODELS = {
    "flux": flux,
    "qwen-image": qwen_image,
    "qwen-image edit": lambda: qwen_image(zero_cond_t=True),
    "wan": wan,
    "wan with a time step for each token": lambda: wan((2, 90)),
    "wan from an image": lambda: wan(image_dim=8, added_kv_proj_dim=48),
}


def prepared(name, scheme="w8a16"):
    model, inputs = MODELS[name]()
    qr.quantize_model(randomized(model), scheme, method="round")
    return *optimized_and_plain(model), inputs


def largest_error(model, plain, inputs, native=True):
    with native_calls() as calls, falls_back(not native):
        found, expected = model(**inputs).sample, plain(**inputs).sample
    assert bool(calls) == native
    return errors(found.flatten(1), expected.flatten(1)).max()


@pytest.mark.parametrize("name", MODELS)
def test_matches_its_own_forward(name):
    assert largest_error(*prepared(name)) < FP32_ERROR


@pytest.mark.parametrize("name", ["flux", "wan from an image"])
def test_fused_projections_int8_inputs_and_16_bits(name):
    model, plain, inputs = prepared(name, "w8a8")
    for each in (model, plain):
        each.fuse_qkv_projections()
        each.bfloat16()
    inputs = {key: x.bfloat16() if x.is_floating_point() else x for key, x in inputs.items()}
    assert largest_error(model, plain, inputs) < 8 / 127


def test_unmerged_loras_follow_the_calls_scale():
    peft = pytest.importorskip("peft")
    model, plain, inputs = prepared("flux")
    layers = ["to_q", "add_k_proj", "proj_mlp", "proj_out", "norm1.linear", "x_embedder"]
    for each in (model, plain):
        torch.manual_seed(1)
        each.add_adapter(peft.LoraConfig(r=4, target_modules=layers, init_lora_weights=False))
    for scale in (1.0, 0.5, 1.0):
        assert largest_error(model, plain, inputs | {"joint_attention_kwargs": {"scale": scale}}) < FP32_ERROR
    adapted = model(**inputs).sample
    for each in (model, plain):
        each.disable_adapters()
    assert largest_error(model, plain, inputs) < FP32_ERROR
    assert errors(model(**inputs).sample, adapted).min() > 0.01


def test_a_controlnet_and_what_falls_back(monkeypatch):
    model, plain, inputs = prepared("flux")
    samples = {f"controlnet_{kind}_samples": [torch.randn(3, 400, 48)] for kind in ("block", "single_block")}
    assert largest_error(model, plain, inputs | samples) < FP32_ERROR
    masked = inputs | {"joint_attention_kwargs": {"attention_mask": torch.rand(3, 1, 409, 409) < 0.5}}
    assert largest_error(model, plain, masked, native=False) == 0
    kind = type(model.transformer_blocks[0].attn.processor)
    usual = kind.__call__
    monkeypatch.setattr(kind, "__call__", lambda self, layer, x, *more: usual(self, layer, -x, *more))
    assert largest_error(model, plain, inputs, native=False) == 0
