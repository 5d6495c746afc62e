"""Muse Glimmer."""

import math
from typing import Any

import torch

from qruntime._checkpoints.files.entries import Entry
from qruntime._checkpoints.gguf.architectures.common import (
    ATTENTION,
    CAUSAL,
    MLP,
    RMS_NORM,
    SIZES,
    Windows,
    interleaved_heads,
)
from qruntime._checkpoints.gguf.family import Family, other_modalities
from qruntime._checkpoints.gguf.rope import Rope
from qruntime._checkpoints.gguf.settings import SLIDING, Assumed, Config, File, Needs, Number, Setting, Valid, Written
from qruntime._checkpoints.gguf.weights import zeros_entry

# transformers has a head for this language model only in the class that sees images. A file has no vision tower, so
# the class gets one of a few zeros, which fits no processor's patches.
_NO_VISION = dict(hidden_size=4, intermediate_size=1, num_hidden_layers=1, num_attention_heads=1)
_NO_VISION |= dict(patch_size=1, pos_emb_height=1, pos_emb_width=1)


def _with_vision(text: dict[str, Any]) -> dict[str, Any]:
    sizes = {"out_hidden_size": 1, "projector_hidden_size": 1, "tie_word_embeddings": text["tie_word_embeddings"]}
    return {"text_config": text, "vision_config": dict(_NO_VISION), **sizes}


class NoVision(Setting):
    def entries(self, file: File, model: Any) -> list[Entry]:
        tensors = model.state_dict()
        return [zeros_entry(name, file.metadata.file, tuple(tensors[name].shape)) for name in other_modalities(tensors)]


class QueryScale(Setting):
    """The norms of the queries and keys have no weights in the model. A file gives them constant ones."""

    def _names(self, config: Config, head: str) -> list[str]:
        return [f"blk.{index}.attn_{head}_norm.weight" for index in range(config.num_hidden_layers)]

    def _read(self, file: File, names: list[str]) -> float:
        file.spare.update(names)
        tensors = [file.tensors.get(name) for name in names]
        values = [tensor.read().flatten() for tensor in tensors if tensor and tensor.type == "F32"]
        if len(values) < len(names) or len(found := torch.cat(values).unique()) != 1:
            raise file.metadata.error(names[0], "and its like in each layer must be F32, with one value throughout")
        return float(str(found.numpy()[0]))

    def read(self, file: File, config: Config) -> None:
        config.qk_scale_factor = math.prod(self._read(file, self._names(config, head)) for head in "qk")

    def write(self, config: Config, out: Written) -> None:
        for head, value in ("q", config.qk_scale_factor), ("k", 1.0):
            vector = torch.full((config.head_dim,), value, dtype=torch.float32, device="cpu")
            out.tensors |= dict.fromkeys(self._names(config, head), vector)


_SETTINGS = (
    *SIZES,
    CAUSAL,
    *ATTENTION,
    RMS_NORM,
    MLP,
    Rope(),
    Needs(lambda c: c.rope_parameters["rope_type"] == "default", "the rope_type 'default'"),
    Windows(4),
    Assumed(layer_rope_theta=lambda c: [c.rope_parameters["rope_theta"] * (each == SLIDING) for each in c.layer_types]),
    Assumed(hidden_activation="silu", post_norm_eps=1e-8),
    Number("logit_scale", "output_multiplier"),
    Number("final_logit_softcapping", "final_logit_softcapping"),
    Valid("final_logit_softcapping", lambda c: c.final_logit_softcapping, "must be over 0"),
    QueryScale(),
    NoVision(),
)

FAMILIES = [
    Family(
        "muse-glimmer",
        "MuseGlimmerForConditionalGeneration",
        _SETTINGS,
        lambda config: {**interleaved_heads(config), "self_attn.gate_proj": "attn_gate"},
        offset_norms="layernorm$",
        needs_head=True,
        named_like="gemma3",
        nest=_with_vision,
    )
]
