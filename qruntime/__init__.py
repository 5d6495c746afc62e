"""A quantization runtime for PyTorch: one small API on the CPU, NVIDIA GPUs and Ascend NPUs."""

import importlib
from typing import TYPE_CHECKING, Any

from qruntime import _legacy  # noqa: F401  Old pickles name modules that this provides.
from qruntime._api import conv as _conv  # noqa: F401  Registers the convolutions of a QTensor.
from qruntime._api import layers as _layers  # noqa: F401  Registers multi-head attention and weight norms.
from qruntime._api.convert import dequantize, quantize
from qruntime._api.experts import grouped_gemm, moe
from qruntime._api.explain import explain
from qruntime._api.linear import linear
from qruntime._dispatch.registry import list_backends, use_backend
from qruntime._errors import BackendError, CheckpointError, FallbackWarning
from qruntime._ops.quant_gmm import quant_gmm
from qruntime._quant.format import Format
from qruntime._tensor import aten as _aten  # noqa: F401  Registers the ATen operators of a QTensor.
from qruntime._tensor.qtensor import QTensor, _rebuild_qtensor  # noqa: F401  Pickles name it here.

if TYPE_CHECKING:
    from qruntime._frontend import (
        dequantize_model,
        load,
        load_into,
        load_tokenizer,
        offload_experts,
        optimize,
        quantize_model,
        save,
    )

__version__ = "0.1.0"
__all__ = [
    "BackendError",
    "CheckpointError",
    "FallbackWarning",
    "Format",
    "QTensor",
    "dequantize",
    "dequantize_model",
    "explain",
    "grouped_gemm",
    "linear",
    "list_backends",
    "load",
    "load_into",
    "load_tokenizer",
    "moe",
    "offload_experts",
    "optimize",
    "quant_gmm",
    "quantize",
    "quantize_model",
    "save",
    "use_backend",
]

# Imported on first use, which keeps `import qruntime` fast.
_LAZY = {
    "dequantize_model": "qruntime._frontend",
    "offload_experts": "qruntime._frontend",
    "optimize": "qruntime._frontend",
    "quantize_model": "qruntime._frontend",
    "load": "qruntime._frontend",
    "load_into": "qruntime._frontend",
    "load_tokenizer": "qruntime._frontend",
    "save": "qruntime._frontend",
}


def __getattr__(name: str) -> Any:
    if name in _LAZY:
        return getattr(importlib.import_module(_LAZY[name]), name)
    if name in ("backend", "distributed", "nn", "testing"):
        return importlib.import_module(f"qruntime.{name}")
    raise AttributeError(f"module 'qruntime' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *_LAZY})
