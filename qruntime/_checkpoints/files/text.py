"""Text and JSON. Both are UTF-8, with or without a byte-order mark."""

import json
import sys
from pathlib import Path
from typing import Any

from qruntime._errors import CheckpointError

_CHUNK_CHARACTERS = 1 << 20
MAX_JSON_BYTES = 100_000_000  # What safetensors allows a header.
_MAX_JSON_VALUES = 2_000_000


def read_text(file: Path, max_characters: int = sys.maxsize) -> str:
    chunks = []
    try:
        with file.open(encoding="utf-8-sig") as stream:
            # In chunks, since `read` sets aside all the memory that it is asked for.
            while chunk := stream.read(min(max_characters, _CHUNK_CHARACTERS)):
                chunks.append(chunk)
                max_characters -= len(chunk)
        return "".join(chunks)
    except OSError as error:
        raise CheckpointError(f"cannot read {file}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        raise CheckpointError(f"{file} is not UTF-8 text ({error.reason}); save it as UTF-8") from None


def limited_json(text: str) -> Any:
    """`json.loads`, but with a ValueError for what would take it long."""
    if len(text) > MAX_JSON_BYTES or text.count(",") >= _MAX_JSON_VALUES:
        raise ValueError(f"it is past the limit of {MAX_JSON_BYTES // 10**6} MB or {_MAX_JSON_VALUES:,} values")
    return json.loads(text)


def parse_json(text: str | bytes, origin: object) -> dict[str, Any]:
    """A JSON object. Errors name `origin`."""
    try:
        value = limited_json(text if isinstance(text, str) else text.decode("utf-8-sig"))
    except (ValueError, RecursionError) as error:
        raise CheckpointError(f"{origin}: not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise CheckpointError(f"{origin}: expected a JSON object, got {type(value).__name__}")
    return value


def read_json(file: Path) -> dict[str, Any] | None:
    """None if there is no such file."""
    return parse_json(read_text(file, MAX_JSON_BYTES + 1), file) if file.exists() else None
