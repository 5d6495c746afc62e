"""Nemotron-H and Nemotron 3: each layer is only one of Mamba-2, attention without RoPE, an MLP and experts."""

from typing import Any

import torch
from torch import nn

from qruntime._lowering.blocks import experts, grouped_route, self_attention
from qruntime._lowering.family import Decoder, two_layer_mlp
from qruntime._lowering.graph import Expr, Graph
from qruntime._lowering.recurrent import mamba2


def mlp(g: Graph, layer: Any, x: Expr) -> Expr:
    return two_layer_mlp(g, layer.up_proj, layer.act_fn, layer.down_proj, x)


def latent_moe(g: Graph, layer: Any, x: Expr) -> Expr:
    """The experts may work at a narrower width."""

    def project(projection: Any, x: Expr) -> Expr:
        return x if isinstance(projection, nn.Identity) else g.linear(projection, x)

    y = experts(g, layer.experts, project(layer.fc1_latent_proj, x), *grouped_route(g, layer.gate, x))
    return project(layer.fc2_latent_proj, y) + mlp(g, layer.shared_experts, x)


def nemotron_h(g: Graph, model: Any) -> Expr:
    def block(layer: Any, x: Expr) -> Expr:
        y = g.norm(layer.norm, x)
        if layer.block_type == "full_attention":
            return x + self_attention(g, layer.mixer, y, rope=None)
        mixer = {"linear_attention": mamba2, "moe": latent_moe}.get(layer.block_type, mlp)
        return x + mixer(g, layer.mixer, y)

    return g.norm(model.norm_f, g.stack(model.layers, g.embed_tokens(model.embeddings), block))


FAMILIES = [Decoder({"NemotronHModel": "NemotronHForCausalLM"}, nemotron_h, logits_dtype=torch.float32)]
