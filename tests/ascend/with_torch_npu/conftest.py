import pytest
import torch

import qruntime as qr
from qruntime_ascend import make_backend
from qruntime_ascend.graph.tracing import trace_kernels_on
from qruntime_ascend.limits import ASCEND_950, ATLAS_A2
from tests.ascend import vendor_models


@pytest.fixture
def machine():
    """Tests parametrize this with "A2", "A2 with NZ" and "950"."""
    return "A2"


@pytest.fixture(autouse=True)
def _set_up_the_machine(machine, monkeypatch):
    monkeypatch.setattr(vendor_models.rules, "chip", machine.split()[0])
    torch.npu.config.allow_internal_format = machine == "A2 with NZ"


@pytest.fixture
def backend(machine):
    """The real kernels, on CPU tensors, calling CPU models through the real `npu::` schemas."""
    return make_backend("cpu", ASCEND_950 if machine == "950" else ATLAS_A2)


@pytest.fixture
def calls(backend):
    """Forces the backend, so that declining is an error, and counts the calls of each vendor op."""
    vendor_models.calls.clear()
    with qr.use_backend(backend), torch.no_grad():
        yield vendor_models.calls


@pytest.fixture
def on_meta(machine):
    """Meta tensors stand in for an NPU's where graphs are built."""
    trace_kernels_on("meta")
    with qr.use_backend(make_backend("meta", ASCEND_950 if machine == "950" else ATLAS_A2)):
        yield
