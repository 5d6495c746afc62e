"""Tiny models through `quantize_model`, `save`, `load`, `optimize` and offloading: interpreted, or on the GPU."""

import contextlib
import copy
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import qruntime as qr
from benchmarks.gpu.device import DEVICE, INTERPRETED
from qruntime._dispatch import first_run, selection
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


def language_model(family):
    transformers = pytest.importorskip("transformers", minversion="5.17")
    sizes = {"vocab_size": 64, "hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 1}
    config = transformers.AutoConfig.for_model(family, num_attention_heads=2, num_key_value_heads=1, **sizes)
    torch.manual_seed(0)
    return transformers.AutoModelForCausalLM.from_config(config).eval()


@pytest.mark.parametrize(("family", "scheme"), [("llama", "w4a8"), ("mixtral", "w4a16")])
@torch.no_grad()
def test_a_language_model(family, scheme, tmp_path):
    model, ids = language_model(family).to(DEVICE), torch.randint(64, (1, 3))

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


@torch.no_grad()
def test_a_compiled_step():
    """For a family that has no program. On a GPU it is replayed from a CUDA graph. A rehearsal runs it uncompiled."""
    model, ids = language_model("starcoder2").to(DEVICE), torch.randint(64, (1, 3), device=DEVICE)
    options = {"max_new_tokens": 2 if INTERPRETED else 8, "do_sample": False, "eos_token_id": None}
    stance = torch.compiler.set_stance("force_eager") if INTERPRETED else contextlib.nullcontext()

    def generated():
        with qr.use_backend(backend()):
            return model.generate(ids, **options)

    with qr.use_backend(backend()):
        qr.quantize_model(model, "w4a16", method="round")
        expected, report = generated(), qr.optimize(model, compile=True)
    assert report.path == "graph" and report.reason
    with stance, ThreadPoolExecutor(1) as pool:
        assert torch.equal(generated(), expected)
        assert not torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]
        assert torch.equal(pool.submit(generated).result(), expected)


@pytest.mark.filterwarnings("ignore:.* is running on the slow reference backend. cpu")  # `gpu-check` builds no C++.
@torch.no_grad()
def test_offloaded_experts():
    """A rehearsal has one device; tests/offload simulates two."""
    twin, ids = language_model("mixtral"), torch.randint(64, (1, 3))
    qr.quantize_model(twin, "w4a16", method="round")
    model = qr.offload_experts(copy.deepcopy(twin)).to(DEVICE)
    assert all(w.is_cpu == (INTERPRETED or ".experts." in name) for name, w in model.named_parameters())
    found, expected = model(ids.to(DEVICE)).logits, twin(ids).logits
    assert found.device.type == DEVICE and (found.cpu() - expected).norm() <= SCHEMES["w4a16"] * expected.norm()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("scheme", SCHEMES)
@torch.no_grad()
def test_the_first_run_check_passes_the_kernels(scheme, dtype, monkeypatch):
    """With no backend forced, as a user runs them. Its warning is an error here."""
    if INTERPRETED:
        monkeypatch.setattr(selection, "environment_choice", backend)
    monkeypatch.setattr(first_run, "_VERDICTS", errors := {})
    layers = nn.ModuleList([nn.Linear(128, 64), qr.nn.Experts(2, 128, 64)]).to(DEVICE, dtype)
    qr.quantize_model(layers, scheme, method="round")
    x, ids = torch.randn(2, 1, 128).to(DEVICE, dtype), torch.tensor([[[0]], [[1]]], device=DEVICE)
    layers[0](x), layers[1](x, ids, torch.ones(2, 1, 1, device=DEVICE))
    assert {problem.op for _, _, problem, _ in errors} >= {"linear", "moe"}
    assert set(errors.values()) == {None}
