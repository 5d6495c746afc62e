"""Protect the layers whose inputs have outliers, within a budget of time.

One int8 scale for a token suits its few large channels, and rounds the rest coarsely. A rotation spreads the outliers
over their blocks, and a scale for each group of channels confines their damage. Either way a weight stands for the same
map as before, so adapters that were trained on the float model still fit.
"""

from collections.abc import Mapping
from dataclasses import replace

from qruntime._accuracy.fisher import InputFisher, Rounding
from qruntime._conversion.budget import Option, allocate
from qruntime._model.fused import fused_groups
from qruntime._model.recipe import rotation_for
from qruntime._model.schemes import Scheme
from qruntime._model.targets import Target
from qruntime._quant.format import Format

# The share of all matmuls' time that may be spent.
_TIME_BUDGET = 0.04
# Groups of G add about this / G to an int8 matmul's time, and float inputs this share of it. A rotation costs as much
# as so many more outputs. These hold for AVX-512 VNNI on Intel's cores; groups cost a third of that on Zen 5.
_GROUP_COST = 16
_FLOAT_COST = 0.5
_ROTATION_COST = 32
_HEAD_DISCOUNT = 16
_FINEST = 32
_GROUP_SIZES = {"cpu": (256, 192, 128, 96, 64, _FINEST), "cuda": (256, 128)}
# Inputs have outliers if the finest groups would divide their loss by this. Normal values stay below it.
_OUTLIER_GAIN = 3.5


def _columns(target: Target) -> int:
    return target.arrangement.stored_shape(target.weight.shape)[-1]


def roundings_to_measure(target: Target) -> list[Rounding]:
    sizes, block = [size for size in _GROUP_SIZES["cpu"] if size < _columns(target)], rotation_for(_columns(target))
    rotated = [Rounding(block), *(Rounding(block, size) for size in sizes if size % block == 0)]
    return [Rounding(), *(Rounding(0, size) for size in sizes), *rotated]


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


def _menu(
    unit: list[Target], fishers: list[InputFisher], device_type: str | None, may_rotate: bool
) -> dict[Rounding | None, Option]:
    """None stands for float inputs."""
    weights = _work(unit)
    share = len(unit) / len(fishers)  # Of a stack of experts, only the first matmul's inputs are measured.
    rotated_values = max(each.weight.numel() // each.arrangement.stored_shape(each.weight.shape)[-2] for each in unit)

    def option(rounding: Rounding) -> Option:
        rotation, size = rounding
        cost = (weights * _GROUP_COST / size if size else 0) + (rotated_values * _ROTATION_COST if rotation else 0)
        return Option(cost, share * sum(each.losses.get(rounding, each.losses[Rounding()]) for each in fishers))

    def fits(rounding: Rounding) -> bool:
        rotation, size = rounding
        if rotation and not (may_rotate and all(target.role in ("linear", "experts") for target in unit)):
            return False
        has_kernel = size in _GROUP_SIZES.get(device_type or "", ())
        return size is None or (has_kernel and all(_columns(target) % size == 0 for target in unit))

    if option(Rounding()).loss <= _OUTLIER_GAIN * option(Rounding(0, _FINEST)).loss:
        return {Rounding(): option(Rounding())}
    menu: dict[Rounding | None, Option] = {each: option(each) for each in fishers[0].losses if fits(each)}
    return menu if device_type == "cpu" else menu | {None: Option(weights * _FLOAT_COST, 0)}


def _with_rounding(scheme: Scheme, target: Target, rounding: Rounding | None) -> Scheme:
    if rounding is None:
        return replace(scheme, inputs=None, has_outliers=True)
    inputs = Format("int8", "group", (1, rounding.group_size)) if rounding.group_size else Format("int8")
    rotation = rotation_for(_columns(target)) if rounding.rotation else 0
    return replace(scheme, inputs=inputs, rotation=rotation, has_outliers=True)


def schemes_for_outliers(
    targets: list[Target],
    schemes: Mapping[str, Scheme],
    fishers: Mapping[str, InputFisher],
    device_type: str | None,
    may_rotate: bool,
) -> dict[str, Scheme]:
    """New schemes for those of the weights whose inputs have outliers. With no device type, no groups are used."""
    units = [unit for unit in _units(targets) if any(target.name in fishers for target in unit)]
    menus = [_menu(u, [fishers[t.name] for t in u if t.name in fishers], device_type, may_rotate) for u in units]
    chosen = allocate([list(menu.values()) for menu in menus], _TIME_BUDGET * _work(targets))
    return {
        target.name: _with_rounding(schemes[target.name], target, list(menu)[index])
        for unit, menu, index in zip(units, menus, chosen, strict=True)
        for target in unit
        if len(menu) > 1
    }
