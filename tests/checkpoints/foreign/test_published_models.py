"""What published checkpoints do with a whole model: spare tensors, other names, other shapes of experts."""

import json

import pytest
import torch
import transformers as tf
from safetensors.torch import load_file

import qruntime as qr
from tests.checkpoints.foreign import variants
from tests.checkpoints.foreign.files import fp8, relative_error, scales, spread, write
from tests.checkpoints.foreign.models import write_model
from tests.checkpoints.helpers import edit_json, formats, output, rewrite
from tests.model.zoo import SIZES, language_model

INPUTS = dict(input_ids=torch.arange(3, 21).view(2, 9))
ATTENTION = "model.layers.0.self_attn"


def add_tensors(folder, tensors):
    rewrite(folder / "model.safetensors", lambda stored: stored.update(tensors))


def add_settings(folder, **values):
    file = folder / "config.json"
    edit_json(file, quantization_config=json.loads(file.read_text())["quantization_config"] | values)


@pytest.mark.parametrize(
    ("name", "settings", "tensors"),
    [
        ("compressed_tensors_nvfp4", dict(kv_cache_scheme=dict(num_bits=8, type="float")), ["k_scale", "v_scale"]),
        ("compressed_tensors_nvfp4", dict(sparsity_config=dict(format="dense", global_sparsity=0.15)), []),
        ("block_fp8", dict(kv_cache_scheme="static", store_dtype="fp8"), ["kv_scale"]),
        ("modelopt", dict(kv_cache_quant_algo="FP8"), ["k_proj.k_scale", "v_proj.v_scale"]),
    ],
)
def test_scales_of_the_cache_and_statistics_are_dropped(tmp_path, name, settings, tensors):
    twin = write_model(name, tmp_path)
    add_settings(tmp_path, **settings)
    add_tensors(tmp_path, {f"{ATTENTION}.{each}": scales() for each in tensors})
    assert relative_error(output(qr.load(tmp_path), INPUTS), output(twin, INPUTS)) < 1e-5
    add_tensors(tmp_path, {f"{ATTENTION}.k_rotation": scales()})
    with pytest.raises(qr.CheckpointError, match="k_rotation"):
        qr.load(tmp_path)


def test_kimi_with_a_prediction_layer(tmp_path):
    twin = language_model("deepseek_v3")
    twin.save_pretrained(tmp_path)
    edit_json(tmp_path / "config.json", model_type="kimi_k2", num_nextn_predict_layers=1)
    last = {key: t for key, t in load_file(tmp_path / "model.safetensors").items() if ".layers.1." in key}
    add_tensors(tmp_path, {key.replace(".layers.1.", ".layers.2."): t.clone() for key, t in last.items()})
    with pytest.raises(qr.CheckpointError, match=r"layers\.2"):  # So far, it is a block that the config lacks.
        qr.load(tmp_path)
    own = ("enorm", "hnorm", "eh_proj", "embed_tokens", "shared_head.norm", "shared_head.head")
    add_tensors(tmp_path, {f"model.layers.2.{name}.weight": torch.ones(64) for name in own})
    assert relative_error(output(qr.load(tmp_path), INPUTS), output(twin, INPUTS)) < 1e-6


@pytest.mark.parametrize(("width", "block"), [(32, (16, 16)), (64, (32, 32)), (32, (32, 64)), (40, (32, 16))])
def test_qwen3_vls_transposed_experts(tmp_path, width, block):
    """With a width of 32 `gate_up_proj` is square, and with 64 `down_proj`."""
    text = SIZES | dict(num_hidden_layers=1, num_experts=4, num_experts_per_tok=2, moe_intermediate_size=width)
    text["rope_parameters"] = dict(rope_type="default", rope_theta=1e4, mrope_section=[4, 2, 2])
    vision = dict(depth=1, hidden_size=16, intermediate_size=16, num_heads=2, out_hidden_size=64, patch_size=2)
    vision |= dict(num_position_embeddings=4, deepstack_visual_indexes=[])
    twin = tf.Qwen3VLMoeForConditionalGeneration(tf.Qwen3VLMoeConfig(text_config=text, vision_config=vision)).eval()
    twin.save_pretrained(tmp_path)
    tensors = {}
    for name, weight in twin.named_parameters():
        if ".experts." in name:
            (count, rows, columns), q = weight.shape, fp8(*weight.shape)
            scale = scales(count, -(-rows // block[0]), -(-columns // block[1])) / 10
            weight.data = q.float() * spread(scale, q.shape, block)
            tensors |= {name: q.mT.contiguous(), f"{name}_scale_inv": scale.mT.contiguous()}
    add_tensors(tmp_path, tensors)
    edit_json(tmp_path / "config.json", quantization_config=dict(quant_method="fp8", weight_block_size=block))
    model = qr.load(tmp_path)
    assert len(formats(model)) == 2 and relative_error(output(model, INPUTS), output(twin, INPUTS)) < 1e-5


@pytest.mark.parametrize("name", ["llama", "qwen3_moe"])
def test_mlx_packs_embeddings_and_stacks_of_experts(tmp_path, name):
    twin, tensors = language_model(name, num_hidden_layers=1, intermediate_size=64, moe_intermediate_size=32), {}
    twin.save_pretrained(tmp_path)
    for key, weight in twin.named_parameters():
        if weight.dim() == 1 or key.endswith("mlp.gate.weight"):
            tensors[key] = weight.detach()
            continue
        stored = variants.mlx(4, shape=weight.flatten(0, -2).shape)
        weight.data, (parent, _, leaf) = stored.weight.view(weight.shape), key.rpartition(".")
        pieces = {"gate_up_proj": [".gate_proj", ".up_proj"], "down_proj": [".down_proj"], "weight": [""]}[leaf]
        for part, values in stored.tensors.items():
            for piece, rows in zip(pieces, values.view(*weight.shape[:-1], -1).chunk(len(pieces), -2), strict=True):
                tensors[f"{parent.replace('experts', 'switch_mlp')}{piece}.{part}"] = rows
    edit_json(tmp_path / "config.json", quantization=stored.config, quantization_config=stored.config)
    model = qr.load(write(tmp_path, tensors, prefix="", metadata=stored.metadata))
    assert isinstance(model.model.embed_tokens.weight, qr.QTensor) and isinstance(model.lm_head.weight, qr.QTensor)
    assert relative_error(output(model, INPUTS), output(twin, INPUTS)) < 1e-5
    qr.save(model, tmp_path / "ours")
    assert torch.equal(output(qr.load(tmp_path / "ours"), INPUTS), output(model, INPUTS))
