"""Answer prompts through transformers' `generate`: its settings, timing, and a conversation that keeps its cache."""

import sys
import time
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from qruntime._model.hosts import cache_name, context_length
from qruntime._text.detokenizer import Detokenizer, Vocabulary
from qruntime._text.endings import end_tokens, stop_strings
from qruntime._text.prompts import Message, encode_chat, encode_text

_MOST_CHARACTERS_PER_TOKEN = 64
# These say how `generate` runs or what it returns, and not what the answer is. Stop strings are applied here.
_OWN_SETTINGS = {
    "use_cache": True,
    "num_return_sequences": 1,
    **dict.fromkeys(("cache_implementation", "cache_config", "stop_strings", "max_length", "max_new_tokens")),
    **dict.fromkeys(("prompt_lookup_num_tokens", "assistant_early_exit", "use_mtp")),
    **dict.fromkeys(("return_dict_in_generate", "output_scores", "output_logits"), False),
    **dict.fromkeys(("output_attentions", "output_hidden_states"), False),
}
# transformers has moved these methods to code on the hub, which is never run.
_REMOTE_SETTINGS = ("penalty_alpha", "dola_layers", "force_words_ids", "constraints", "diversity_penalty")


@dataclass(frozen=True)
class Generation:
    tokens: list[int]
    prompt_tokens_per_second: float
    tokens_per_second: float | None
    """None if the first token was the last."""
    cache: Any = None
    """With `return_dict_in_generate`."""


class _Stopwatch:
    """A streamer that notes when the prompt and each token arrive."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, tokens: Tensor) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        pass


@torch.inference_mode()
def generate(model: Any, prompt: Tensor, max_new_tokens: int, **options: Any) -> Generation:
    """Continue one prompt `[1, length]`; greedily, unless the options say otherwise."""
    watch, cache = _Stopwatch(), options.get(cache_name(model))
    unread = prompt.shape[1] - (0 if cache is None else cache.get_seq_length())
    settings = {"attention_mask": torch.ones_like(prompt), "max_new_tokens": max_new_tokens, "use_cache": True}
    settings |= {"do_sample": False, "num_beams": 1, "stop_strings": None} | options
    if has_beams := options.get("num_beams", 1) > 1:  # Beam search takes no streamer, so all counts as the prompt's.
        watch.put(prompt)
    result = model.generate(input_ids=prompt, streamer=None if has_beams else watch, **settings)
    tokens = getattr(result, "sequences", result)[0, prompt.shape[1] :]
    if has_beams:
        watch.put(tokens)
    start, first, *later = watch.times
    rate = len(later) / (later[-1] - first) if later else None
    cache = None if has_beams else getattr(result, cache_name(model), None)
    return Generation(tokens.tolist(), unread / (first - start), rate, cache)


class Speaker:
    """A model with its tokenizer, and how it should answer. `options` overrule the model's generation config."""

    def __init__(
        self, model: Any, tokenizer: Any, max_new_tokens: int, stops: Sequence[str] = (), **options: Any
    ) -> None:
        self.model, self.tokenizer, self.max_new_tokens = model, tokenizer, max_new_tokens
        self.vocabulary, self.ends = Vocabulary(tokenizer), end_tokens(model, tokenizer)
        self.stops, config = stop_strings(model, stops), model.generation_config
        if remote := [name for name in _REMOTE_SETTINGS if getattr(config, name, None)]:
            warnings.warn(f"{', '.join(remote)} would run code from the hub, and is left out", stacklevel=2)
        vars(config).update(_OWN_SETTINGS, **dict.fromkeys(remote), num_beam_groups=None)
        self.options = {
            "do_sample": bool(config.do_sample) and config.temperature != 0,
            "num_beams": config.num_beams or 1,
            "eos_token_id": sorted(self.ends) or None,
            "pad_token_id": min(self.ends, default=0),  # One sequence is never padded, but `generate` asks.
            **options,
        }
        self.context = context_length(model) or sys.maxsize
        self.most_characters = min(self.context, 1 << 20) * _MOST_CHARACTERS_PER_TOKEN

    def encode(self, prompt: str | Sequence[Message]) -> Tensor:
        """Text as it is, or messages through the chat template."""
        ids = encode_text(self.tokenizer, prompt) if isinstance(prompt, str) else encode_chat(self.tokenizer, prompt)
        return torch.tensor([ids])

    def room_after(self, prompt: Tensor) -> int:
        if prompt.shape[1] >= self.context:
            raise ValueError(f"the prompt has {prompt.shape[1]} tokens, and the model's context holds {self.context}")
        return min(self.max_new_tokens, self.context - prompt.shape[1])

    def warm_up(self, prompt: Tensor) -> None:
        """Do what a first answer would, such as compiling, so that it is not timed. The random state stays."""
        length = prompt.shape[1] + 3
        ends_early = [lambda ids, *_, **__: torch.full(ids.shape[:1], ids.shape[1] >= length, device=ids.device)]
        options = {"pad_token_id": self.options["pad_token_id"], "eos_token_id": None, "stopping_criteria": ends_early}
        generate(self.model, prompt.to(self.model.device), self.room_after(prompt), **options)

    def answer(
        self, prompt: Tensor, write: Callable[[str], None] | None = None, **options: Any
    ) -> tuple[str, Generation]:
        """The text, up to any stop string. `write` gets it as it comes, and then a line's end."""
        detokenizer, options = Detokenizer(self.vocabulary, self.ends, self.stops), self.options | options
        pieces: list[str] = []  # One for each token.

        def take(tokens: list[int]) -> None:
            for token in tokens:
                pieces.append(detokenizer.feed(token))
                if write and pieces[-1]:
                    write(pieces[-1])

        def has_ended(ids: Tensor, *_: Any, **__: Any) -> Tensor:
            """A streamer would get each token only after it is too late to stop at it."""
            take(ids[0, prompt.shape[1] + len(pieces) :].tolist())
            return torch.full(ids.shape[:1], detokenizer.has_ended, device=ids.device)

        if options["num_beams"] == 1:  # Otherwise the best beam is known only at the end.
            options["stopping_criteria"] = [has_ended]
        run = generate(self.model, prompt.to(self.model.device), self.room_after(prompt), **options)
        take(run.tokens[len(pieces) :])
        rest = detokenizer.finish()
        if write:
            write(rest + "\n")
        return "".join(pieces) + rest, run


class Conversation:
    """Each turn reads only what the cache does not hold. The oldest turns go when the context is full."""

    def __init__(self, speaker: Speaker, system: str | None = None) -> None:
        if not speaker.tokenizer.chat_template:
            raise ValueError("the model has no chat template, so it cannot hold a conversation; use generate")
        self.speaker = speaker
        self.opening = [] if system is None else [{"role": "system", "content": system}]
        self.messages: list[Message] = []
        self.cache: Any = None
        self.cached: list[int] = []

    def reply(self, text: str, write: Callable[[str], None] | None = None) -> dict[str, Any]:
        speaker, messages = self.speaker, [*self.messages, {"role": "user", "content": text}]
        prompt, room = speaker.encode(self.opening + messages), min(speaker.max_new_tokens, speaker.context // 4)
        while prompt.shape[1] + room > speaker.context and len(messages) > 1:
            del messages[:2]
            prompt = speaker.encode(self.opening + messages)
        ids = prompt[0].tolist()
        reused = self._keep_start_of(ids)
        options = {cache_name(speaker.model): self.cache} if reused else {}
        answer, run = speaker.answer(prompt, write, return_dict_in_generate=True, **options)
        self.messages = [*messages, {"role": "assistant", "content": answer}]
        self.cache, self.cached = run.cache, (ids + run.tokens)[:-1]
        counts = {"prompt_tokens": len(ids), "cached_tokens": reused, "new_tokens": len(run.tokens)}
        return {"prompt": text, "text": answer, **counts, "tokens_per_second": run.tokens_per_second}

    def _keep_start_of(self, ids: list[int]) -> int:
        """Crop the cache to the tokens that it shares with these, and say how many. Templates rewrite old turns."""
        pairs = zip(self.cached, ids[:-1], strict=False)
        shared = next((i for i, (old, new) in enumerate(pairs) if old != new), min(len(self.cached), len(ids) - 1))
        if self.cache is None or not shared:
            return 0
        if shared < len(self.cached):
            try:
                self.cache.crop(shared - len(self.cached))
            except RuntimeError:  # A sliding window or a recurrent state cannot go back so far.
                return 0
        return shared if self.cache.get_seq_length() == shared else 0
