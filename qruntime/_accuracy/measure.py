"""How far one language model's predictions are from another's."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from tqdm.auto import tqdm


@dataclass(frozen=True)
class Quality:
    kl: float
    """Mean KL divergence from the reference, in nats a token."""
    perplexity: float
    top1: float
    """The share of tokens at which both find the same next token likeliest."""


@torch.no_grad()
def predictions(model: Any, windows: list[Tensor]) -> Iterator[Tensor]:
    """For each window of tokens `[1, length]`, fp32 log-probabilities `[length, vocabulary]` on the CPU."""
    for window in tqdm(windows, "evaluating", unit="window", delay=2, leave=False, disable=None):
        yield model(input_ids=window, use_cache=False).logits[0].float().log_softmax(-1).cpu()


def quality(windows: list[Tensor], predicted: Iterable[Tensor], reference: Iterable[Tensor]) -> Quality:
    """Compare two models' `predictions` for the same windows."""
    kl = surprise = agreed = 0.0
    for window, found, exact in zip(windows, predicted, reference, strict=True):
        kl += torch.where(exact > -math.inf, exact.exp() * (exact - found), 0).sum().item()
        surprise -= found[:-1].gather(1, window[0, 1:, None].cpu()).sum().item()
        agreed += (found.argmax(-1) == exact.argmax(-1)).sum().item()
    tokens = sum(window.shape[1] for window in windows)
    return Quality(kl / tokens, math.exp(min(surprise / (tokens - len(windows)), 700)), agreed / tokens)
