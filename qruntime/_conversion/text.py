"""Windows of tokens, to calibrate or measure a language model on."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from qruntime._checkpoints.files.text import read_text
from qruntime._model.hf_libraries import context_length

WINDOW = 512
# Bounds how much of a huge file is read. Real text takes about 4 characters a token.
_MAX_CHARACTERS_PER_TOKEN = 64


def window_length(model: Any) -> int:
    return min(WINDOW, context_length(model) or WINDOW)


def text_windows(path: Path, tokenizer: Any, count: int, length: int = WINDOW) -> list[Tensor]:
    """The first `count` windows of a file, each `[1, length]`. The last may be shorter."""
    length = min(length, tokenizer.model_max_length)
    text = read_text(path, count * length * _MAX_CHARACTERS_PER_TOKEN)
    if "\0" in text:
        raise ValueError(f"{path} is not UTF-8 text: it holds NUL bytes")
    ids = tokenizer(text, verbose=False)["input_ids"][: count * length] if text.strip() else []
    if len(ids) < 2:
        raise ValueError(f"{path} is empty, or holds fewer than 2 tokens")
    return [window for window in torch.tensor([ids]).split(length, 1) if window.shape[1] > 1]
