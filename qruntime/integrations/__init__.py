"""Hooks for other libraries. Importing `qruntime.integrations.transformers` or `.diffusers` registers them."""

import importlib
import sys
import warnings
from types import ModuleType

from torch import nn

from qruntime._model.hf_libraries import forget_quantizer, library_of
from qruntime._tensor.qtensor import QTensor


def _hooks(name: str, library: str) -> ModuleType | None:
    """None for a release of the library that is too old for them, which can still run the model."""
    try:
        return importlib.import_module(f"{__name__}.{name}")
    except ImportError as error:
        if (error.name or "").partition(".")[0] != library:
            raise
        warnings.warn(f"{library} is too old to save or offload quantized models; upgrade it ({error})", stacklevel=2)
        return None


def _attach(model: nn.Module) -> None:
    """Make `save_pretrained` write our format, for each transformers or diffusers model here with quantized weights."""
    for module in model.modules():
        library = library_of(module)
        if library and any(isinstance(w, QTensor) for w in module.parameters()) and (hooks := _hooks(library, library)):
            hooks._attach(module)
    if "sentence_transformers" in sys.modules:
        importlib.import_module(f"{__name__}._sentence_transformers").attach(model)
    if "peft" in sys.modules:
        _hooks("_peft", "peft")
    if "diffusers" in sys.modules:  # It offloads any module, such as a text encoder from transformers.
        _hooks("_group_offload", "diffusers")


def _detach(model: nn.Module) -> None:
    """The inverse of `_attach`, for a model whose weights are all floats again."""
    for module in model.modules():
        if library_of(module) and type(getattr(module, "hf_quantizer", None)).__module__.startswith(__name__):
            forget_quantizer(module)
