"""Hooks for other libraries. Importing `qruntime.integrations.transformers` or `.diffusers` registers them."""

import importlib

from torch import nn


def _attach(model: nn.Module) -> None:
    """Make `save_pretrained` write our format, for each transformers or diffusers model here with quantized weights."""
    from qruntime._checkpoints.libraries import library_of
    from qruntime._tensor.qtensor import QTensor

    for module in model.modules():
        library = library_of(module)
        if library and any(isinstance(weight, QTensor) for weight in module.parameters()):
            importlib.import_module(f"{__name__}.{library}")._attach(module)
