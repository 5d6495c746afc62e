"""Hooks for other libraries. Importing `qruntime.integrations.transformers` or `.diffusers` registers them."""

import contextlib
import importlib

from torch import nn


def _attach(model: nn.Module) -> None:
    """Make `save_pretrained` write our format, for each transformers or diffusers model here with quantized weights."""
    from qruntime._checkpoints.libraries import library_of
    from qruntime._tensor.qtensor import QTensor

    for module in model.modules():
        library = library_of(module)
        if library and any(isinstance(weight, QTensor) for weight in module.parameters()):
            with contextlib.suppress(ImportError):  # A release too old for our hooks can still run the model.
                importlib.import_module(f"{__name__}.{library}")._attach(module)
