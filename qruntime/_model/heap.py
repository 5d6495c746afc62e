"""Hand freed memory back to the system."""

import ctypes
import sys


def trim_heap() -> None:
    """glibc keeps the pages of freed temporaries that lie between live tensors, until it is asked for them."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)
