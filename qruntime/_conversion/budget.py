"""Spend a budget, of bits or of time, where it saves the most loss."""

import heapq
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from qruntime._accuracy.fisher import WeightFisher
from qruntime._conversion.stages import Read
from qruntime._model.fused import fused_groups
from qruntime._model.schemes import Scheme
from qruntime._model.targets import Target
from qruntime._quant.format import Format
from qruntime._quant.packed import Encoding, Shape
from qruntime._quant.transform import Transform


class TooFewBits(Exception):
    """The budget is below what the narrowest formats take, `least` bits a weight."""

    def __init__(self, least: float) -> None:
        super().__init__(least)
        self.least = least


class Option(NamedTuple):
    cost: float
    loss: float


def allocate(menus: Sequence[Sequence[Option]], budget: float) -> list[int]:
    """One option of each menu. All start at their cheapest, and the upgrade that saves most per cost goes first."""
    chosen = [menu.index(min(menu)) for menu in menus]
    spare = budget - sum(min(menu).cost for menu in menus)
    offers: list[tuple[float, int, int]] = []

    def offer(unit: int) -> None:
        now = menus[unit][chosen[unit]]
        upgrades = [
            ((new.loss - now.loss) / max(new.cost - now.cost, 1e-9), unit, index)
            for index, new in enumerate(menus[unit])
            if new.loss < now.loss and new.cost - now.cost <= spare
        ]
        if upgrades:
            heapq.heappush(offers, min(upgrades))

    for unit in range(len(menus)):
        offer(unit)
    while offers:
        _, unit, index = heapq.heappop(offers)
        if (cost := menus[unit][index].cost - menus[unit][chosen[unit]].cost) <= spare:
            spare, chosen[unit] = spare - cost, index
        offer(unit)
    return chosen


def packed_bits(format: Format, shape: Shape) -> int:
    parts = Encoding.default(format).canonical_parts(shape).values()
    return 8 * sum(math.prod(size) * dtype.itemsize for size, dtype in parts)


def _wider_formats(format: Format) -> list[Format]:
    """The format itself, and the wider ones that have fast kernels."""
    kind = "uint" if format.kind == "uint" else "int"
    wider = [replace(format, element=f"{kind}{bits}") for bits in range(format.bits + 1, 7)]
    return [format, *wider, *[Format("int8")] * (format.bits < 8)]


def choices_for(target: Target, scheme: Scheme) -> list[Format]:
    """Those of the scheme's choices that fit the weight. compressed-tensors has no partial groups."""
    columns = target.arrangement.stored_shape(target.weight.shape)[-1]
    return [each for each in scheme.choices if not (scheme.zero_points and columns % (each.group_size or columns))]


def _losses(target: Target, scheme: Scheme, menu: list[Format], fisher: WeightFisher | None, read: Read) -> list[float]:
    """A weight whose sensitivity is unknown counts as any other, and each bit quarters its loss."""
    if fisher is None:
        shape = target.arrangement.stored_shape(target.weight.shape)
        return [0.25 ** (packed_bits(format, shape) / math.prod(shape)) for format in menu]
    return fisher.losses(Transform(rotation=scheme.rotation).to_stored(target.stored(read(target))), menu)


def spend_bits(
    bits_per_weight: float,
    counted: list[Target],
    schemes: Mapping[str, Scheme],
    fishers: Mapping[str, WeightFisher | None],
    read: Read,
) -> dict[str, Format]:
    """Formats for the weights that `fishers` names, such that all the `counted` ones average at most so many bits."""
    shapes = {target.name: target.arrangement.stored_shape(target.weight.shape) for target in counted}
    free = {target.name: target for target in counted if target.name in fishers}
    menus = {name: choices_for(t, schemes[name]) or _wider_formats(schemes[name].weights) for name, t in free.items()}
    elements = sum(map(math.prod, shapes.values()))
    fixed = sum(packed_bits(schemes[name].weights, shape) for name, shape in shapes.items() if name not in free)
    least = fixed + sum(min(packed_bits(format, shapes[name]) for format in menu) for name, menu in menus.items())
    if least > bits_per_weight * elements:
        raise TooFewBits(least / elements)
    # vLLM runs some layers as one matrix, which has one format.
    units = fused_groups(name for name in free if schemes[name].choices and schemes[name].zero_points)
    fused = {name for unit in units for name in unit}
    units += [[name] for name in free if name not in fused]
    options = []
    for unit in units:
        menu = menus[unit[0]]
        losses = zip(*(_losses(free[name], schemes[name], menu, fishers[name], read) for name in unit), strict=True)
        costs = (sum(packed_bits(format, shapes[name]) for name in unit) for format in menu)
        options.append([Option(cost, sum(each)) for cost, each in zip(costs, losses, strict=True)])
    chosen = allocate(options, bits_per_weight * elements - fixed)
    return {name: menus[unit[0]][index] for unit, index in zip(units, chosen, strict=True) for name in unit}
