"""A text or a conversation as token ids."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from qruntime._checkpoints.tokenizers import FROM_GGUF
from qruntime._errors import PromptTooLong
from qruntime._text.templates import TemplateError, TemplateLimitError, render

Message = Mapping[str, Any]

_MARK = "qruntimemark"
_MAX_CHARACTERS_PER_TOKEN, _MAX_CHARACTERS = 64, 1 << 22


def max_characters(context: int) -> int:
    return min(context * _MAX_CHARACTERS_PER_TOKEN, _MAX_CHARACTERS)


def check_characters(count: int, context: int) -> None:
    """Refuses a text that is plainly too long, before the work of tokenizing it."""
    if count > (limit := max_characters(context)):
        raise PromptTooLong(f"the prompt has over {limit} characters, which is more than the model's context holds")


def _checked(ids: list[int]) -> list[int]:
    if not ids:
        raise ValueError("the prompt gave no tokens; does the model's folder hold its tokenizer?")
    return ids


def _unicode(text: str) -> str:
    """A stray byte in an argument, or half of an escaped pair in JSON, arrives as a surrogate."""
    if found := re.search("[\ud800-\udfff]", text):
        raise ValueError(f"the prompt is not UTF-8 text: it holds the lone surrogate {found[0]!a}")
    return text


def encode_text(tokenizer: Any, text: str) -> list[int]:
    """With the special tokens that the tokenizer puts around a text."""
    return _checked(tokenizer(_unicode(text), verbose=False).input_ids)


def choose_template(templates: str | dict[str, str] | None, has_tools: bool) -> str:
    if isinstance(templates, dict):
        names = ("tool_use", "default") if has_tools else ("default", "tool_use")
        if not (found := [templates[name] for name in names if name in templates]):
            raise TemplateError(f"the model has no default chat template, only {', '.join(templates)}")
        return found[0]
    if not templates:
        raise TemplateError("the model has no chat template")
    if re.fullmatch(r"[\w.-]+", templates):
        raise TemplateError(
            f"the model's chat template is only the name {templates!r}, which is not among those that are built in; "
            "use a file that holds the Jinja template, or write the prompt out yourself and use --raw"
        )
    return templates


def _is_shown(template: str, messages: list[dict[str, Any]], index: int, variables: dict[str, Any]) -> bool:
    """Whether the prompt has a message's text. A template may trim or quote that, so a plain word stands in for it."""
    if not isinstance(messages[index].get("content"), str):
        return True
    marked = [message | {"content": _MARK} if at == index else message for at, message in enumerate(messages)]
    return _MARK in render(template, marked, **variables).lower()


def _with_system_shown(template: str, messages: list[dict[str, Any]], variables: dict[str, Any]) -> list[Any]:
    """Where the template has no place for a system message, llama.cpp puts it before the next one's text."""
    if len(messages) < 2 or messages[0].get("role") != "system":
        return messages
    system, first, *rest = messages
    if not all(isinstance(message.get("content"), str) for message in (system, first)):
        return messages
    try:
        if _is_shown(template, messages, 0, variables):
            return messages
    except TemplateLimitError:
        raise
    except TemplateError:  # If the system message was not the cause, it is raised again without that.
        pass
    return [first | {"content": f"{system['content']}\n{first['content']}"}, *rest]


def _framed(tokenizer: Any, ids: list[int]) -> list[int]:
    """transformers leaves the first and last token to the template. llama.cpp adds those that the template lacks."""
    around = tokenizer("").input_ids
    first = around[:1] if around[:1] == [tokenizer.bos_token_id] else []
    last = around[len(first) :]
    return (first if ids[:1] != first else []) + ids + (last if ids[-1:] != last else [])


def _rendered(tokenizer: Any, messages: Sequence[Message], given: dict[str, Any]) -> tuple[str, str, list[Any]]:
    """The prompt, with the template and the messages that gave it."""
    template = choose_template(tokenizer.chat_template, bool(given.get("tools")))
    variables = tokenizer.special_tokens_map | given
    chat = [{key: value for key, value in message.items() if value is not None} for message in messages]
    chat = _with_system_shown(template, chat, variables)
    text = _unicode(render(template, chat, **variables))
    if chat and chat[-1].get("role") == "user" and not _is_shown(template, chat, len(chat) - 1, variables):
        raise TemplateError("the model's chat template leaves the user's message out of the prompt; use --raw")
    return text, template, chat


def render_chat(tokenizer: Any, messages: Sequence[Message], **variables: Any) -> str:
    """The text that `encode_chat` encodes."""
    return _rendered(tokenizer, messages, {"add_generation_prompt": True, **variables})[0]


def encode_chat(tokenizer: Any, messages: Sequence[Message], **variables: Any) -> list[int]:
    """Up to the start of the assistant's answer. `variables` are for the template, such as `tools`.

    Raises:
        TemplateError: The template fails, goes past a limit, or leaves out the user's last message.
    """
    given = {"add_generation_prompt": True, **variables}
    text, template, chat = _rendered(tokenizer, messages, given)
    if getattr(tokenizer, "sanitize_control_tokens", False):  # Only transformers can, and the template has just ended.
        return _checked(tokenizer.apply_chat_template(chat, chat_template=template, **given)["input_ids"])
    ids = _checked(tokenizer(text, add_special_tokens=False, verbose=False).input_ids)
    return _framed(tokenizer, ids) if tokenizer.init_kwargs.get(FROM_GGUF) else ids
