import copy
import inspect
import subprocess
import sys

import pytest
import torch
import transformers as tf
from torch import nn
from transformers.integrations.moe import use_experts_implementation

import qruntime as qr
from qruntime._ops.kernel_log import KernelLog
from tests.model.zoo import MOE, language_model, quantized_with_twin


@pytest.mark.parametrize("scheme", ["w4a16", "fp8"])
@pytest.mark.parametrize("name", MOE)
def test_moe_models_match_their_float_twins_on_native_kernels(name, scheme):
    model, ids = language_model(name), torch.randint(3, 96, (2, 9))
    twin = quantized_with_twin(model, scheme)
    for parameter_name, parameter in model.named_parameters():
        if parameter.dim() == 3:
            assert isinstance(parameter, qr.QTensor), parameter_name
        if parameter_name.endswith(("gate.weight", "router.weight")):
            assert not isinstance(parameter, qr.QTensor), parameter_name
    with torch.no_grad(), KernelLog() as log:
        logits = model(ids).logits
    torch.testing.assert_close(logits, twin(ids).logits, atol=2e-4, rtol=2e-4)
    assert {call["backend"] for call in log.as_records()} == {"cpu"}
    assert {call["op"] for call in log.as_records()} == {"linear", "grouped_gemm" if name == "gpt_oss" else "moe"}


@pytest.mark.parametrize("skip", ["model.layers.0.*", "down_proj"])
@pytest.mark.parametrize("name", ["mixtral", "gpt_oss"])
def test_skipped_experts_still_run(name, skip):
    model, ids = language_model(name), torch.randint(3, 96, (2, 9))
    twin = quantized_with_twin(model, skip=[skip])
    torch.testing.assert_close(model(ids).logits, twin(ids).logits, atol=2e-4, rtol=2e-4)


class UngatedExperts(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.up_proj, self.down_proj = nn.Parameter(torch.randn(3, 24, 32)), nn.Parameter(torch.randn(3, 32, 24))
        self.act_fn = nn.Tanh()

    def _apply_post_expert_norm(self, rows, experts):
        return rows * (experts[:, None] + 1)

    def forward(self, x, ids, weights):
        hidden = self.act_fn(torch.einsum("th,tkih->tki", x, self.up_proj[ids]))
        return torch.einsum("tki,tkhi,tk->th", hidden, self.down_proj[ids], weights * (ids + 1))


def test_ungated_experts_with_a_norm_after_them():
    if "has_post_expert_norm" not in inspect.signature(use_experts_implementation).parameters:
        pytest.skip("this transformers has no such experts")
    decorated = use_experts_implementation(UngatedExperts, has_gate=False, has_post_expert_norm=True)
    experts = decorated(tf.PreTrainedConfig(experts_implementation="eager"))
    twin = quantized_with_twin(experts, "int8")
    inputs = (torch.randn(5, 32), torch.randint(0, 3, (5, 2)), torch.rand(5, 2))
    torch.testing.assert_close(experts(*inputs), twin(*inputs), atol=1e-4, rtol=1e-4)


def test_a_pickled_model_runs_in_a_new_process(tmp_path):
    model, ids = language_model("mixtral"), torch.randint(3, 96, (1, 5))
    qr.quantize_model(model, "w4a8")
    torch.save((copy.deepcopy(model), ids, model(ids).logits), tmp_path / "model.pt")
    program = """
import sys, torch
model, ids, logits = torch.load(sys.argv[1], weights_only=False)
assert torch.equal(model(ids).logits, logits)
"""
    subprocess.run([sys.executable, "-c", program, tmp_path / "model.pt"], check=True)


def test_linear_experts_are_converted_and_their_router_is_not():
    block = nn.ModuleDict({"gate": nn.Linear(32, 4), "experts": nn.ModuleList(nn.Linear(32, 32) for _ in range(4))})
    dense = nn.ModuleDict({name: nn.Linear(32, 32) for name in ("gate", "up", "down")})
    report = qr.quantize_model(nn.ModuleDict({"block": block, "dense": dense}), "int8")
    assert [w.name for w in report.left] == ["block.gate.weight"]


@pytest.mark.parametrize("activation", ["silu", "gelu", lambda h: h[:, ::2] * h[:, 1::2].sigmoid()])
def test_the_experts_module(activation):
    experts = qr.nn.Experts(4, 64, 24, activation=activation, bias=True)
    inputs = (torch.randn(2, 5, 64), torch.randint(-1, 5, (2, 5, 2)), torch.rand(2, 5, 2))
    experts(*inputs).sum().backward()
    assert experts.gate_up.grad.any()
    twin = quantized_with_twin(experts)
    assert isinstance(experts.down, qr.QTensor)
    torch.testing.assert_close(experts(*inputs), twin(*inputs))
    assert experts(*(t[:, :0] for t in inputs)).shape == (2, 0, 64)


def test_our_experts_export_for_any_number_of_tokens():
    experts = qr.nn.Experts(2, 32, 8)
    qr.quantize_model(experts, "int8")
    given = torch.randn(5, 32), torch.randint(0, 2, (5, 2)), torch.rand(5, 2)
    program = torch.export.export(experts, given, dynamic_shapes=[{0: torch.export.Dim("tokens")}] * 3)
    fewer = [tensor[:3] for tensor in given]
    assert torch.equal(program.module()(*fewer), experts(*fewer))
