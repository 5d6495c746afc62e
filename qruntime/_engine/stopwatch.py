"""Time transformers' own `generate`, for comparisons that must run every model in the same way."""

import time
from typing import Any, NamedTuple

import torch
from torch import Tensor


class Rates(NamedTuple):
    prompt_tokens_per_second: float
    tokens_per_second: float | None
    """None if the first token was the last."""


class _Stopwatch:
    """A streamer that notes when the prompt and each token arrive."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, tokens: Tensor) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        pass


@torch.inference_mode()
def time_generate(model: Any, prompt: Tensor, max_new_tokens: int, **options: Any) -> Rates:
    """Continue one prompt `[1, length]`, greedily."""
    settings = {"attention_mask": torch.ones_like(prompt), "max_new_tokens": max_new_tokens, "use_cache": True}
    settings |= {"do_sample": False, "num_beams": 1, "stop_strings": None} | options
    model.generate(input_ids=prompt, streamer=(watch := _Stopwatch()), **settings)
    start, first, *later = watch.times
    return Rates(prompt.shape[1] / (first - start), len(later) / (later[-1] - first) if later else None)
