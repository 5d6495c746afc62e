"""Text encoders: llama.cpp's `bert`, which also stands for RoBERTa, XLM-R and DistilBERT; and the encoder of T5."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch

from qruntime._checkpoints.files.entries import Entry, PlainEntry
from qruntime._checkpoints.gguf.configs import SIZE_KEYS, read_sizes, vocabulary_size
from qruntime._checkpoints.gguf.container import GgufTensor, Metadata
from qruntime._checkpoints.gguf.families import Place
from qruntime._checkpoints.gguf.language import Tensors, placed_entries

_T5_BLOCK = {
    **{f"0.SelfAttention.{name}": f"attn_{name}" for name in "qkvo"},
    "0.SelfAttention.relative_attention_bias": "attn_rel_b",
    "0.layer_norm": "attn_norm",
    "1.DenseReluDense.wo": "ffn_down",
    "1.layer_norm": "ffn_norm",
}
_BERT_TABLES = {
    "embeddings.word_embeddings": "token_embd",
    "embeddings.position_embeddings": "position_embd",
    "embeddings.token_type_embeddings": "token_types",
}
_BERT_BLOCK = {
    **{f"attention.self.{name}": f"attn_{name[0]}" for name in ("query", "key", "value")},
    "attention.output.dense": "attn_output",
    "attention.output.LayerNorm": "attn_output_norm",
    "intermediate.dense": "ffn_up",
    "output.dense": "ffn_down",
    "output.LayerNorm": "layer_output_norm",
}
_TYPES, _CLASSIFIER = "token_types.weight", "cls.output.weight"


def _places(layers: Mapping[str, str], suffix: str) -> dict[str, Place]:
    return {
        f"{module}.{suffix}": Place((f"{name}.{suffix}",), is_vector=suffix == "bias" or name.endswith("norm"))
        for module, name in layers.items()
    }


def t5_encoder_entries(metadata: Metadata, tensors: Mapping[str, GgufTensor]) -> list[Entry]:
    is_gated = "enc.blk.0.ffn_gate.weight" in tensors
    inner = {"wi_0": "ffn_gate", "wi_1": "ffn_up"} if is_gated else {"wi": "ffn_up"}
    block = _T5_BLOCK | {f"1.DenseReluDense.{module}": name for module, name in inner.items()}
    names = {"shared": "token_embd", "encoder.final_layer_norm": "enc.output_norm"}
    for index in range(sum(name.endswith(".attn_q.weight") for name in tensors)):
        names |= {f"encoder.block.{index}.layer.{module}": f"enc.blk.{index}.{name}" for module, name in block.items()}
    return placed_entries(_places(names, "weight"), Tensors(tensors), metadata)


def _has_classifier(metadata: Metadata, tensors: Mapping[str, GgufTensor]) -> bool:
    """RoBERTa's head is BERT's pooler and classifier. Of BERT's own, llama.cpp's converter drops the pooler."""
    if (_CLASSIFIER in tensors) != ("cls.weight" in tensors):
        raise metadata.error("cls.weight", f"and {_CLASSIFIER} make a classifier, and the file has only one of them")
    if (activation := metadata.text("bert.classifier.activation", "tanh")) != "tanh":
        raise metadata.error("bert.classifier.activation", f"is {activation!r}, and only tanh is supported")
    return _CLASSIFIER in tensors


def bert_config(metadata: Metadata, tensors: Mapping[str, GgufTensor]) -> dict[str, Any]:
    """What config.json would say, but for the dtype and the special tokens."""
    keys = metadata.under("bert")
    read_sizes(keys)  # Holds them against the limits.
    if keys.flag("attention.causal", False):
        raise keys.error("attention.causal", "is true: a BERT that decodes is not supported")
    config = {name: keys.count(key) for key, name in SIZE_KEYS.items()} | {
        "model_type": "bert",
        "architectures": ["BertModel"],
        "vocab_size": vocabulary_size(metadata, tensors),
        "type_vocab_size": metadata.count("tokenizer.ggml.token_type_count", 1) if _TYPES in tensors else 1,
        "intermediate_size": keys.count("feed_forward_length"),
        "layer_norm_eps": keys.number("attention.layer_norm_epsilon"),
    }
    if _has_classifier(metadata, tensors):
        labels = dict(enumerate(keys.strings("classifier.output_labels", ["LABEL_0"])))
        config |= {"architectures": ["BertForSequenceClassification"], "id2label": labels}
    return config


def bert_entries(metadata: Metadata, tensors: Mapping[str, GgufTensor]) -> list[Entry]:
    count, heads, _, head_size = read_sizes(metadata.under("bert"))
    layers, found, width = {"embeddings.LayerNorm": "token_embd_norm"}, Tensors(tensors), heads * head_size
    for index in range(count):
        layers |= {f"encoder.layer.{index}.{module}": f"blk.{index}.{name}" for module, name in _BERT_BLOCK.items()}
    base = "bert." * _has_classifier(metadata, tensors)
    tables = {base + module: name for module, name in _BERT_TABLES.items()}
    layers = {base + module: name for module, name in layers.items()}
    layers |= {"bert.pooler.dense": "cls", "classifier": "cls.output"}
    found.divide_qkv(count, width, width)
    entries = placed_entries(_places(tables | layers, "weight") | _places(layers, "bias"), found, metadata)
    if _TYPES not in tensors:  # DistilBERT has none.
        name, zeros = f"{base}embeddings.token_type_embeddings.weight", partial(torch.zeros, 1, width, device="cpu")
        entries.append(PlainEntry(name, metadata.file, (1, width), torch.float32, zeros))
    return entries
