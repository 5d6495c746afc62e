"""ViT, DINOv2, CLIP, SigLIP and Whisper's encoder, whose norms come before each branch."""

import functools
from typing import Any

import torch
from torch import Tensor

from qruntime._lowering.blocks import mlp
from qruntime._lowering.encoders import encoder_attention
from qruntime._lowering.family import BlockCall, Blocks, Noise, two_layer_mlp
from qruntime._lowering.graph import Expr, Graph


def _attention(g: Graph, layer: Any, x: Expr, causal: bool = False) -> Expr:
    y = encoder_attention(g, layer, x, layer.q_proj, layer.k_proj, layer.v_proj, causal=causal)
    return g.linear(layer.o_proj if hasattr(layer, "o_proj") else layer.out_proj, y)


def _mlp(g: Graph, layer: Any, x: Expr) -> Expr:
    if hasattr(layer, "gate_proj"):
        return mlp(g, layer, x)
    return two_layer_mlp(g, layer.fc1, layer.activation_fn, layer.fc2, x)


def vit(g: Graph, layer: Any, x: Expr) -> Expr:
    x = x + _attention(g, layer.attention, g.norm(layer.layernorm_before, x))
    return x + _mlp(g, layer.mlp, g.norm(layer.layernorm_after, x))


def dinov2(g: Graph, layer: Any, x: Expr) -> Expr:
    x = x + _attention(g, layer.attention, g.norm(layer.norm1, x)) * layer.layer_scale1.lambda1
    return x + _mlp(g, layer.mlp, g.norm(layer.norm2, x)) * layer.layer_scale2.lambda1


def clip(g: Graph, layer: Any, x: Expr, causal: bool = False) -> Expr:
    x = x + _attention(g, layer.self_attn, g.norm(layer.layer_norm1, x), causal)
    return x + _mlp(g, layer.mlp, g.norm(layer.layer_norm2, x))


def whisper(g: Graph, layer: Any, x: Expr) -> Expr:
    x = x + _attention(g, layer.self_attn, g.norm(layer.self_attn_layer_norm, x))
    return x + _mlp(g, layer, g.norm(layer.final_layer_norm, x))


def read(hidden_states: Tensor, attention_mask: Any = None, **_: Any) -> BlockCall:
    return BlockCall((hidden_states,), {}, mask=attention_mask)


def image(model: Any, noise: Noise) -> dict[str, Any]:
    size = model.config.image_size
    return {"pixel_values": noise(model.config.num_channels, *([size] * 2 if isinstance(size, int) else size))}


def text(model: Any, noise: Noise) -> dict[str, Any]:
    ids = torch.arange(1, min(9, model.config.max_position_embeddings), device=model.device)
    return {"input_ids": (ids * 7919 % model.config.vocab_size).repeat(2, 1)}


def speech(model: Any, noise: Noise) -> dict[str, Any]:
    return {"input_features": noise(model.config.num_mel_bins, 2 * model.config.max_source_positions)}


FAMILIES = [
    Blocks(("ViTModel",), {"layers": vit}, read, image),
    Blocks(("Dinov2Model",), {"encoder.layer": dinov2}, read, image),
    Blocks(("CLIPVisionModel", "SiglipVisionModel"), {"encoder.layers": clip}, read, image),
    Blocks(("CLIPTextModel",), {"encoder.layers": functools.partial(clip, causal=True)}, read, text),
    Blocks(("SiglipTextModel",), {"encoder.layers": clip}, read, text),
    Blocks(("WhisperEncoder",), {"layers": whisper}, read, speech),
]
