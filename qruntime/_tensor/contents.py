"""`Contents`: the data of a QTensor."""

import weakref
from collections.abc import Callable
from typing import Any

from torch import Tensor

from qruntime._ops.registration import PLAIN_TYPES
from qruntime._quant.format import Format
from qruntime._quant.joining import Weight
from qruntime._quant.packed import Packed
from qruntime._quant.transform import NO_TRANSFORM, Transform

last_change = [object()]
"""Its item is replaced whenever a QTensor gets other attributes or memory, so `optimize` need not look at each."""


class Contents:
    """A QTensor's aliases hold the same object, so they all see a replacement. Its other views have their own."""

    __slots__ = (
        "__weakref__",
        "codes_alone",
        "has_data",
        "input_format",
        "packed",
        "signature",
        "take_again",
        "transform",
        "views",
        "was_unfrozen",
        "writes",
    )

    has_data: bool
    """False on the meta device, and while a compiler traces."""
    signature: str | None
    """One cheaply hashed key for all that kernel selection asks of a weight; None unless a kernel is all it needs."""
    codes_alone: Tensor | None
    """A QTensor with these codes and no transform, which `linear`'s hot path keeps here."""
    views: "weakref.WeakSet[Contents] | None"
    """The contents of this tensor's views that are up to date."""
    take_again: Callable[[], Weight] | None
    """For a view's contents: takes the view again from its source, after a write to that."""

    def __init__(self, packed: Packed, input_format: Format | None = None, transform: Transform = NO_TRANSFORM) -> None:
        self.input_format, self.writes, self.was_unfrozen = input_format, 0, False
        self.views = self.take_again = None
        self.hold(packed, transform)

    def hold(self, packed: Packed, transform: Transform) -> None:
        self.packed, self.transform, self.codes_alone = packed, transform, None
        last_change[0] = object()
        self.has_data = all(type(p) in PLAIN_TYPES and not p.is_meta and p.is_contiguous() for p in packed.parts)
        self.signature = None
        if self.has_data and not transform.tensors:
            described = packed.encoding.tag, packed.shape, packed.device, self.input_format, transform.rotation
            self.signature = " ".join(map(str, described))

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        return (*self.packed.parts, *self.transform.tensors.values())

    def add_view(self, view: "Contents", take_again: Callable[[], Weight]) -> None:
        def take_and_add() -> Weight:
            weight = take_again()
            self.add_view(reference(), take_again)  # type: ignore[arg-type]
            return weight

        reference, view.take_again = weakref.ref(view), take_and_add
        self.views = self.views or weakref.WeakSet()
        self.views.add(view)

    def outdate_views(self) -> None:
        """After a write. Each view is taken again when it is next read."""
        self.writes += 1
        views, self.views = self.views, None
        for view in views or ():
            view.__class__ = _Outdated
            last_change[0] = object()


def _taken_first(name: str) -> Any:
    def get(contents: Contents) -> Any:
        assert contents.take_again is not None
        weight = contents.take_again()
        contents.__class__ = Contents
        contents.hold(*weight)
        return getattr(contents, name)

    return property(get)


class _Outdated(Contents):
    """A class of its own, so that contents which are up to date pay nothing for the check."""

    __slots__ = ()

    codes_alone, packed, signature, transform = map(_taken_first, ("codes_alone", "packed", "signature", "transform"))
