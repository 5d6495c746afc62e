"""How far one model's outputs are from another's."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

_MIN_VALUES = 16  # Fewer have no spread to speak of.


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


def divergence(found: Tensor, exact: Tensor) -> float:
    """The mean KL divergence between rows of logits."""
    found, exact = found.log_softmax(-1), exact.log_softmax(-1)
    return max(torch.where(exact > -math.inf, exact.exp() * (exact - found), 0).sum(-1).mean().item(), 0.0)


def relative_error(found: Tensor, exact: Tensor) -> float:
    """As a share of the spread of the exact values, so that a constant in all of them cannot hide it."""
    found, exact = (values[exact.isfinite()].float() for values in (found, exact))
    if exact.any():  # So that the squares neither overflow nor vanish.
        found, exact = found / exact.abs().max(), exact / exact.abs().max()
    spread = exact - exact.mean() if len(exact) >= _MIN_VALUES else exact
    return ((found - exact).norm() / spread.norm().clamp(min=1e-30)).item()
