"""The arguments of a transformers model's forward."""

import inspect
from typing import Any

_RECORDINGS = ("output_hidden_states", "output_attentions", "output_router_logits")


def cache_name(model: Any) -> str:
    """What this version of transformers calls the cache, among the arguments and among the results."""
    return "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"


def recorded_by_default(config: Any) -> tuple[str, ...]:
    return tuple(name for name in _RECORDINGS if getattr(config, name, False))


def asks_for_more(options: dict[str, Any], known: set[str], recorded: tuple[str, ...]) -> bool:
    """Whether a call has an argument beyond the known ones, or leaves on a recording that the config switches on."""
    for name in options.keys() - known:
        if options[name] is not None and (options[name] is not False or name not in _RECORDINGS):
            return True
    return any(options.get(name) is None for name in recorded)
