"""Wan: the tokens of a video attend to each other, and then to the prompt and perhaps to an image."""

from typing import Any

from torch import Tensor

from qruntime._lowering import diffusion
from qruntime._lowering.diffusion import CONDITIONS, TEXT
from qruntime._lowering.encoders import attend_within
from qruntime._lowering.family import BlockCall, Blocks, Noise
from qruntime._lowering.graph import Expr, Graph
from qruntime._lowering.weights import Unsupported

_PROMPT_TOKENS = 512  # In a model that takes an image, the rows before so many last ones are the image's.


def _cross_attention(g: Graph, layer: Any, x: Expr) -> Expr:
    def attend_to(rows: str, names: tuple[str, str], fused: str, norm: Any) -> Expr:
        k, v = diffusion.projections(g, layer, g.input(rows, x.width, rows=rows).copy(), names, fused)
        return attend_within(g, q, g.norm(norm, k), v, q.width // layer.heads, key_mask=None)

    q, has_image = g.norm(layer.norm_q, g.linear(layer.to_q, x)), layer.add_k_proj is not None
    y = attend_to(TEXT if has_image else "whole_context", ("to_k", "to_v"), "to_kv", layer.norm_k)
    if has_image:
        y = y + attend_to("image", ("add_k_proj", "add_v_proj"), "to_added_kv", layer.norm_added_k)
    return g.linear(layer.to_out[0], y)


def block(g: Graph, layer: Any, x: Expr) -> Expr:
    for each in (own := layer.attn1, layer.attn2):
        diffusion.require_processor(g, each, "WanAttnProcessor")
    values = g.input("time", 6 * x.width, rows=CONDITIONS).plus(layer.scale_shift_table)
    first, second = diffusion.modulations(g, values, x.width)
    q, k, v = diffusion.projections(g, own, first.before(g.norm(layer.norm1, x)), ("to_q", "to_k", "to_v"), "to_qkv")
    y = diffusion.attend_with_pairs(g, g.norm(own.norm_q, q), g.norm(own.norm_k, k), v, q.width // own.heads)
    x = first.after(x, g.linear(own.to_out[0], y))
    x = x + _cross_attention(g, layer.attn2, g.norm(layer.norm2, x))
    return second.after(x, diffusion.feed_forward(g, layer.ffn, second.before(g.norm(layer.norm3, x))))


def read(hidden_states: Tensor, context: Tensor, temb: Tensor, rotary_emb: tuple[Tensor, Tensor]) -> BlockCall:
    time, (cos, sin) = temb.flatten(-2).view(len(temb), -1, 6 * temb.shape[-1]), rotary_emb
    if time.shape[1] not in (1, hidden_states.shape[1]):
        raise Unsupported("its time steps do not fit its tokens")
    inputs: dict[str, Tensor | None] = {
        "time": time,
        "rope": diffusion.rope_input(cos[0, :, 0, ::2], sin[0, :, 0, ::2], hidden_states),
        "whole_context": context,
        TEXT: context[:, -_PROMPT_TOKENS:],
        "image": context[:, :-_PROMPT_TOKENS],
    }
    return BlockCall((hidden_states,), inputs)


def probe(model: Any, noise: Noise) -> dict[str, Any]:
    config = model.config
    inputs = {
        "hidden_states": noise(config.in_channels, *(2 * size for size in config.patch_size)),
        "timestep": noise().abs() * 500,
        "encoder_hidden_states": noise(3 if config.added_kv_proj_dim is None else _PROMPT_TOKENS, config.text_dim),
    }
    if config.image_dim is None:
        return inputs
    if config.pos_embed_seq_len is None:
        return inputs | {"encoder_hidden_states_image": noise(3, config.image_dim)}
    frames = noise(2, config.pos_embed_seq_len // 2, config.image_dim)  # The first frame of a video, and its last.
    return inputs | {"encoder_hidden_states_image": frames.flatten(0, 1)}


FAMILIES = [Blocks(("WanTransformer3DModel",), {"blocks": block}, read, probe, width=diffusion.stream_width)]
