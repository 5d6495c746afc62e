"""A file for each family of models, which is found by its `FAMILIES` list. docs/gguf.md shows how to add one."""

import importlib
import pkgutil
from typing import Any

from qruntime._checkpoints.gguf.family import Family
from qruntime._checkpoints.gguf.settings import File
from qruntime._errors import CheckpointError
from qruntime._model.hf_libraries import library_of

FAMILIES: list[Family] = [
    family
    for module in pkgutil.iter_modules(__path__)
    for family in getattr(importlib.import_module(f"{__name__}.{module.name}"), "FAMILIES", ())
]


def family_of_file(file: File) -> Family:
    """A family with a condition comes before one with none."""
    architecture = file.metadata.text("general.architecture", "")
    for family in sorted(FAMILIES, key=lambda family: family.reads is None):
        if family.architecture == architecture and (family.reads is None or family.reads(file)):
            return family
    known = ", ".join(sorted({family.architecture for family in FAMILIES}))
    raise CheckpointError(
        f"{file.metadata.file}: the GGUF architecture {architecture!r} is not supported, only {known}; "
        "for a diffusion model or its text encoder, build the model and use load_into"
    )


def family_of_model(model: Any) -> Family:
    classes = {cls.__name__ for cls in type(model).__mro__} if library_of(model) == "transformers" else set()
    written = [family for family in FAMILIES if family.is_written]
    for family in sorted(written, key=lambda family: family.writes is None):
        is_of_class = not classes.isdisjoint((family.model_class, *family.other_classes))
        if is_of_class and (family.writes is None or family.writes(model.config.get_text_config())):
            return family
    known = sorted({name for family in written for name in (family.model_class, *family.other_classes)})
    raise ValueError(f"only these models are: {', '.join(known)}")
