"""Saving and loading.

A `Source` is a checkpoint's files. A reader (`native`, or one of `foreign`) lists them as lazy entries. `naming` gives
the entries the model's names, and a `Plan` checks them, reads them, and installs them.
"""

from qruntime._checkpoints.loading import load, load_into
from qruntime._checkpoints.saving import save

__all__ = ["load", "load_into", "save"]
