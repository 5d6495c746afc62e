"""The engine: requests go in, and each step takes all of them further."""

import collections
import sys
from collections.abc import Callable
from typing import Any

import torch

from qruntime._engine.draft_models import DraftModel
from qruntime._engine.drafting import Drafter
from qruntime._engine.fallback import Fallback, needs_generate
from qruntime._engine.request import Request
from qruntime._engine.runner import ModelRunner
from qruntime._engine.scheduler import Scheduler
from qruntime._errors import PromptTooLong
from qruntime._model.hf_libraries import context_length
from qruntime._model.report import format_bytes
from qruntime._optimize.language_model import LanguageModel

_CONTEXT = "the model's context"


def check_prompt(tokens: list[int], vocabulary: int, context: int, room: int = 1, holder: str = _CONTEXT) -> None:
    """`room` is how many more tokens must fit."""
    if len(tokens) + room > context:
        raise PromptTooLong(f"the prompt has {len(tokens)} tokens, and {holder} holds {context}")
    if not tokens or min(tokens) < 0 or max(tokens) >= vocabulary:
        raise ValueError(f"a prompt must be one or more token ids from 0 to {vocabulary - 1}")


def default_budget(device: torch.device) -> int:
    """Half of the device's free memory. It is taken only as sequences need it."""
    if device.type != "cpu":
        module = torch.get_device_module(device)
        cached = module.memory_reserved(device) - module.memory_allocated(device)  # The driver counts this as taken.
        return int(module.mem_get_info(device)[0] + cached) // 2
    import psutil

    return int(psutil.virtual_memory().available) // 2


class Engine:
    """Any thread may `submit`. One thread calls `step` while the engine `is_busy`. The model must not change."""

    def __init__(
        self,
        model: Any,
        program: LanguageModel | None,
        drafts: bool = True,
        draft_model: DraftModel | None = None,
        budget: int | None = None,
    ) -> None:
        """With no `program`, every request runs in `model.generate`, with no drafts and no budget."""
        self.scheduler, self.context = None, context_length(model) or sys.maxsize
        self.vocabulary, self._holder = model.get_input_embeddings().weight.shape[0], _CONTEXT
        if program is not None:
            budget = budget or default_budget(program.device)
            self.scheduler = Scheduler(ModelRunner(program), Drafter(draft_model) if drafts else None, budget)
            if self.scheduler.capacity < 2:
                least = format_bytes(self.scheduler.bytes_for_sequence(2))
                raise ValueError(
                    f"a cache size of {format_bytes(budget)} is too small: the shortest request takes {least}"
                )
            if self.scheduler.capacity < self.context:
                self.context, self._holder = self.scheduler.capacity, f"a cache size of {format_bytes(budget)}"
        self._fallback = Fallback(model, keeps_cache=program is None and "generate" not in vars(model))
        self._arrived: collections.deque[Request] = collections.deque()
        self._for_generate: collections.deque[Request] = collections.deque()
        """The first may be running."""
        self.after_step: Callable[[], None] = lambda: None
        """It is also called between the tokens of a request that runs in `generate`."""

    def check_prompt(self, prompt: list[int]) -> None:
        check_prompt(prompt, self.vocabulary, self.context, holder=self._holder)

    def submit(self, request: Request) -> None:
        """Its answer is cut short where the context ends."""
        self.check_prompt(request.prompt)
        request.max_new_tokens = min(request.max_new_tokens, self.context - len(request.prompt))
        self._arrived.append(request)

    @property
    def running(self) -> int:
        return bool(self._for_generate) + (len(self.scheduler.running) if self.scheduler else 0)

    @property
    def waiting(self) -> int:
        scheduled = len(self.scheduler.waiting) if self.scheduler else 0
        return len(self._arrived) + max(len(self._for_generate) - 1, 0) + scheduled

    @property
    def is_busy(self) -> bool:
        return bool(self.running or self.waiting)

    @torch.no_grad()
    def step(self) -> None:
        """A request that needs `generate` runs to its end here, and the others take a step after each of its tokens."""
        self._step_batch()
        if self._for_generate:
            self._fallback.run(self._for_generate[0], self._step_batch)
            self._for_generate.popleft()

    def _step_batch(self) -> None:
        while self._arrived:
            request = self._arrived.popleft()
            if self.scheduler is None or needs_generate(request):
                self._for_generate.append(request)
            else:
                self.scheduler.add(request)
        if self.scheduler is not None:
            self.scheduler.step()
        for request in [each for each in list(self._for_generate)[1:] if each.is_cancelled]:
            self._for_generate.remove(request)
            request.finish("cancelled")
        self.after_step()

    def run(self) -> None:
        """Until all requests have finished. Ctrl-C ends their answers where they are, and is passed on."""
        try:
            while self.is_busy:
                self.step()
        except KeyboardInterrupt:
            self._stop_all()
            raise

    def _stop_all(self) -> None:
        sequences = (*self.scheduler.running, *self.scheduler.waiting) if self.scheduler else ()
        for request in (*self._arrived, *self._for_generate, *(sequence.request for sequence in sequences)):
            request.finish("stop")
        self._arrived.clear()
        self._for_generate.clear()
        if self.scheduler is not None:
            self.scheduler.waiting.clear()
            self.scheduler.retire()
