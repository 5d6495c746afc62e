"""The exceptions and warnings that users catch."""

# C0 and C1 but for the tab and the line feed. A carriage return is dropped, since it usually comes before one.
_ESCAPES = {code: f"\\x{code:02x}" for code in (*range(9), *range(11, 32), *range(127, 160))} | {13: ""}


def printable(text: str) -> str:
    """With its control codes spelled out, so that text from a file or a model cannot command a terminal."""
    return text.translate(_ESCAPES)


class BackendError(RuntimeError):
    """A backend that was asked for by name is missing, or cannot run the call."""

    __module__ = "qruntime"


class CheckpointError(ValueError):
    """A checkpoint is damaged, does not fit the model, or uses a variant that is not implemented."""

    __module__ = "qruntime"

    def __str__(self) -> str:
        return printable(super().__str__())  # It quotes names from the file.


class FallbackWarning(UserWarning):
    """A call ran on a much slower path: on the reference backend, or in an optimized model's own forward."""

    __module__ = "qruntime"


class PromptTooLong(ValueError):
    """A prompt does not fit the model's context, or the memory for its KV cache."""
