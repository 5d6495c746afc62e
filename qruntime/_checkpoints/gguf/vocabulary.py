"""The metadata that lets llama.cpp tokenize as a transformers tokenizer does. What it cannot do raises ValueError."""

import json
import re
from pathlib import Path
from typing import Any

import numpy as np
from gguf import TokenType

from qruntime._checkpoints.files.text import read_text
from qruntime._checkpoints.gguf import splitting
from qruntime._checkpoints.gguf.special_tokens import SPECIAL_KEYS
from qruntime._checkpoints.gguf.templates import write_templates
from qruntime._checkpoints.gguf.tokenizer import NOT_STRIPPING, SPACE, STRIPPING_NAMES
from qruntime._checkpoints.tokenizers import read_folder_tokenizer

_BYTE = re.compile(r"<0x[0-9A-F]{2}>")
_NEVER_MERGED = -1e9
# llama.cpp's parser of reasoning and tool calls has to see these, and no control token is printed.
_GEMMA4_VISIBLE = (
    "<|channel>",
    "<channel|>",
    "<|tool_call>",
    "<tool_call|>",
    "<|tool_response>",
    "<tool_response|>",
    '<|"|>',
)
_PLAIN_TEXT, _DECOMPOSED = " Ab  É ﬁ\t1 ", "e\u0301"


def _tokens(tokenizer: Any, size: int, is_byte_level: bool) -> tuple[list[str], list[int]]:
    """The text and type of each row of the embedding, which may be more than the tokenizer has."""
    by_id = {index: token for token, index in tokenizer.get_vocab().items()}
    added = tokenizer.added_tokens_decoder
    if any(index >= size and index not in added for index in by_id):
        raise ValueError(f"the tokenizer has {len(by_id)} tokens, and the model only {size}")
    tokens, types = [], []
    for index in range(size):
        token, kind = by_id.get(index, f"[PAD{index}]"), TokenType.NORMAL if index in by_id else TokenType.UNUSED
        if not is_byte_level and _BYTE.fullmatch(token):
            kind = TokenType.BYTE
        elif index in added and added[index].special and token not in _GEMMA4_VISIBLE:
            kind = TokenType.UNKNOWN if index == tokenizer.unk_token_id and not is_byte_level else TokenType.CONTROL
        elif index in added:  # llama.cpp looks for these in the text as it is.
            token, kind = token if is_byte_level else token.replace(SPACE, " "), TokenType.USER_DEFINED
        tokens.append(token)
        types.append(kind)
    return tokens, types


def _prepared(backend: Any, text: str) -> str:
    """As the merges see it."""
    text = backend.normalizer.normalize_str(text) if backend.normalizer else text
    pieces = backend.pre_tokenizer.pre_tokenize_str(text) if backend.pre_tokenizer else [(text, None)]
    return "".join(piece for piece, _ in pieces)


def _byte_level(backend: Any, model: dict[str, Any]) -> dict[str, Any]:
    normalize = backend.normalizer.normalize_str if backend.normalizer else str
    name = splitting.name_of(backend.pre_tokenizer, model["ignore_merges"])
    if name is None or normalize(_PLAIN_TEXT) != _PLAIN_TEXT:
        steps = ", ".join(str(step) for step in (backend.normalizer, backend.pre_tokenizer) if step)
        raise ValueError(f"no name is known for the way in which the tokenizer prepares text: {steps}")
    keys = {"model": "gpt2", "pre": name, "merges": [" ".join(pair) for pair in model["merges"]], "clean_spaces": False}
    return keys | ({} if normalize(_DECOMPOSED) == _DECOMPOSED else {"normalizer.nfc": True})


def _sentencepiece(backend: Any, model: dict[str, Any], tokens: list[str]) -> dict[str, Any]:
    """llama.cpp takes no merges for these, so each token's score is the rank of the first merge that makes it."""
    text = _PLAIN_TEXT.strip()
    if (prepared := _prepared(backend, text)).removeprefix(SPACE) != text.replace(" ", SPACE):
        raise ValueError(f"the tokenizer changes text in a way that it cannot record: {text!r} to {prepared!r}")
    scores = {"".join(pair): -rank for rank, pair in reversed(list(enumerate(model["merges"])))}
    return {
        "model": "llama",
        "pre": "default",
        "scores": np.array([scores.get(token, _NEVER_MERGED) for token in tokens], np.float32),
        "add_space_prefix": prepared.startswith(SPACE),
    }


def _gemma4(keys: dict[str, Any], model: dict[str, Any]) -> dict[str, Any]:
    """The same vocabulary with its own merges, which scores can only come close to."""
    return keys | {"model": "gemma4", "pre": "gemma4", "merges": [" ".join(pair) for pair in model["merges"]]}


def _wordpiece(tokenizer: Any, backend: Any, size: int) -> dict[str, Any]:
    """BERT marks the pieces that go on with a word, and a file marks those that begin one."""
    steps = json.loads(backend.to_str())
    normalizer, kinds = (
        steps["normalizer"],
        [(steps[step] or {}).get("type") for step in ("normalizer", "pre_tokenizer")],
    )
    if kinds != ["BertNormalizer", "BertPreTokenizer"] or steps["model"]["continuing_subword_prefix"] != "##":
        raise ValueError(f"a WordPiece tokenizer must prepare text as BERT's does, and this one has {kinds}")
    tokens, types = _tokens(tokenizer, size, is_byte_level=True)
    marked = (token[2:] if token.startswith("##") else SPACE + token for token in tokens)
    tokens = [new if kind == TokenType.NORMAL else old for old, new, kind in zip(tokens, marked, types, strict=True)]
    strips = normalizer["lowercase"] if normalizer["strip_accents"] is None else normalizer["strip_accents"]
    keys = {"model": "bert", "tokens": tokens, "token_type": np.array(types, np.int32)}
    return keys | {"normalizer.lowercase": normalizer["lowercase"], "normalizer.strip_accents": strips}


def _bpe(tokenizer: Any, backend: Any, model: dict[str, Any], size: int, architecture: str) -> dict[str, Any]:
    is_byte_level = SPACE not in _prepared(backend, "a b")
    tokens, types = _tokens(tokenizer, size, is_byte_level)
    if not is_byte_level and types.count(TokenType.BYTE) < 256 - 1:  # Gemma has a plain token for the tab.
        raise ValueError("a sentencepiece vocabulary needs a token for each byte, and this one has none for some")
    keys = _byte_level(backend, model) if is_byte_level else _sentencepiece(backend, model, tokens)
    if architecture == "gemma4" and not is_byte_level and not keys["add_space_prefix"]:
        keys = _gemma4(keys, model)
    return keys | {"tokens": tokens, "token_type": np.array(types, np.int32)}


def _special_tokens(tokenizer: Any, size: int, ends: list[int]) -> dict[str, Any]:
    ids = {key: getattr(tokenizer, f"{name}_token_id") for name, key in SPECIAL_KEYS.items()}
    ids["eos_token_id"] = next(iter(ends), None) if ids["eos_token_id"] is None else ids["eos_token_id"]
    bare, whole = (tokenizer("a", add_special_tokens=flag).input_ids for flag in (False, True))
    flags = {"add_bos_token": whole[: len(bare)] != bare, "add_eos_token": whole[len(whole) - len(bare) :] != bare}
    ids |= {key: whole[at] for key, at in (("bos_token_id", 0), ("eos_token_id", -1)) if flags[f"add_{key[:-3]}"]}
    ids["bos_token_id"] = ids["eos_token_id"] if ids["bos_token_id"] is None else ids["bos_token_id"]  # Or it is 11.
    return {key: index for key, index in ids.items() if index is not None and index < size} | flags


def write_tokenizer(folder: Path, size: int, ends: list[int], architecture: str) -> dict[str, Any]:
    """For the tokenizer in `folder`, an embedding of `size` rows, and the ids that end an answer."""
    from tokenizers import Tokenizer

    tokenizer = read_folder_tokenizer(folder)
    backend = getattr(tokenizer, "backend_tokenizer", None)
    if (folder / "tokenizer.json").exists():  # Some of transformers' classes put their own splitting in its place.
        backend = Tokenizer.from_str(read_text(folder / "tokenizer.json"))
    model = json.loads(backend.to_str())["model"] if backend else {"type": type(tokenizer).__name__}
    if model["type"] == "BPE":
        keys = _bpe(tokenizer, backend, model, size, architecture)
    elif model["type"] == "WordPiece":
        keys = _wordpiece(tokenizer, backend, size)
    else:
        raise ValueError(f"only BPE and WordPiece tokenizers are written, and this one is {model['type']}")
    keys |= _special_tokens(tokenizer, size, ends)
    metadata = {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
    strips = [token.rstrip for token in tokenizer.added_tokens_decoder.values() if token.content not in NOT_STRIPPING]
    if strips and all(strips) and {*NOT_STRIPPING, "</s>"} <= {*keys["tokens"]}:
        metadata["general.name"] = STRIPPING_NAMES[0]
    return metadata | write_templates(tokenizer.chat_template)
