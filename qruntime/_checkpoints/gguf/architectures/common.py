"""The rows that most families' tables share."""

from dataclasses import dataclass

import numpy as np

from qruntime._checkpoints.gguf.family import Places
from qruntime._checkpoints.gguf.places import Place, interleaved_halves
from qruntime._checkpoints.gguf.settings import (
    FULL,
    SLIDING,
    Assumed,
    Config,
    Count,
    Derived,
    File,
    Flag,
    Implied,
    Needs,
    Number,
    Setting,
    Valid,
    Written,
    head_size,
    only_one,
    per_layer,
)

_MAX_LAYERS, MAX_HEAD_SIZE = 1024, 65536
WINDOW, _PATTERN, KV_HEADS = "attention.sliding_window", "attention.sliding_window_pattern", "attention.head_count_kv"


class Layers(Setting):
    """The last blocks of a file may serve only to draft further tokens. They are skipped."""

    def read(self, file: File, config: Config) -> None:
        blocks, drafting = file.keys.count("block_count"), file.keys.count("nextn_predict_layers", 0, least=0)
        if blocks > _MAX_LAYERS:
            raise file.keys.error("block_count", f"is {blocks}, and the limit is {_MAX_LAYERS}")
        if drafting >= blocks:
            raise file.keys.error("nextn_predict_layers", f"is {drafting}, which leaves none of the {blocks} blocks")
        config.num_hidden_layers = blocks - drafting
        skipped = tuple(f"blk.{index}." for index in range(blocks - drafting, blocks))
        file.spare.update(name for name in file.tensors if name.startswith(skipped))

    def write(self, config: Config, out: Written) -> None:
        out.keys["block_count"] = config.num_hidden_layers


class VocabularySize(Setting):
    def read(self, file: File, config: Config) -> None:
        embedding = file.tensors.get("token_embd.weight")
        if embedding is None or len(embedding.value_shape) != 2 or not embedding.nbytes:
            raise file.metadata.error("token_embd.weight", "is missing from the tensors, or is no matrix")
        config.vocab_size, config.tie_word_embeddings = embedding.value_shape[0], "output.weight" not in file.tensors

    def write(self, config: Config, out: Written) -> None:
        out.keys["vocab_size"] = config.vocab_size


class HeadSize(Setting):
    def read(self, file: File, config: Config) -> None:
        config.head_dim = size = file.keys.count("attention.key_length", head_size(config))
        if size > MAX_HEAD_SIZE:
            raise file.keys.error("attention.key_length", f"is {size}, and the limit is {MAX_HEAD_SIZE}")
        if file.keys.count("attention.value_length", size) != size:
            raise file.keys.error("attention.value_length", "differs from the keys' length, which is not supported")

    def write(self, config: Config, out: Written) -> None:
        out.keys["attention.key_length"] = out.keys["attention.value_length"] = head_size(config)


@dataclass
class Windows(Setting):
    """Which layers have a sliding window, and its length."""

    period: int = 0
    """Unless a file lists the layers, all but one of so many slide. With 0, it has to list them."""
    full_at: int = -1
    """The one in each period that does not."""
    is_optional: bool = False
    name: str = "sliding_window"

    def _usual(self, period: int, layers: int) -> list[bool]:
        return [not period or index % period != self.full_at % period for index in range(layers)]

    def read(self, file: File, config: Config) -> None:
        keys, layers = file.keys, config.num_hidden_layers
        if not (window := keys.count(WINDOW, 0, least=0)):
            slides = [False] * layers
        elif isinstance(keys.get(_PATTERN), np.ndarray) or not self.period:
            slides = keys.numbers(_PATTERN, layers)
        else:
            slides = self._usual(keys.count(_PATTERN, self.period, least=0), layers)
        config.layer_types = [SLIDING if each else FULL for each in slides]
        if window:
            setattr(config, self.name, window)

    def write(self, config: Config, out: Written) -> None:
        slides = [each == SLIDING for each in config.layer_types]
        if not (any(slides) or self.is_optional):  # llama.cpp would abort.
            raise ValueError("needs a layer with a sliding window")
        out.keys[WINDOW] = config.to_dict()[self.name] if any(slides) else 0  # An encoder's attribute is the half.
        if any(slides) and not (self.period and slides == self._usual(self.period, len(slides))):
            out.keys[_PATTERN] = np.array(slides)


class IgnoredWindow(Setting):
    """One for all layers, which a file can record."""

    def read(self, file: File, config: Config) -> None:
        config.sliding_window = file.keys.count(WINDOW, 0, least=0) or None

    def write(self, config: Config, out: Written) -> None:
        if (window := config.sliding_window) and window < config.max_position_embeddings:
            out.keys[WINDOW] = window
            out.notes.append(f"llama.cpp ignores the sliding window, and so differs after {window} tokens")


def _has_no_window(config: Config) -> bool:
    window = getattr(config, "sliding_window", None)
    return (
        not window
        or window >= config.max_position_embeddings
        or SLIDING not in getattr(config, "layer_types", [SLIDING])
    )


@dataclass
class Hybrid(Setting):
    """A layer with no KV heads has another kind of mixer."""

    kind: str

    def read(self, file: File, config: Config) -> None:
        heads = per_layer(file, KV_HEADS, config)
        types = getattr(config, "layer_types", [FULL] * len(heads))
        config.layer_types = [each if count else self.kind for each, count in zip(types, heads, strict=True)]
        config.num_key_value_heads = only_one(file, KV_HEADS, heads, config.num_attention_heads)
        GROUPED_QUERIES.read(file, config)

    def write(self, config: Config, out: Written) -> None:
        out.keys[KV_HEADS] = np.array(
            [config.num_key_value_heads * (each in (FULL, SLIDING)) for each in config.layer_types], np.int32
        )


# llama.cpp aborts if it has made a mask or a cache that no layer uses.
HAS_FULL_LAYER = Needs(lambda c: {FULL, "indexed_attention"} & {*c.layer_types}, "a layer of full attention")


def mixed_with(kind: str) -> tuple[Setting, ...]:
    return HAS_FULL_LAYER, Needs(lambda c: kind in c.layer_types, f"a layer of the type {kind}")


def has_experts(file: File) -> bool:
    return bool(file.keys.count("expert_count", 0, least=0))


def experts(count: str, used: str = "num_experts_per_tok") -> tuple[Setting, ...]:
    return (
        Count("expert_count", count),
        Count("expert_used_count", used),
        Valid("expert_used_count", lambda c: getattr(c, used) <= getattr(c, count), "there are not so many experts"),
    )


class ExpertGroups(Setting):
    """The router chooses groups of experts first."""

    def read(self, file: File, config: Config) -> None:
        groups = config.n_group = file.keys.count("expert_group_count", 1, least=0) or 1
        config.topk_group = file.keys.count("expert_group_used_count") if groups > 1 else 1
        if config.n_routed_experts % groups or config.n_routed_experts < 2 * groups or config.topk_group > groups:
            raise file.keys.error("expert_group_count", f"is {groups}, which does not fit the experts and those used")

    def write(self, config: Config, out: Written) -> None:
        if config.topk_group < config.n_group:
            out.keys |= {"expert_group_count": config.n_group, "expert_group_used_count": config.topk_group}


class LeadingDense(Setting):
    """For a config that lists the kind of each layer's MLP."""

    def read(self, file: File, config: Config) -> None:
        dense = file.keys.count("leading_dense_block_count", 0, least=0)
        config.mlp_layer_types = ["dense" if index < dense else "sparse" for index in range(config.num_hidden_layers)]

    def write(self, config: Config, out: Written) -> None:
        out.keys["leading_dense_block_count"] = dense = config.mlp_layer_types.count("dense")
        if "dense" in config.mlp_layer_types[dense:]:
            raise ValueError("needs the dense layers of mlp_layer_types to come first")


def interleaved_heads(config: Config) -> Places:
    return dict.fromkeys(("q_proj", "k_proj"), Place(rows=interleaved_halves(head_size(config))))


QKV = ("attn_q", "attn_k", "attn_v")
ATTENTION_BIAS = (*(f"{name}.bias" for name in QKV), "attn_output.bias")

SIZES = (
    Layers(),
    VocabularySize(),
    Count("context_length", "max_position_embeddings"),
    Count("embedding_length", "hidden_size"),
)
HEADS = Count("attention.head_count", "num_attention_heads")
GROUPED_QUERIES = Valid(KV_HEADS, lambda c: c.num_attention_heads % c.num_key_value_heads == 0, "must divide the heads")
ATTENTION = (
    HEADS,
    Count(KV_HEADS, "num_key_value_heads", lambda c: c.num_attention_heads),
    GROUPED_QUERIES,
    HeadSize(),
)
CAUSAL = Derived("attention.causal", True, is_written=False)
RMS_NORM = Number("attention.layer_norm_rms_epsilon", "rms_norm_eps")
MLP = Count("feed_forward_length", "intermediate_size")
SILU = Assumed(hidden_act="silu")
DECODER = (*SIZES, CAUSAL, *ATTENTION, RMS_NORM, MLP, SILU)

HEADS_FILL_WIDTH = Needs(
    lambda c: c.num_attention_heads * head_size(c) == c.hidden_size, "a head_dim of hidden_size / num_attention_heads"
)
NO_WINDOW = Needs(_has_no_window, "a model with no sliding window")
EXPERT_WIDTH = Count("expert_feed_forward_length", "moe_intermediate_size")
SIGMOID_SCORES = Derived("expert_gating_func", 2)
FIRST_DENSE = Count("leading_dense_block_count", "first_k_dense_replace", 0, least=0)
NO_DRAFT_LAYERS = Implied(num_nextn_predict_layers=0)
# DeepSeek V3's router, which several others have taken over.
BIASED_ROUTER = (
    *experts("n_routed_experts"),
    ExpertGroups(),
    EXPERT_WIDTH,
    Count("expert_shared_count", "n_shared_experts", 1),
    Number("expert_weights_scale", "routed_scaling_factor", 1.0),
    Flag("expert_weights_norm", "norm_topk_prob"),
)
