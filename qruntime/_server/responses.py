"""Answers as OpenAI's objects, whole or streamed."""

import codecs
import json
import logging
import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from typing import ClassVar

from qruntime._generation import Answer, TextGenerator
from qruntime._server.errors import ApiError
from qruntime._server.protocol import ChatBody, CompletionBody, GenerationBody, Json
from qruntime._server.worker import Job
from qruntime._text.reply import Piece
from qruntime._text.response_formats import CONTENT, REASONING, TOOL_CALLS

_LEAST_LOGPROB = -9999.0  # OpenAI's stand-in for minus infinity, which JSON lacks.


@dataclass
class _Choice:
    """An answer, and how much of it has been sent."""

    index: int
    answer: Answer
    pieces: int = 0
    tokens: int = 0
    characters: int = 0
    decoder: codecs.IncrementalDecoder = field(default_factory=lambda: codecs.getincrementaldecoder("utf-8")("replace"))
    """Counts the characters, some of which take several tokens."""
    calls: int = 0
    is_sent: bool = False


def _finite(logprob: float) -> float:
    return logprob if logprob > _LEAST_LOGPROB else _LEAST_LOGPROB


def _event(value: Json) -> str:
    return f"data: {json.dumps(value, separators=(',', ':'))}\n\n"


class Responder(ABC):
    """For one request."""

    ID_PREFIX: ClassVar[str]
    WHOLE_OBJECT: ClassVar[str]
    CHUNK_OBJECT: ClassVar[str]

    def __init__(self, generator: TextGenerator, name: str, body: GenerationBody, job: Job) -> None:
        self._generator, self._body, self._job = generator, body, job
        self._head = {"id": self.ID_PREFIX + secrets.token_hex(12), "created": int(time.time()), "model": name}
        self._choices = [_Choice(index, answer) for index, answer in enumerate(job.answers)]

    @abstractmethod
    def _fields(self, choice: _Choice, pieces: list[Piece], tokens: range) -> Json:
        """Of a choice, for these new pieces and the tokens at these places."""

    def _opening(self) -> list[Json]:
        """The choices of a stream's first chunks."""
        return []

    async def whole(self) -> Json:
        while sum(map(self._is_complete, self._choices)) < len(self._choices):
            await self._job.news.wait()
            self._job.news.clear()
        choices = list(map(self._news, self._choices))
        return self._head | {"object": self.WHOLE_OBJECT, "choices": choices, "usage": self._usage()}

    async def events(self) -> AsyncIterator[str]:
        """Server-sent events. All that a choice has gained since its last chunk makes one chunk."""
        head = self._head | {"object": self.CHUNK_OBJECT}
        head |= {"usage": None} if self._body.stream_options.include_usage else {}
        events = [_event(head | {"choices": [choice]}) for choice in self._opening()]
        try:
            while unsent := [choice for choice in self._choices if not choice.is_sent]:
                if events:
                    yield "".join(events)
                await self._job.news.wait()
                self._job.news.clear()
                fresh = [each for each in unsent if self._is_complete(each) or len(each.answer.pieces) > each.pieces]
                events = [_event(head | {"choices": [self._news(choice)]}) for choice in fresh]
        except ApiError as error:
            yield _event(error.body())
            return
        if "usage" in head:
            events.append(_event(head | {"choices": [], "usage": self._usage()}))
        yield "".join(events) + "data: [DONE]\n\n"

    @staticmethod
    def _is_complete(choice: _Choice) -> bool:
        """Raises ApiError if it has failed."""
        is_complete, error = choice.answer.is_complete, choice.answer.request.error
        if error is None:
            return is_complete
        if isinstance(error, ApiError | ValueError):
            raise ApiError(str(error), getattr(error, "status", 400))
        logging.getLogger(__name__).error("an answer failed", exc_info=error)
        raise ApiError(f"the answer failed: {type(error).__name__}", 500)

    def _news(self, choice: _Choice) -> Json:
        answer, request = choice.answer, choice.answer.request
        choice.is_sent = answer.is_complete and request.error is None  # Read first, so that no last piece is missed.
        pieces, end = answer.pieces[choice.pieces :], len(request.tokens)
        end -= end > 0 and request.tokens[end - 1] in request.end_tokens
        fields = self._fields(choice, pieces, range(choice.tokens, end))
        choice.pieces, choice.tokens = choice.pieces + len(pieces), end
        reason = TOOL_CALLS if choice.calls and request.finish_reason == "stop" else request.finish_reason
        return {"index": choice.index, **fields, "finish_reason": reason if choice.is_sent else None}

    def _usage(self) -> Json:
        requests = [choice.answer.request for choice in self._choices]
        firsts, written = requests[:: self._body.n], sum(len(request.tokens) for request in requests)
        read = sum(len(request.prompt) for request in firsts)
        return {
            "prompt_tokens": read,
            "completion_tokens": written,
            "total_tokens": read + written,
            "prompt_tokens_details": {"cached_tokens": sum(request.cached_tokens for request in firsts)},
        }

    def _spelled(self, token: int) -> str:
        return self._generator.vocabulary.bytes_of(token).decode(errors="backslashreplace")


class ChatResponder(Responder):
    ID_PREFIX, WHOLE_OBJECT, CHUNK_OBJECT = "chatcmpl-", "chat.completion", "chat.completion.chunk"
    _body: ChatBody

    def _opening(self) -> list[Json]:
        opening = {"delta": {"role": "assistant", "content": ""}, "logprobs": None, "finish_reason": None}
        return [{"index": choice.index, **opening} for choice in self._choices]

    def _fields(self, choice: _Choice, pieces: list[Piece], tokens: range) -> Json:
        message: Json = {}
        for piece in pieces:
            if piece.kind == TOOL_CALLS:
                message.setdefault(TOOL_CALLS, []).append(self._call(choice, piece))
            else:
                message[piece.kind] = message.get(piece.kind, "") + piece.text
        logprobs = {"content": [self._logprobs(choice, at) for at in tokens]} if self._body.logprobs else None
        if self._body.stream:
            return {"delta": message, "logprobs": logprobs}
        empty = {"role": "assistant", CONTENT: None if choice.calls else "", REASONING: None, "refusal": None}
        return {"message": empty | message, "logprobs": logprobs}

    def _call(self, choice: _Choice, piece: Piece) -> Json:
        # Mistral's templates refuse an id that is not nine letters and digits.
        call = {"id": secrets.token_hex(5)[:9], "type": "function"}
        index, choice.calls = {"index": choice.calls} if self._body.stream else {}, choice.calls + 1
        return index | call | {"function": {"name": piece.name, "arguments": piece.text}}

    def _logprobs(self, choice: _Choice, at: int) -> Json:
        def entry(token: int, logprob: float) -> Json:
            data = list(self._generator.vocabulary.bytes_of(token))
            return {"token": self._spelled(token), "logprob": _finite(logprob), "bytes": data}

        request = choice.answer.request
        chosen, top = request.sampler.logprobs[at]
        return entry(request.tokens[at], chosen) | {"top_logprobs": [entry(*each) for each in top]}


class CompletionResponder(Responder):
    ID_PREFIX, WHOLE_OBJECT, CHUNK_OBJECT = "cmpl-", "text_completion", "text_completion"
    _body: CompletionBody

    def _fields(self, choice: _Choice, pieces: list[Piece], tokens: range) -> Json:
        body, text = self._body, "".join(piece.text for piece in pieces)
        if body.echo and not choice.pieces:
            prompt = body.prompt[choice.index // body.n]
            text = (prompt if isinstance(prompt, str) else self._generator.tokenizer.decode(prompt)) + text
        return {"text": text, "logprobs": None if body.logprobs is None else self._logprobs(choice, tokens)}

    def _logprobs(self, choice: _Choice, tokens: range) -> Json:
        result: Json = {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": []}
        for at in tokens:
            token, (chosen, top) = choice.answer.request.tokens[at], choice.answer.request.sampler.logprobs[at]
            result["tokens"].append(self._spelled(token))
            result["token_logprobs"].append(_finite(chosen))
            result["top_logprobs"].append({self._spelled(t): _finite(value) for t, value in (*top, (token, chosen))})
            result["text_offset"].append(choice.characters)
            choice.characters += len(choice.decoder.decode(self._generator.vocabulary.bytes_of(token)))
        return result
