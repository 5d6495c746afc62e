"""Hooks for other libraries. Importing `qruntime.integrations.transformers` or `.diffusers` registers them."""

import contextlib
import importlib
import sys

from torch import nn

from qruntime._model.hosts import forget_quantizer, host_of
from qruntime._tensor.qtensor import QTensor


def _attach(model: nn.Module) -> None:
    """Make `save_pretrained` write our format, for each transformers or diffusers model here with quantized weights."""
    for module in model.modules():
        if (host := host_of(module)) and any(isinstance(weight, QTensor) for weight in module.parameters()):
            with contextlib.suppress(ImportError):  # A release too old for our hooks can still run the model.
                importlib.import_module(f"{__name__}.{host}")._attach(module)
    if "diffusers" in sys.modules:  # It offloads any module, such as a text encoder from transformers.
        with contextlib.suppress(ImportError):
            importlib.import_module(f"{__name__}._group_offload")


def _detach(model: nn.Module) -> None:
    """The inverse of `_attach`, for a model whose weights are all floats again."""
    for module in model.modules():
        if host_of(module) and type(getattr(module, "hf_quantizer", None)).__module__.startswith(__name__):
            forget_quantizer(module)
