"""A backend that gives `can_wait` has each kernel tried once beside the reference."""

import dataclasses
import warnings

import pytest
import torch

import qruntime as qr
from qruntime._dispatch import first_run, registry
from qruntime._ops.kernel_log import KernelLog
from qruntime.backend import Kernel, Packed
from qruntime.testing import Case, check

OPS = ("quantize", "dequantize", "linear", "grouped_gemm", "moe", "quant_gmm")


class Flawed(Kernel):
    """The reference, whose results pass through `flaw`."""

    def __init__(self, op):
        self.name, self.op, self.rows, self.flaw = f"flawed_{op}", op, [], lambda y: y

    def why_not(self, problem):
        return None

    def bind(self, problem):
        right = next(k for k in registry.get_backend("reference").kernels if k.op == self.op).bind(problem)

        def run(x, *others):
            self.rows.append(x.shape[0])
            y = right(x, *others)
            if isinstance(y, Packed):
                return Packed(y.encoding, y.shape, (self.flaw(y.parts[0]), *y.parts[1:]))
            return self.flaw(y)

        return run


@pytest.fixture
def unproven(install_backend):
    """Its kernels by op. It may wait for the device unless `unproven["capturing"]`."""
    install_backend("unproven", priority=1)
    kernels = {op: Flawed(op) for op in OPS}
    backends = registry.installed_backends()
    backends["unproven"] = dataclasses.replace(
        backends["unproven"], kernels=list(kernels.values()), can_wait=lambda _: not kernels.get("capturing")
    )
    return kernels


def call_of(op, rows=5):
    def stack(*shape):
        return qr.quantize(torch.randn(*shape), "int4-g32")

    x, ends = torch.randn(rows, 64), torch.tensor([1, 1, rows])
    codes, scale = torch.randint(-99, 99, (3, 64, 32), dtype=torch.int8), torch.rand(3, 32) / 100
    w, gate_up, down, ids = stack(32, 64), stack(3, 64, 64), stack(3, 64, 32), torch.randint(3, (rows, 2))
    return {
        "quantize": lambda: qr.quantize(x, "int8").codes.float(),
        "dequantize": lambda: qr.dequantize(w),
        "linear": lambda: qr.linear(x, w, input_format="int8", input_scale=torch.tensor(0.02)),
        "grouped_gemm": lambda: qr.grouped_gemm(x, gate_up, group_list=ends),
        "moe": lambda: qr.moe(x, gate_up, down, ids, torch.ones(rows, 2), input_format="int8"),
        "quant_gmm": lambda: qr.quant_gmm(x.to(torch.int8), codes, scale, per_token_scale=x[:, 0], group_list=ends),
    }[op]


def in_the_reference(call):
    with qr.use_backend("reference"):
        return call()


@pytest.mark.parametrize("op", OPS)
def test_a_right_kernel_is_tried_once_and_then_trusted(unproven, op):
    call, state = call_of(op), torch.get_rng_state()
    unproven[op].rows.clear()
    assert torch.equal(call(), in_the_reference(call))
    assert len(unproven[op].rows) == 2
    call()
    assert len(unproven[op].rows) == 3
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize("flaw", [torch.zeros_like, lambda y: y.roll(1, 0), lambda y: (y * 0.85).to(y.dtype)])
def test_a_wrong_kernel_gives_way_to_the_reference(unproven, op, flaw):
    call = call_of(op)
    unproven[op].flaw = flaw
    with pytest.warns(qr.FallbackWarning, match=f"unproven.flawed_{op} was .* off"):
        found = call()
    unproven[op].rows.clear()
    assert torch.equal(found, in_the_reference(call)) and torch.equal(found, call())
    assert unproven[op].rows == []


def test_a_warm_up_on_zeros_hides_nothing_and_an_error_filter_stops_every_call(unproven):
    w = qr.quantize(torch.randn(1, 64), "int8")
    unproven["linear"].flaw = lambda y: y * torch.nan
    for _ in range(2):
        with warnings.catch_warnings(action="error"), pytest.raises(qr.FallbackWarning):
            qr.linear(torch.zeros(1, 64), w)


def test_each_variant_has_its_own_small_trial(unproven):
    kernel, w = unproven["linear"], qr.quantize(torch.randn(32, 64), "int8")
    kernel.flaw = lambda y: y if len(y) <= 16 else -y
    qr.linear(torch.randn(8, 64), w), qr.linear(torch.randn(9, 64), w)
    assert kernel.rows == [3, 8, 9]
    x = torch.randn(1000, 64)
    with pytest.warns(qr.FallbackWarning):
        torch.testing.assert_close(qr.linear(x, w), x @ qr.dequantize(w).T)
    assert kernel.rows[3:] == [31, 31]  # Beside the reference on its device, and then on the CPU.


def test_the_trial_waits_until_no_graph_is_being_captured(unproven):
    call, unproven["capturing"] = call_of("linear"), True
    unproven["linear"].flaw = torch.zeros_like
    assert not call().any()
    unproven["capturing"] = False
    with pytest.warns(qr.FallbackWarning):
        assert call().any()


def test_a_variable_turns_it_off(unproven, monkeypatch):
    monkeypatch.setenv("QRUNTIME_FIRST_RUN_CHECK", "0")
    unproven["linear"].flaw = torch.zeros_like
    assert not call_of("linear")().any()


def test_the_contract_suite_sees_the_kernel_itself(unproven):
    unproven["linear"].flaw = torch.zeros_like
    assert check(Case("linear", "int8"), "unproven").status == "failed"


def refusing(message):
    def flaw(y):
        raise RuntimeError(message)

    return flaw


@pytest.mark.parametrize("op", OPS)
def test_a_kernel_that_raises_gives_way_too(unproven, op):
    call, unproven[op].flaw = call_of(op), refusing("the vendor refuses it")
    with pytest.warns(qr.FallbackWarning, match=f"flawed_{op} raised RuntimeError .the vendor refuses it"):
        assert torch.equal(call(), in_the_reference(call))


def test_a_trial_that_does_not_fit_in_memory_blames_nothing(unproven):
    call, kernel = call_of("linear"), unproven["linear"]
    kernel.flaw = lambda y: y if len(kernel.rows) > 1 else refusing("NPU out of memory. Tried to allocate")(y)
    assert torch.equal(call(), in_the_reference(call)) and kernel.rows == [3, 5]


def test_a_right_kernel_outlasts_a_reference_that_is_wrong_on_its_device(unproven, monkeypatch):
    call, right, calls = call_of("linear"), first_run.FirstRunCheck._reference, []
    monkeypatch.setattr(
        first_run.FirstRunCheck, "_reference", lambda *given: right(*given) * (calls.append(0) or len(calls) > 1)
    )
    assert torch.equal(call(), in_the_reference(call))
    assert len(calls) == 2 and unproven["linear"].rows == [3, 3, 5]


def test_explain_and_the_log_name_the_reference_for_the_variant_that_failed(unproven):
    w, few, many = qr.quantize(torch.randn(32, 64), "int8"), torch.randn(4, 64), torch.randn(40, 64)
    unproven["linear"].flaw = lambda y: y if len(y) <= 16 else -y
    with pytest.warns(qr.FallbackWarning), KernelLog() as log:
        qr.linear(few, w), qr.linear(many, w, bias=torch.ones(32))
    assert [record["backend"] for record in log.as_records()] == ["unproven", "reference"]
    assert [qr.explain(x, w).backend for x in (few, many)] == ["unproven", "reference"]
    assert "off in its first trial" in qr.explain(many, w).declined["unproven.flawed_linear"]


def test_the_reference_reads_no_group_sizes_while_a_graph_is_captured(monkeypatch):
    call = call_of("moe")
    expected = in_the_reference(call)
    monkeypatch.setattr(torch.cpu, "is_current_stream_capturing", lambda: True, raising=False)
    monkeypatch.setattr(torch.Tensor, "tolist", None)
    # The two add their terms in different orders, so an output that is near zero carries the others' rounding.
    assert (in_the_reference(call) - expected).norm() < 1e-6 * expected.norm()
