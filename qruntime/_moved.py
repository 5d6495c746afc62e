"""Modules that pickles name, and that have since moved."""

import importlib
import sys
import types
from typing import Any

_MOVED = {"qruntime._blocks": "qruntime._optimize", "qruntime._blocks.optimizing": "qruntime._optimize.optimizing"}


class _Alias(types.ModuleType):
    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):  # Tools that look through `sys.modules` must not cause an import.
            raise AttributeError(name)
        return getattr(importlib.import_module(_MOVED[self.__name__]), name)


sys.modules.update({name: _Alias(name) for name in _MOVED})
