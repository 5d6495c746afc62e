"""How each family of models marks its reasoning and its tool calls, as response templates for transformers' parser.

A tokenizer's own `response_template` comes first. Otherwise the markers in the chat template tell the format.
"""

import json
import re
from typing import Any

from qruntime._text.detokenizer import Vocabulary

CONTENT, REASONING, TOOL_CALLS = "content", "reasoning_content", "tool_calls"
ROLES = {CONTENT: CONTENT, "final": CONTENT, REASONING: REASONING, "thinking": REASONING, TOOL_CALLS: TOOL_CALLS}
"""What each field of a response template holds."""

Field = dict[str, Any]

_NAMED_CALL = {"transform": {"function": {"name": "{name}", "arguments": "{content}"}}}
_JSON_CALL = {"open_pattern": r"\s*<tool_call>", "close": "</tool_call>", "content": "json"}
# By a marker that only such a chat template has. The first that is found counts.
_TOOL_CALLS: dict[str, Field] = {
    "<function=": {  # Qwen3.5, Qwen3-Coder, Nemotron 3
        "open_pattern": r"\s*<tool_call>\s*<function=(?P<name>[^>\n]+)>",
        "close_pattern": r"</function>\s*</tool_call>",
        "content": "xml-inline",
        "content_args": {"tag_pattern": r"<parameter=(?P<key>[^>\n]+)>\n?(?P<value>.*?)\n?</parameter>"},
        **_NAMED_CALL,
    },
    "<arg_key>": {  # GLM
        "open_pattern": r"\s*<tool_call>(?P<name>[\w.-]+)",
        "close": "</tool_call>",
        "content": "xml-inline",
        "content_args": {"tag_pattern": r"<arg_key>(?P<key>.*?)</arg_key>\s*<arg_value>(?P<value>.*?)</arg_value>"},
        **_NAMED_CALL,
    },
    "<tool_call>": _JSON_CALL,  # Hermes, Qwen2.5, Qwen3, SmolLM, Granite 4
    "<|tool_call>": {  # Gemma 4
        "open_pattern": r"<\|tool_call>call:(?P<name>[\w.-]+)",
        "close": "<tool_call|>",
        "content": "json",
        "content_args": {"unquoted_keys": True, "string_delims": [['<|"|>', '<|"|>']]},
        **_NAMED_CALL,
    },
    "<|tool_call|>": {"open": "<|tool_call|>", "close": "<|/tool_call|>", "content": "json"},  # Granite 3, Phi-4
    "<|tool_call_start|>": {"open": "<|tool_call_start|>", "close": "<|tool_call_end|>", "content": "python-call-list"},
    "[ARGS]": {  # Mistral, since 2025
        "open_pattern": r"\[TOOL_CALLS\](?P<name>[\w.-]+)(?:\[CALL_ID\]\w+)?\[ARGS\]",
        "close_pattern": r"(?=\[TOOL_CALLS\])",
        "content": "json",
        **_NAMED_CALL,
    },
    "[TOOL_CALLS]": {"open": "[TOOL_CALLS]", "content": "json"},
    "ipython": {  # Llama 3
        "open_pattern": r'\A\s*(?:<\|python_tag\|>)?(?=\{"type": "function"|\{"name": "[\w.-]+", "parameters")',
        "content": "json",
    },
}
# What opens and closes the reasoning, with which an answer may begin.
_REASONING = {"<|channel>": ("<|channel>thought\n", "<channel|>"), "[THINK]": ("[THINK]", "[/THINK]")}
_THINK = "<think>", "</think>"

# gpt-oss writes a series of messages, each in a channel.
_START, _MESSAGE = r"(?:<\|start\|>assistant)?", r".{0,80}?<\|message\|>"
_HARMONY: dict[str, Field] = {
    REASONING: {"open_pattern": rf"{_START}<\|channel\|>analysis(?! to=functions){_MESSAGE}", "close": "<|end|>"},
    "final": {
        "open_pattern": rf"{_START}<\|channel\|>(?:final|commentary)(?! to=functions){_MESSAGE}",
        "close": ["<|end|>", "<|return|>"],
    },
    TOOL_CALLS: {
        "open_pattern": rf"{_START}(?:<\|channel\|>\w+)? to=functions\.(?P<name>[\w.-]+){_MESSAGE}",
        "close": ["<|call|>", "<|end|>"],
        "content": "json",
        **_NAMED_CALL,
    },
    CONTENT: {},
}
_HARMONY_ANSWER = "<|channel|>final<|message|>"


def _first_found(table: dict[str, Any], *places: str) -> Any:
    return next((value for place in places for marker, value in table.items() if marker in place), None)


class ResponseFormat:
    """Make one for a tokenizer, and share it between answers and threads."""

    def __init__(self, tokenizer: Any, vocabulary: Vocabulary) -> None:
        self._tokenizer, self._special = tokenizer, vocabulary.special_tokens()
        chat_template, added = str(tokenizer.chat_template), " ".join(tokenizer.get_added_vocab())
        self._is_harmony = "<|channel|>" in chat_template and "<|message|>" in chat_template
        if own := getattr(tokenizer, "response_template", None):
            self._template = own
        elif self._is_harmony:
            self._template = {"start_anchor_pattern": r"\Z", "fields": _HARMONY}
        else:
            opening, closing = _first_found(_REASONING, chat_template) or _THINK
            reasoning = {"open_pattern": rf"\A\s*{re.escape(opening)}", "close": closing}
            calls = _first_found(_TOOL_CALLS, chat_template, added) or _JSON_CALL
            self._template = {
                # The answer starts where the prompt ends, unless the template has opened the reasoning already.
                "start_anchor_pattern": rf"\A.*?(?=(?:{re.escape(opening)}\s*)?\Z)",
                "fields": {REASONING: reasoning, TOOL_CALLS: calls | {"repeats": True}, CONTENT: {}},
            }
        self._has_own_anchor = bool(own)

    def _fields(self, has_tools: bool) -> dict[str, Field]:
        """With no tools on offer, what looks like a call is text."""
        return {name: field for name, field in self._template["fields"].items() if has_tools or name != TOOL_CALLS}

    def markers(self, has_tools: bool) -> dict[int, str]:
        """The special tokens that the parser has to see."""
        spelled = json.dumps(self._fields(has_tools), ensure_ascii=False).replace("\\", "")
        spelled += "<|constrain|>" * self._is_harmony
        return {index: text for index, text in self._special.items() if text.strip() and text in spelled}

    def parser(self, prompt: list[int], tools: list[dict[str, Any]] | None) -> Any:
        prefix = self._tokenizer.decode(prompt if self._has_own_anchor else prompt[-32:], skip_special_tokens=False)
        template = self._template | {"fields": self._fields(bool(tools))}
        return self._tokenizer.get_response_parser(template, prefix=prefix, tools=tools)

    def call_parser(self) -> Any:
        """For an answer that a grammar has made one tool call in JSON."""
        template = {"start_anchor_pattern": r"\Z", "fields": {TOOL_CALLS: {"content": "json"}}}
        return self._tokenizer.get_response_parser(template, prefix="")

    def to_content(self, prompt: list[int]) -> list[int]:
        """The tokens after which the answer's content begins at once, with no reasoning."""
        text, events = _HARMONY_ANSWER * self._is_harmony, self.parser(prompt, None).initial_events
        if events and events[-1]["type"] != "region_close" and ROLES.get(events[-1]["field"]) == REASONING:
            closing = self._template["fields"][events[-1]["field"]].get("close", "")
            text = closing if isinstance(closing, str) else closing[0]
        return list(self._tokenizer(text, add_special_tokens=False).input_ids) if text else []
