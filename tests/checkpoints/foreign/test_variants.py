"""Each layout of one layer. What leaves its numbers alone does not stop a load, and the rest is applied or refused."""

import json

import pytest
import torch

import qruntime as qr
from tests.checkpoints.foreign.files import check_linear, json_tensor, load_layer, scales
from tests.checkpoints.foreign.variants import VARIANTS

WITH_CONFIGS = ["auto_round_gptq", "awq_symmetric", "fp8_pairs", "gptq_3", "mlx_4", "modelopt_NVFP4", "sdnq_convrot"]
WITH_CONFIGS += ["torchao_int4"]


@pytest.mark.parametrize("name", VARIANTS)
def test_it_opens_exactly_and_saves_in_our_format(tmp_path, name):
    stored = VARIANTS[name]()
    layer = check_linear(stored.write(tmp_path), stored.weight, stored.format, stored.inputs)
    qr.save(torch.nn.ModuleDict({"proj": layer}), tmp_path / "ours")
    x = torch.randn(3, stored.weight.shape[1])
    assert torch.equal(load_layer(tmp_path / "ours", stored.weight.shape)(x), layer(x))


@pytest.mark.parametrize("name", WITH_CONFIGS)
def test_a_key_that_changes_no_number_is_ignored(tmp_path, name):
    stored = VARIANTS[name]()
    stored.config |= dict(provider="someone", exporter_version="2.1", calibration_dataset="c4", kv_cache_dtype="fp8")
    check_linear(stored.write(tmp_path), stored.weight)


@pytest.mark.parametrize("name", WITH_CONFIGS)
@pytest.mark.parametrize("key", ["interleave", "packing_version", "rotation_seed"])
def test_a_key_that_might_is_refused(tmp_path, name, key):
    stored = VARIANTS[name]()
    stored.config[key] = 2
    with pytest.raises(qr.CheckpointError, match=rf"config\.json.*{key}"):
        load_layer(stored.write(tmp_path), stored.weight.shape)


def test_smoothing_comes_before_the_rounding_of_inputs(tmp_path):
    stored = VARIANTS["modelopt_W8A8_SQ_PER_CHANNEL"]()
    smoothing, step, x = stored.tensors["pre_quant_scale"], stored.tensors["input_scale"], torch.randn(3, 64)
    rounded = (x * smoothing / step).round().clamp(-127, 127) * step / smoothing
    layer = load_layer(stored.write(tmp_path), stored.weight.shape)
    torch.testing.assert_close(layer(x), rounded @ stored.weight.T, rtol=1e-4, atol=1e-3)


@pytest.mark.parametrize("name", ["modelopt_FP8", "modelopt_NVFP4"])
@pytest.mark.parametrize("is_mixed", [False, True])
def test_modelopts_own_file(tmp_path, name, is_mixed):
    stored = VARIANTS[name]()
    own = dict(quant_algo=stored.config["quant_algo"])
    own = dict(quant_algo="MIXED_PRECISION", quantized_layers={"proj": own}) if is_mixed else own
    own |= dict(kv_cache_quant_algo="FP8", exclude_modules=["lm_head"])
    stored.config, stored.files = None, {"hf_quant_config.json": dict(producer={"name": "modelopt"}, quantization=own)}
    check_linear(stored.write(tmp_path), stored.weight, stored.format, stored.inputs)


def test_mlx_settings_for_one_layer(tmp_path):
    stored = VARIANTS["mlx_6"]()
    config = dict(bits=4, group_size=64, proj=dict(bits=6, group_size=32), lm_head=False)
    stored.files = {"config.json": dict(quantization=config, quantization_config=config)}
    check_linear(stored.write(tmp_path), stored.weight, stored.format)


def marker(**values):
    return dict(comfy_quant=json_tensor(**values))


@pytest.mark.parametrize(
    ("name", "config", "tensors", "cause"),
    [
        ("auto_round_gptq", dict(packing_format="auto_round:marlin"), {}, "marlin"),
        ("auto_round_gptq", dict(data_type="mx_fp"), {}, "mx_fp"),
        ("auto_round_gptq", dict(extra_config={"proj": {"data_type": "fp8"}}), {}, "proj.*fp8"),
        ("auto_round_awq", dict(bits=8), {}, "bits 8"),
        ("comfyui_w4a4", {}, marker(format="convrot_w4a4"), "convrot_groupsize 256 does not divide"),
        ("comfyui_w4a4", {}, marker(format="convrot_w4a4", convrot_groupsize=32), "convrot_groupsize 32"),
        ("comfyui_w4a8_table", {}, dict(weight_codebook=torch.full((16,), torch.nan)), "weight_codebook.*NaN"),
        ("comfyui_smoothed", {}, dict(pre_quant_scale=torch.zeros(64)), "nowhere zero"),
        (
            "comfyui_smoothed",
            {},
            marker(format="nvfp4", pre_quant_scale=True) | dict(pre_quant_scale=None),
            "pre_quant",
        ),
        ("fp8_pairs", dict(store_dtype="int4"), {}, "store_dtype"),
        ("fp8_pairs", dict(store_dtype="fp8"), {}, "weight.*uint8"),
        ("fp8_pairs", dict(fmt="e3m4"), {}, "e3m4"),
        ("gptq_3", {}, dict(pre_quant_scale=scales(64)), "pre_quant_scale"),
        ("mlx_4", dict(mode="lattice"), {}, "lattice"),
        ("mlx_4", dict(group_size=64), {}, "scales"),
        ("mlx_4", {}, dict(biases=None), "biases"),
        ("modelopt_NVFP4", dict(quant_algo="NVFP4_SVD"), {}, "NVFP4_SVD"),
        ("modelopt_NVFP4", {}, dict(weight_scale_2=None), "weight_scale_2"),
        ("modelopt_NVFP4", {}, dict(pre_quant_scale=scales(32)), "pre_quant_scale"),
        ("torchao_int4", {}, dict(_weight_qdata=torch.full((32, 64), 8, dtype=torch.int8)), "do not fit int4"),
        ("torchao_zero_points", {}, dict(_weight_zero_point=None), "zero_point"),
    ],
)
def test_refusals(tmp_path, name, config, tensors, cause):
    stored = VARIANTS[name]()
    stored.config = stored.config and stored.config | config
    stored.tensors = {key: tensor for key, tensor in (stored.tensors | tensors).items() if tensor is not None}
    with pytest.raises(qr.CheckpointError, match=cause):
        load_layer(stored.write(tmp_path), stored.weight.shape)


def test_torchaos_other_packings_are_refused(tmp_path):
    stored = VARIANTS["torchao_int4"]()
    record = json.loads(stored.metadata["proj.weight"]) | {"_type": "Int4TilePackedTo4dTensor"}
    stored.metadata = {"proj.weight": json.dumps(record)}
    with pytest.raises(qr.CheckpointError, match=r"proj\.weight.*Int4TilePackedTo4dTensor"):
        load_layer(stored.write(tmp_path), stored.weight.shape)
