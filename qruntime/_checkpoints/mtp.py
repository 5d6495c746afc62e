"""A checkpoint's multi-token prediction (MTP) head, which transformers' models have no place for.

Its tensors stay in the files. A save copies them from the model's origin, and the engine reads them to draft tokens.
"""

import copy
import dataclasses
import re
from pathlib import Path
from typing import Any

import torch
from torch import nn

from qruntime._checkpoints import own_format
from qruntime._checkpoints.building import _without_weights
from qruntime._checkpoints.files.entries import Entry, PlainEntry
from qruntime._checkpoints.files.source import Source
from qruntime._checkpoints.loader import Checkpoint, Loader
from qruntime._checkpoints.naming import prediction_prefixes
from qruntime._checkpoints.origin import local_origin
from qruntime._errors import CheckpointError

# Some checkpoints repeat these inside the head, which shares the model's.
_SHARED = re.compile(r"\.(embed_tokens|shared_head\.head)\.")
# Beside the block's own layers, by their names in transformers' `MtpLayer`.
_PARTS = {
    "eh_proj": ("eh_proj", "fc", "mtp_linear_proj.0"),
    "enorm": ("enorm", "pre_fc_norm_embedding", "mtp_emb_norm.0"),
    "hnorm": ("hnorm", "pre_fc_norm_hidden", "mtp_hidden_norm.0"),
    "post_norm": ("post_norm", "norm", "shared_head.norm"),
}


def _open(model: nn.Module, origin: Path | None) -> Checkpoint | None:
    """Only the head's entries. None if the origin is no folder of safetensors with one, or the model holds its own."""
    if origin is None or not origin.is_dir() or prediction_prefixes(name for name, _ in model.named_parameters()):
        return None
    try:
        source = Source(origin)
    except CheckpointError:  # The model came from files of another kind, or they have gone since.
        return None
    if not (prefixes := prediction_prefixes(source.tensors)):
        return None
    entries = [e for e in Checkpoint.of(source).entries if e.name.startswith(prefixes) and not _SHARED.search(e.name)]
    return Checkpoint(source, entries, False)


def mtp_bundles(model: nn.Module, origin: Path | None) -> list[own_format.Bundle]:
    """To save beside the model, under the same names. A head that another library has quantized is left out."""

    def bundle(entry: PlainEntry) -> own_format.Bundle:
        return own_format.Bundle({entry.name: (entry.shape, entry.dtype)}, lambda: {entry.name: entry.read()})

    can_draft = hasattr(model, "can_generate") and model.can_generate()  # type: ignore[operator]
    entries = checkpoint.entries if can_draft and (checkpoint := _open(model, origin)) else []
    plain = [entry for entry in entries if isinstance(entry, PlainEntry)]
    return list(map(bundle, plain)) if len(plain) == len(entries) else []


def _in_first_layer(entries: list[Entry]) -> list[Entry]:
    """Under the names that an `MtpLayer` has for them. A head with more layers drafts with its first."""
    numbers = [int(found[1]) for entry in entries if (found := re.search(r"\blayers\.(\d+)\.", entry.name))]
    prefix = re.compile(
        rf"(?:\w+\.)*?(?:(?:layers\.{min(numbers, default=0)}|mtp_block\.0|mtp)\.(?!layers\.)|(?=mtp_))"
    )
    own_names = {theirs: ours for ours, spellings in _PARTS.items() for theirs in spellings}
    renamed = []
    for entry in entries:
        if found := prefix.match(entry.name):
            module, _, attribute = (name := entry.name[found.end() :]).rpartition(".")
            name = f"{own_names[module]}.{attribute}" if module in own_names else f"mtp_block.{name}"
            renamed.append(dataclasses.replace(entry, name=name))
    return renamed


def _layer_config(base: Any) -> Any:
    """Qwen3.5's config does not describe its head, which has full attention."""
    config = copy.deepcopy(base.config)
    if not getattr(config, "num_mtp_layers", None):
        config.num_mtp_layers = 1
    if getattr(config, "layer_types", None) and not getattr(config, "mtp_layer_types", None):
        config.mtp_layer_types = ["full_attention"]
    if getattr(config, "mlp_layer_types", None) and not getattr(config, "mtp_mlp_layer_types", None):
        config.mtp_mlp_layer_types = config.mlp_layer_types[-1:]
    config = config.get_mtp_config()
    config.num_hidden_layers = 1
    return config


@torch.inference_mode(False)
def load_mtp_layer(model: Any, base: Any) -> Any:
    """transformers' `MtpLayer` for the decoder `base` of a model, or None if its checkpoint has no head.

    Raises:
        CheckpointError: The head is damaged, or is not of that form.
    """
    if (checkpoint := _open(model, local_origin(model))) is None:
        return None
    from transformers.modeling_layers import MtpLayer

    entries, table = _in_first_layer(checkpoint.entries), base.get_input_embeddings().weight
    has_norm = any(entry.name.startswith("post_norm.") for entry in entries)
    try:
        with _without_weights("cpu"):
            layer = MtpLayer(_layer_config(base), type(base.layers[-1]), type(base.norm), 0, has_norm)
    except (AttributeError, IndexError, TypeError, ValueError) as error:
        raise checkpoint.source.error(f"no MTP layer can be built from its config: {error}") from error
    Loader(layer.to(table.dtype), dataclasses.replace(checkpoint, entries=entries)).load(table.device)
    if not has_norm:  # Ernie's shares the model's.
        layer.post_norm = base.norm
    return layer.eval().requires_grad_(False)
