"""The tokens that llama.cpp knows by their text, and those at which it ends an answer."""

from collections.abc import Sequence

from qruntime._checkpoints.gguf.container import Metadata

SPECIAL_KEYS = {"bos": "bos_token_id", "eos": "eos_token_id", "unk": "unknown_token_id", "pad": "padding_token_id"}
SPECIAL_KEYS |= {"sep": "seperator_token_id", "cls": "cls_token_id", "mask": "mask_token_id"}
_DEFAULT_IDS = {
    "llama": {"unk": 0, "bos": 1, "eos": 2},
    "bert": {"pad": 0, "unk": 100, "bos": 101, "sep": 102, "mask": 103},
    "t5": {"pad": 0, "eos": 1, "unk": 2},
}
_END_KEYS = ("eos_token_id", "eot_token_id", "eom_token_id")
# Each of these ends an answer, whatever the file's keys say.
_ENDINGS = {
    *("<|eot_id|>", "<|eom_id|>", "<|eot|>", "<|im_end|>", "<|ifm|im_end|>", "<|end|>", "<|endoftext|>"),
    *("<|end_of_text|>", "<|return|>", "<|call|>", "<|calls|>", "<|flush|>", "<|tool_response>", "<turn|>"),
    *("<end_of_turn>", "<end_of_utterance>", "</s>", "<eos>", "<EOT>", "_<EOT>", "[EOT]", "[EOS]", "[e~["),
    "<\uff5cend▁of▁sentence\uff5c>",
}
# The marks for filling in the middle of a file. Where no key names one, it is the first token with one of these texts.
_INFILL = {
    "pre": "<|fim_prefix|> <fim-prefix> <fim_prefix> <\uff5cfim▁begin\uff5c> <PRE> ▁<PRE> <|code_prefix|> <|prefix|>",
    "suf": "<|fim_suffix|> <fim-suffix> <fim_suffix> <\uff5cfim▁hole\uff5c> <SUF> ▁<SUF> <|code_suffix|> <|suffix|>",
    "mid": "<|fim_middle|> <fim-middle> <fim_middle> <\uff5cfim▁end\uff5c> <MID> ▁<MID> <|code_middle|> <|middle|>",
    "pad": "<|fim_pad|> <fim-pad> <fim_pad> <PAD> [PAD]",
    "rep": "<|fim_repo|> <|repo_name|> <fim-repo> <REPO> <reponame>",
    "sep": "<|file_sep|>",
}
_ENDING_INFILL = ("pad", "rep", "sep")
_KNOWN = _ENDINGS.union(*map(str.split, _INFILL.values()))


def _id(keys: Metadata, key: str, size: int) -> int | None:
    """As in llama.cpp, an id outside the vocabulary stands for none."""
    return index if type(index := keys.get(key)) is int and 0 <= index < size else None


def special_ids(keys: Metadata, size: int) -> dict[str, int]:
    """By transformers' names. `keys` are those under `tokenizer.ggml`."""
    ids = _DEFAULT_IDS.get(keys.text("model", ""), {}) if "tokens" in keys else {}
    given = {name: keys.get(key) for name, key in SPECIAL_KEYS.items()}
    ids = ids | {name: index for name, index in given.items() if type(index) is int}
    return {name: index for name, index in ids.items() if 0 <= index < size}


def _endings(ids: dict[str, int]) -> list[int]:
    found = {token: ids[token] for token in _ENDINGS & ids.keys()}
    # gpt-oss and its like go on to the next message of an answer.
    if found.keys() & {"<|call|>", "<|calls|>"} and found.keys() & {"<|return|>", "<|flush|>"}:
        found.pop("<|end|>", None)
    if "<|tool_response>" in found:  # For Gemma 4 it is an HTML tag.
        found.pop("</s>", None)
    return sorted(found.values())


def _infill_by_text(keys: Metadata, ids: dict[str, int]) -> dict[str, int]:
    size = len(keys.strings("tokens", []))
    unnamed = (mark for mark in _INFILL if _id(keys, f"fim_{mark}_token_id", size) is None)
    found = {mark: [ids[text] for text in _INFILL[mark].split() if text in ids] for mark in unnamed}
    return {mark: min(indices) for mark, indices in found.items() if indices}


def _ids(keys: Metadata) -> dict[str, int]:
    """Of the tokens that are known by their text."""
    return {token: index for index, token in enumerate(keys.strings("tokens", [])) if token in _KNOWN}


def control_ids(keys: Metadata) -> set[int]:
    """Those that llama.cpp takes for control tokens, whatever type the file gives them."""
    ids = _ids(keys)
    return {*_endings(ids), *_infill_by_text(keys, ids).values()}


def end_ids(keys: Metadata, size: int) -> list[int]:
    """The end of text comes first."""
    ids = _ids(keys)
    by_text = _infill_by_text(keys, ids)
    ends = [special_ids(keys, size).get("eos"), *(_id(keys, key, size) for key in _END_KEYS[1:]), *_endings(ids)]
    ends += [by_text.get(mark, _id(keys, f"fim_{mark}_token_id", size)) for mark in _ENDING_INFILL]
    return list(dict.fromkeys(index for index in ends if index is not None and index < size))


def end_keys(keys: Metadata, size: int, ends: Sequence[int]) -> dict[str, int]:
    """The keys to add so that each of `ends` ends an answer. Raises ValueError if a file cannot say so."""
    known = end_ids(keys, size)
    missing = [index for index in dict.fromkeys(ends) if index not in known and 0 <= index < size]
    taken = {key for key in _END_KEYS if _id(keys, key, size) is not None}
    free = [key for key in _END_KEYS if key not in taken]
    if len(missing) > len(free):
        tokens = keys.strings("tokens", [])
        left = ", ".join(f"{index} ({tokens[index]})" if tokens else str(index) for index in missing[len(free) :])
        raise ValueError(
            f"a file names at most {len(_END_KEYS)} end tokens beside those that llama.cpp knows by their text, which "
            f"leaves out {left}; take some out of eos_token_id in the generation config, and use stop strings for them"
        )
    return dict(zip(free, missing, strict=False))
