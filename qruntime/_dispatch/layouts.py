"""Find a layout by name, check parts against it, and move data between layouts."""

import functools
from collections.abc import Sequence

from qruntime._dispatch.interface import Layout
from qruntime._dispatch.registry import LAYOUTS, installed_backends
from qruntime._errors import BackendError
from qruntime._quant.packed import CANONICAL, Encoding, Packed, PartSpec, Shape


def _layout(name: str) -> Layout:
    installed_backends()
    if name not in LAYOUTS:
        raise BackendError(f"the data is in the layout {name!r}, which no available backend provides")
    return LAYOUTS[name]


def part_specs(encoding: Encoding, shape: Shape) -> Sequence[PartSpec]:
    if encoding.layout == CANONICAL:
        return tuple(encoding.canonical_parts(shape).values())
    return _layout(encoding.layout).part_specs(encoding, shape)


@functools.lru_cache(maxsize=4096)
def _specs_of_tag(tag: str, shape: Shape) -> list[PartSpec]:
    return [(tuple(size), dtype) for size, dtype in part_specs(Encoding.from_tag(tag), shape)]


def check_parts(packed: Packed) -> None:
    """Raise unless the parts are exactly what their tag and shape promise: native code trusts that."""
    encoding, shape, device = packed.encoding, packed.shape, packed.parts[0].device if packed.parts else None
    if not shape or any(size < 0 for size in shape):
        raise ValueError(f"a quantized tensor cannot have the shape {shape}")
    specs = _specs_of_tag if all(type(size) is int for size in shape) else _specs_of_tag.__wrapped__
    expected, found = specs(encoding.tag, shape), [(tuple(part.shape), part.dtype) for part in packed.parts]
    if found != expected:
        raise ValueError(f"{encoding.tag!r} of shape {shape} is stored as {expected}, but the data is {found}")
    if any(part.device != device for part in packed.parts):
        raise ValueError(f"codes and scales are on different devices: {[str(part.device) for part in packed.parts]}")
    if encoding.layout != CANONICAL:
        assert device is not None
        layout = _layout(encoding.layout)
        fits = len(shape) in (2, 3) and 0 not in shape and layout.accepts(encoding.in_layout(CANONICAL), shape, device)
        if not fits and device.type != "meta":
            raise ValueError(f"the layout {layout.name!r} cannot hold {encoding.format} of shape {shape} on {device}")


def relayout(packed: Packed, layout: str) -> Packed:
    """The same values in another layout. Parts that the two have in common may be shared."""
    if packed.encoding.layout == layout:
        return packed
    if packed.encoding.layout != CANONICAL:
        parts = _layout(packed.encoding.layout).unpack(packed)
        packed = Packed(packed.encoding.in_layout(CANONICAL), packed.shape, tuple(parts))
    if layout == CANONICAL:
        return packed
    return Packed(packed.encoding.in_layout(layout), packed.shape, tuple(_layout(layout).pack(packed)))
