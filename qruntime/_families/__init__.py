"""The families of models that have a program. Each file here lists its own in `FAMILIES`. See docs/families.md."""

import functools
import importlib
import pkgutil

from torch import nn

from qruntime._lowering.family import Decoder, Encoder


@functools.cache
def _by_class_name() -> dict[str, Decoder | Encoder]:
    files = (importlib.import_module(f"{__name__}.{file.name}") for file in pkgutil.iter_modules(__path__))
    found: dict[str, Decoder | Encoder] = {}
    for family in (family for file in files for family in file.FAMILIES):
        heads = family.classes.values() if isinstance(family, Decoder) else ()
        found |= dict.fromkeys(filter(None, (*family.classes, *heads)), family)
    return found


def family_of(module: nn.Module) -> Decoder | Encoder | None:
    """None unless the module's class is exactly one of transformers' that a family names."""
    is_theirs = type(module).__module__.startswith("transformers.models.")
    return _by_class_name().get(type(module).__name__) if is_theirs else None
