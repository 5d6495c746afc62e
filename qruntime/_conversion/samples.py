"""Inputs to run a model on: the user's calibration data, or tokens made up for a language model."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from qruntime._model.hosts import context_length
from qruntime._quant.elements import dtype_name
from qruntime._torch_internals import tree_leaves, tree_map_only

_PROBE_TOKENS = 1024
_PROBE_LENGTH = 256
_ZIPF_OFFSET = 100
# A cache would grow each time that a block is run again.
_DROPPED_KEYWORDS = ("use_cache", "past_key_values")


def tensors_in(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


@dataclass(frozen=True, eq=False)
class Call:
    """The arguments of one call of a module."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def map(self, change: Callable[[Tensor], Tensor]) -> "Call":
        return Call(*tree_map_only(Tensor, change, (self.args, self.kwargs)))

    def tensors(self) -> list[Tensor]:
        return tensors_in((self.args, self.kwargs))

    def __str__(self) -> str:
        return ", ".join(f"{dtype_name(t.dtype)} {list(t.shape)}" for t in self.tensors())


def _as_call(index: int, item: Any) -> Call:
    if isinstance(item, Mapping):
        call = Call((), {key: value for key, value in item.items() if key not in _DROPPED_KEYWORDS})
    else:
        call = Call(tuple(item) if isinstance(item, tuple | list) else (item,), {})
    tensors = call.tensors()
    if not tensors:
        hint = "; tokenize text first" if isinstance(item, str) else ""
        raise TypeError(
            f"calibration input {index} is a {type(item).__name__} with no tensor in it: "
            f"expected a tensor, a tuple of arguments or a dict of keywords{hint}"
        )
    if all(tensor.numel() == 0 for tensor in tensors):
        raise ValueError(f"calibration input {index} is empty: {call}")
    if any(not tensor.is_meta and tensor.isnan().any() for tensor in tensors):
        raise ValueError(f"calibration input {index} holds NaN")
    return call.map(lambda tensor: tensor.detach().clone())  # A loader may reuse its buffer for the next batch.


def calibration_samples(calibration: Iterable[Any]) -> list[Call]:
    """Read the data once, and check what can be checked without a model. A lone tensor or dict is one input."""
    if isinstance(calibration, Tensor | Mapping | str):
        calibration = [calibration]
    if not (isinstance(calibration, Iterable) or hasattr(calibration, "__getitem__")):
        raise TypeError(f"calibration is an iterable of model inputs, got {type(calibration).__name__}")
    samples = [_as_call(index, item) for index, item in enumerate(calibration)]
    if not samples:
        raise ValueError("calibration is empty: it must yield at least one input of the model")
    return samples


def can_probe(model: nn.Module) -> bool:
    """Whether this is a transformers model that reads tokens."""
    return getattr(model, "main_input_name", None) == "input_ids" and hasattr(model, "get_input_embeddings")


def probe_samples(model: Any) -> list[Call]:
    """Seeded random tokens. Tokenizers number common pieces first, so Zipf's law over the ids resembles text."""
    config, vocabulary = model.config.get_text_config(), model.get_input_embeddings().num_embeddings
    context = context_length(model) or 0
    length = min(_PROBE_LENGTH, context - 2) if context > 2 else _PROBE_LENGTH  # RoBERTa's positions start at 2.
    generator = torch.Generator().manual_seed(0)
    uniform = torch.rand(_PROBE_TOKENS // length, length, generator=generator, dtype=torch.float64, device="cpu")
    ids = (_ZIPF_OFFSET * (1 + vocabulary / _ZIPF_OFFSET) ** uniform - _ZIPF_OFFSET).long().clamp(0, vocabulary - 1)
    if (start := getattr(config, "bos_token_id", None)) in range(vocabulary):
        ids[:, 0] = start
    names = ["input_ids", "decoder_input_ids"][: 1 + getattr(model.config, "is_encoder_decoder", False)]
    return [Call((), dict.fromkeys(names, ids) | {"attention_mask": torch.ones_like(ids)})]
