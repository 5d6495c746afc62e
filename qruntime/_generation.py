"""Generate text with a transformers model: prompts, timing, stop strings, and a conversation that keeps its cache."""

import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from qruntime._blocks.options import cache_name
from qruntime._model.hosts import context_length

_AS_WRITTEN = {"skip_special_tokens": True, "clean_up_tokenization_spaces": False}

_MOST_CHARACTERS_PER_TOKEN = 64

Message = dict[str, str]


@dataclass(frozen=True)
class Generation:
    tokens: list[int]
    prompt_tokens_per_second: float
    tokens_per_second: float | None
    """None if the first token was the last."""
    cache: Any = None
    """With `return_dict_in_generate`."""


class _Stopwatch:
    """A streamer that notes when the prompt and each token arrive, and passes them on."""

    def __init__(self, streamer: Any) -> None:
        self.streamer = streamer
        self.times: list[float] = []

    def put(self, tokens: Tensor) -> None:
        self.times.append(time.perf_counter())
        if self.streamer:
            self.streamer.put(tokens)

    def end(self) -> None:
        if self.streamer:
            self.streamer.end()


@torch.inference_mode()
def generate(model: Any, prompt: Tensor, max_new_tokens: int, streamer: Any = None, **options: Any) -> Generation:
    """Continue one prompt `[1, length]`; greedily, unless the options say otherwise."""
    watch, cache = _Stopwatch(streamer), options.get(cache_name(model))
    unread = prompt.shape[1] - (0 if cache is None else cache.get_seq_length())
    settings = {"attention_mask": torch.ones_like(prompt), "max_new_tokens": max_new_tokens, "do_sample": False}
    result = model.generate(input_ids=prompt, streamer=watch, **settings | options)
    start, first, *later = watch.times
    rate = len(later) / (later[-1] - first) if later else None
    tokens = getattr(result, "sequences", result)[0, prompt.shape[1] :].tolist()
    return Generation(tokens, unread / (first - start), rate, getattr(result, cache_name(model), None))


def _before_stop(text: str, stops: Sequence[str]) -> str:
    return text[: min((text.index(stop) for stop in stops if stop in text), default=len(text))]


def _streamer(tokenizer: Any, stops: Sequence[str], write: Callable[[str], None]) -> Any:
    """It holds back as much text as could be the start of a stop string."""
    from transformers import TextStreamer

    text, written, held = "", 0, max(map(len, stops), default=1) - 1

    def take(piece: str, stream_end: bool = False) -> None:
        nonlocal text, written
        text += piece
        certain = _before_stop(text, stops)[: None if stream_end else max(len(text) - held, 0)]
        write(certain[written:] + "\n" * stream_end)
        written = max(written, len(certain))

    streamer = TextStreamer(tokenizer, skip_prompt=True, **_AS_WRITTEN)
    streamer.on_finalized_text = take
    return streamer


class Speaker:
    """A model with its tokenizer, and how it should answer."""

    def __init__(
        self, model: Any, tokenizer: Any, max_new_tokens: int, stops: Sequence[str] = (), **options: Any
    ) -> None:
        self.model, self.tokenizer, self.max_new_tokens, self.stops = model, tokenizer, max_new_tokens, stops
        self.options = {"pad_token_id": tokenizer.pad_token_id or tokenizer.eos_token_id, **options}
        if stops:
            self.options |= {"stop_strings": list(stops), "tokenizer": tokenizer}
        self.context = context_length(model) or sys.maxsize
        self.most_characters = min(self.context, 1 << 20) * _MOST_CHARACTERS_PER_TOKEN

    def encode(self, prompt: str | Sequence[Message]) -> Tensor:
        """Text as it is, or messages through the chat template."""
        options = {"return_tensors": "pt"}
        if isinstance(prompt, str):
            ids: Tensor = self.tokenizer(prompt, verbose=False, **options).input_ids
        else:
            ids = self.tokenizer.apply_chat_template(list(prompt), add_generation_prompt=True, **options).input_ids
        if ids.numel() == 0:
            raise ValueError("the prompt gave no tokens; does the model's folder hold its tokenizer?")
        return ids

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
        """The text, up to any stop string. `write` gets it as it comes."""
        streamer = write and _streamer(self.tokenizer, self.stops, write)
        run = generate(
            self.model, prompt.to(self.model.device), self.room_after(prompt), streamer, **self.options | options
        )
        return _before_stop(self.tokenizer.decode(run.tokens, **_AS_WRITTEN), self.stops), run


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
