"""A generation config from a file's metadata, and the metadata for one."""

import json
from typing import Any

import numpy as np

from qruntime._checkpoints.files.text import parse_json
from qruntime._checkpoints.gguf.container import Metadata
from qruntime._checkpoints.gguf.special_tokens import end_ids, special_ids

_SAMPLING = "general.sampling"
_SAMPLERS = {"temperature": "temp", "top_k": "top_k", "top_p": "top_p", "min_p": "min_p"}
_KEYS = _SAMPLERS | {"repetition_penalty": "penalty_repeat"}
_SUPPRESSED = "tokenizer.ggml.suppress_tokens"
# GGUF has no keys for these, so they go into one of our own, as JSON. Each has the value that does nothing.
_OTHERS_KEY = "qruntime.generation_config"
_OTHERS = {
    **dict.fromkeys(("stop_strings", "bad_words_ids", "sequence_bias", "begin_suppress_tokens"), None),
    **dict.fromkeys(("max_new_tokens", "forced_bos_token_id", "forced_eos_token_id"), None),
    **dict.fromkeys(("min_new_tokens", "no_repeat_ngram_size", "epsilon_cutoff", "eta_cutoff"), 0),
    **dict.fromkeys(("num_beams", "length_penalty", "typical_p"), 1),
}


def token_ids(metadata: Metadata, vocabulary_size: int) -> dict[str, Any]:
    """For a model's config."""
    keys = metadata.under("tokenizer.ggml")
    ids, ends = special_ids(keys, vocabulary_size), end_ids(keys, vocabulary_size)
    eos = ends[0] if len(ends) == 1 else ends or None
    return {"bos_token_id": ids.get("bos"), "eos_token_id": eos, "pad_token_id": ids.get("pad")}


def read_generation(metadata: Metadata) -> dict[str, Any]:
    """Settings of a generation config. In llama.cpp, a value of 0 or less turns a sampler off."""
    found: dict[str, Any] = {}
    for name, key in _KEYS.items():
        if type(value := metadata.get(f"{_SAMPLING}.{key}")) in (int, float) and np.isfinite(value):
            found[name] = max(int(value), 0) if name == "top_k" else max(float(value), 0.0)
    if found.get("temperature") == 0:
        found = {name: value for name, value in found.items() if name not in _SAMPLERS}
    elif found.keys() & _SAMPLERS.keys():
        found["do_sample"] = True
    if not found.get("repetition_penalty"):
        found.pop("repetition_penalty", None)
    if isinstance(suppressed := metadata.get(_SUPPRESSED), np.ndarray) and len(suppressed):
        found["suppress_tokens"] = suppressed.astype(np.int64).tolist()
    others = parse_json(metadata.text(_OTHERS_KEY, "{}"), f"{metadata.file}: {_OTHERS_KEY}")
    return found | {name: value for name, value in others.items() if name in _OTHERS}


def write_generation(config: Any, source: Metadata | None) -> tuple[dict[str, Any], list[str]]:
    """The keys, and the settings among them that llama.cpp ignores. `source` is the model's own GGUF file."""
    values = {name: value for name in _KEYS if (value := getattr(config, name, None)) is not None}
    if config.do_sample:
        values.setdefault("temperature", 1.0)
    elif values.keys() & _SAMPLERS.keys() or (source and source.get(f"{_SAMPLING}.temp") == 0):
        values["temperature"] = 0.0
    known = {f"{_SAMPLING}.{key}" for key in _KEYS.values()}
    inherited = source.values if source else {}
    keys = {key: value for key, value in inherited.items() if key.startswith(_SAMPLING) and key not in known}
    keys |= {f"{_SAMPLING}.{_KEYS[name]}": (int if name == "top_k" else float)(value) for name, value in values.items()}
    keys[_SUPPRESSED] = np.array(config.suppress_tokens or (), np.int32)
    others = {name: getattr(config, name) for name in _OTHERS if getattr(config, name) not in (None, _OTHERS[name])}
    if isinstance(bias := others.get("sequence_bias"), dict):  # JSON has no tuples for keys.
        others["sequence_bias"] = [[list(ids), value] for ids, value in bias.items()]
    return keys | ({_OTHERS_KEY: json.dumps(others)} if others else {}), list(others)
