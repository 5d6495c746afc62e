"""Spend a size budget on the weights where more bits save the most."""

import heapq
import math
from collections.abc import Mapping
from dataclasses import replace

from qruntime._quant.format import Format
from qruntime._quant.packed import Encoding, Shape

_WIDEST = Format("int8")


def packed_bits(format: Format, shape: Shape) -> int:
    parts = Encoding.default(format).canonical_parts(shape).values()
    return 8 * sum(math.prod(size) * dtype.itemsize for size, dtype in parts)


def _wider(format: Format) -> Format | None:
    """The next step up. The steps are the widths that have fast kernels."""
    if format.bits >= 6:
        return _WIDEST if format.bits < 8 else None
    return replace(format, element=f"{'uint' if format.kind == 'uint' else 'int'}{format.bits + 1}")


def allocate(
    formats: Mapping[str, Format], shapes: Mapping[str, Shape], losses: Mapping[str, float], spare_bits: float
) -> dict[str, Format]:
    """Widen the weight that saves the most loss per bit, again and again. `losses` are those of the given formats."""
    chosen = dict(formats)
    offers: list[tuple[float, str, Format, int, float]] = []

    def offer(name: str, loss: float) -> None:
        format = chosen[name]
        if wider := _wider(format):
            cost = packed_bits(wider, shapes[name]) - packed_bits(format, shapes[name])
            left = loss / 4  # One more bit halves the error; int8 gains about that too, having one scale to a row.
            heapq.heappush(offers, (-(loss - left) / max(cost, 1), name, wider, cost, left))

    for name in formats:
        offer(name, losses[name])
    while offers:
        _, name, wider, cost, left = heapq.heappop(offers)
        if cost <= spare_bits:
            spare_bits -= cost
            chosen[name] = wider
            offer(name, left)
    return chosen
