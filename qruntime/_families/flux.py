"""Flux: double-stream blocks, and then blocks in which the prompt and the image share their weights."""

from typing import Any

import torch
from torch import Tensor

from qruntime._lowering import diffusion
from qruntime._lowering.diffusion import CONDITIONS, TEXT, BlockHalf, Modulation
from qruntime._lowering.family import BlockCall, Blocks, Noise
from qruntime._lowering.graph import Expr, Graph
from qruntime._program import TOKENS


def _modulations(g: Graph, norm: Any, width: int) -> list[Modulation]:
    time = g.activation(norm.silu, g.input("time", width, rows=CONDITIONS))
    return diffusion.modulations(g, g.linear(norm.linear, time), width)


def double_block(g: Graph, layer: Any, text: Expr, x: Expr) -> tuple[Expr, Expr]:
    def stream(x: Expr, first_norm: Any, second_norm: Any, mlp: Any) -> BlockHalf:
        return BlockHalf(x, _modulations(g, first_norm, x.width), (first_norm.norm, second_norm), mlp)

    diffusion.require_processor(g, layer.attn, "FluxAttnProcessor")
    prompt = stream(text, layer.norm1_context, layer.norm2_context, layer.ff_context)
    image = stream(x, layer.norm1, layer.norm2, layer.ff)
    return diffusion.double_stream(g, layer.attn, prompt, image, may_be_fused=True)


def single_block(g: Graph, layer: Any, text: Expr, x: Expr) -> tuple[Expr, Expr]:
    diffusion.require_processor(g, own := layer.attn, "FluxAttnProcessor")
    (modulation,) = _modulations(g, layer.norm, x.width)
    x = diffusion.joined(g, text, x)
    y = modulation.before(g.norm(layer.norm.norm, x))
    q, k, v = diffusion.projections(g, own, y, ("to_q", "to_k", "to_v"), "to_qkv")
    attended = diffusion.attend_with_pairs(g, g.norm(own.norm_q, q), g.norm(own.norm_k, k), v, own.head_dim)
    y = attended.concat(g.activation(layer.act_mlp, g.linear(layer.proj_mlp, y)))
    x = modulation.after(x, g.linear(layer.proj_out, y))
    return diffusion.part_of(g, x, TEXT), diffusion.part_of(g, x, TOKENS)


def read(
    hidden_states: Tensor,
    encoder_hidden_states: Tensor,
    temb: Tensor,
    image_rotary_emb: tuple[Tensor, Tensor],
    joint_attention_kwargs: dict[str, Any] | None,
) -> BlockCall:
    diffusion.require_plain_attention(joint_attention_kwargs)
    streams, (cos, sin) = (encoder_hidden_states, hidden_states), image_rotary_emb
    rope = diffusion.rope_input(cos[:, ::2], sin[:, ::2], *streams)
    return BlockCall(streams, {"time": temb.unsqueeze(1), "rope": rope})


def probe(model: Any, noise: Noise) -> dict[str, Any]:
    config, time = model.config, noise().abs()
    places = torch.arange(9 * len(config.axes_dims_rope), device=time.device).view(9, -1) * 7 % 31
    return {
        "hidden_states": noise(6, config.in_channels),
        "encoder_hidden_states": noise(3, config.joint_attention_dim),
        "pooled_projections": noise(config.pooled_projection_dim),
        "timestep": time,
        "guidance": time if config.guidance_embeds else None,
        "txt_ids": places[:3],
        "img_ids": places[3:],
    }


def _has_controlnet(options: dict[str, Any]) -> bool:
    return any(
        options.get(name) is not None for name in ("controlnet_block_samples", "controlnet_single_block_samples")
    )


_STACKS = {"transformer_blocks": double_block, "single_transformer_blocks": single_block}
FAMILIES = [
    Blocks(("FluxTransformer2DModel",), _STACKS, read, probe, (TEXT, TOKENS), diffusion.stream_width, _has_controlnet)
]
