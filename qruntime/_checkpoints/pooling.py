"""How an embedding model pools its last hidden states into one vector.

sentence-transformers keeps that in files of its own. A GGUF file and `qruntime quantize` put it in the model's config,
as `pooling_mode`. Both have sentence-transformers' names for the modes.
"""

import contextlib
import json
from pathlib import Path
from typing import Any

from qruntime._checkpoints.files.hub import download
from qruntime._checkpoints.files.source import is_hub_id
from qruntime._checkpoints.files.text import read_json, read_text
from qruntime._errors import CheckpointError

POOLINGS = {"mean": "mean", "cls": "cls", "last": "lasttoken", "max": "max"}
"""The modes that can be served, by their names on the command line."""
POOLING_CONFIG = "1_Pooling/config.json"
_OLD_SPELLINGS = {"mean_tokens": "mean", "cls_token": "cls", "max_tokens": "max"}
_PLAIN_MODULES = ("Transformer", "Pooling", "Normalize")


def pooling_modes(folder: Path) -> list[str]:
    """From sentence-transformers' file, which has either a `pooling_mode` or a flag for each mode."""
    config = read_json(folder / POOLING_CONFIG) or {}
    flagged = [key.removeprefix("pooling_mode_") for key, value in config.items() if value is True and "_mode_" in key]
    modes = config.get("pooling_mode") or flagged
    return [_OLD_SPELLINGS.get(mode, mode) for mode in ([modes] if isinstance(modes, str) else modes)]


def _modes_and_further_modules(name: str, origin: Path, config: Any) -> tuple[list[str], list[str]]:
    if (mode := getattr(config, "pooling_mode", None)) or not origin.is_dir():
        return [str(mode)] if mode else [], ["dense layers"] if getattr(config, "dense_layers", None) else []
    if is_hub_id(name) and not Path(name).exists() and not (origin / POOLING_CONFIG).exists():
        files = ["modules.json", POOLING_CONFIG]
        download(name, name, files, lambda _: ["config.json", *files], revision=origin.name)
    modules = json.loads(read_text(origin / "modules.json")) if (origin / "modules.json").exists() else []
    return pooling_modes(origin), [each["type"] for each in modules if not each["type"].endswith(_PLAIN_MODULES)]


def read_pooling(name: str, origin: Path, config: Any = None) -> str | None:
    """None if the checkpoint does not say. `name` is the path or hub id that led to `origin`, a folder or GGUF file."""
    modes, further = _modes_and_further_modules(name, origin, config)
    if further:
        raise CheckpointError(f"{name}: its embeddings pass through {further[0]}, which cannot be served")
    if modes and (len(modes) > 1 or modes[0] not in POOLINGS.values()):
        served = ", ".join(POOLINGS)
        raise CheckpointError(f"{name}: it pools by {' and '.join(modes)}, and only one of {served} can be served")
    return modes[0] if modes else None


def record_pooling(name: str, origin: Path, config: Any) -> None:
    """Put the mode in the config, where that alone says how to embed. A save leaves the other files behind."""
    with contextlib.suppress(CheckpointError):
        if mode := read_pooling(name, origin, config):
            config.pooling_mode = mode
