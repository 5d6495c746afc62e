import pytest
import torch

import qruntime as qr
from qruntime_ascend import make_backend
from qruntime_ascend.graph.tracing import trace_kernels_on
from tests.ascend import vendor_models


@pytest.fixture(scope="session")
def backend():
    """The real kernels, on CPU tensors, calling CPU models through the real `npu::` schemas."""
    library = vendor_models.install()
    yield make_backend("cpu")
    library._destroy()


@pytest.fixture
def calls(backend):
    """Forces the backend, so that declining is an error, and counts the calls of each vendor op."""
    vendor_models.calls.clear()
    with qr.use_backend(backend), torch.no_grad():
        yield vendor_models.calls


@pytest.fixture
def on_meta():
    """Meta tensors stand in for an NPU's where graphs are built."""
    trace_kernels_on("meta")
    with qr.use_backend(make_backend("meta")):
        yield
