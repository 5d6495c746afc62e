"""The compressed-tensors package reads our export, and gets our weights."""

import copy
import json
import warnings

import pytest
import torch
import transformers as tf
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.quantization import QuantizationConfig
from safetensors.torch import load_file
from torch import nn

import qruntime as qr
from qruntime._cli.main import main
from qruntime._model.extras import Extras, set_extras
from tests.checkpoints.foreign.files import codes, relative_error, scales
from tests.model.zoo import language_model


def export(model, folder):
    qr.save(model, folder, format="compressed-tensors")
    return json.loads((folder / "config.json").read_text())["quantization_config"]


def check_with_package(model, folder):
    (scheme,) = QuantizationConfig.model_validate(export(model, folder)).config_groups.values()
    tensors = {name.removeprefix("0."): tensor for name, tensor in load_file(folder / "model.safetensors").items()}
    theirs = BaseCompressor.get_value_from_registry(scheme.format).decompress(tensors, scheme)["weight"]
    ours = model[0].weight.dequantize()
    # The package decodes 4-bit floats in bf16, which takes up to two roundings.
    torch.testing.assert_close(theirs.float(), ours, rtol=2**-7 if model[0].weight.format.table else 0, atol=0)
    twin = nn.Sequential(nn.Linear(*ours.shape[::-1]))
    qr.load_into(twin, folder)
    x = torch.randn(3, ours.shape[1])
    torch.testing.assert_close(twin(x), model(x))


@pytest.mark.parametrize(
    ("weights", "inputs"),
    [
        *((f"int{bits}-g32", None) for bits in range(2, 9)),
        *((name, None) for name in ("int4", "int8", "int8-tensor", "int4-g512", "fp8", "nvfp4", "mxfp4")),
        ("int8", "int8"),
        ("int4-g32", "int8-g32"),
        ("int4-g32", "fp8"),
        ("fp8", "fp8"),
        ("fp8-tensor", "fp8-tensor"),
        ("fp8-b32x64", "fp8-g32"),
    ],
)
def test_formats(tmp_path, weights, inputs):
    model = nn.Sequential(nn.Linear(96, 40))
    qr.quantize_model(model, weights, input_format=inputs, method="round")
    check_with_package(model, tmp_path)


@pytest.mark.parametrize("format", ["uint4-g32", "uint3-g32", "uint8", "uint4-tensor"])
def test_zero_points(tmp_path, format):
    model, format = nn.Sequential(nn.Linear(96, 41)), qr.Format.parse(format)
    grid = format.scale_shape((41, 96))
    weight = qr.QTensor.from_codes(
        codes(format.bits, 41, 96), scales(*grid), format, zero_point=codes(format.bits, *grid)
    )
    model[0].weight = nn.Parameter(weight, requires_grad=False)
    check_with_package(model, tmp_path)


def test_static_input_scales(tmp_path):
    model = nn.Sequential(nn.Linear(96, 40))
    qr.quantize_model(model, "int8", input_format="int8-tensor")
    set_extras(model[0], Extras(input_scale=torch.tensor(0.03)))
    check_with_package(model, tmp_path)
    assert "0.input_scale" in load_file(tmp_path / "model.safetensors")


@pytest.mark.parametrize(
    ("name", "scheme"), [("llama", "int4-g16"), ("qwen3_moe", "int4-g8"), ("mixtral", "int8"), ("mixtral", "fp8")]
)
def test_transformers_loads_the_export(tmp_path, name, scheme):
    model, tokens = language_model(name), torch.randint(3, 96, (2, 9))
    qr.quantize_model(model, scheme, method="round", skip=["model.layers.0.self_attn.o_proj"])
    export(model, tmp_path)
    with torch.no_grad():
        ours = model(tokens).logits
        assert relative_error(tf.AutoModelForCausalLM.from_pretrained(tmp_path)(tokens).logits, ours) < 1e-5
        assert relative_error(qr.load(tmp_path)(tokens).logits, ours) < 1e-5


@pytest.mark.parametrize(
    ("scheme", "cause"),
    [("w4a16", "quantize to int4-g64"), ("nf4", "no nf4"), ("e5m2", "no float8_e5m2"), ("int4-g80", "do not divide")],
)
def test_what_cannot_be_expressed_is_refused(tmp_path, scheme, cause):
    model = nn.Sequential(nn.Linear(128, 8))
    qr.quantize_model(model, scheme, method="round")
    with pytest.raises(qr.CheckpointError, match=rf"0\.weight.*{cause}"):
        export(model, tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("name", ["gpt2", "gpt_oss", "granitemoe"])
def test_layers_that_are_not_linear_are_refused(tmp_path, name):
    model = language_model(name)
    qr.quantize_model(model, "int8")
    with pytest.raises(qr.CheckpointError, match="it has linear layers"):
        export(model, tmp_path)


@pytest.mark.parametrize(
    ("name", "scheme", "method"),
    [("llama", "w4a16", "auto"), ("llama", "w4a8", "round"), ("mixtral", "w4a16", "auto"), ("llama", "uint8", "auto")],
)
def test_the_command_chooses_zero_points(tmp_path, name, scheme, method):
    twin, tokens, out = language_model(name, intermediate_size=64), torch.randint(3, 96, (2, 9)), tmp_path / "out"
    twin.save_pretrained(tmp_path / "float")
    flags = ["--scheme", scheme, "--method", method, "--format", "compressed-tensors"]
    assert main(["quantize", str(tmp_path / "float"), "-o", str(out), *flags]) == 0
    model, exact = qr.load(out), copy.deepcopy(twin.state_dict())
    qr.quantize_model(twin, scheme, method=method)
    for key, usual in twin.model.layers.named_parameters("model.layers"):
        if isinstance(usual, qr.QTensor):
            weight = model.get_parameter(key)
            assert (weight.format, weight.input_format) == (usual.format, usual.input_format)
            assert weight.zero_point is not None
            error, usual_error = (relative_error(each.dequantize(), exact[key]) for each in (weight, usual))
            assert error < 1.15 * usual_error
    if name == "llama" and scheme != "w4a8":  # transformers reads no experts' zero points, and rounds inputs its way.
        with torch.no_grad():
            theirs = tf.AutoModelForCausalLM.from_pretrained(out)(tokens).logits
            assert relative_error(theirs, model(tokens).logits) < 1e-5


@pytest.mark.parametrize("method", ["auto", "round"])
def test_layers_that_vllm_fuses_share_a_global_scale(tmp_path, method):
    model = language_model("llama", num_hidden_layers=1)
    block = model.model.layers[0]
    for layer, factor in ((block.self_attn.k_proj, 3), (block.self_attn.v_proj, 0), (block.mlp.up_proj, 0.6)):
        layer.weight.data *= factor
    qr.quantize_model(model, "nvfp4", method=method, skip=["lm_head"])
    with warnings.catch_warnings(record=True, action="always") as caught:
        export(model, tmp_path)
    assert any("rounded again" in str(warning.message) for warning in caught) == (method == "round")
    tensors, loaded = load_file(tmp_path / "model.safetensors"), qr.load(tmp_path).model.layers[0]
    for fused in (("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"), ("mlp.gate_proj", "mlp.up_proj")):
        assert len({float(tensors[f"model.layers.0.{name}.weight_global_scale"]) for name in fused}) == 1
        for name in fused:
            found, own = (each.get_submodule(name).weight.dequantize() for each in (loaded, block))
            torch.testing.assert_close(found, own, rtol=2**-4 if method == "round" else 1e-6, atol=0)  # e4m3's rounding


@pytest.mark.parametrize("options", [dict(skip=["*.k_proj"]), dict(overrides={"*.k_proj": "int8"})])
def test_fused_layers_in_different_schemes_get_a_warning(tmp_path, options):
    model = language_model("llama", num_hidden_layers=1)
    qr.quantize_model(model, "int4-g16", method="round", **options)
    with pytest.warns(UserWarning, match="vLLM will refuse.*self_attn"):
        export(model, tmp_path)
