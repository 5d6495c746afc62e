"""One prompt to continue, and what has come of it so far."""

import time
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Any, Literal

from qruntime._engine.sampling import Sampler

FinishReason = Literal["stop", "length", "cancelled", "error"]


@dataclass(eq=False)
class Request:
    """Its callbacks run on the engine's thread. An error in one, or in its sampler, ends only this request."""

    prompt: list[int]
    sampler: Sampler
    max_new_tokens: int
    end_tokens: Collection[int] = ()
    media: dict[str, Any] = field(default_factory=dict)
    """More inputs of the model, such as `pixel_values`."""
    on_token: Callable[[int], bool] | None = None
    """Returns whether the answer stops here."""
    on_finish: Callable[[], None] | None = None

    tokens: list[int] = field(default_factory=list)
    """Those that were generated, with the end token."""
    cached_tokens: int = 0
    """Of the prompt's, how many came from the prefix cache."""
    drafted_tokens: int = 0
    accepted_tokens: int = 0
    """Of those that were drafted."""
    finish_reason: FinishReason | None = None
    error: Exception | None = None
    is_cancelled: bool = False
    """Any thread may set this. The request then ends before the next step."""
    created_at: float = field(default_factory=time.perf_counter)
    first_token_at: float = 0.0
    last_token_at: float = 0.0

    def emit(self, token: int) -> None:
        self.last_token_at = time.perf_counter()
        if not self.tokens:
            self.first_token_at = self.last_token_at
        self.tokens.append(token)
        if (self.on_token is not None and self.on_token(token)) or token in self.end_tokens:
            self.finish("stop")
        elif len(self.tokens) >= self.max_new_tokens:
            self.finish("length")

    def finish(self, reason: FinishReason, error: Exception | None = None) -> None:
        """Only the first call counts."""
        if self.finish_reason is None:
            # The callbacks' owner holds this request, and without that cycle both are freed at once.
            on_finish, self.on_token, self.on_finish = self.on_finish, None, None
            self.error, self.finish_reason, self.media = error, reason, {}
            if on_finish is not None:
                on_finish()

    @property
    def prompt_tokens_per_second(self) -> float | None:
        if not self.tokens:
            return None
        return (len(self.prompt) - self.cached_tokens) / (self.first_token_at - self.created_at)

    @property
    def tokens_per_second(self) -> float | None:
        """None if the first token was the last."""
        seconds = self.last_token_at - self.first_token_at
        return (len(self.tokens) - 1) / seconds if seconds > 0 else None
