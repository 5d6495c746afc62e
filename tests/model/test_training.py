"""QLoRA from start to end: training, merging, unmerging, and the way back to floats."""

import copy
import functools
import json
import pickle

import diffusers
import peft
import pytest
import torch
import transformers as tf
from torch import nn
from torch.testing import assert_close

import qruntime as qr
from tests.checkpoints.helpers import add_extras, float_model, formats, output, quantized_model
from tests.model.zoo import language_model
from tests.tensor.transforms import ALL, transform_weights

pytestmark = pytest.mark.filterwarnings("error:most of a change", "ignore:fan_in_fan_out", "ignore:.*tie_word_embed")


def by_data(parameters):
    for p in parameters:
        p.data -= 1e-3 * p.grad


STEPS = {
    "adamw": lambda parameters: torch.optim.AdamW(parameters, 1e-4).step,
    "foreach": lambda parameters: torch.optim.SGD(parameters, 1e-3, momentum=0.9, foreach=True).step,
    "fused": lambda parameters: torch.optim.Adam(parameters, 1e-4, fused=True).step,
    "by data": lambda parameters: lambda: by_data(parameters),
}


@pytest.mark.parametrize("how", ["unfrozen", "never frozen"])
@pytest.mark.parametrize("name", STEPS)
def test_a_trainable_weight_learns_as_a_float_one(name, how):
    model, x = nn.Sequential(nn.Embedding(9, 32), nn.Linear(32, 9, bias=False)), torch.arange(9)
    model[1].weight = model[0].weight
    qr.quantize_model(model, "w4a16")
    twin = qr.dequantize_model(copy.deepcopy(transform_weights(model, ALL)))
    if how == "never frozen":
        model[0].weight = model[1].weight = nn.Parameter(model[0].weight.clone())
    seen = []
    for each in (model.requires_grad_(), twin):
        each[0].weight.register_hook(seen.append)
        step = STEPS[name](list(each.parameters()))
        for _ in range(3):
            each.zero_grad()
            (loss := each(x).square().mean()).backward()
            step()
    assert loss > 0 and len(seen) == 6 and model[0].weight is model[1].weight
    assert_close(model[0].weight, twin[0].weight)


def test_taking_gradients_leaves_a_model_quantized():
    model, inputs = quantized_model("llama")
    before = formats(model)
    model.requires_grad_()(**inputs)[0].sum().backward()
    assert all(p.grad is not None for p in model.parameters())
    model.requires_grad_(False).to("cpu").state_dict()
    assert formats(model) == before


@pytest.mark.parametrize("steps", [0, 3])
def test_a_classifier_trains_and_comes_back_from_its_adapter(steps, tmp_path):
    config = language_model("llama").config
    config.pad_token_id = 0
    model, ids = tf.AutoModelForSequenceClassification.from_config(config).eval(), torch.randint(3, 96, (4, 8))
    qr.quantize_model(model, "w4a16", method="round")
    fresh, tuned = copy.deepcopy(model), peft.get_peft_model(model, peft.LoraConfig(task_type="SEQ_CLS")).to("cpu")
    optimizer, losses = torch.optim.AdamW([p for p in tuned.parameters() if p.requires_grad], 1e-3), []
    for _ in range(steps):
        optimizer.zero_grad()
        losses.append(tuned(ids, labels=torch.tensor([0, 1, 1, 0])).loss)
        losses[-1].backward()
        optimizer.step()
    assert losses == sorted(losses, reverse=True)
    tuned.save_pretrained(tmp_path)
    assert_close(peft.PeftModel.from_pretrained(fresh, tmp_path)(ids).logits, tuned(ids).logits)


TARGETS = {
    "llama": dict(target_modules=["v_proj", "down_proj"]),
    "gpt2": dict(target_modules=["c_attn"]),
    "unet": dict(target_modules=["to_q", "conv1"]),
    "mixtral": dict(target_modules=[], target_parameters=["experts.gate_up_proj", "experts.down_proj"]),
}


def with_adapter(name):
    """It moves each weight by a few percent, as training does."""
    model, inputs = quantized_model(name, "w4a16")
    base, config = output(model, inputs), peft.LoraConfig(r=4, lora_alpha=0.2, init_lora_weights=False, **TARGETS[name])
    return model, config, inputs, base


@pytest.mark.parametrize("safe", [False, True])
@pytest.mark.parametrize("name", TARGETS)
def test_merging_into_4_bits_keeps_the_adapter_and_unmerging_restores_every_bit(name, safe, tmp_path):
    model, config, inputs, base = with_adapter(name)
    before, tuned = copy.deepcopy(model), peft.get_peft_model(model, config).eval()
    adapted = output(tuned, inputs)
    tuned.merge_adapter(safe_merge=safe)
    assert (output(tuned, inputs) - adapted).norm() < 0.01 * (base - adapted).norm()
    tuned.unmerge_adapter()
    restored = copy.deepcopy(tuned).unload()
    assert all(torch.equal(p, before.get_parameter(key)) for key, p in restored.named_parameters())
    merged = tuned.merge_and_unload(safe_merge=safe)
    assert formats(merged) == formats(before)
    merged.save_pretrained(tmp_path)
    assert torch.equal(output(qr.load(tmp_path), inputs), output(merged, inputs))


def tuned_layer(layer, config, dtype=torch.float32):
    """A quantized layer whose adapter has moved a little from where it began."""
    model = torch.nn.Sequential(layer).to(dtype)
    qr.quantize_model(model, "uint4-g32", embeddings=True, method="round")
    base, tuned = copy.deepcopy(model), peft.get_peft_model(model, config).eval()
    for parameter in (p for p in tuned.parameters() if p.requires_grad):
        parameter.data += 0.03 * torch.randn_like(parameter) * (parameter.abs().mean() if parameter.any() else 1)
    return base, tuned


LAYERS = {
    "linear": lambda: (torch.nn.Linear(128, 96), torch.randn(64, 128)),
    "conv": lambda: (torch.nn.Conv2d(32, 48, 3), torch.randn(2, 32, 6, 6)),
    "embedding": lambda: (torch.nn.Embedding(96, 64), torch.arange(96)),
}
DORA = functools.partial(peft.LoraConfig, r=8, use_dora=True)
ADAPTERS = [
    *((DORA, layer) for layer in LAYERS),
    (functools.partial(peft.LoraConfig, r=80), "linear"),
    (functools.partial(peft.IA3Config, feedforward_modules=[]), "linear"),
    (functools.partial(peft.IA3Config, feedforward_modules=["0"]), "linear"),
    (peft.LoKrConfig, "linear"),
]


@pytest.mark.parametrize("safe", [False, True])
@pytest.mark.parametrize(("adapter", "layer"), ADAPTERS)
@torch.no_grad()
def test_a_merge_keeps_the_effect_of_any_adapter(adapter, layer, safe):
    layer, x = LAYERS[layer]()
    base, tuned = tuned_layer(layer, adapter(target_modules=["0"]))
    adapted, effect = tuned(x), (tuned(x) - base(x)).norm()
    tuned.merge_adapter(safe_merge=safe)
    assert (tuned(x) - adapted).norm() < 0.02 * effect and torch.equal(layer.weight.codes, base[0].weight.codes)
    assert adapter is not DORA or layer.weight._contents.transform.up.shape[1] == 8
    tuned.unmerge_adapter()
    assert (tuned.unload()(x) - base(x)).norm() < 0.02 * effect


@torch.no_grad()
def test_a_dora_merge_in_bf16_is_as_good_as_a_float_one():
    layer, x = LAYERS["linear"]()
    _, tuned = tuned_layer(layer, DORA(target_modules=["0"]), torch.bfloat16)
    exact, floats = copy.deepcopy(tuned).float()(x), qr.dequantize_model(copy.deepcopy(tuned))
    ours, theirs = ((each.merge_and_unload().float()(x) - exact).norm() for each in (tuned, floats))
    assert ours < theirs and layer.weight._contents.transform.up.shape[1] <= 8


@torch.no_grad()
def test_a_merge_that_would_lose_its_adapter_raises_and_changes_nothing(monkeypatch):
    monkeypatch.setattr("qruntime._quant.low_rank.MAX_RANK", 16)
    layer, x = LAYERS["linear"]()
    _, tuned = tuned_layer(layer, peft.LoKrConfig(target_modules=["0"]))
    adapted = tuned(x)
    with pytest.raises(RuntimeError, match="dequantize_model"):
        tuned.merge_and_unload()
    assert torch.equal(tuned(x), adapted)


def test_diffusers_fuses_and_unfuses():
    sizes = dict(num_layers=1, num_single_layers=1, num_attention_heads=2, attention_head_dim=16, in_channels=16)
    model = diffusers.FluxTransformer2DModel(
        **sizes, joint_attention_dim=16, pooled_projection_dim=16, axes_dims_rope=(4, 4, 8)
    )
    inputs = dict(
        hidden_states=torch.randn(1, 4, 16), encoder_hidden_states=torch.randn(1, 3, 16), timestep=torch.ones(1)
    )
    inputs |= dict(pooled_projections=torch.randn(1, 16), img_ids=torch.zeros(4, 3), txt_ids=torch.zeros(3, 3))
    qr.quantize_model(model, "w4a16", method="round")
    base = output(model, inputs)
    model.add_adapter(peft.LoraConfig(r=4, lora_alpha=0.2, init_lora_weights=False, target_modules=["to_q", "to_v"]))
    adapted = output(model, inputs)
    model.fuse_lora(safe_fusing=True)
    assert (output(model, inputs) - adapted).norm() < 0.01 * (base - adapted).norm()
    model.unfuse_lora()
    model.unload_lora()
    assert torch.equal(output(model, inputs), base)


@pytest.mark.parametrize("name", ["plain", "gpt2", "mixtral", "gpt_oss", "unet"])
def test_dequantizing_gives_a_plain_float_model(name, tmp_path):
    model, inputs = quantized_model(name, "w4a16")
    expected, twin = output(transform_weights(model, "order factors"), inputs), float_model(name)[0]
    if name == "plain":
        add_extras(model.last)
        assert qr.dequantize_model(model) is model
    else:
        assert model.dequantize() is model
        assert_close(output(model, inputs), expected, atol=1e-3, rtol=1e-3)
        model.save_pretrained(tmp_path)
        assert "quantization_config" not in json.loads((tmp_path / "config.json").read_text())
        assert_close(output(type(model).from_pretrained(tmp_path), inputs), expected, atol=1e-3, rtol=1e-3)
        assert b"qruntime" not in pickle.dumps(model)
    assert [type(module) for module in model.modules()] == [type(module) for module in twin.modules()]
    assert [(type(p), p.requires_grad) for p in model.parameters()] == [(nn.Parameter, True) for _ in twin.parameters()]
