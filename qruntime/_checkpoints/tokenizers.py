"""The tokenizer or processor beside a checkpoint's weights."""

import re
import tempfile
from pathlib import Path
from typing import Any

from qruntime._checkpoints.files.text import read_text

TOKENIZER_FILES = re.compile(
    r"(tokenizer(_config)?|special_tokens_map|added_tokens|vocab|emoji|tekken|chat_template|\w*processor_config)\.json"
    r"|(vocab|merges)\.txt|chat_template\.jinja|[\w.]+\.(model|spm|tiktoken)"
)
_MORE_TEMPLATES = "additional_chat_templates"


def has_tokenizer(folder: Path) -> bool:
    return any(any(folder.glob(name)) for name in ("tokenizer*", "vocab*", "*.model", "tekken.json"))


def load_tokenizer(folder: Path) -> Any:
    """No code from the folder runs. transformers refuses byte-order marks, so it reads copies that have none."""
    from transformers import AutoTokenizer

    if not has_tokenizer(folder):
        raise FileNotFoundError(f"{folder} has no tokenizer files; copy them from the original model")
    with tempfile.TemporaryDirectory() as copies:
        for file in folder.iterdir():
            if file.name == "config.json" or TOKENIZER_FILES.fullmatch(file.name):
                is_text = file.suffix in (".json", ".txt", ".jinja")
                Path(copies, file.name).write_bytes(read_text(file).encode() if is_text else file.read_bytes())
        for file in folder.glob(f"{_MORE_TEMPLATES}/*.jinja"):
            Path(copies, _MORE_TEMPLATES).mkdir(exist_ok=True)
            Path(copies, _MORE_TEMPLATES, file.name).write_bytes(read_text(file).encode())
        return AutoTokenizer.from_pretrained(copies, trust_remote_code=False)


def load_processor(folder: Path, for_images: bool) -> Any:
    """What turns images or sound into a model's inputs."""
    import transformers

    if not any(folder.glob("*processor_config.json")):
        raise FileNotFoundError(f"{folder} has no preprocessor_config.json; copy it from the original model")
    kind: Any = transformers.AutoImageProcessor if for_images else transformers.AutoFeatureExtractor
    return kind.from_pretrained(folder, trust_remote_code=False)
