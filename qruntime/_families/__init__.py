"""The families of models that have a program. Each file here lists its own in `FAMILIES`. See docs/families.md."""

import functools
import importlib
import pkgutil

from torch import nn

from qruntime._lowering.family import Decoder, Encoder, Family


@functools.cache
def _by_class_name() -> dict[str, list[Family]]:
    files = (importlib.import_module(f"{__name__}.{file.name}") for file in pkgutil.iter_modules(__path__))
    found: dict[str, list[Family]] = {}
    for family in (family for file in files for family in file.FAMILIES):
        heads = family.classes.values() if isinstance(family, Decoder) else ()
        for name in filter(None, (*family.classes, *heads)):
            found.setdefault(name, []).append(family)
    return found


def family_of(module: nn.Module) -> Family | None:
    """None unless the module's class is exactly one of transformers' or diffusers' that a family names."""
    is_theirs = type(module).__module__.startswith(("transformers.models.", "diffusers.models."))
    families = _by_class_name().get(type(module).__name__, []) if is_theirs else []
    encoders = (family for family in families if isinstance(family, Encoder) and family.applies(module))
    return next(encoders, None) or next((family for family in families if not isinstance(family, Encoder)), None)
