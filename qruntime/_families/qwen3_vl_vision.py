"""The vision tower of Qwen3-VL and Qwen3.5. The patches of its images lie end to end, and have RoPE on two axes."""

from typing import Any

import torch
from torch import Tensor

from qruntime._lowering.encoders import attend_within
from qruntime._lowering.family import BlockCall, Blocks, Noise, two_layer_mlp
from qruntime._lowering.graph import Expr, Graph
from qruntime._program import TOKENS


def block(g: Graph, layer: Any, x: Expr) -> Expr:
    own, mlp = layer.attn, layer.mlp
    q, k, v = g.linear(own.qkv, g.norm(layer.norm1, x)).chunk(3)
    q, k = (g.rope(each, g.input("rope", own.head_dim), own.head_dim) for each in (q, k))
    x = x + g.linear(own.proj, attend_within(g, q, k, v, own.head_dim, own.scaling))
    return x + two_layer_mlp(g, mlp.linear_fc1, mlp.act_fn, mlp.linear_fc2, g.norm(layer.norm2, x))


def read(hidden_states: Tensor, cu_seqlens: Tensor, position_embeddings: Any, **_: Any) -> BlockCall:
    rope = torch.cat([each.chunk(2, 1)[0] for each in position_embeddings], 1)
    return BlockCall((hidden_states,), {"rope": rope}, {TOKENS: tuple(cu_seqlens.diff().tolist())})


def probe(model: Any, noise: Noise) -> dict[str, Any]:
    config, side = model.config, model.config.spatial_merge_size
    patches = noise(2 * side**2, config.in_channels * config.temporal_patch_size * config.patch_size**2)
    grid = torch.tensor([[1, side, 2 * side]] * 2, device=patches.device)
    return {"hidden_states": patches.flatten(0, 1), "grid_thw": grid}


_CLASSES = tuple(f"{name}VisionModel" for name in ("Qwen3VL", "Qwen3VLMoe", "Qwen3_5", "Qwen3_5Moe"))
# Qwen3-VL's own code takes features from between the blocks.
FAMILIES = [Blocks(_CLASSES, {"blocks": block}, read, probe, looks_between=lambda options: True)]
