"""Qwen-Image: double-stream blocks. When it edits, the tokens of the given images have a time step of their own."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from qruntime._lowering import diffusion
from qruntime._lowering.diffusion import CONDITIONS, TEXT, BlockHalf, Modulation
from qruntime._lowering.family import BlockCall, Blocks, Noise
from qruntime._lowering.graph import Expr, Graph
from qruntime._lowering.weights import Unsupported
from qruntime._program import SEQUENCES, TOKENS


def block(g: Graph, layer: Any, text: Expr, x: Expr) -> tuple[Expr, Expr]:
    def modulations(layers: Any, time: Expr, index: Expr | None = None) -> list[Modulation]:
        return diffusion.modulations(g, g.linear(layers[1], g.activation(layers[0], time)), x.width, index)

    diffusion.require_processor(g, layer.attn, "QwenDoubleStreamAttnProcessor2_0")
    index = g.input("modulation_index", dtype=torch.int64)
    of_text = modulations(layer.txt_mod, g.input("text_time", x.width, rows=SEQUENCES))
    of_image = modulations(layer.img_mod, g.input("time", x.width, rows=CONDITIONS), index)
    prompt = BlockHalf(text, of_text, (layer.txt_norm1, layer.txt_norm2), layer.txt_mlp)
    image = BlockHalf(x, of_image, (layer.img_norm1, layer.img_norm2), layer.img_mlp)
    return diffusion.double_stream(g, layer.attn, prompt, image, may_be_fused=False)


def read(
    hidden_states: Tensor,
    encoder_hidden_states: Tensor,
    encoder_hidden_states_mask: Tensor | None,
    temb: Tensor,
    image_rotary_emb: tuple[Tensor, Tensor],
    joint_attention_kwargs: dict[str, Any] | None,
    modulate_index: Tensor | None = None,
) -> BlockCall:
    diffusion.require_plain_attention(joint_attention_kwargs)
    streams, turns = (encoder_hidden_states, hidden_states), torch.cat(image_rotary_emb[::-1])
    if len(image_rotary_emb[0]) != hidden_states.shape[1]:
        raise Unsupported("its img_shapes do not fit its tokens")
    times = torch.stack(temb.chunk(1 if modulate_index is None else 2), 1)
    inputs = {"time": times, "text_time": times[:, :1], "rope": diffusion.rope_input(turns.real, turns.imag, *streams)}
    if modulate_index is not None:
        inputs["modulation_index"] = modulate_index.unsqueeze(2)
    if (mask := encoder_hidden_states_mask) is not None and not mask.all():
        inputs["key_mask"] = F.pad(mask, (0, hidden_states.shape[1]), value=True).unsqueeze(2)
    return BlockCall(streams, dict(inputs))


def probe(model: Any, noise: Noise) -> dict[str, Any]:
    config, time = model.config, noise().abs()
    return {
        "hidden_states": noise(10, config.in_channels),
        "encoder_hidden_states": noise(4, config.joint_attention_dim),
        "encoder_hidden_states_mask": (torch.arange(4, device=time.device) < 3).expand(2, -1),
        "timestep": time,
        "img_shapes": [[(1, 2, 3), (1, 2, 2)]] * 2,
        "additional_t_cond": time.new_ones(2, dtype=torch.int64) if config.use_additional_t_cond else None,
    }


FAMILIES = [
    Blocks(
        ("QwenImageTransformer2DModel",),
        {"transformer_blocks": block},
        read,
        probe,
        (TEXT, TOKENS),
        diffusion.stream_width,
        lambda options: options.get("controlnet_block_samples") is not None,
    )
]
