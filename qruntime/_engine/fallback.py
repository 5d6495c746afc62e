"""Requests that run in transformers' `generate`, one at a time.

They are those of a model with no program, and those with images, beams or guidance. But for beams, the engine's own
sampler still chooses each token, so that seeds, penalties and schemas work as they do elsewhere.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from qruntime._engine.prefix_cache import key_of, shared_length
from qruntime._engine.request import Request
from qruntime._model.hf_libraries import cache_name, generation_defaults


def needs_generate(request: Request) -> bool:
    config = request.sampler.config
    return bool(request.media) or (config.num_beams or 1) > 1 or config.guidance_scale not in (None, 1)


class Fallback:
    def __init__(self, model: Any, keeps_cache: bool) -> None:
        """With `keeps_cache`, a request reads only what the one before it has not. A compiled step cannot."""
        self._model, self._keeps_cache = model, keeps_cache
        self._cache: Any = None
        self._cached = ""

    def run(self, request: Request, between_tokens: Callable[[], None]) -> None:
        try:
            if request.is_cancelled or request.finish_reason:
                request.finish("cancelled")
            elif (request.sampler.config.num_beams or 1) > 1:
                self._search_beams(request)
            else:
                self._sample(request, between_tokens)
        except Exception as error:
            request.finish("error", error)
        request.finish("length")

    def _generate(self, request: Request, **options: Any) -> Any:
        """The model's own generation config has no say: the request's was made from it."""
        model, config = self._model, self._model.generation_config
        prompt = torch.tensor([request.prompt], device=model.device)
        neutral = {name: generation_defaults(config).get(name) for name in config.to_diff_dict() if name[0] != "_"}
        inputs = {"input_ids": prompt, "attention_mask": torch.ones_like(prompt)}
        for name, value in request.media.items():
            is_float = isinstance(value, Tensor) and value.is_floating_point()
            inputs[name] = (
                value.to(model.device, model.dtype if is_float else None) if isinstance(value, Tensor) else value
            )
        own = {"max_new_tokens": request.max_new_tokens, "max_length": None, "use_cache": True, "pad_token_id": 0}
        return model.generate(**inputs, **neutral | options | own)

    def _search_beams(self, request: Request) -> None:
        """The best beam is known only at the end."""
        sampler = request.sampler
        torch.seed() if sampler.seed is None else torch.manual_seed(sampler.seed)
        settings = {name: value for name, value in sampler.config.to_diff_dict().items() if name[0] != "_"}
        for token in self._generate(request, **settings)[0, len(request.prompt) :].tolist():
            if not request.finish_reason:
                request.emit(token)

    def _sample(self, request: Request, between_tokens: Callable[[], None]) -> None:
        def choose(ids: Tensor, scores: Tensor) -> Tensor:
            if request.is_cancelled:
                request.finish("cancelled")
            if not request.finish_reason:
                request.emit(request.sampler.choose(scores))
                between_tokens()
            forced = torch.full_like(scores, -torch.inf)
            forced[0, request.tokens[-1] if request.tokens else 0] = 0
            return forced

        def has_finished(ids: Tensor, *_: Any, **__: Any) -> Tensor:
            return torch.full(ids.shape[:1], request.finish_reason is not None, device=ids.device)

        keeps_cache, name = self._keeps_cache and not needs_generate(request), cache_name(self._model)
        options: dict[str, Any] = {
            "logits_processor": [choose],
            "stopping_criteria": [has_finished],
            "eos_token_id": None,
        }
        options |= {"guidance_scale": request.sampler.config.guidance_scale, "return_dict_in_generate": keeps_cache}
        cache, self._cache = self._cache, None
        if keeps_cache and cache is not None:
            request.cached_tokens = _crop(cache, self._cached, key_of(request.prompt[:-1]))
        result = self._generate(request, **options, **{name: cache} if request.cached_tokens else {})
        if keeps_cache and request.finish_reason != "cancelled":
            self._cache, self._cached = getattr(result, name, None), key_of(result.sequences[0, :-1].tolist())


def _crop(cache: Any, cached: str, key: str) -> int:
    """To the tokens that it shares with a key. Returns how many those are, or 0 if it is of no use."""
    if not (shared := shared_length(cached, key)):
        return 0
    if shared < len(cached):
        try:
            cache.crop(shared - len(cached))
        except RuntimeError:  # A sliding window or a recurrent state cannot go back so far.
            return 0
    return shared if cache.get_seq_length() == shared else 0
