"""What a plugin needs in order to read another checkpoint format. It implements the hook `qruntime_reader`."""

from qruntime._checkpoints.files.entries import Entry, Expected, PlainEntry, QuantizedEntry, QuantizedWeight, Reader
from qruntime._checkpoints.files.source import Source
from qruntime._dispatch.hooks import hookimpl
from qruntime._model.extras import Extras
from qruntime._quant.packed import Packed
from qruntime._quant.transform import Transform
from qruntime._quant.values import Quantized

__all__ = [
    "Entry",
    "Expected",
    "Extras",
    "Packed",
    "PlainEntry",
    "Quantized",
    "QuantizedEntry",
    "QuantizedWeight",
    "Reader",
    "Source",
    "Transform",
    "hookimpl",
]
