"""The language model of Qwen3-VL, which adds features of the images to the outputs of its first layers."""

from typing import Any

from torch import Tensor

from qruntime._lowering.blocks import feed_forward, self_attention
from qruntime._lowering.family import Decoder
from qruntime._lowering.graph import Expr, Graph
from qruntime._lowering.weights import Unsupported


def qwen3_vl(g: Graph, model: Any) -> Expr:
    x, rope = g.embed_tokens(model.embed_tokens), g.rope_table(model.rotary_emb)

    def block(layer: Any, x: Expr) -> Expr:
        x = g.add_if_given(x, f"deepstack.{g.layer - 1}") if g.layer else x
        x = x + self_attention(g, layer.self_attn, g.norm(layer.input_layernorm, x), rope)
        return x + feed_forward(g, layer.mlp, g.norm(layer.post_attention_layernorm, x))

    x = g.stack(model.layers, x, block)
    return g.norm(model.norm, g.add_if_given(x, f"deepstack.{g.layer}"))


def with_deepstack_by_token(options: dict[str, Any]) -> dict[str, Any]:
    """The forward gets features only for the tokens of images. The program takes zeros for the others."""
    options, like = dict(options), options.get("inputs_embeds")
    is_visual, features = options.pop("visual_pos_masks", None), options.pop("deepstack_visual_embeds", None)
    for layer, rows in enumerate(() if features is None else features):
        if not (isinstance(like, Tensor) and isinstance(is_visual, Tensor)):
            raise Unsupported("its deepstack features come without inputs_embeds or visual_pos_masks")
        spread = like.new_zeros(like.shape)
        spread[is_visual.to(like.device)] = rows.to(like)
        options[f"deepstack.{layer}"] = spread
    return options


FAMILIES = [
    Decoder(dict.fromkeys(("Qwen3VLTextModel", "Qwen3VLMoeTextModel")), qwen3_vl, rewrite_call=with_deepstack_by_token)
]
