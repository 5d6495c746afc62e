"""Let sentence-transformers save its own small modules, such as `Dense`, once they are quantized.

It hands their tensors straight to safetensors, and reads them back with no quantizer. So they are saved as the floats
that their weights stand for.
"""

import copy
import functools
from typing import Any

from torch import nn

from qruntime._checkpoints.saving import has_quantized_weights
from qruntime._model.install import restore_floats

_METHOD = "save_torch_weights"


@functools.cache
def _wrap(base: type) -> None:
    original = getattr(base, _METHOD)

    @functools.wraps(original)
    def save_torch_weights(self: nn.Module, *arguments: Any, **options: Any) -> Any:
        if has_quantized_weights(self):
            restore_floats(self := copy.deepcopy(self))
        return original(self, *arguments, **options)

    setattr(base, _METHOD, save_torch_weights)


def attach(model: nn.Module) -> None:
    """Imports nothing. The base class has moved between releases, so it is found through the modules."""
    for base in {base for module in model.modules() for base in type(module).__mro__}:
        if base.__module__.startswith("sentence_transformers.") and _METHOD in vars(base):
            _wrap(base)
