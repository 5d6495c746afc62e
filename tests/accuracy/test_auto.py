"""The scheme `auto`, and what stays float or gets int8 under any scheme."""

import json

import pytest
import torch
import transformers as tf
from torch import nn

import qruntime as qr
from qruntime._cli.main import main
from qruntime._conversion.driver import convert_model
from qruntime._model import targets
from qruntime._model.recipe import Recipe
from tests.accuracy.models import language_model, methods, output_error, quantized, tokens, whisper
from tests.checkpoints.gguf import models as gguf_models
from tests.optimize import families

pytestmark = pytest.mark.filterwarnings("ignore:the quantized model may be damaged")


def formats(report):
    return {str(weight.format) for weight in report.converted}


def test_a_language_model_gets_mixed_widths_that_beat_the_preset():
    model, ids = language_model(intermediate_size=128), torch.cat(tokens())
    mixed, report = quantized(model, "auto")
    assert 4.4 < report.bits_per_weight <= 4.55 and len(formats(report)) > 2 and not report.notes
    assert "auto chose mixed widths" in report.summary()
    assert output_error(model, mixed, ids) < output_error(model, quantized(model, "w4a8")[0], ids)


@pytest.mark.parametrize("bits", [3.6, 6])
def test_the_budget_can_be_set(bits):
    report = qr.quantize_model(language_model(intermediate_size=128), "auto", bits_per_weight=bits)
    assert bits - 0.2 < report.bits_per_weight <= bits


@pytest.mark.parametrize("make", [whisper, lambda: nn.Sequential(nn.Conv2d(32, 32, 3)), lambda: nn.Linear(64, 8)])
def test_other_models_get_8_bits(make):
    report = qr.quantize_model(make(), "auto")
    assert formats(report) == {"int8"} and report.choice == "int8 weights, int8 inputs"


@pytest.mark.parametrize("device", ["cuda", "npu"])
def test_accelerators_get_4_and_8_bits_with_float_inputs(device):
    class Device:
        type = device

    scheme = Recipe("auto").for_model(language_model(), Device).scheme
    assert {each.element for each in scheme.choices} == {"uint4", "int8"} and scheme.inputs is None


def test_auto_is_no_override():
    with pytest.raises(ValueError, match="cannot be an override"):
        qr.quantize_model(language_model(), "w4a8", overrides={"mlp": "auto"})


@pytest.mark.parametrize(("name", "format"), [("out", "qruntime"), ("out", "compressed-tensors"), ("a.gguf", "gguf")])
@pytest.mark.filterwarnings("error:vLLM will refuse")
def test_it_is_the_commands_default_and_suits_each_format(name, format, tmp_path, capsys):
    model = gguf_models.tiny("mistral", hidden_size=128, intermediate_size=192)
    model.save_pretrained(tmp_path / "float")
    gguf_models.tokenizer().save_pretrained(tmp_path / "float")
    assert main(["quantize", str(tmp_path / "float"), "-o", str(tmp_path / name), "--format", format, "--json"]) == 0
    result = json.loads(capsys.readouterr().out)
    assert "mixed widths" in result["choice"] and "built-in text" in result["distance"]["inputs"]
    assert output_error(model, qr.load(tmp_path / name), gguf_models.IDS) < 0.35


_EXPORTED = ["lfm2_moe", "qwen3_5_moe", "granite4", "gemma4", "glm4_moe_lite", "nemotron_h", "mixtral", "qwen4"]


@pytest.mark.parametrize("format", ["gguf", "compressed-tensors"])
@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[] if name == _EXPORTED[0] else [pytest.mark.full]) for name in _EXPORTED]
)
@pytest.mark.filterwarnings("error:vLLM will refuse", "ignore:.*no tokenizer was found")
def test_experts_and_hybrids_are_exported_as_they_were_converted(name, format, tmp_path):
    model, path = gguf_models.tiny(name), tmp_path / ("out.gguf" if format == "gguf" else "out")
    qr.save(model, path, format=format, scheme="auto")
    loaded = qr.load(path)
    assert any(weight.format.bits == 4 for weight in loaded.parameters() if isinstance(weight, qr.QTensor))
    convert_model(model, Recipe("auto", output_format=format))
    assert output_error(qr.dequantize_model(model), qr.dequantize_model(loaded), gguf_models.IDS) < 0.01


def test_a_large_table_gets_int8_unless_it_is_skipped(monkeypatch):
    monkeypatch.setattr(targets, "_LARGE_TABLE", 128 * 64)
    model = language_model(tie_word_embeddings=False)
    converted, report = quantized(model, "w4a8")
    assert converted.model.embed_tokens.weight.format == qr.Format("int8")
    skipped, other = quantized(model, "w4a8", skip="embed_tokens")
    assert type(skipped.model.embed_tokens.weight) is nn.Parameter and other.bits_per_weight == report.bits_per_weight


_SAMPLE = [("qwen3_5_moe", False), ("gemma4", False), ("granite4", True)]
_CASES = [
    pytest.param(name, calibrated, marks=[] if (name, calibrated) in _SAMPLE else [pytest.mark.full])
    for name in families.CONFIGS
    for calibrated in (False, True)
    if not name.startswith("llama-")
]


@pytest.mark.parametrize(("name", "calibrated"), _CASES)
def test_every_family_converts_and_keeps_its_delicate_parameters_float(name, calibrated):
    model = families.language_model(name, None)
    calibration = [families.tokens(4, 40)] if calibrated else None
    report = qr.quantize_model(model, "auto", calibration=calibration)
    assert not [note for note in report.notes if "fewer than 32 rows" not in note]
    assert ("gptq" if calibrated else "weighted search") in methods(report) and report.distance.error < 0.6
    delicate = ("router.", ".gate.weight", "expert_gate.", ".conv1d.", ".conv.conv.", "A_log")
    assert not [weight.name for weight in report.converted if any(word in weight.name for word in delicate)]
    assert all("stay float" in weight.reason for weight in report.left)


_VISION = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
_QWEN_VISION = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "out_hidden_size": 64}
_TEXT = families.SIZES | {"head_dim": 16, "num_hidden_layers": 1}
_IMAGES = {"image_size": 16, "patch_size": 4}
_VISION_LANGUAGE = {
    "llava": lambda: tf.LlavaConfig(text_config=_TEXT, vision_config=_VISION | _IMAGES, image_token_index=5),
    "gemma3": lambda: tf.Gemma3Config(
        text_config=_TEXT, vision_config=_VISION | _IMAGES, image_token_index=5, mm_tokens_per_image=4
    ),
    "gemma4": lambda: tf.Gemma4Config(
        text_config=families.CONFIGS["gemma4"](),
        vision_config=_VISION | {"num_key_value_heads": 2, "head_dim": 16, "patch_size": 4},
        image_token_id=5,
    ),
    "mistral3": lambda: tf.Mistral3Config(
        text_config=_TEXT | {"model_type": "mistral"},
        vision_config=_VISION | {"model_type": "pixtral", "image_size": 32, "patch_size": 4, "head_dim": 16},
        image_token_index=5,
    ),
    "qwen3_vl": lambda: tf.Qwen3VLConfig(
        text_config=_TEXT | families.THREE_AXES,
        vision_config=_QWEN_VISION | {"patch_size": 4, "deepstack_visual_indexes": [0]},
        image_token_id=5,
    ),
    "qwen2_5_vl": lambda: tf.Qwen2_5_VLConfig(
        text_config=_TEXT | families.THREE_AXES,
        vision_config=_QWEN_VISION | {"fullatt_block_indexes": [0]},
        image_token_id=5,
    ),
}


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[] if name == "qwen3_vl" else [pytest.mark.full]) for name in _VISION_LANGUAGE]
)
def test_a_vision_tower_gets_8_bits_and_is_checked_with_an_image(name):
    model = families.randomized(tf.AutoModelForImageTextToText.from_config(_VISION_LANGUAGE[name]()))
    report = quantized(model, "auto")[1]
    assert {str(weight.format) for weight in report.converted if ".vis" in weight.name} == {"int8"}
    assert "with a made-up image" in report.distance.inputs and not report.notes
    ruined = quantized(model, "w8a16", overrides={"vis*": "uint1"})[1]
    assert ruined.distance.error > 3 * quantized(model, "w8a16")[1].distance.error


@pytest.mark.filterwarnings("ignore:large weights were left in float")
def test_rows_that_gguf_cannot_quantize_stay_float(tmp_path):
    file = gguf_models.exported(gguf_models.tiny(intermediate_size=72), tmp_path / "model.gguf", scheme="auto")
    mlp = qr.load(file).model.layers[0].mlp
    assert isinstance(mlp.up_proj.weight, qr.QTensor) and not isinstance(mlp.down_proj.weight, qr.QTensor)
