"""transformers and diffusers, the libraries that host our weights: which one a model comes from."""

from typing import Any, Literal

from torch import nn

Host = Literal["transformers", "diffusers"]
MODEL_CLASSES: dict[Host, str] = {"transformers": "PreTrainedModel", "diffusers": "ModelMixin"}


def host_of(model: nn.Module) -> Host | None:
    """Imports nothing."""
    bases = {(cls.__module__.partition(".")[0], cls.__name__) for cls in type(model).__mro__}
    return next((host for host, base in MODEL_CLASSES.items() if (host, base) in bases), None)


def context_length(model: Any) -> int | None:
    """The most tokens that a transformers model takes, if its config says."""
    return getattr(model.config.get_text_config(), "max_position_embeddings", None) or None
