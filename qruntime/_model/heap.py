"""Hand freed memory back to the system."""

import ctypes
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

T = TypeVar("T")


def trim_heap() -> None:
    """glibc keeps the pages of freed temporaries that lie between live tensors, until it is asked for them."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)


def trimming(weights: Iterable[T], elements: Callable[[T], int], every: int) -> Iterator[T]:
    """Yields the weights, and trims the heap after `every` elements, since the work on each leaves temporaries."""
    untrimmed = 0
    for weight in weights:
        yield weight
        if (untrimmed := untrimmed + elements(weight)) >= every:
            trim_heap()
            untrimmed = 0
