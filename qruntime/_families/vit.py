"""ViT, DINOv2, CLIP and Whisper's encoder, whose norms come before each branch."""

import functools
from typing import Any

from qruntime._lowering.blocks import mlp
from qruntime._lowering.family import Encoder, encoder_attention, two_layer_mlp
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


FAMILIES = [
    Encoder(("ViTModel",), "image", "layers", vit),
    Encoder(("Dinov2Model",), "image", "encoder.layer", dinov2),
    Encoder(("CLIPVisionModel",), "image", "encoder.layers", clip),
    Encoder(("CLIPTextModel",), "text", "encoder.layers", functools.partial(clip, causal=True)),
    Encoder(("WhisperEncoder",), "speech", "layers", whisper),
]
