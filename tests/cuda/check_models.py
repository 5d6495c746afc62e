"""Tiny models through `quantize_model`, `save` and `load`: in the interpreter, or on the GPU."""

import copy

import pytest
import torch
from torch import nn

import qruntime as qr
from benchmarks.gpu.device import DEVICE
from tests.cuda.machine import backend

pytest.importorskip("tqdm")  # A dependency, but `make gpu-check` installs nothing.

# fp32 models, so the backend differs from the reference by a few roundings of 2**-21. With 8-bit inputs those can move
# a value to the next code, which is 1/127 of its row's range away in int8 and at most 1/8 of the value in fp8.
SCHEMES = {"w4a16": 1e-4, "w4a8": 1 / 127, "w8a8": 1 / 127, "w8a8-fp8": 1 / 16}


def small_network():
    return nn.Sequential(nn.Linear(128, 192), nn.GELU(), nn.Linear(192, 64))


def assert_ours_and_as_in_the_reference(model, run, tolerance):
    weights = [w for w in model.parameters() if isinstance(w, qr.QTensor)]
    assert weights and all(w.device.type == DEVICE for w in weights)
    with qr.use_backend(backend()):
        matrix = next(w for w in weights if w.dim() == 2)
        assert qr.explain(torch.ones(1, matrix.shape[1], device=DEVICE), matrix).backend == "cuda"
        found = run(model, DEVICE)
    with qr.use_backend("reference"):
        expected = run(copy.deepcopy(model).cpu(), "cpu")
    assert (found.cpu() - expected).norm() <= tolerance * expected.norm()
    return found


@pytest.mark.parametrize("scheme", SCHEMES)
@torch.no_grad()
def test_a_plain_module(scheme, tmp_path):
    """It needs no transformers."""
    x, model = torch.randn(2, 3, 128), small_network().to(DEVICE)
    with qr.use_backend(backend()):
        qr.quantize_model(model, scheme)
    before = assert_ours_and_as_in_the_reference(model, lambda model, device: model(x.to(device)), SCHEMES[scheme])
    with qr.use_backend(backend()):
        qr.save(model, tmp_path)
        assert torch.equal(qr.load_into(small_network().to(DEVICE), tmp_path)(x.to(DEVICE)), before)


@pytest.mark.parametrize(("family", "scheme"), [("llama", "w4a8"), ("mixtral", "w4a16")])
@torch.no_grad()
def test_a_language_model(family, scheme, tmp_path):
    transformers = pytest.importorskip("transformers", minversion="5.27")
    sizes = {"vocab_size": 64, "hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 1}
    config = transformers.AutoConfig.for_model(family, num_attention_heads=2, num_key_value_heads=1, **sizes)
    model, ids = transformers.AutoModelForCausalLM.from_config(config).to(DEVICE).eval(), torch.randint(64, (1, 3))

    def logits(model, device):
        return model(ids.to(device)).logits

    with qr.use_backend(backend()):
        qr.quantize_model(model, scheme)
    before = assert_ours_and_as_in_the_reference(model, logits, SCHEMES[scheme])
    with qr.use_backend(backend()):
        qr.save(model, tmp_path)
        loaded = qr.load(tmp_path, device=DEVICE)
        assert torch.equal(logits(loaded, DEVICE), before)
        tokens = loaded.generate(ids.to(DEVICE), max_new_tokens=2, min_new_tokens=2, do_sample=False, eos_token_id=None)
    assert tokens[0, 3] == before[0, -1].argmax()
