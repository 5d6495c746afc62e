"""Choose a request's next token from a row of logits.

Each token takes one random number from the request's own generator, and a draft is accepted only if it is the token
that was chosen anyway. So neither drafts nor other requests change a seeded answer, or its distribution.
"""

import collections
import copy
import random
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from qruntime._model.hf_libraries import logits_processors

Processor = Callable[[Tensor, Tensor], Tensor]
"""As in transformers: from the tokens so far, `[1, length]`, and the scores `[1, vocabulary]`, to new scores."""

_LEAST_TEMPERATURE = 1e-5  # Dividing by less could overflow, and would choose the likeliest token anyway.


class Logprobs(NamedTuple):
    chosen: float
    top: list[tuple[int, float]]


class Penalties:
    """OpenAI's penalties and biases. Only the answer's own tokens are counted."""

    def __init__(self, prompt_length: int, presence: float, frequency: float, bias: Mapping[int, float]) -> None:
        self._read, self._presence, self._frequency = prompt_length, presence, frequency
        self._offsets = collections.defaultdict(float, bias)
        self._seen: set[int] = set()

    def __call__(self, ids: Tensor, scores: Tensor) -> Tensor:
        for token in ids[0, self._read :].tolist():
            self._offsets[token] -= self._frequency + self._presence * (token not in self._seen)
            self._seen.add(token)
        self._read, adjusted = ids.shape[1], scores.numpy().copy()
        adjusted[0, list(self._offsets)] += np.fromiter(self._offsets.values(), np.float32)
        return torch.from_numpy(adjusted)


class TopP:
    """transformers' own sorts the whole vocabulary, which takes as long as a small model's step."""

    def __init__(self, mass: float) -> None:
        self._mass = mass

    def __call__(self, ids: Tensor, scores: Tensor) -> Tensor:
        chances = scores.softmax(1).numpy()
        # Together, the tokens below this bound hold less than the mass that is left out.
        likely = np.sort(chances[chances >= 0.5 * (1 - self._mass) / chances.size])[::-1]
        if not len(likely):
            return scores
        last = min(int(np.searchsorted(likely.cumsum(dtype=np.float64), self._mass)), len(likely) - 1)
        return scores.masked_fill(torch.from_numpy(chances < likely[last]), -torch.inf)


class Sampler:
    """For one answer. `config` is a `GenerationConfig`, and the further `processors` act before its temperature."""

    def __init__(
        self,
        model: Any,
        config: Any,
        prompt: Sequence[int],
        max_new_tokens: int,
        seed: int | None = None,
        processors: Sequence[Processor] = (),
        top_logprobs: int | None = None,
        raw_logprobs: bool = True,
    ) -> None:
        self.config, self.seed, self._random = config, seed, random.Random(None if seed is None else seed % 2**64)
        self.samples = bool(config.do_sample) and (
            config.temperature is None or config.temperature > _LEAST_TEMPERATURE
        )
        own = copy.copy(config)
        own.do_sample, own.guidance_scale, own.num_beams = self.samples, None, 1
        own.max_length = len(prompt) + max_new_tokens
        self._ids = torch.tensor([prompt], dtype=torch.int64, device="cpu")
        found = logits_processors(model, own, self._ids, processors)
        self._processors = [TopP(p.top_p) if type(p).__name__ == "TopPLogitsWarper" else p for p in found]
        self._top_logprobs, self._raw_logprobs = top_logprobs, raw_logprobs
        self.logprobs: list[Logprobs] = []
        """One for each token, if `top_logprobs` is a number. Raw ones are from before any penalty or temperature."""
        self.is_argmax = not (self.samples or self._processors or top_logprobs is not None)
        """Whether the caller may take the largest logit itself."""

    def choose(self, logits: Tensor) -> int:
        """From `[1, vocabulary]`. The work is done on the host, so a seed means the same on every device."""
        scores = logits = logits.float().cpu()
        for processor in self._processors:
            scores = processor(self._ids, scores)
        token = self._draw(scores) if self.samples else int(scores.numpy().argmax())
        if self._processors:
            self._ids = torch.from_numpy(np.append(self._ids.numpy(), [[token]], 1))
        if self._top_logprobs is not None:
            row = (logits if self._raw_logprobs else scores)[0].log_softmax(0)
            values, indices = row.topk(min(self._top_logprobs, len(row)))
            self.logprobs.append(Logprobs(row[token].item(), list(zip(indices.tolist(), values.tolist(), strict=True))))
        return token

    def _draw(self, scores: Tensor) -> int:
        chances = scores[0].softmax(0).numpy()
        candidates = np.flatnonzero(chances > 0)
        if not len(candidates):
            raise ValueError("no token can be chosen: the logits are not finite, or the settings rule out every token")
        bounds = chances[candidates].cumsum(dtype=np.float64)
        return int(candidates[np.searchsorted(bounds, self._random.random() * bounds[-1])])


def argmax_rows(logits: Tensor) -> list[int]:
    """NumPy's argmax is vectorized, and torch's on the CPU is not."""
    tokens: list[int] = (logits.numpy() if logits.is_cpu else logits).argmax(1).tolist()
    return tokens
