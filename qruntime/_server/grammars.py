"""Answers that must follow a JSON schema. llguidance says which tokens may come next."""

import functools
import json
from collections.abc import Sequence

import llguidance
import numpy as np
import torch
from torch import Tensor

from qruntime._generation import TextGenerator
from qruntime._server.protocol import Function, Json

MAX_SCHEMA_CHARACTERS = 1 << 17
# Where any amount of whitespace is allowed, a small model may write nothing else.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_NO_ARGUMENTS = {"properties": {}, "additionalProperties": False}


def json_grammar(schema: Json) -> str:
    """In llguidance's dialect of Lark, as the right side of a rule."""
    return "%json " + json.dumps(schema | {"x-guidance": _LAYOUT})


def call_grammar(functions: Sequence[Function]) -> str:
    """One call of one of them. Each schema stays a root, so that its `$ref`s still resolve."""

    def call(function: Function) -> str:
        opening = f'{{"name": "{function.name}", "arguments": '
        return f'{json.dumps(opening)} {json_grammar({"type": "object"} | (function.parameters or _NO_ARGUMENTS))} "}}"'

    return " | ".join(map(call, functions))


class GrammarMask:
    """A logits processor, for one answer."""

    def __init__(self, matcher: llguidance.LLMatcher, prompt_length: int) -> None:
        self._matcher, self._read = matcher.deep_copy(), prompt_length

    def __call__(self, ids: Tensor, scores: Tensor) -> Tensor:
        self._matcher.consume_tokens(ids[0, self._read :].tolist())
        self._read, bits = ids.shape[1], np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        if self._matcher.is_error():
            raise ValueError(f"the schema cannot be followed further: {self._matcher.get_error()}")
        allowed = np.unpackbits(bits, count=scores.shape[1], bitorder="little").view(np.bool_)
        return torch.from_numpy(np.where(allowed, scores.numpy(), np.float32(-np.inf)))


class _Tokens:
    """The vocabulary for llguidance, spelled as answers are.

    Its own reader knows only two kinds of decoder, and takes any added token such as `<think>` for a special one.
    """

    bos_token_id = None

    def __init__(self, generator: TextGenerator) -> None:
        self._tokenizer, vocabulary, ends = generator.tokenizer, generator.vocabulary, generator.ends
        size = max(len(self._tokenizer), generator.engine.vocabulary)
        self.eos_token_id = min(ends)
        spelled = [b"" if at in ends or vocabulary.token(at) is None else vocabulary.bytes_of(at) for at in range(size)]
        self.special_token_ids = [at for at, data in enumerate(spelled) if not data]
        self.tokens = [data or b"<[%d]>" % at for at, data in enumerate(spelled)]
        self._spelled, self._ids = spelled, {data: at for at, data in enumerate(spelled) if data}
        self._longest = max(map(len, spelled))

    def __call__(self, data: bytes) -> list[int]:
        """Tokens that spell exactly a text that the schema forces: the tokenizer's own, or else the longest."""
        # After a line break, a tokenizer puts no space before the text.
        for before in ("", "\n"):
            ids = self._encode(before + data.decode(errors="replace"))[len(self._encode(before)) :]
            if b"".join(self._spelled[at] for at in ids) == data and all(self._spelled[at] for at in ids):
                return ids
        ids, start = [], 0
        while piece := self._longest_token(data[start : start + self._longest]):
            ids.append(self._ids[piece])
            start += len(piece)
        return ids

    def _encode(self, text: str) -> list[int]:
        return list(self._tokenizer(text, add_special_tokens=False, verbose=False).input_ids)

    def _longest_token(self, data: bytes) -> bytes:
        return next((data[:end] for end in range(len(data), 0, -1) if data[:end] in self._ids), b"")


class GrammarCompiler:
    def __init__(self, generator: TextGenerator) -> None:
        self._generator = generator

    @functools.cached_property
    def _tokenizer(self) -> llguidance.LLTokenizer:
        """It takes about a second to make."""
        if not self._generator.ends:
            raise ValueError("a schema needs a model with an end token")
        tokens = llguidance.TokenizerWrapper(_Tokens(self._generator))
        return llguidance.LLTokenizer(tokens, eos_token=sorted(self._generator.ends))

    def compile(self, grammar: str) -> llguidance.LLMatcher:
        if len(grammar) > MAX_SCHEMA_CHARACTERS:
            raise ValueError(f"the schema is over the limit of {MAX_SCHEMA_CHARACTERS:,} characters")
        limits = llguidance.LLParserLimits(verbose_errors=False)
        matcher = llguidance.LLMatcher(self._tokenizer, f"start: {grammar}", log_level=0, limits=limits)
        matcher.compute_bitmask()  # So that a schema that nothing can satisfy is refused before the answer starts.
        if matcher.is_error():
            raise ValueError(f"the schema is not supported: {matcher.get_error().splitlines()[0]}")
        return matcher
