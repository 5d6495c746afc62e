"""Other libraries' checkpoints: one reader for each format, and the export to compressed-tensors."""

from qruntime._checkpoints.foreign.detect import find_reader

__all__ = ["find_reader"]
