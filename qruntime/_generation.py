"""Text on the engine: a model's settings and tokenizer, one answer as it is written, and a conversation."""

import copy
import sys
import warnings
from collections.abc import Callable, Sequence
from typing import Any, Literal

from qruntime._engine.engine import Engine, check_prompt
from qruntime._engine.request import Request
from qruntime._engine.sampling import Processor, Sampler
from qruntime._model.hf_libraries import context_length
from qruntime._text.detokenizer import Vocabulary
from qruntime._text.endings import end_tokens, stop_strings
from qruntime._text.prompts import Message, check_characters, encode_chat, encode_text, max_characters
from qruntime._text.reply import Piece, Reply
from qruntime._text.response_formats import CONTENT, ResponseFormat

Form = Literal["text", "chat", "call"]
"""How an answer is read: as content alone; with reasoning and tool calls among it; or as one tool call in JSON."""

# These say how `generate` runs or what it returns, and not what the answer is. Stop strings are applied here.
_IGNORED_SETTINGS = (
    *("use_cache", "cache_implementation", "cache_config", "num_return_sequences", "stop_strings", "max_length"),
    *("prompt_lookup_num_tokens", "assistant_early_exit", "use_mtp", "num_beam_groups", "max_time"),
    *("return_dict_in_generate", "output_scores", "output_logits", "output_attentions", "output_hidden_states"),
)
# transformers has moved these methods to code on the hub, which is never run.
_REMOTE_SETTINGS = ("penalty_alpha", "dola_layers", "force_words_ids", "constraints", "diversity_penalty")


class Answer:
    """A request for the engine, and its text so far. `on_piece` runs on the engine's thread."""

    def __init__(self, request: Request, reply: Reply) -> None:
        self.request, self._reply = request, reply
        self.pieces: list[Piece] = []
        self.on_piece: Callable[[Piece], bool | None] | None = None
        """It may return True to end the answer."""
        self.is_complete = False
        """Whether its last piece has come."""
        request.on_token, request.on_finish = self._take, self._finish

    def text(self, kind: str = CONTENT) -> str:
        return "".join(piece.text for piece in self.pieces if piece.kind == kind)

    def _pass_on(self, pieces: list[Piece]) -> bool:
        for piece in pieces:
            self.pieces.append(piece)
            if self.on_piece is not None and self.on_piece(piece):
                return True
        return False

    def _take(self, token: int) -> bool:
        return self._pass_on(self._reply.feed(token)) or self._reply.has_ended

    def _finish(self) -> None:
        try:
            if self.request.finish_reason in ("stop", "length"):
                self._pass_on(self._reply.finish())
        except Exception as error:
            self.request.finish_reason, self.request.error = "error", error
        self.is_complete = True


class TextGenerator:
    """A model with its tokenizer, and how it answers by default. `settings` overrule the model's generation config.

    It can encode and refuse a prompt before the model has been loaded. Answers need its `engine`.
    """

    engine: Engine

    def __init__(
        self, model: Any, tokenizer: Any, max_new_tokens: int, stops: Sequence[str], seed: int | None, **settings: Any
    ) -> None:
        self.model, self.tokenizer, self.max_new_tokens, self.seed = model, tokenizer, max_new_tokens, seed
        self.vocabulary, self.ends = Vocabulary(tokenizer), end_tokens(model, tokenizer)
        self.format, self.stops = ResponseFormat(tokenizer, self.vocabulary), stop_strings(model, stops)
        self.config = config = copy.deepcopy(model.generation_config)
        if remote := [name for name in _REMOTE_SETTINGS if getattr(config, name, None)]:
            warnings.warn(f"{', '.join(remote)} would run code from the hub, and is left out", stacklevel=2)
        vars(config).update(dict.fromkeys((*_IGNORED_SETTINGS, *remote)), eos_token_id=sorted(self.ends) or None)
        vars(config).update(settings)
        self.context = context_length(model) or sys.maxsize
        self.most_characters = max_characters(self.context)

    def encode(self, prompt: str | Sequence[Message], **variables: Any) -> list[int]:
        """Text as it is, or messages through the chat template."""
        if isinstance(prompt, str):
            return encode_text(self.tokenizer, prompt)
        return encode_chat(self.tokenizer, prompt, **variables)

    def check_characters(self, count: int) -> None:
        check_characters(count, self.context)

    def check_length(self, prompt: list[int]) -> None:
        check_prompt(prompt, self.model.get_input_embeddings().weight.shape[0], self.context)

    def answer(
        self,
        prompt: list[int],
        form: Form,
        *,
        max_new_tokens: int | None = None,
        seed: int | None = None,
        stops: Sequence[str] = (),
        tools: list[dict[str, Any]] | None = None,
        processors: Sequence[Processor] = (),
        top_logprobs: int | None = None,
        **settings: Any,
    ) -> Answer:
        """Not yet submitted."""
        config, seed = copy.copy(self.config), self.seed if seed is None else seed
        vars(config).update(settings)
        most = min(max_new_tokens or self.max_new_tokens, self.context - len(prompt))
        sampler = Sampler(self.model, config, prompt, most, seed, processors, top_logprobs)
        parser, markers = self.format.call_parser() if form == "call" else None, None
        if form == "chat":
            parser, markers = self.format.parser(prompt, tools), self.format.markers(bool(tools))
        ends = frozenset(config.eos_token_id or ())
        return Answer(
            Request(prompt, sampler, most, ends), Reply(self.vocabulary, ends, [*self.stops, *stops], parser, markers)
        )

    def complete(self, answer: Answer) -> None:
        """On this thread."""
        self.engine.submit(answer.request)
        self.engine.run()
        if answer.request.error is not None:
            raise answer.request.error


class Conversation:
    """The prefix cache spares each turn the reading of those before it."""

    def __init__(self, generator: TextGenerator, system: str | None = None) -> None:
        if not generator.tokenizer.chat_template:
            raise ValueError("the model has no chat template, so it cannot hold a conversation; use generate")
        self.generator = generator
        self.opening = [] if system is None else [{"role": "system", "content": system}]
        self.messages: list[Message] = []

    def ask(self, text: str) -> tuple[Answer, int]:
        """The answer to complete, and how many of the oldest turns must go to make room for it. Nothing changes yet."""
        generator, context = self.generator, self.generator.engine.context
        generator.check_characters(len(text))
        messages, room = (
            [*self.messages, {"role": "user", "content": text}],
            min(generator.max_new_tokens, context // 4),
        )
        dropped = 0
        while len(prompt := generator.encode(self.opening + messages[2 * dropped :])) + room > context:
            if 2 * dropped == len(self.messages):
                break
            dropped += 1
        generator.engine.check_prompt(prompt)
        return generator.answer(prompt, "chat"), dropped

    def record(self, text: str, answer: Answer, dropped: int) -> None:
        turn = [{"role": "user", "content": text}, {"role": "assistant", "content": answer.text()}]
        self.messages = [*self.messages[2 * dropped :], *turn]
