"""From a user's plan to the places where each layer is cut. Reads shapes and formats, never values."""

import collections
import fnmatch
import itertools
import math
import typing
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from torch import nn

from qruntime._checkpoints.loader import Description
from qruntime._model.experts import is_transformers_experts
from qruntime._model.targets import is_gpt2_conv
from qruntime._quant.slicing import scale_span
from qruntime.distributed._shards import cut_points
from qruntime.nn import Experts

Style = Literal["colwise", "rowwise", "colwise_gather_output", "rowwise_split_input", "experts"]
Formats = Mapping[str, Description]
"""Of each quantized parameter, by name."""

_EXPERT_PARAMETERS = ("gate_up", "down", "gate_up_proj", "up_proj", "down_proj")


@dataclass
class Cut:
    """One layer of the plan."""

    name: str
    layer: Any
    style: Style
    points: list[int] = field(default_factory=list)
    """Rank r gets `points[r]:points[r + 1]` of the output features, input features or experts."""

    @property
    def is_colwise(self) -> bool:
        return self.style.startswith("colwise")

    @property
    def dims(self) -> dict[str, int]:
        """The layer's parameters that are cut, the weight first, and along which axis."""
        if self.style == "experts":
            names = (*_EXPERT_PARAMETERS, *(f"{name}_bias" for name in _EXPERT_PARAMETERS))
            dims = dict.fromkeys(names, 0)
        else:
            outputs = 1 if is_gpt2_conv(self.layer) else 0
            dims = {"weight": outputs, "bias": 0} if self.is_colwise else {"weight": 1 - outputs}
        return {name: dim for name, dim in dims.items() if getattr(self.layer, name, None) is not None}

    @property
    def size(self) -> int:
        name, dim = next(iter(self.dims.items()))
        return int(getattr(self.layer, name).shape[dim])

    def span(self, rank: int) -> tuple[int, int]:
        return self.points[rank], self.points[rank + 1]

    def full_name(self, parameter: str) -> str:
        return f"{self.name}.{parameter}".removeprefix(".")

    def unit(self, formats: Formats) -> int:
        """Cuts have to fall on multiples of this."""
        weights, inputs, rotation = formats.get(self.full_name("weight"), (None, None, 0))
        if self.is_colwise:
            return scale_span(weights, -2)
        return math.lcm(scale_span(weights, -1), scale_span(inputs, -1), rotation or 1)


def _matching_layers(model: nn.Module, plan: Mapping[str, Style]) -> list[Cut]:
    if not isinstance(plan, Mapping):
        raise TypeError(f"a plan maps globs of module names to styles, got {type(plan).__name__}")
    modules = dict(model.named_modules())
    styles: dict[str, Style] = {}
    for pattern, style in plan.items():
        if style not in typing.get_args(Style):
            raise ValueError(f"unknown style {style!r} for {pattern!r}: expected {', '.join(typing.get_args(Style))}")
        names = [name for name in modules if any(fnmatch.fnmatchcase(name, p) for p in (pattern, f"*.{pattern}"))]
        if not names:
            raise ValueError(f"no module matches {pattern!r}")
        for name in names:
            if styles.setdefault(name, style) != style:
                raise ValueError(f"the plan makes {name} both {styles[name]} and {style}")
    return [Cut(name, layer, styles[name]) for name, layer in modules.items() if name in styles]


def _check_layer(cut: Cut, formats: Formats, uses: Mapping[int, int]) -> None:
    layer, name = cut.layer, cut.name or "the model"
    if cut.style == "experts":
        if not (isinstance(layer, Experts) or is_transformers_experts(layer)):
            raise TypeError(f"{name} is a {type(layer).__name__}, not a module of fused experts")
        if not isinstance(layer, Experts) and cut.full_name("down_proj") not in formats:
            raise ValueError(f"{name} has to be quantized before its experts are spread")
    elif not (isinstance(layer, nn.Linear) or is_gpt2_conv(layer)):
        raise TypeError(f"{name} is a {type(layer).__name__}, but the style {cut.style!r} is for linear layers")
    if hasattr(layer, "_shard_points"):
        raise ValueError(f"{name} is already parallel")
    for parameter in cut.dims:
        if uses.get(id(getattr(layer, parameter))) != 1:
            raise ValueError(f"{cut.full_name(parameter)} is tied to another weight, or computed from others")


def _common_depth(first: str, second: str) -> int:
    """How many modules lie above both of these."""
    pairs = zip(first.split("."), second.split("."), strict=False)
    return len(list(itertools.takewhile(lambda pair: pair[0] == pair[1], pairs)))


def _blocks(cuts: list[Cut]) -> list[list[Cut]]:
    """Group the layers that pass sharded features on: each colwise one joins the nearest rowwise one."""
    blocks = {index: [cut] for index, cut in enumerate(cuts) if cut.style != "colwise"}
    rowwise = [index for index, cut in enumerate(cuts) if cut.style == "rowwise"]
    for index, cut in enumerate(cuts):
        if cut.style == "colwise":
            # Nearest in the tree of modules; among siblings, the next one before any earlier one.
            nearness = {i: (_common_depth(cut.name, cuts[i].name), i > index, -abs(i - index)) for i in rowwise}
            blocks.setdefault(max(nearness, key=nearness.__getitem__, default=index), []).append(cut)
    return list(blocks.values())


def _cut_alike(block: list[Cut], model: nn.Module, formats: Formats, ranks: int) -> None:
    """Give each rank the same share of every layer in the block, in whole groups and whole heads."""
    names = ", ".join(cut.name for cut in block) or "the model"
    parents = [model.get_submodule(cut.name.rpartition(".")[0]) for cut in block if cut.style in ("colwise", "rowwise")]
    head = next((size for parent in parents if isinstance(size := getattr(parent, "head_dim", None), int)), None)
    # With grouped-query attention, k and v are narrower than q by a whole factor.
    narrowest = min(cut.size for cut in block)
    if any(cut.size % narrowest or (cut.size != narrowest and head is None) for cut in block):
        raise ValueError(
            f"{names} pass features to each other, but have {[cut.size for cut in block]} of them; a fused layer "
            'needs "colwise_gather_output", and the layer after it "rowwise_split_input"'
        )
    units = [cut.unit(formats) // math.gcd(cut.unit(formats), cut.size // narrowest) for cut in block]
    points = cut_points(narrowest, math.lcm(head or 1, *units), ranks, f"{names}: the axis")
    for cut in block:
        cut.points = [point * (cut.size // narrowest) for point in points]


def plan_cuts(model: nn.Module, plan: Mapping[str, Style], formats: Formats, ranks: int) -> list[Cut]:
    """Every rank gets the same answer, so a bad plan stops them all before any waits for another."""
    cuts = _matching_layers(model, plan)
    uses = collections.Counter(id(p) for module in model.modules() for p in module.parameters(recurse=False))
    for cut in cuts:
        _check_layer(cut, formats, uses)
    for block in _blocks(cuts):
        _cut_alike(block, model, formats, ranks)
    return cuts
