"""BERT, which also stands for RoBERTa, XLM-R and DistilBERT; nomic-bert; and ModernBERT."""

from dataclasses import dataclass, replace
from typing import Any

from qruntime._checkpoints.files.entries import Entry
from qruntime._checkpoints.gguf.architectures.common import (
    HAS_FULL_LAYER,
    HEADS,
    HEADS_FILL_WIDTH,
    MLP,
    QKV,
    SILU,
    SIZES,
    HeadSize,
    Windows,
)
from qruntime._checkpoints.gguf.architectures.embedding import Pooling
from qruntime._checkpoints.gguf.family import Family
from qruntime._checkpoints.gguf.generation import token_ids
from qruntime._checkpoints.gguf.rope import Rope, TwoRopes
from qruntime._checkpoints.gguf.settings import Config, Derived, File, Number, Setting, Spare, Written
from qruntime._checkpoints.gguf.weights import zeros_entry

_TYPE_COUNT, _ACTIVATION = "tokenizer.ggml.token_type_count", "classifier.activation"
_ENCODER = (*SIZES, HEADS, MLP, Derived("attention.causal", False))
_EPSILON = Number("attention.layer_norm_epsilon", "layer_norm_eps")


class TokenTypes(Setting):
    """DistilBERT has none, and gets a row of zeros."""

    def read(self, file: File, config: Config) -> None:
        config.type_vocab_size = file.metadata.count(_TYPE_COUNT, 1) if file.has("token_types.weight") else 1

    def entries(self, file: File, model: Any) -> list[Entry]:
        name = next(name for name in model.state_dict() if "token_type_embeddings" in name)
        return (
            []
            if file.has("token_types.weight")
            else [zeros_entry(name, file.metadata.file, (1, model.config.hidden_size))]
        )

    def write(self, config: Config, out: Written) -> None:
        out.other_keys[_TYPE_COUNT] = config.type_vocab_size


@dataclass
class Classifier(Setting):
    activation: str

    def read(self, file: File, config: Config) -> None:
        if not (file.has("cls.weight") and file.has("cls.output.weight")):
            cause = "and cls.output.weight make a classifier, and the file has only one of them"
            raise file.metadata.error("cls.weight", cause)
        if (activation := file.keys.text(_ACTIVATION, self.activation)) != self.activation:
            raise file.keys.error(_ACTIVATION, f"is {activation!r}, and only {self.activation} is supported")
        config.id2label = dict(enumerate(file.keys.strings("classifier.output_labels", ["LABEL_0"])))


class ClassifierPooling(Setting):
    def read(self, file: File, config: Config) -> None:
        config.classifier_pooling = "cls" if file.keys.count("classifier.pooling_type", 1) == 2 else "mean"


class Activation(Setting):
    def read(self, file: File, config: Config) -> None:
        config.hidden_activation = file.keys.text("hidden_activation", "gelu")

    def write(self, config: Config, out: Written) -> None:
        if config.hidden_activation not in ("gelu", "silu"):
            raise ValueError(f"has no hidden_activation {config.hidden_activation!r}")
        out.keys["hidden_activation"] = config.hidden_activation


class PaddingId(Setting):
    """nomic-bert's config cannot do without one."""

    def read(self, file: File, config: Config) -> None:
        config.pad_token_id = token_ids(file.metadata, config.vocab_size)["pad_token_id"] or 0


_NORMS = ("token_embd_norm", "attn_output_norm", "layer_output_norm")
_BERT = Family(
    "bert",
    "BertModel",
    (*_ENCODER, _EPSILON, TokenTypes(), Pooling()),
    # RoBERTa's head is BERT's pooler and classifier. Of BERT's own, llama.cpp's converter drops the pooler.
    {"pooler.dense": "cls", "classifier": "cls.output"},
    (*_NORMS, *QKV, "attn_output", "ffn_up", "ffn_down", "cls", "cls.output"),
    is_written=False,
)
_NOMIC_PLACES = {
    **{f"{each}_proj": f"attn_{each}" for each in "qkv"},
    "post_attention_layernorm": "attn_output_norm",
    "post_mlp_layernorm": "layer_output_norm",
}
_NOMIC = (*_ENCODER, _EPSILON, TokenTypes(), Pooling(), HeadSize(), HEADS_FILL_WIDTH, Rope(), SILU, PaddingId())
_MODERN = (
    *_ENCODER,
    HeadSize(),
    Number("attention.layer_norm_epsilon", "norm_eps"),
    Windows(3, full_at=0, is_optional=True, name="local_attention"),
    HAS_FULL_LAYER,
    TwoRopes(),
    Activation(),
)

FAMILIES = [
    _BERT,
    replace(
        _BERT,
        model_class="BertForSequenceClassification",
        settings=(*_BERT.settings, Classifier("tanh")),
        reads=lambda file: file.has("cls.weight") or file.has("cls.output.weight"),
    ),
    Family("nomic-bert", "NomicBertModel", _NOMIC, _NOMIC_PLACES, _NORMS),
    # A file that was made from a masked language model has a part of that head.
    Family("modern-bert", "ModernBertModel", (*_MODERN, Pooling(), Spare("cls.weight", "cls.norm.weight"))),
    Family(
        "modern-bert",
        "ModernBertForSequenceClassification",
        (*_MODERN, Classifier("gelu"), ClassifierPooling()),
        {"classifier": "cls.output"},
        ["cls.output"],
        reads=lambda file: file.has("cls.output.weight"),
        is_written=False,
    ),
]
