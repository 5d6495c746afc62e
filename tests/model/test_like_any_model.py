"""What users do to any model, done to a quantized dense, MoE and diffusion model."""

import copy
import io
import pickle

import peft
import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

import qruntime as qr
from tests.model.zoo import language_model, model_and_inputs

LORA_TARGETS = {"gpt2": ["c_attn"], "unet": ["to_q", "to_v", "conv1"], "dit": ["to_q", "to_v"]}


@pytest.fixture(params=["llama", "gpt2", "mixtral", "gpt_oss", "unet", "dit"])
def name(request):
    return request.param


@pytest.fixture
def quantized(name):
    model, inputs = model_and_inputs(name)
    qr.quantize_model(model, "w4a8", method="round")
    torch.compiler.reset()
    return model, inputs


def output(model, inputs):
    with torch.no_grad():
        return model(**inputs)[0]


def formats(model):
    return {name: (p.format, p.input_format) for name, p in model.named_parameters() if isinstance(p, qr.QTensor)}


def test_deepcopy_and_pickle(quantized):
    model, inputs = quantized
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert formats(twin) == formats(model)
        assert all(isinstance(p, torch.nn.Parameter) for p in twin.parameters())
        assert torch.equal(output(twin, inputs), output(model, inputs))


@pytest.mark.parametrize("assign", [False, True])
def test_state_dict_through_torch_load(name, quantized, assign):
    model, inputs = quantized
    file, other = io.BytesIO(), model_and_inputs(name)[0]
    torch.save(model.state_dict(), file)
    qr.quantize_model(other, "w4a8", method="round")
    other.load_state_dict(torch.load(io.BytesIO(file.getvalue())), assign=assign)
    assert torch.equal(output(other, inputs), output(model, inputs))


def test_changing_dtype_keeps_the_scales(quantized):
    model, inputs = quantized
    before = {name: p.dequantize() for name, p in model.named_parameters() if isinstance(p, qr.QTensor)}
    model.to(torch.bfloat16)
    assert formats(model).keys() == before.keys()
    assert all(torch.equal(model.get_parameter(name).dequantize(torch.float32), w) for name, w in before.items())
    halved = {k: v.bfloat16() if torch.is_tensor(v) and v.is_floating_point() else v for k, v in inputs.items()}
    assert output(model, halved).dtype == torch.bfloat16


def test_inference_mode_and_autocast(name, quantized):
    model, inputs = quantized
    other = model_and_inputs(name)[0]
    with torch.inference_mode():
        assert torch.equal(model(**inputs)[0], output(model, inputs))
        qr.quantize_model(other, "w4a8", method="round")
    other(**inputs)[0].sum().backward()
    with torch.autocast("cpu", torch.bfloat16):
        lowered = output(model, inputs)
    assert lowered.dtype == torch.bfloat16
    assert torch.cosine_similarity(lowered.float().flatten(), output(model, inputs).flatten(), dim=0) > 0.95


def test_through_the_meta_device(quantized):
    model, inputs = quantized
    shell = copy.deepcopy(model).to("meta")
    assert formats(shell).items() >= formats(model).items()
    shell.to_empty(device="cpu").load_state_dict(model.state_dict())
    for buffer, source in zip(shell.buffers(), model.buffers(), strict=True):
        buffer.copy_(source)
    assert torch.equal(output(shell, inputs), output(model, inputs))


def test_a_model_built_on_the_meta_device_converts():
    with torch.device("meta"):
        shell = language_model("mixtral")
    model = language_model("mixtral")
    for each in (shell, model):
        qr.quantize_model(each, "w4a8")
    assert formats(shell) == formats(model) != {}


def batch_of(inputs, size):
    return {k: v[torch.arange(size) % 2] if torch.is_tensor(v) else v for k, v in inputs.items()}


def test_compile_whole_with_no_recompile_for_a_new_batch_size(quantized):
    model, inputs = quantized
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(model, fullgraph=True, backend=counter)
    for size in (5, 7):
        batch = batch_of(inputs, size)
        for value in filter(torch.is_tensor, batch.values()):
            torch._dynamo.maybe_mark_dynamic(value, 0)
        torch.testing.assert_close(output(compiled, batch), output(model, batch))
    assert counter.frame_count == 1


@pytest.mark.parametrize("strict", [False, pytest.param(True, marks=pytest.mark.full)])
def test_export(quantized, strict):
    model, inputs = quantized
    inputs |= {"return_dict": False}
    program = torch.export.export(model, (), inputs, strict=strict)
    torch.testing.assert_close(output(program.module(), inputs), output(model, inputs))


def test_an_exported_program_lowers_to_plain_tensors_and_saves(tmp_path):
    model, x = torch.nn.Sequential(torch.nn.Linear(64, 32), torch.nn.ReLU(), torch.nn.Linear(32, 8)), torch.randn(4, 64)
    qr.quantize_model(model, "w4a8")
    exported = torch.export.export(model, (x,), dynamic_shapes=({0: torch.export.Dim("rows")},))
    lowered = exported.run_decompositions()
    assert "qruntime.packed_linear" in str(lowered.graph)
    for program in (exported, lowered):
        torch.export.save(program, tmp_path / "model.pt2")
        x = torch.randn(9, 64)
        assert torch.equal(torch.export.load(tmp_path / "model.pt2").module()(x), model(x))


@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
def test_lora_trains_and_its_effect_survives_merging(name):
    model, inputs = model_and_inputs(name)
    qr.quantize_model(model, "w8a16")
    base = output(model, inputs)
    targets = LORA_TARGETS.get(name, ["q_proj", "v_proj"])
    tuned = peft.get_peft_model(model, peft.LoraConfig(r=4, lora_alpha=16, target_modules=targets))
    goal = base + torch.randn_like(base) * base.std()
    optimizer = torch.optim.Adam([p for p in tuned.parameters() if p.requires_grad], lr=1e-2)
    for _ in range(6):
        optimizer.zero_grad()
        (tuned(**inputs)[0] - goal).square().mean().backward()
        optimizer.step()
    adapted = output(tuned, inputs)
    assert (adapted - goal).norm() < (base - goal).norm()
    for safe in (False, True):
        merged = copy.deepcopy(tuned).merge_and_unload(safe_merge=safe)
        assert len(formats(merged)) == len(formats(tuned))
        assert (output(merged, inputs) - adapted).norm() < 0.3 * (base - adapted).norm()
