"""The families of encoders, and where each keeps its layers."""

from dataclasses import dataclass, replace
from operator import attrgetter
from typing import Any, Literal

from torch import nn

from qruntime._blocks.reading import Reader, Unreadable
from qruntime._dispatch.blocks import Attention, FeedForward, Residual, Transformer


@dataclass(frozen=True)
class Encoder:
    """Paths: to the list of blocks from the model, and the others from a block."""

    inputs: Literal["text", "image", "speech"]
    blocks: str
    attention: str
    norms: tuple[str, str]
    qkv: tuple[str, ...] = ("q_proj", "k_proj", "v_proj")
    """From the attention layer."""
    output: str = "attention.o_proj"
    up: str = "mlp.fc1"
    down: str = "mlp.fc2"
    activation: str = "mlp.activation_fn"
    norms_follow: bool = False
    """Whether each norm comes after its residual sum, and not before its branch."""
    causal: bool = False


_BERT = Encoder(
    "text",
    "encoder.layer",
    "attention.self",
    ("attention.output.LayerNorm", "output.LayerNorm"),
    qkv=("query", "key", "value"),
    output="attention.output.dense",
    up="intermediate.dense",
    down="output.dense",
    activation="intermediate.intermediate_act_fn",
    norms_follow=True,
)
_CLIP = Encoder("image", "encoder.layers", "self_attn", ("layer_norm1", "layer_norm2"), output="self_attn.out_proj")

ENCODERS = {
    **dict.fromkeys(("BertModel", "RobertaModel", "XLMRobertaModel"), _BERT),
    "MPNetModel": replace(
        _BERT,
        attention="attention.attn",
        norms=("attention.LayerNorm", "output.LayerNorm"),
        qkv=("q", "k", "v"),
        output="attention.attn.o",
    ),
    "DistilBertModel": Encoder(
        "text",
        "transformer.layer",
        "attention",
        ("sa_layer_norm", "output_layer_norm"),
        qkv=("q_lin", "k_lin", "v_lin"),
        output="attention.out_lin",
        up="ffn.lin1",
        down="ffn.lin2",
        activation="ffn.activation",
        norms_follow=True,
    ),
    "ViTModel": Encoder("image", "layers", "attention", ("layernorm_before", "layernorm_after")),
    "Dinov2Model": Encoder("image", "encoder.layer", "attention", ("norm1", "norm2")),
    "CLIPVisionModel": _CLIP,
    "CLIPTextModel": replace(_CLIP, inputs="text", causal=True),
    "WhisperEncoder": Encoder(
        "speech",
        "layers",
        "self_attn",
        ("self_attn_layer_norm", "final_layer_norm"),
        output="self_attn.out_proj",
        up="fc1",
        down="fc2",
        activation="activation_fn",
    ),
}
"""By the class of the model. Its own code still embeds the inputs and pools the outputs."""


def read_encoder(reader: Reader, family: Encoder) -> Transformer:
    model: Any = reader.model
    if getattr(model.config, "is_decoder", False) or getattr(model.config, "is_causal", None) is not None:
        raise Unreadable("it is configured as a decoder")
    blocks = [_read_block(reader, family, layer) for layer in model.get_submodule(family.blocks)]
    return Transformer(blocks[0][0].output.outputs, blocks)


def _read_block(reader: Reader, family: Encoder, block: nn.Module) -> tuple[Attention, FeedForward]:
    def at(path: str) -> Any:
        """The layers on the way there must be the family's own."""
        owner: Any = block
        for name in path.split("."):
            owner = attrgetter(name)(reader.own(owner))
        return owner

    residuals = []
    for number, path in enumerate(family.norms, 1):
        norm, scaling = reader.norm(at(path)), getattr(block, f"layer_scale{number}", None)
        scale = scaling and reader.floats(reader.own(scaling).lambda1, len(norm.weight))
        residuals.append(Residual(after_sum=norm) if family.norms_follow else Residual(norm, channel_scale=scale))

    layer = reader.own(at(family.attention))
    qkv, size = reader.linears(layer, *family.qkv), getattr(layer, "head_dim", None) or layer.attention_head_size
    heads, scale = qkv[0].outputs // size, getattr(layer, "scaling", getattr(layer, "scale", size**-0.5))
    attention = Attention(residuals[0], qkv, reader.linear(at(family.output)), heads, heads, size, scale, family.causal)

    mlp: Any = getattr(block, "mlp", None)
    if hasattr(mlp, "gate_proj"):
        up, down = reader.linears(reader.own(mlp), "gate_proj", "up_proj"), reader.linear(mlp.down_proj)
        return attention, FeedForward(residuals[1], up, down, reader.activation(mlp, "act_fn"))
    up, down = (reader.linear(at(family.up)),), reader.linear(at(family.down))
    owner, _, name = family.activation.rpartition(".")
    return attention, FeedForward(residuals[1], up, down, reader.activation(block.get_submodule(owner), name), "none")
