"""Give finer input scales to the layers whose inputs have outliers, within a budget of time.

One int8 scale for a token suits its few large channels, and rounds the rest coarsely. A scale for each group of
channels confines that damage to the groups that hold an outlier. The weights keep their meaning, so adapters that were
trained on the float model still fit, and every export format can hold them.
"""

from collections.abc import Mapping
from dataclasses import replace

from qruntime._accuracy.fisher import InputFisher
from qruntime._conversion.budget import Option, allocate
from qruntime._model.fused import fused_groups
from qruntime._model.schemes import Scheme
from qruntime._model.targets import Target
from qruntime._quant.format import Format

# The share of all matmuls' time that may be spent.
_TIME_BUDGET = 0.05
# Groups of G add about this / G to an int8 matmul's time, and float inputs this share of it.
_GROUP_COST = 5.5
_FLOAT_COST = 0.5
_HEAD_DISCOUNT = 16
_FINEST = 32
_GROUP_SIZES = {"cpu": (256, 192, 128, 96, 64, _FINEST), "cuda": (256, 128)}
# Inputs have outliers if the finest groups would divide their loss by this. Normal values stay below it.
_OUTLIER_GAIN = 3.5


def _columns(target: Target) -> int:
    return target.arrangement.stored_shape(target.weight.shape)[-1]


def sizes_to_measure(target: Target) -> list[int]:
    """A whole row, and the groups that might be chosen."""
    return list(dict.fromkeys([_columns(target), *(size for size in _GROUP_SIZES["cpu"] if size < _columns(target))]))


def _units(targets: list[Target]) -> list[list[Target]]:
    """The weights that keep one input format: those of one module, and those that read the same input."""
    by_name = {target.name: target for target in targets}
    units = [[by_name.pop(name) for name in group] for group in fused_groups(list(by_name))]
    by_module: dict[int, list[Target]] = {}
    for target in by_name.values():
        by_module.setdefault(id(target.owners[0].layer), []).append(target)
    return [*units, *by_module.values()]


def _work(targets: list[Target]) -> int:
    """Their share of a prefill, in which the output head runs only for the last token."""
    return sum(target.weight.numel() // (_HEAD_DISCOUNT if target.role == "head" else 1) for target in targets)


def _menu(unit: list[Target], fishers: list[InputFisher], device_type: str | None) -> dict[Format | None, Option]:
    weights = _work(unit)
    share = len(unit) / len(fishers)  # Of a stack of experts, only the first matmul's inputs are measured.

    def loss(size: int | None) -> float:
        return share * sum(fisher.losses.get(size or 0, next(iter(fisher.losses.values()))) for fisher in fishers)

    menu: dict[Format | None, Option] = {Format("int8"): Option(0, loss(None))}
    if loss(None) > _OUTLIER_GAIN * loss(_FINEST):
        for size in _GROUP_SIZES.get(device_type or "", ()):
            if all(_columns(target) % size == 0 for target in unit):
                menu[Format("int8", "group", (1, size))] = Option(weights * _GROUP_COST / size, loss(size))
        if device_type != "cpu":
            menu[None] = Option(weights * _FLOAT_COST, 0)
    return menu


def schemes_for_outliers(
    targets: list[Target], schemes: Mapping[str, Scheme], fishers: Mapping[str, InputFisher], device_type: str | None
) -> dict[str, Scheme]:
    """New schemes for those of the weights whose inputs have outliers. With no device type, no groups are used."""
    units = [unit for unit in _units(targets) if any(target.name in fishers for target in unit)]
    menus = [_menu(unit, [fishers[t.name] for t in unit if t.name in fishers], device_type) for unit in units]
    budget = _TIME_BUDGET * _work(targets)
    chosen = allocate([list(menu.values()) for menu in menus], budget)
    return {
        target.name: replace(schemes[target.name], inputs=list(menu)[index], has_outliers=True)
        for unit, menu, index in zip(units, menus, chosen, strict=True)
        for target in unit
        if len(menu) > 1
    }
