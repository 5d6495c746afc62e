"""Layers that a model keeps apart, and that servers such as vLLM run as one matrix."""

import collections
from collections.abc import Iterable

_FUSED = (
    ("q_proj", "k_proj", "v_proj"),
    ("query", "key", "value"),
    ("q_a_proj", "kv_a_proj_with_mqa"),
    ("in_proj_qkv", "in_proj_z"),
    ("in_proj_b", "in_proj_a"),
    ("gate_proj", "up_proj"),
    ("w1", "w3"),
    ("q", "k", "v"),
    ("q_lin", "k_lin", "v_lin"),
    ("wi_0", "wi_1"),
)
_FUSED_WITH = {layer: group for group in _FUSED for layer in group}


def fused_groups(weight_names: Iterable[str]) -> list[list[str]]:
    """Those of these weights that are fused with another of them."""
    groups = collections.defaultdict(list)
    for name in weight_names:
        parent, _, layer = name.removesuffix(".weight").rpartition(".")
        if name.endswith(".weight") and layer in _FUSED_WITH:
            groups[parent, _FUSED_WITH[layer]].append(name)
    return [group for group in groups.values() if len(group) > 1]
