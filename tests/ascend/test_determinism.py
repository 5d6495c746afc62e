import pytest
import torch

from qruntime._cli import check_backend
from qruntime._cli.main import main
from qruntime.testing import Outcome
from qruntime_ascend import make_backend


@pytest.mark.parametrize(("device_type", "expected"), [("npu", True), ("cpu", False)])
def test_on_an_npu_the_suite_runs_with_deterministic_algorithms(monkeypatch, device_type, expected):
    """Otherwise the weight-only matmul of A2 and A3 would fail the check that a call gives the same bits again."""
    seen = set()

    def check(*arguments):
        seen.add((torch.are_deterministic_algorithms_enabled(), torch.is_deterministic_algorithms_warn_only_enabled()))
        return Outcome("passed", "")

    monkeypatch.setattr(check_backend, "get_backend", lambda name: make_backend(device_type))
    monkeypatch.setattr(check_backend, "_check_backend_and_device", lambda backend, device: None)
    monkeypatch.setattr("qruntime.testing.check", check)
    try:
        assert main(["check-backend", "ascend", "--op", "linear", "--element", "int4"]) == 0
    finally:
        torch.use_deterministic_algorithms(False)
    assert seen == {(expected, expected)}
