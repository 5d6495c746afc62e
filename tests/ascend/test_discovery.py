import sys
import types

import pytest
import torch

import qruntime_ascend
from qruntime_ascend.graph import tracing
from qruntime_ascend.limits import ASCEND_950, ATLAS_A2


def answer(monkeypatch, chip, version="2.13.0"):
    npu = types.SimpleNamespace(is_available=lambda: chip is not None, get_device_name=lambda index: chip)
    monkeypatch.setitem(sys.modules, "torch_npu", types.SimpleNamespace(__version__=version))
    monkeypatch.setattr(torch, "get_device_module", lambda name: npu)
    monkeypatch.setattr(tracing, "trace_kernels_on", lambda device_type: None)
    found = qruntime_ascend.qruntime_backend()
    assert found.device_type == "npu" and "never run on an NPU" in found.note
    return found


@pytest.mark.parametrize(
    ("name", "chip"),
    [
        *((name, ATLAS_A2) for name in ("Ascend910B1", "Ascend910B2C", "Ascend910B4-1", "Ascend910_9391")),
        *((name, ASCEND_950) for name in ("Ascend950PR_9579", "Ascend910_9599")),
    ],
)
def test_known_chips_get_their_kernels(monkeypatch, name, chip):
    assert {kernel.chip for kernel in answer(monkeypatch, name).kernels if hasattr(kernel, "chip")} == {chip}


@pytest.mark.parametrize(
    ("version", "fuses"),
    [
        *((version, False) for version in ("2.9.0", "2.9.0.post2", "2.10.0", "2.10.0.post2", "2.10.0+git1234")),
        *((version, True) for version in ("2.9.0.post6", "2.10.0.post4", "2.11.0", "2.14.0rc1")),
    ],
)
def test_only_release_26_1_and_later_fuse_int4(monkeypatch, version, fuses):
    kernels = answer(monkeypatch, "Ascend910B1", version).kernels
    assert {kernel.chip.fuses_int4 for kernel in kernels if hasattr(kernel, "chip")} == {fuses}


def test_the_310p_is_told_what_it_lacks(monkeypatch):
    assert "no bfloat16" in answer(monkeypatch, "Ascend310P3").reason


@pytest.mark.parametrize("chip", ["Ascend310P3", "Ascend910B", "Ascend910ProA", "Ascend999", None])
def test_other_chips_are_declined_by_name(monkeypatch, chip):
    assert (chip or "no NPU") in answer(monkeypatch, chip).reason


@pytest.mark.parametrize(("spec", "reason"), [(None, "not installed"), (object(), "not loaded")])
def test_discovery_never_imports_torch_npu(monkeypatch, spec, reason):
    monkeypatch.delitem(sys.modules, "torch_npu", raising=False)
    monkeypatch.setattr(qruntime_ascend, "find_spec", lambda name: spec)
    found = qruntime_ascend.qruntime_backend()
    assert reason in found.reason and "never run on an NPU" in found.note
    assert "torch_npu" not in sys.modules
