"""Qwen4 with experts: Qwen3.5's layers, with several residual streams, an indexer and a table of n-grams."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from qruntime._checkpoints.files.entries import Entry, PlainEntry
from qruntime._checkpoints.gguf.architectures.qwen3_5 import DELTA, EXPERTS, OFFSET_NORMS, SECTIONS, tiled_places
from qruntime._checkpoints.gguf.family import Family, Places
from qruntime._checkpoints.gguf.places import PLUS_ONE, Place
from qruntime._checkpoints.gguf.settings import (
    LINEAR,
    Assumed,
    Config,
    Count,
    File,
    Needs,
    Setting,
    Valid,
    Written,
    only_one,
    per_layer,
)
from qruntime._checkpoints.gguf.special_tokens import end_ids

_MAX_HASHES = 1024
# The constants of the n-grams' hashes are buffers in a model, and keys in a file.
_HASHES = {
    "layer_multipliers": "ple.layer_multipliers",
    "ngram_heads_offsets": "ple.head_offsets",
    "ngram_heads_vocab_sizes": "ple.head_vocab_sizes",
}
_NGRAM_SIZES = (
    Count("ple.ngram_size", "ngram_size", least=2),
    Count("ple.heads_per_ngram", "heads_per_ngram"),
    Valid("ple.heads_per_ngram", lambda c: _hashes(c) <= _MAX_HASHES, f"the limit is {_MAX_HASHES} heads in all"),
    Count("ple.conv_kernel", "ple_conv_kernel_size"),
    Needs(lambda c: c.ple_embed_dim == c.hidden_size, "a ple_embed_dim that is the hidden_size"),
    Needs(lambda c: c.ngram_size <= 8 and _hashes(c) <= 64, "an ngram_size of at most 8, and at most 64 n-gram heads"),
)


def _hashes(config: Config) -> int:
    return int((config.ngram_size - 1) * config.heads_per_ngram)


def _buffers(model: Any) -> Iterator[tuple[str, Tensor, str]]:
    """Each with its name and its key."""
    return ((name, each, key) for name, each in model.named_buffers() if (key := _HASHES.get(name.split(".")[-1])))


class NGrams(Setting):
    def read(self, file: File, config: Config) -> None:
        keys, table = file.keys, file.tensors.get("per_layer_token_embd.weight")
        if "ple.layers" not in keys:
            return
        for setting in _NGRAM_SIZES:
            setting.read(file, config)
        if table is None or len(table.value_shape) != 2:
            raise file.metadata.error("per_layer_token_embd.weight", "is missing from the tensors, or is no matrix")
        (rows, width), config.ple_layer_ids = table.value_shape, [keys.count("ple.layers", least=0) + 1]
        starts, sizes = (keys.numbers(f"ple.head_{each}", _hashes(config)) for each in ("offsets", "vocab_sizes"))
        if not all(0 <= start < start + size <= rows < 2**31 for start, size in zip(starts, sizes, strict=True)):
            raise keys.error("ple.head_offsets", f"and ple.head_vocab_sizes do not fit the table's {rows} rows")
        # The model sizes its table by the primes from the first head's size on, and then rounds up.
        config.ngram_vocab_size_base, config.make_ngram_vocab_size_divisible_by = int(sizes[0]), rows
        config.ple_embed_dim = width * _hashes(config)
        # No n-gram reaches back across the config's first end token. The others still end an answer.
        first, ends = (
            keys.count("ple.eos_token_id", least=0),
            end_ids(file.metadata.under("tokenizer.ggml"), config.vocab_size),
        )
        config.eos_token_id = list(dict.fromkeys([first, *ends]))
        if "ple.image_token_id" in keys:
            config.image_token_id = keys.count("ple.image_token_id", least=0)

    def entries(self, file: File, model: Any) -> list[Entry]:
        def entry(name: str, length: int, key: str) -> Entry:
            values = np.array(file.keys.numbers(key, length)).astype(np.int64)
            return PlainEntry(name, file.metadata.file, (length,), torch.int64, lambda: torch.from_numpy(values))

        return [entry(name, len(buffer), key) for name, buffer, key in _buffers(model)]

    def write(self, config: Config, out: Written) -> None:
        if len(config.ple_layer_ids) > 1:
            raise ValueError("needs at most one layer in ple_layer_ids")
        if not config.ple_layer_ids:
            return
        for setting in _NGRAM_SIZES:
            setting.write(config, out)
        out.keys["ple.layers"] = np.int32(config.ple_layer_ids) - 1
        out.keys["ple.eos_token_id"] = int(np.ravel(config.eos_token_id)[0])
        out.keys["embedding_length_per_layer_input"] = config.ple_embed_dim // _hashes(config)
        if (image := getattr(out.model.config, "image_token_id", None)) is not None:
            out.keys["ple.image_token_id"] = image
        out.keys |= {
            key: np.array(each.tolist(), np.uint64) for _, each, key in _buffers(out.model) if not each.is_meta
        }


class Compression(Setting):
    """How many keys the indexer averages."""

    def read(self, file: File, config: Config) -> None:
        config.indexer_compress_ratio = only_one(file, _RATIOS, per_layer(file, _RATIOS, config), 1)

    def write(self, config: Config, out: Written) -> None:
        out.keys[_RATIOS] = np.array(
            [config.indexer_compress_ratio * (each != LINEAR) for each in config.layer_types], np.int32
        )


_RATIOS = "attention.compress_ratios"
_SETTINGS = (
    *DELTA,
    SECTIONS,
    *EXPERTS,
    Assumed(norm_topk_prob=True, output_gate_type="sigmoid", indexer_kv_heads=1),
    Count("hyper_connection.count", "hc_count"),
    Count("hyper_connection.low_rank", "hc_lowrank"),
    Count("attention.indexer.head_count", "indexer_n_heads"),
    Count("attention.indexer.key_length", "indexer_head_dim"),
    Count("attention.indexer.top_k", "indexer_budget"),
    Needs(lambda c: c.indexer_compress_ratio > 1, "an indexer_compress_ratio above 1"),
    Compression(),
    NGrams(),
)
_STREAMS = {"attn_hyper_connection": "hc_attn", "mlp_hyper_connection": "hc_ffn", "hyper_connection_mixer": "output_hc"}
_MIXING = {
    "hc_norm": "norm",
    "input_mix_weight_down": "down",
    "input_mix_weight_up": "up",
    "block_inject_weight": "inject",
}


def _places(config: Config) -> Places:
    heads = (config.indexer_n_heads * config.indexer_head_dim, config.indexer_head_dim)
    return {
        **tiled_places(config),
        **{f"{module}.{layer}": f"{_STREAMS[module]}_{_MIXING[layer]}" for module in _STREAMS for layer in _MIXING},
        "index_qk_proj": Place("indexer.q_proj indexer.k_proj", heads),
        **{f"indexer.{each}_layernorm": f"indexer.{each}_norm" for each in "qk"},
        **dict.fromkeys(_HASHES),
        "ngram_embedding": Place("per_layer_token_embd", is_outside_blocks=True),
        **{f"ple.{each}_proj": f"ple_{each}" for each in ("key", "value")},
        **{f"ple.norm_{each}": Place(f"ple_norm_{each}", change=PLUS_ONE) for each in ("key", "query", "conv")},
        "ple.conv1d": Place("ple_conv1d", reshaped=(-1, config.ple_conv_kernel_size)),
    }


FAMILIES = [
    Family(
        "qwen4exp",
        "Qwen4MoeForCausalLM",
        _SETTINGS,
        _places,
        offset_norms=OFFSET_NORMS,
        other_classes=["Qwen4MoeForConditionalGeneration", "Qwen4ExpForCausalLM", "Qwen4ExpForConditionalGeneration"],
        named_like="qwen35moe",
    )
]
