"""How far one language model's predictions are from another's."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Quality:
    kl: float
    """Mean KL divergence from the reference, in nats a token."""
    perplexity: float
    top1: float
    """The share of tokens at which both find the same next token likeliest."""


def quality(windows: list[Tensor], predicted: Iterable[Tensor], reference: Iterable[Tensor]) -> Quality:
    """Compare two models' log-probabilities `[length, vocabulary]` for the same windows of tokens `[1, length]`."""
    kl = surprise = agreed = 0.0
    for window, found, exact in zip(windows, predicted, reference, strict=True):
        kl += torch.where(exact > -math.inf, exact.exp() * (exact - found), 0).sum().item()
        surprise -= found[:-1].gather(1, window[0, 1:, None].cpu()).sum().item()
        agreed += (found.argmax(-1) == exact.argmax(-1)).sum().item()
    tokens = sum(window.shape[1] for window in windows)
    return Quality(kl / tokens, math.exp(min(surprise / (tokens - len(windows)), 700)), agreed / tokens)
