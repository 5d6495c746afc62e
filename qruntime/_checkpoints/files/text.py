"""Text and JSON. Both are UTF-8, with or without a byte-order mark."""

import json
from pathlib import Path
from typing import Any

from qruntime._errors import CheckpointError


def read_text(file: Path, max_characters: int | None = None) -> str:
    try:
        with file.open(encoding="utf-8-sig") as stream:
            return stream.read(max_characters)
    except OSError as error:
        raise CheckpointError(f"cannot read {file}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        raise CheckpointError(f"{file} is not UTF-8 text ({error.reason}); save it as UTF-8") from None


def parse_json(text: str | bytes, origin: object) -> dict[str, Any]:
    """A JSON object. Errors name `origin`."""
    try:
        value = json.loads(text if isinstance(text, str) else text.decode("utf-8-sig"))
    except (ValueError, RecursionError) as error:
        raise CheckpointError(f"{origin}: not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise CheckpointError(f"{origin}: expected a JSON object, got {type(value).__name__}")
    return value


def read_json(file: Path) -> dict[str, Any] | None:
    """None if there is no such file."""
    return parse_json(read_text(file), file) if file.exists() else None
