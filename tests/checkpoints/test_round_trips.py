import json
import os
import shutil
import types

import pytest
import torch
from torch import nn
from torch.overrides import TorchFunctionMode

import qruntime as qr
from tests.checkpoints.helpers import (
    Plain,
    add_extras,
    edit_json,
    files,
    float_model,
    formats,
    output,
    quantized_model,
    rewrite,
)

MODELS = ["llama", "gpt2", "mixtral", "granitemoe", "gpt_oss", "dit", "unet"]
FORMATS = ["int8", "int3-g8", "uint5-g16", "uint1", "fp8-b4x8", "e5m2-tensor", "int8-expert", "nf4", "mxfp4", "nvfp4"]


@pytest.mark.parametrize("name", MODELS)
def test_load_gives_the_same_results(name, tmp_path):
    model, inputs = quantized_model(name)
    qr.save(model, tmp_path, max_shard_size="8kB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 2
    loaded = qr.load(tmp_path)
    assert type(loaded) is type(model) and not loaded.training
    assert formats(loaded) == formats(model) != {}
    assert len(list(loaded.parameters())) == len(list(model.parameters()))  # What was tied still is.
    assert torch.equal(output(loaded, inputs), output(model, inputs))


@pytest.mark.parametrize("name", ["plain", "llama", "qwen3_moe", "dit", "unet"])
@pytest.mark.parametrize("target", ["float", "meta", "quantized"])
def test_load_into_gives_the_same_results(name, target, tmp_path):
    model, inputs = quantized_model(name)
    qr.save(model, tmp_path)
    with torch.device("meta" if target == "meta" else "cpu"):
        other = (quantized_model(name, "fp8") if target == "quantized" else float_model(name))[0]
    assert qr.load_into(other, tmp_path) is other
    assert formats(other) == formats(model)
    assert torch.equal(output(other, inputs), output(model, inputs))


@pytest.mark.parametrize("format", FORMATS)
def test_every_kind_of_format_survives(format, tmp_path):
    model, inputs = quantized_model("plain", format)
    qr.save(model, tmp_path)
    other = qr.load_into(Plain(), tmp_path / "model.safetensors")
    assert formats(other) == formats(model)
    assert other.tied.weight is other.first.weight
    assert torch.equal(output(other, inputs), output(model, inputs))


def test_extras_belong_to_their_layer_and_are_replaced_with_it(tmp_path):
    model, inputs = quantized_model("plain")
    add_extras(model.tied)
    qr.save(model, tmp_path)
    other, _ = quantized_model("plain")
    add_extras(other.last)
    qr.load_into(other, tmp_path)
    assert [hasattr(layer, "extras") for layer in (other.first, other.tied, other.last)] == [False, True, False]
    assert torch.equal(output(other, inputs), output(model, inputs))


@pytest.mark.parametrize("name", ["llama", "dit"])
def test_dtypes_are_as_saved_unless_one_is_asked_for(name, tmp_path):
    model, inputs = quantized_model(name)
    model.to(torch.bfloat16)
    inputs = {key: x.bfloat16() if key == "hidden_states" else x for key, x in inputs.items()}
    qr.save(model, tmp_path)
    assert torch.equal(output(qr.load(tmp_path), inputs), output(model, inputs))
    widened = qr.load(tmp_path, dtype=torch.float32)
    assert {weight.dtype for weight in widened.parameters()} == {torch.float32}
    assert formats(widened).keys() == formats(model).keys()


def test_the_generation_config_comes_back(tmp_path):
    model, _ = quantized_model("llama")
    model.generation_config.update(max_new_tokens=3, eos_token_id=[2, 7])
    qr.save(model, tmp_path)
    config = qr.load(tmp_path).generation_config
    assert (config.max_new_tokens, config.eos_token_id) == (3, [2, 7])


def test_files_do_not_depend_on_the_backend_or_on_wrappers(tmp_path):
    model, _ = quantized_model("plain")
    qr.save(model, tmp_path / "native")
    with qr.use_backend("reference"):
        other = qr.load_into(Plain(), tmp_path / "native")
        qr.save(nn.DataParallel(other), tmp_path / "reference")
    assert files(tmp_path / "reference") == files(tmp_path / "native")


def test_loading_makes_no_float_weight(tmp_path):
    model, _ = quantized_model("mixtral")
    qr.save(model, tmp_path)
    shapes = {weight.shape for weight in model.parameters() if isinstance(weight, qr.QTensor) and weight.dim() == 3}
    filled = []

    class Watch(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            result = func(*args, **(kwargs or {}))
            is_real = type(result) is torch.Tensor and not result.is_meta and result.is_floating_point()
            if is_real and result.shape in shapes and func is not torch.empty:  # That one touches no memory.
                filled.append(func)
            return result

    with Watch():
        qr.load(tmp_path)
    assert filled == []


@pytest.mark.skipif(not os.path.exists("/proc/self/maps"), reason="needs Linux's /proc")
def test_no_file_stays_mapped(tmp_path):
    qr.save(quantized_model("llama")[0], tmp_path)
    loaded = qr.load(tmp_path)
    with open("/proc/self/maps") as maps:
        assert formats(loaded) and str(tmp_path) not in maps.read()


def test_a_model_loaded_in_inference_mode_still_trains(tmp_path):
    qr.save(quantized_model("llama")[0], tmp_path)
    with torch.inference_mode():
        model = qr.load(tmp_path)
    model(torch.tensor([[3, 4]])).logits.sum().backward()
    assert model.model.norm.weight.grad.abs().sum() > 0


def test_load_into_keeps_float_parameters_and_the_models_dtype(tmp_path):
    qr.save(quantized_model("plain")[0], tmp_path)
    other = Plain().bfloat16()
    bias = other.last.bias
    qr.load_into(other, tmp_path)
    assert other.last.bias is bias and bias.requires_grad
    assert {weight.dtype for weight in other.parameters()} == {torch.bfloat16}


def test_json_as_editors_save_it(tmp_path):
    model, inputs = quantized_model("llama")
    qr.save(model, tmp_path, max_shard_size="20kB")
    for file in tmp_path.glob("*.json"):
        file.write_bytes(file.read_text().replace("\n", "\r\n").encode("utf-8-sig"))
    assert torch.equal(output(qr.load(tmp_path), inputs), output(model, inputs))


def test_a_file_that_lost_its_metadata_still_opens(tmp_path):
    from safetensors.torch import load, save_file

    model, inputs = quantized_model("mixtral")
    qr.save(model, tmp_path)
    save_file(load((tmp_path / "model.safetensors").read_bytes()), tmp_path / "model.safetensors")
    assert torch.equal(output(qr.load(tmp_path), inputs), output(model, inputs))


@pytest.mark.parametrize("name", [*MODELS, "deepseek_v3"])
def test_float_checkpoints_load_too(name, tmp_path):
    model, inputs = float_model(name)
    model.save_pretrained(tmp_path, max_shard_size="50KB")  # Under the original names, with experts one by one.
    assert torch.equal(output(qr.load(tmp_path), inputs), output(model, inputs))


def test_a_base_models_names_fit_the_model_with_a_head(tmp_path):
    model, inputs = float_model("gpt2")
    model.transformer.save_pretrained(tmp_path)
    edit_json(tmp_path / "config.json", architectures=["GPT2LMHeadModel"])
    rewrite(tmp_path / "model.safetensors", lambda tensors: tensors.update({"h.0.attn.bias": torch.ones(1, 1, 4, 4)}))
    assert torch.equal(output(qr.load(tmp_path), inputs), output(model, inputs))


def test_a_single_file_with_a_prefix_and_other_components(tmp_path):
    from safetensors.torch import save_file

    model, inputs = float_model("unet")
    tensors = {f"model.diffusion_model.{name}": tensor for name, tensor in model.state_dict().items()}
    save_file(tensors | {"vae.decoder.weight": torch.ones(2)}, tmp_path / "all.safetensors")
    other = qr.load_into(float_model("unet")[0], tmp_path / "all.safetensors")
    assert torch.equal(output(other, inputs), output(model, inputs))


@pytest.mark.parametrize("is_different", [False, True])
def test_a_tied_head_that_is_stored_twice(is_different, tmp_path):
    model, _ = float_model("llama")
    model.save_pretrained(tmp_path)
    head = model.lm_head.weight.detach() + is_different
    rewrite(tmp_path / "model.safetensors", lambda tensors: tensors.update({"lm_head.weight": head}))
    loaded = qr.load(tmp_path)
    loaded.tie_weights()
    assert (loaded.lm_head.weight is not loaded.model.embed_tokens.weight) == is_different
    assert torch.equal(loaded.lm_head.weight, head)
    assert torch.equal(loaded.model.embed_tokens.weight, model.lm_head.weight)


def test_a_hub_id_is_downloaded(tmp_path, monkeypatch):
    model, inputs = quantized_model("llama")
    qr.save(model, tmp_path)
    monkeypatch.setattr("huggingface_hub.snapshot_download", lambda name, **options: {"some/model": tmp_path}[name])
    assert torch.equal(output(qr.load("some/model"), inputs), output(model, inputs))
    with pytest.raises(qr.CheckpointError, match="other/model: no such file or folder"):
        qr.load("other/model")


@pytest.mark.parametrize(("shard_size", "has_error_code"), [(None, True), ("20KB", True), (None, False)])
def test_a_mirror_that_lists_no_files_is_asked_for_each_by_name(tmp_path, monkeypatch, shard_size, has_error_code):
    model, inputs = quantized_model("llama")
    qr.save(model, tmp_path / "mirror", max_shard_size=shard_size)
    (tmp_path / "cache").mkdir()
    not_found = OSError("404")
    not_found.response = types.SimpleNamespace(status_code=404)

    def snapshot_download(repository, **options):
        raise FileNotFoundError("no listing") from not_found

    def hf_hub_download(repository, name):
        if repository != "some/model" or not (tmp_path / "mirror" / name).exists():
            if has_error_code:
                raise not_found
            raise FileNotFoundError("not in the local cache") from not_found
        return shutil.copy(tmp_path / "mirror" / name, tmp_path / "cache")

    monkeypatch.setattr("huggingface_hub.snapshot_download", snapshot_download)
    monkeypatch.setattr("huggingface_hub.hf_hub_download", hf_hub_download)
    assert torch.equal(output(qr.load("some/model"), inputs), output(model, inputs))
    with pytest.raises(qr.CheckpointError, match=r"other/model: no such file or folder.*no listing"):
        qr.load("other/model")


def test_a_plain_modules_folder_keeps_the_users_config(tmp_path):
    (tmp_path / "config.json").write_text('{"width": 21}')
    qr.save(quantized_model("plain")[0], tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    assert config == {
        "width": 21,
        "quantization_config": {"quant_method": "qruntime", "format_version": 2, "formats": ["uint4-g64"]},
    }
