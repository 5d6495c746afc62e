"""The exceptions and warnings that users catch."""


class BackendError(RuntimeError):
    """A backend that was asked for by name is missing, or cannot run the call."""

    __module__ = "qruntime"


class CheckpointError(ValueError):
    """A checkpoint is damaged, does not fit the model, or uses a variant that is not implemented."""

    __module__ = "qruntime"


class FallbackWarning(UserWarning):
    """The device's backend declined a call, so the much slower reference ran it."""

    __module__ = "qruntime"
