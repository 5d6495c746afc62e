"""Faster forms of transformers' logits processors that forbid a list of tokens.

Its own look up the whole vocabulary in that list at each step, which takes a third of Whisper's time.
"""

import math
from typing import Any

from torch import Tensor, nn
from transformers.generation import logits_process as own

from qruntime._lowering.weights import Unsupported
from qruntime._optimize.guards import Reliance
from qruntime._optimize.replacement import FastPath, Replacement
from qruntime._optimize.unaltered import is_replaced_by_others

# For each class, the attribute that holds the tokens, and whether they are forbidden after so many others.
_RULES: dict[type, tuple[str, Any]] = {
    own.SuppressTokensLogitsProcessor: ("suppress_tokens", lambda p, length: True),
    own.SuppressTokensAtBeginLogitsProcessor: ("begin_suppress_tokens", lambda p, length: length == p.begin_index),
    own.MinLengthLogitsProcessor: ("eos_token_id", lambda p, length: length < p.min_length),
    own.MinNewTokensLengthLogitsProcessor: (
        "eos_token_id",
        lambda p, length: length - p.prompt_length_to_skip < p.min_new_tokens,
    ),
}


def _suppress(processor: Any, input_ids: Tensor, scores: Tensor) -> Any:
    base = type(processor).__bases__[0]
    if not scores.is_cpu:  # Picking the ids below would wait for the device.
        return base.__call__(processor, input_ids, scores)
    name, applies = _RULES[base]
    if not applies(processor, input_ids.shape[-1]):
        return scores.clone()
    ids = getattr(processor, name).flatten().cpu().long()
    return scores.index_fill(-1, ids[(ids >= 0) & (ids < scores.shape[-1])], -math.inf)


_FASTER = {base: type(base.__name__, (base,), {"__call__": _suppress}) for base in _RULES}


def _faster(processor: Any) -> Any:
    """It shares the processor's attributes, which Whisper changes between segments."""
    if type(processor) not in _FASTER or type(processor).__call__.__module__ != own.__name__:
        return processor
    twin: Any = object.__new__(_FASTER[type(processor)])
    twin.__dict__ = vars(processor)
    return twin


class LogitsProcessors(Replacement):
    """It depends on nothing in the model, and so has no guards."""

    name = "_get_logits_processor"

    def prepare(self) -> tuple[FastPath, Reliance]:
        raise Unsupported("it has nothing to prepare")

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        processors = self.__wrapped__(*arguments, **options)
        return type(processors)(map(_faster, processors))


def attach_logits_processors(model: nn.Module) -> None:
    if hasattr(type(model), LogitsProcessors.name) and not is_replaced_by_others(model, LogitsProcessors.name):
        vars(model)[LogitsProcessors.name] = LogitsProcessors(model)
