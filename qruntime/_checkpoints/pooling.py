"""How a sentence-transformers checkpoint pools its last hidden states into one embedding."""

import json
from pathlib import Path

from qruntime._checkpoints.files.hub import download
from qruntime._checkpoints.files.source import is_hub_id
from qruntime._checkpoints.files.text import read_json, read_text
from qruntime._errors import CheckpointError

POOLINGS = ("mean", "cls", "last", "max")
POOLING_CONFIG = "1_Pooling/config.json"
_SPELLINGS = {"mean_tokens": "mean", "cls_token": "cls", "lasttoken": "last", "max_tokens": "max"}
_PLAIN_MODULES = ("Transformer", "Pooling", "Normalize")


def read_pooling(name: str, folder: Path) -> str | None:
    """None if the checkpoint does not say. `name` is the path or hub id that gave the folder."""
    if is_hub_id(name) and not Path(name).exists() and not (folder / POOLING_CONFIG).exists():
        files = ["modules.json", POOLING_CONFIG]
        download(name, name, files, lambda _: ["config.json", *files], revision=folder.name)
    modules = json.loads(read_text(folder / "modules.json")) if (folder / "modules.json").exists() else []
    if others := [module["type"] for module in modules if not module["type"].endswith(_PLAIN_MODULES)]:
        raise CheckpointError(f"{name}: its embeddings pass through {others[0]}, which cannot be served")
    if (config := read_json(folder / POOLING_CONFIG)) is None:
        return None
    modes = config.get("pooling_mode") or [key.removeprefix("pooling_mode_") for key in config if _is_mode(key, config)]
    modes = [_SPELLINGS.get(mode, mode) for mode in ([modes] if isinstance(modes, str) else modes)]
    if len(modes) != 1 or modes[0] not in POOLINGS:
        raise CheckpointError(f"{name}: it pools by {' and '.join(modes)}, and only one of {POOLINGS} can be served")
    return str(modes[0])


def _is_mode(key: str, config: dict[str, object]) -> bool:
    return key.startswith("pooling_mode_") and config[key] is True
