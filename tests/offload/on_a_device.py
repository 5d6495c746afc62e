"""Run by test_offload.py in a process of its own, since torch cannot forget a device."""

import copy
import json
import pickle

import pytest
import torch
import transformers as tf

import qruntime as qr
from qruntime._cli.main import main
from qruntime.integrations.transformers import QRuntimeConfig
from tests.offload.models import EXPERTS, IDS, Listed, tiny
from tests.offload.simulated_device import DEVICE, arrived


@pytest.fixture(autouse=True)
def _fresh():
    arrived.clear()
    with torch.no_grad():
        yield


def quantized(family="mixtral"):
    qr.quantize_model(model := tiny(family), "w4a16", method="round")
    return model


def on_host(model):
    return {name for name, tensor in model.named_parameters() if tensor.is_cpu}


def experts_of(model, *layers):
    return {name for name, _ in model.named_parameters() for i in layers if f".{i}." in name and ".experts." in name}


def assert_runs_like(model, twin):
    assert [shape for shape in arrived if len(shape) == 3 and shape[0] == EXPERTS] == []
    logits = model(IDS.to(DEVICE)).logits
    assert logits.device == DEVICE
    torch.testing.assert_close(logits.cpu(), twin(IDS).logits, atol=2e-4, rtol=2e-4)


def assert_holds(folder, twin):
    torch.testing.assert_close(qr.load(folder)(IDS).logits, twin(IDS).logits, atol=2e-5, rtol=2e-5)


@pytest.mark.parametrize("family", ["mixtral", "qwen2_moe", "gpt_oss", "granitemoe"])
def test_only_activations_and_routing_cross(family):
    twin = quantized(family)
    model = qr.offload_experts(copy.deepcopy(twin)).to(DEVICE)
    assert on_host(model) == experts_of(model, 0, 1, 2)
    assert_runs_like(model, twin)
    stack = next(p for p in model.parameters() if p.is_cpu and isinstance(p, qr.QTensor))
    assert stack._contents.packed.encoding.layout != "canonical"  # It is packed for the CPU's kernels.
    arrived.clear()
    model(IDS.to(DEVICE))
    assert arrived.count((IDS.numel(), 64)) == 3 and len(arrived) < 8


def test_some_layers_of_a_model_that_is_on_the_device_already():
    twin = quantized()
    model = copy.deepcopy(twin).to(DEVICE)
    arrived.clear()
    qr.offload_experts(model, [0])
    qr.offload_experts(model, [0, -1])
    assert on_host(model) == experts_of(model, 0, 2)
    assert_runs_like(model, twin)
    report = qr.optimize(model, compile=True)
    assert report.path == "eager" and "several devices" in report.reason
    options = dict(max_new_tokens=3, do_sample=False, eos_token_id=None)
    assert model.generate(IDS.to(DEVICE), **options).tolist() == twin.generate(IDS, **options).tolist()


def test_copies_casts_and_saves(tmp_path):
    twin = quantized()
    model = pickle.loads(pickle.dumps(copy.deepcopy(qr.offload_experts(copy.deepcopy(twin))))).to(DEVICE)
    assert_runs_like(model, twin)
    qr.save(model, tmp_path)
    assert_holds(tmp_path, twin)
    model = qr.offload_experts(twin).to(DEVICE, torch.bfloat16)
    assert {p.dtype for p in model.parameters()} == {torch.bfloat16} and on_host(model) == experts_of(model, 0, 1, 2)
    assert model(IDS.to(DEVICE)).logits.dtype == torch.bfloat16


def test_a_list_of_experts():
    qr.quantize_model(twin := Listed(), "w8a16")
    model, x = qr.offload_experts(copy.deepcopy(twin)).to(DEVICE), torch.randn(4, 32)
    assert on_host(model) == {name for name, _ in model.named_parameters() if name.startswith("experts.")}
    torch.testing.assert_close(model(x.to(DEVICE)).cpu(), twin(x))


@pytest.mark.parametrize("is_quantized", [True, False])
def test_a_device_map(tmp_path, monkeypatch, is_quantized):
    # These know only real devices.
    monkeypatch.setattr(tf.PreTrainedModel, "set_use_kernels", lambda *_: None)
    monkeypatch.setattr(torch.accelerator, "empty_cache", lambda: None)
    twin = quantized()
    (twin if is_quantized else tiny()).save_pretrained(tmp_path)
    options = {} if is_quantized else {"quantization_config": QRuntimeConfig("w4a16", method="round")}
    asked = {"": "sim:0"} | {f"model.layers.{i}.mlp.experts": "cpu" for i in range(3)}
    model = tf.AutoModelForCausalLM.from_pretrained(tmp_path, device_map=(given := dict(asked)), **options)
    assert given == asked and on_host(model) == experts_of(model, 0, 1, 2)
    assert all(isinstance(model.get_parameter(name), qr.QTensor) for name in on_host(model))
    assert_runs_like(model, twin)
    assert not any(shape[-2:] in ((96, 64), (192, 64), (64, 96)) for shape in arrived)
    model.save_pretrained(tmp_path / "again")
    assert_holds(tmp_path / "again", twin)


@pytest.mark.parametrize("is_quantized", [True, False])
def test_the_command_line(tmp_path, capsys, is_quantized):
    from tokenizers import Tokenizer, models

    words = Tokenizer(models.WordLevel({str(i): i for i in range(64)}, "0"))
    tf.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(tmp_path)
    (quantized() if is_quantized else tiny()).save_pretrained(tmp_path)

    def answer(*flags):
        common = ["--prompt", "7", "--max-new-tokens", "3", "--dtype", "float32", "--no-optimize", "--json"]
        assert main(["generate", str(tmp_path), *common, *([] if is_quantized else ["--method", "round"]), *flags]) == 0
        stacks = [shape for shape in arrived if len(shape) == 3 and shape[0] == EXPERTS]
        return json.loads(capsys.readouterr().out)["text"], len(stacks)

    scheme = [] if is_quantized else ["--scheme", "w4a8"]  # The default chooses its formats by the device.
    expected = answer(*scheme)
    assert answer(*scheme, "--device", "sim", "--cpu-experts") == expected
    assert answer("--device", "sim", "--cpu-experts")[1] == 0
    assert answer("--device", "sim", "--cpu-experts", "2")[1] > 0
