"""`Settings`: one JSON object from a quantization config, read the way people write them."""

import re
from collections.abc import Collection
from typing import Any

from qruntime._checkpoints.foreign.harmless import is_harmless_key
from qruntime._errors import CheckpointError


def _is_set(value: Any) -> bool:
    return bool(value) and str(value).strip().lower() not in ("none", "false")


class Settings:
    """Letter case does not matter, null means the default, and numbers and flags may be quoted.

    It remembers which keys were asked for, so that `refuse_others` can name one that nobody understood.
    """

    def __init__(self, values: Any, origin: str) -> None:
        self.origin = origin
        if not isinstance(values, dict):
            raise self.error(f"expected a JSON object, got {values!r:.60}")
        self.values = {key.strip().lower(): value for key, value in values.items() if value is not None}
        self._asked: set[str] = set()

    def error(self, cause: str) -> CheckpointError:
        return CheckpointError(f"{self.origin}: {cause}")

    def get(self, key: str, default: Any = None) -> Any:
        self._asked.add(key)
        return self.values.get(key, default)

    def text(self, key: str, default: str = "", choices: Collection[str] | None = None) -> str:
        value = str(self.get(key, default)).strip().lower()
        if choices is not None and value not in choices:
            raise self.error(f"{key} {self.get(key)!r} is not supported, only {', '.join(choices)}")
        return value

    def integer(self, key: str, default: int | None = None, choices: range | None = None) -> int:
        value = self.get(key, default)
        if value is None:
            raise self.error(f"{key} is missing")
        try:
            number = int(str(value).removesuffix(".0"))
        except ValueError:
            raise self.error(f"{key} must be an integer, got {value!r:.60}") from None
        if choices is not None and number not in choices:
            allowed = f"{choices[0]} to {choices[-1]}" if len(choices) > 1 else choices[0]
            raise self.error(f"{key} {number} is not supported, only {allowed}")
        return number

    def flag(self, key: str, default: bool = False) -> bool:
        return self.text(key, str(default), ("true", "false", "1", "0")) in ("true", "1")

    def group_size(self, key: str, default: int) -> int | None:
        """None for -1, which stands for a whole row."""
        size = self.integer(key, default)
        if size != -1 and not 0 < size < 2**31:
            raise self.error(f"{key} must be -1 or from 1 to {2**31 - 1}, got {size}")
        return None if size == -1 else size

    def block(self, key: str) -> tuple[int, int] | None:
        """Rows and columns, from `[128, 128]` or "128x128"."""
        value = self.get(key)
        if value is None:
            return None
        sides = [str(side) for side in value] if isinstance(value, list) else str(value).lower().split("x")
        if len(sides) != 2 or not all(side.isdecimal() and len(side) < 10 and int(side) > 0 for side in sides):
            raise self.error(f"{key} must be two positive integers below 10**9, got {value!r:.60}")
        return int(sides[0]), int(sides[1])

    def names(self, key: str) -> list[str]:
        """Module names or patterns, which keep their case."""
        value = self.get(key, [])
        names = [value] if isinstance(value, str) else value
        if not (isinstance(names, list) and all(isinstance(name, str) for name in names)):
            raise self.error(f"{key} must be a list of names, got {value!r:.60}")
        return names

    def pattern(self, text: str) -> re.Pattern[str]:
        try:
            return re.compile(text)
        except re.error as error:
            raise self.error(f"{text!r} is not a regular expression: {error}") from None

    def table(self, key: str) -> dict[str, Any]:
        """An object whose keys are names, and so keep their case."""
        value = self.get(key) or {}
        if not isinstance(value, dict):
            raise self.error(f"{key} must be a JSON object, got {value!r:.60}")
        return value

    def section(self, key: str) -> "Settings | None":
        values = self.get(key)
        return None if values is None else Settings(values, f"{self.origin}: {key}")

    def refuse_others(self, harmless: str = "") -> None:
        """Refuse a key that is set, unless it was asked for or is harmless.

        The words of `harmless` are those that only this writer has, such as its choice of kernels.
        """
        known = self._asked.union(harmless.split())
        for key, value in self.values.items():
            if key not in known and _is_set(value) and not is_harmless_key(key):
                raise self.error(f"{key} is not supported, and it is set to {value!r:.80}")
