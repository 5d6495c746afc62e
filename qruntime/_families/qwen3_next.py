"""Qwen3-Next: Qwen3.5 with its Gated DeltaNet's projections fused, and laid out key head by key head."""

import functools
from typing import Any

from qruntime._families.qwen3_5 import qwen3_5
from qruntime._lowering.family import Decoder
from qruntime._lowering.graph import Expr, Graph
from qruntime._lowering.recurrent import gated_delta_rule


def fused_delta_net(g: Graph, layer: Any, x: Expr) -> Expr:
    group = layer.num_v_heads // layer.num_k_heads
    keys, values = layer.head_k_dim, group * layer.head_v_dim
    q, k, v, z = g.linear(layer.in_proj_qkvz, x).split_heads(keys, keys, values, values)
    b, a = g.linear(layer.in_proj_ba, x).split_heads(group, group)
    return gated_delta_rule(g, layer, q.concat(k).concat(v), z, b, a)


FAMILIES = [Decoder({"Qwen3NextModel": "Qwen3NextForCausalLM"}, functools.partial(qwen3_5, delta_net=fused_delta_net))]
