"""Answers that must follow a JSON schema. llguidance says which tokens may come next."""

import functools
import json
from collections.abc import Sequence

import llguidance
import llguidance.hf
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


class GrammarCompiler:
    def __init__(self, generator: TextGenerator) -> None:
        self._generator = generator

    @functools.cached_property
    def _tokenizer(self) -> llguidance.LLTokenizer:
        """It takes about a second to make."""
        if not self._generator.ends:
            raise ValueError("a schema needs a model with an end token")
        tokenizer, ends = self._generator.tokenizer, sorted(self._generator.ends)
        size = max(len(tokenizer), self._generator.engine.vocabulary)
        return llguidance.hf.from_tokenizer(tokenizer, size, ends)

    def compile(self, grammar: str) -> llguidance.LLMatcher:
        if len(grammar) > MAX_SCHEMA_CHARACTERS:
            raise ValueError(f"the schema is over the limit of {MAX_SCHEMA_CHARACTERS:,} characters")
        limits = llguidance.LLParserLimits(verbose_errors=False)
        matcher = llguidance.LLMatcher(self._tokenizer, f"start: {grammar}", log_level=0, limits=limits)
        matcher.compute_bitmask()  # So that a schema that nothing can satisfy is refused before the answer starts.
        if matcher.is_error():
            raise ValueError(f"the schema is not supported: {matcher.get_error().splitlines()[0]}")
        return matcher
