import copy
import json
import pickle
import subprocess
import sys

import pytest
import torch

import qruntime as qr
from qruntime.integrations import diffusers as for_diffusers
from qruntime.integrations import transformers as for_transformers
from tests.checkpoints.helpers import add_extras, edit_json, float_model, formats, output, quantized_model, rewrite

MODELS = ["llama", "gpt2", "mixtral", "granitemoe", "gpt_oss", "dit", "unet"]


def config_for(name, *arguments, **options):
    return (for_diffusers if name in ("dit", "unet") else for_transformers).QRuntimeConfig(*arguments, **options)


def assert_same(loaded, model, inputs):
    assert formats(loaded) == formats(model) != {}
    assert len(list(loaded.parameters())) == len(list(model.parameters()))
    assert torch.equal(output(loaded, inputs), output(model, inputs))


@pytest.mark.parametrize(("name", "method"), [*((name, "auto") for name in MODELS), ("granitemoe", "round")])
def test_quantizing_while_loading_and_saving_again(name, method, tmp_path):
    model, inputs = float_model(name)
    model.save_pretrained(tmp_path / "float", max_shard_size="50KB")
    options = dict(skip=["*.1.*", "attn1"][name == "dit"], method=method)
    config = config_for(name, "w4a8", **options)
    loaded = type(model).from_pretrained(tmp_path / "float", quantization_config=config)
    qr.quantize_model(model, "w4a8", **options)
    assert_same(loaded, model, inputs)
    assert config.to_dict() == config_for(name, "w4a8", **options).to_dict()

    loaded.save_pretrained(tmp_path / "saved", max_shard_size="10KB")
    assert "w4a8" not in (tmp_path / "saved/config.json").read_text()
    reloaded, info = type(model).from_pretrained(tmp_path / "saved", output_loading_info=True)
    assert not any(info.values())
    assert_same(reloaded, model, inputs)
    assert_same(qr.load(tmp_path / "saved"), model, inputs)


@pytest.mark.parametrize("name", ["llama", "qwen3_moe", "dit", "unet"])
def test_both_ways_of_saving_open_both_ways_with_extras(name, tmp_path):
    model, inputs = quantized_model(name, "fp8-b16x16")
    add_extras(next(layer for layer in model.modules() if isinstance(layer, torch.nn.Linear)))
    qr.save(model, tmp_path / "ours")
    loaded, info = type(model).from_pretrained(tmp_path / "ours", output_loading_info=True, device_map="cpu")
    assert not any(info.values())
    assert_same(loaded, model, inputs)
    for index, saver in enumerate((loaded, qr.load(tmp_path / "ours"))):
        saver.save_pretrained(tmp_path / str(index))
        assert_same(qr.load(tmp_path / str(index)), model, inputs)


@pytest.mark.parametrize("name", ["llama", "mixtral", "dit"])
def test_save_pretrained_after_quantize_model(name, tmp_path):
    model, inputs = quantized_model(name)
    model.save_pretrained(tmp_path)
    assert_same(type(model).from_pretrained(tmp_path), model, inputs)


@pytest.mark.parametrize("name", ["mixtral", "dit"])
def test_a_loaded_model_copies_and_changes_dtype(name, tmp_path):
    model, inputs = quantized_model(name)
    qr.save(model, tmp_path)
    loaded = type(model).from_pretrained(tmp_path)
    assert_same(copy.deepcopy(loaded), model, inputs)
    assert_same(pickle.loads(pickle.dumps(loaded)), model, inputs)
    for narrow in (loaded.half(), type(model).from_pretrained(tmp_path, dtype=torch.float16)):
        assert formats(narrow).keys() == formats(model).keys()
        assert {weight.dtype for weight in narrow.parameters()} == {torch.float16}


def test_a_new_head_stays_float_and_trainable(tmp_path):
    from transformers import AutoModelForSequenceClassification

    float_model("llama")[0].save_pretrained(tmp_path)
    model = AutoModelForSequenceClassification.from_pretrained(tmp_path, quantization_config=config_for("llama"))
    assert len(formats(model)) == 14 and not any(weight.is_meta for weight in model.parameters())
    assert type(model.score.weight) is torch.nn.Parameter and model.score.weight.requires_grad


def test_the_base_model_of_a_saved_language_model(tmp_path):
    model, inputs = quantized_model("mixtral")
    qr.save(model, tmp_path)
    assert_same(type(model.model).from_pretrained(tmp_path), model.model, inputs)


@pytest.mark.parametrize("name", ["llama", "unet"])
def test_damage_is_reported(name, tmp_path):
    model, _ = quantized_model(name)
    qr.save(model, tmp_path)
    (file,) = tmp_path.glob("*.safetensors")
    weight = next(iter(formats(model)))
    rewrite(file, lambda tensors: tensors.pop(f"{weight}.data"))
    with pytest.raises(qr.CheckpointError, match=f"{weight}.data is missing"):
        type(model).from_pretrained(tmp_path)
    edit_json(tmp_path / "config.json", quantization_config={"quant_method": "qruntime", "format_version": 9})
    with pytest.raises(qr.CheckpointError, match="version is 9"):
        type(model).from_pretrained(tmp_path)


def test_without_our_hooks_transformers_fails_and_does_not_run_random_weights(tmp_path):
    model, _ = quantized_model("llama", "int8")
    qr.save(model, tmp_path)
    edit_json(tmp_path / "config.json", quantization_config={"quant_method": "not registered"})
    with pytest.raises(RuntimeError, match="mismatch"):
        type(model).from_pretrained(tmp_path)


def test_a_pipeline_quantizes_and_round_trips(tmp_path):
    import diffusers

    unet, inputs = float_model("unet")
    diffusers.DDPMPipeline(unet, diffusers.DDPMScheduler()).save_pretrained(tmp_path / "float")
    config = diffusers.PipelineQuantizationConfig(quant_mapping={"unet": config_for("unet", "w8a8")})
    diffusers.DDPMPipeline.from_pretrained(tmp_path / "float", quantization_config=config).save_pretrained(
        tmp_path / "q"
    )
    qr.quantize_model(unet, "w8a8")
    assert_same(diffusers.DDPMPipeline.from_pretrained(tmp_path / "q").unet, unet, inputs)


def test_a_loaded_pipeline_is_quantized_whole(tmp_path):
    import diffusers

    unet, inputs = float_model("unet")
    vae = diffusers.VQModel(block_out_channels=(32,)).eval()
    pipeline, alone = diffusers.LDMPipeline(vae, unet, diffusers.DDIMScheduler()), copy.deepcopy(unet)
    with pytest.raises(ValueError, match="one at a time"):
        qr.quantize_model(pipeline, "w8a8", calibration=[inputs])
    report = qr.quantize_model(pipeline, "w8a8", skip="vqvae.encoder")
    qr.quantize_model(alone, "w8a8")
    assert {weight.name.split(".")[0] for weight in report.converted} == {"unet", "vqvae"}
    assert formats(vae.encoder) == {} != formats(vae.decoder)
    pipeline.save_pretrained(tmp_path)
    assert_same(diffusers.LDMPipeline.from_pretrained(tmp_path).unet, alone, inputs)
    assert qr.optimize(pipeline).parts["unet"].path == "native"
    found, expected = output(unet, inputs), output(alone, inputs)
    assert (found - expected).norm() < expected.norm() / 127  # A program adds in another order, which may tip a code.
    assert qr.dequantize_model(pipeline) is pipeline and formats(unet) == formats(vae) == {}


@pytest.mark.parametrize("name", ["llama", "dit"])
def test_configs(name):
    config = config_for(name, qr.Format.parse("int4-g32"), skip="lm_head", overrides={"*.down_proj": "int8"})
    assert type(config).from_dict(json.loads(config.to_json_string())).to_dict() == config.to_dict()
    with pytest.raises(ValueError, match="unknown scheme"):
        config_for(name, "w5a5")


def test_plain_modules_import_neither_library(tmp_path):
    code = f"""
import sys, torch, qruntime as qr
layer = torch.nn.Linear(8, 8)
qr.quantize_model(layer, "int8")
qr.save(layer, {str(tmp_path)!r})
qr.load_into(layer, {str(tmp_path)!r})
assert not {{"transformers", "diffusers"}} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", code], check=True)
