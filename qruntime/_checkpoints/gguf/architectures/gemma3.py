"""Gemma 3, and EmbeddingGemma, which is the same model looking both ways."""

from dataclasses import replace

from qruntime._checkpoints.gguf.architectures.common import (
    ATTENTION,
    CAUSAL,
    HAS_FULL_LAYER,
    MLP,
    RMS_NORM,
    SIZES,
    Windows,
)
from qruntime._checkpoints.gguf.architectures.embedding import DenseLayers, Pooling
from qruntime._checkpoints.gguf.family import Family, Places
from qruntime._checkpoints.gguf.places import Change, Place
from qruntime._checkpoints.gguf.rope import TwoRopes
from qruntime._checkpoints.gguf.settings import Assumed, Config, Implied, Number, Written

GEMMA = (*SIZES, RMS_NORM, Assumed(hidden_activation="gelu_pytorch_tanh"))
_GEMMA3 = (*GEMMA, *ATTENTION, MLP, TwoRopes(), Assumed(attn_logit_softcapping=None))


class TextOnlyLogitCap(Number):
    def write(self, config: Config, out: Written) -> None:
        """The class that sees images does not apply its language model's."""
        out.keys[self.key] = float(getattr(out.model.config, self.name, None) or 0)


def _query_scalar(config: Config) -> int:
    """No file holds it. llama.cpp knows the one model that differs by its 62 layers."""
    is_27b = config.num_hidden_layers == 62 and not config.use_bidirectional_attention
    return int(config.hidden_size // config.num_attention_heads if is_27b else config.head_dim)


def _places(config: Config) -> Places:
    """The queries' norm makes up for any other scale of attention."""
    gain = (_query_scalar(config) / config.query_pre_attn_scalar) ** 0.5
    return {"q_norm": Place(change=Change(lambda values: (values + 1) * gain, lambda values: values / gain - 1))}


_DECODER = (
    *_GEMMA3,
    CAUSAL,
    Windows(6, is_optional=True),
    TextOnlyLogitCap("final_logit_softcapping", "final_logit_softcapping", None),
    Assumed(use_bidirectional_attention=False),
    Implied(query_pre_attn_scalar=_query_scalar),
)
_ENCODER = (
    *_GEMMA3,
    Windows(6),
    Assumed(use_bidirectional_attention=True),
    Implied(query_pre_attn_scalar=_query_scalar),
    Pooling(),
    DenseLayers(),
    HAS_FULL_LAYER,
)
_GEMMA = Family(
    "gemma3",
    "Gemma3ForCausalLM",
    _DECODER,
    _places,
    offset_norms="norm$",
    overflows_fp16=True,
    other_classes=["Gemma3ForConditionalGeneration"],
)

FAMILIES = [
    _GEMMA,
    replace(_GEMMA, architecture="gemma-embedding", model_class="Gemma3TextModel", settings=_ENCODER, other_classes=()),
]
