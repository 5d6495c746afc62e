"""Inputs to run a model on: the user's calibration data, or tokens made up for a language model."""

import inspect
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from qruntime._model.hf_libraries import context_length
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

    def attention_mask(self) -> Tensor | None:
        """Among the keywords, or in a dict of features that is the first argument."""
        features = self.args[0] if self.args and isinstance(self.args[0], Mapping) else self.kwargs
        mask = features.get("attention_mask")
        return mask if isinstance(mask, Tensor) and not mask.is_floating_point() else None

    def __str__(self) -> str:
        return ", ".join(f"{dtype_name(t.dtype)} {list(t.shape)}" for t in self.tensors())


def _with_dicts(tree: Any) -> Any:
    """torch does not look into a mapping of a class that it does not know, such as a tokenizer's output."""
    return tree_map_only(lambda leaf: isinstance(leaf, Mapping), lambda mapping: _with_dicts(dict(mapping)), tree)


def _is_one_argument(model: nn.Module, features: Mapping[str, Any]) -> bool:
    """Whether the model takes the dict whole, as sentence-transformers does, and not its items as keywords."""
    parameters = inspect.signature(model.forward).parameters.values()
    required = [p.name for p in parameters if p.default is p.empty and p.kind is p.POSITIONAL_OR_KEYWORD]
    return len(required) == 1 and not any(p.name in features for p in parameters)


def _as_call(model: nn.Module, index: int, item: Any) -> Call:
    if isinstance(item, Mapping) and not _is_one_argument(model, item):
        call = Call((), {key: value for key, value in item.items() if key not in _DROPPED_KEYWORDS})
    else:
        call = Call(tuple(item) if isinstance(item, tuple | list) else (item,), {})
    call = Call(*_with_dicts((call.args, call.kwargs)))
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


def calibration_samples(model: nn.Module, calibration: Iterable[Any]) -> list[Call]:
    """Read the data once, and check what can be checked without a run. A lone tensor or dict is one input."""
    if isinstance(calibration, Tensor | Mapping | str):
        calibration = [calibration]
    if not (isinstance(calibration, Iterable) or hasattr(calibration, "__getitem__")):
        raise TypeError(f"calibration is an iterable of model inputs, got {type(calibration).__name__}")
    samples = [_as_call(model, index, item) for index, item in enumerate(calibration)]
    if not samples:
        raise ValueError("calibration is empty: it must yield at least one input of the model")
    return samples


def check_not_constant(samples: list[Call]) -> None:
    """Placeholders such as zeros would give static scales at which every real input saturates."""
    tensors = [tensor for sample in samples for tensor in sample.tensors() if tensor.numel()]
    if all((tensor == tensor.flatten()[0]).all() for tensor in tensors):
        raise ValueError("static input scales need real inputs, but each calibration input holds only one value")


def can_probe(model: nn.Module) -> bool:
    """Whether this is a transformers model that reads tokens."""
    return getattr(model, "main_input_name", None) == "input_ids" and hasattr(model, "get_input_embeddings")


def vocabulary_size(model: Any) -> int:
    """A model of two towers, such as CLIP, names no table of tokens as its own."""
    try:
        return int(model.get_input_embeddings().num_embeddings)
    except NotImplementedError:
        return int(model.config.get_text_config().vocab_size)


def random_tokens(model: Any, count: int, length: int, generator: torch.Generator) -> Tensor:
    """`[count, length]`. Tokenizers number common pieces first, so Zipf's law over the ids resembles text."""
    config, vocabulary = model.config.get_text_config(), vocabulary_size(model)
    uniform = torch.rand(count, length, generator=generator, dtype=torch.float32, device="cpu")
    ids = (_ZIPF_OFFSET * (1 + vocabulary / _ZIPF_OFFSET) ** uniform - _ZIPF_OFFSET).long().clamp(0, vocabulary - 1)
    start = getattr(config, "bos_token_id", None)
    if isinstance(start, int) and 0 <= start < vocabulary:
        ids[:, 0] = start
    return ids


def token_call(model: Any, ids: Tensor) -> Call:
    names = ["input_ids", "decoder_input_ids"][: 1 + getattr(model.config, "is_encoder_decoder", False)]
    return Call((), dict.fromkeys(names, ids) | {"attention_mask": torch.ones_like(ids)})


def probe_samples(model: Any, tokens: int = _PROBE_TOKENS, seed: int = 0) -> list[Call]:
    """About so many random tokens."""
    context, length = context_length(model) or 0, min(_PROBE_LENGTH, tokens)
    length = min(length, context - 2) if context > 2 else length  # RoBERTa's positions start at 2.
    return [token_call(model, random_tokens(model, tokens // length, length, torch.Generator().manual_seed(seed)))]


def _sequences(sample: Call, length: int) -> Iterator[Call]:
    """Each sequence of a batch of tokens, unpadded and cut short. Any other kind of sample stays whole."""
    shape, mask = sample.tensors()[0].shape, sample.kwargs.get("attention_mask")
    if len(shape) != 2 or any(tensor.shape != shape for tensor in sample.tensors()):
        yield sample
        return
    for row in range(shape[0]):
        kept = (torch.arange(shape[1]) if mask is None else mask[row].nonzero()[:, 0])[:length].tolist()
        if kept:
            yield sample.map(operator.itemgetter((slice(row, row + 1), kept)))


def excerpts(model: nn.Module, samples: list[Call], count: int, length: int) -> list[Call]:
    """A few samples from all over the data, for runs that make logits: those of a whole batch can fill the memory."""
    if can_probe(model):
        samples = [sequence for sample in samples for sequence in _sequences(sample, length)]
    return samples[:: max(len(samples) // count, 1)][:count]
