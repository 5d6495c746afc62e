"""A file's chat templates. In place of one, it may hold the name of a template that is built into llama.cpp."""

import re

from qruntime._checkpoints.gguf.container import Metadata

_TRIMMED = "m.content | trim"


def _by_role(system: str, user: str, assistant: str, opening: str = "''", start: str = "''") -> str:
    """From Jinja expressions: for a message `m` of each role, for the start of an answer, and for that of the text."""
    message = f"({system}) if m.role == 'system' else ({user}) if m.role == 'user' else ({assistant})"
    loop = "{% for m in messages %}{{ " + message + " }}{% endfor %}"
    return "{{ " + start + " }}" + loop + "{% if add_generation_prompt %}{{ " + opening + " }}{% endif %}"


def _framed(before_role: str, after_role: str, end: str, content: str = "m.content") -> str:
    """All roles have the same frame."""
    turn = f"{before_role!r} + m.role + {after_role!r} + ({content}) + {end!r}"
    return _by_role(turn, turn, turn, repr(f"{before_role}assistant{after_role}"))


def _mistral(before: str, after: str, answer: str = "m.content") -> str:
    """Up to version 3. A system message shares its [INST] with the user's first."""
    opens = f"({before + '[INST]' + after!r} if loop.first or loop.previtem.role == 'assistant' else '')"
    return _by_role(
        f"{opens} + m.content + '\\n\\n'",
        f"{opens} + m.content + {before + '[/INST]'!r}",
        f"{opens} + {after!r} + ({answer}) + '</s>'",
    )


def _mistral_7(space: str) -> str:
    content = f"{space!r} + m.content"
    return _by_role(
        f"'[SYSTEM_PROMPT]' + {content} + '[/SYSTEM_PROMPT]'",
        f"'[INST]' + {content} + '[/INST]'",
        f"{content} + '</s>'",
    )


def _llama_2(has_system: bool = True, first_token: str = "", content: str = "m.content") -> str:
    opens = f"({first_token + '[INST] '!r} if not loop.first and loop.previtem.role == 'assistant' else '')"
    system = f"'<<SYS>>\\n' + ({content}) + '\\n<</SYS>>\\n\\n'" if has_system else f"({content}) + '\\n'"
    turns = (system, f"({content}) + ' [/INST]'", f"({content}) + '</s>'")
    system, user, assistant = (f"{opens} + {turn}" for turn in turns)
    return _by_role(system, user, assistant, start="'[INST] '")


_GEMMA_SYSTEM = "(loop.previtem.content | trim + '\\n\\n' if not loop.first and loop.previtem.role == 'system' else '')"
NAMED_TEMPLATES = {
    "chatml": _framed("<|im_start|>", "\n", "<|im_end|>\n"),
    "phi3": _framed("<|", "|>\n", "<|end|>\n"),
    "phi4": _framed("<|im_start|>", "<|im_sep|>", "<|im_end|>"),
    "falcon3": _framed("<|", "|>\n", "\n"),
    "zephyr": _framed("<|", "|>\n", "<|endoftext|>\n"),
    "llama3": _framed("<|start_header_id|>", "<|end_header_id|>\n\n", "<|eot_id|>", _TRIMMED),
    "granite": _framed("<|start_of_role|>", "<|end_of_role|>", "<|end_of_text|>\n"),
    "gemma": _by_role(
        "''",
        f"'<start_of_turn>user\\n' + {_GEMMA_SYSTEM} + ({_TRIMMED}) + '<end_of_turn>\\n'",
        f"'<start_of_turn>model\\n' + ({_TRIMMED}) + '<end_of_turn>\\n'",
        "'<start_of_turn>model\\n'",
    ),
    "llama2": _llama_2(has_system=False),
    "llama2-sys": _llama_2(),
    "llama2-sys-bos": _llama_2(first_token="<s>"),
    "llama2-sys-strip": _llama_2(content=_TRIMMED),
    "mistral-v1": _mistral(" ", " "),
    "mistral-v3": _mistral("", " ", _TRIMMED),
    "mistral-v3-tekken": _mistral("", ""),
    "mistral-v7": _mistral_7(" "),
    "mistral-v7-tekken": _mistral_7(""),
}


def read_templates(keys: Metadata) -> str | dict[str, str] | None:
    """As transformers holds them. `keys` are those under `tokenizer`."""
    default = keys.text("chat_template", None)
    default = NAMED_TEMPLATES.get(default, default)
    prefix = f"{keys.prefix}chat_template."
    names = [key.removeprefix(prefix) for key in keys.values if key.startswith(prefix)]
    named = {name: keys.text(f"chat_template.{name}") for name in names if is_template_name(name)}
    return named | ({"default": default} if default else {}) if named else default


def is_template_name(name: str) -> bool:
    """transformers makes a file of each name."""
    return re.fullmatch(r"\w[\w .-]*", name) is not None


def write_templates(templates: str | dict[str, str] | None) -> dict[str, str | list[str]]:
    named = dict(templates) if isinstance(templates, dict) else {"default": templates or ""}
    if odd := [name for name in named if not is_template_name(name)]:
        raise ValueError(f"the chat template {odd[0]!r} needs a name of letters, digits and underscores")
    keys: dict[str, str | list[str]] = {"chat_template": named.pop("default", ""), "chat_templates": list(named)}
    keys |= {f"chat_template.{name}": template for name, template in named.items()}
    return {f"tokenizer.{key}": value for key, value in keys.items() if value}
