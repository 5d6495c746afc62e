"""A transformers tokenizer from a file's metadata, which gives the tokens that llama.cpp gives.

transformers' own conversion splits digits and leading spaces differently for several common vocabularies.
"""

import contextlib
import itertools
import math
from typing import Any

import numpy as np
from gguf import TokenType

from qruntime._checkpoints.gguf import splitting
from qruntime._checkpoints.gguf.container import Metadata
from qruntime._checkpoints.gguf.special_tokens import control_ids, special_ids
from qruntime._checkpoints.gguf.templates import read_templates
from qruntime._checkpoints.tokenizers import FROM_GGUF

SPACE = "▁"
# llama.cpp has the special tokens of a model with this name swallow the spaces after them, but for these.
STRIPPING_NAMES, NOT_STRIPPING = ("phi-3", "phi3"), ("<unk>", "<s>", "<|endoftext|>")
_MAX_MERGED_LENGTH = 256
_ENCODERS = ("bert", "nomic-bert", "modern-bert")
_LIKE_GEMMA4 = ("gemma4", "granite-embed-multi-311m")


def _vocabulary(tokens: list[str]) -> dict[str, int]:
    """An id whose text is empty or taken gets a stand-in, so that the others keep their numbers."""
    vocabulary = dict(zip(tokens, itertools.count()))
    if len(vocabulary) == len(tokens) and "" not in vocabulary:
        return vocabulary
    vocabulary.clear()
    for index, token in enumerate(tokens):
        while not token or token in vocabulary:
            token += f"[EMPTY_{index}]"
        vocabulary[token] = index
    return vocabulary


def _merges(keys: Metadata, vocabulary: dict[str, int]) -> list[tuple[str, str]]:
    """Those whose tokens all exist."""
    return [
        (left, right)
        for merge in keys.strings("merges")
        if (at := merge.find(" ", 1)) > 0
        and (left := merge[:at]) in vocabulary
        and (right := merge[at + 1 :]) in vocabulary
        and left + right in vocabulary
    ]


def _byte_level(keys: Metadata, vocabulary: dict[str, int], unknown: str | None) -> tuple[Any, bool]:
    """A backend, and whether it adds a first token by default."""
    from tokenizers import Tokenizer, decoders, models, normalizers

    name = keys.text("pre", "default")
    if (way := splitting.by_name(name)) is None:
        raise keys.error("pre", f"is {name!r}, a way to split text that is not supported")
    backend = Tokenizer(models.BPE(vocabulary, _merges(keys, vocabulary), ignore_merges=way.takes_whole_words))
    backend.pre_tokenizer, backend.decoder = way.pre_tokenizer(), decoders.ByteLevel()
    if keys.flag("normalizer.nfc", False):
        backend.normalizer = normalizers.NFC()
    return backend, way.adds_first_token


def _gemma4(keys: Metadata, vocabulary: dict[str, int], unknown: str | None) -> tuple[Any, bool]:
    """Sentencepiece's letters and bytes, with a list of merges."""
    from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers

    merges = _merges(keys, vocabulary)
    backend = Tokenizer(models.BPE(vocabulary, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True))
    backend.normalizer = normalizers.Replace(" ", SPACE)
    backend.pre_tokenizer = pre_tokenizers.Split(Regex(splitting.LINES), "isolated")
    backend.decoder = decoders.Sequence([decoders.Replace(SPACE, " "), decoders.ByteFallback()])
    return backend, True


def _sentencepiece(keys: Metadata, vocabulary: dict[str, int], unknown: str | None) -> tuple[Any, bool]:
    """Of all neighbours that make a token, those whose token has the highest score merge first."""
    from tokenizers import Tokenizer, decoders, models, normalizers

    scores = keys.numbers("scores", len(vocabulary), [0] * len(vocabulary))
    merges = [
        (token[:at], token[at:])
        for token in sorted(vocabulary, key=lambda token: -scores[vocabulary[token]])
        for at in range(min(len(token), _MAX_MERGED_LENGTH) - 1, 0, -1)
        if token[:at] in vocabulary and token[at:] in vocabulary
    ]
    backend = Tokenizer(models.BPE(vocabulary, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True))
    before: list[Any] = [normalizers.Replace(" ", SPACE)]
    after: list[Any] = [decoders.Replace(SPACE, " "), decoders.ByteFallback()]
    if keys.flag("add_space_prefix", True):
        before, after = [normalizers.Prepend(SPACE), *before], [*after, decoders.Fuse(), decoders.Strip(" ", 1)]
    backend.normalizer, backend.decoder = normalizers.Sequence(before), decoders.Sequence(after)
    return backend, True


def _word_pieces(keys: Metadata) -> list[str]:
    """A file marks the pieces that begin a word, and BERT marks those that go on with one."""
    tokens = keys.strings("tokens")
    types = keys.numbers("token_type", len(tokens), [TokenType.NORMAL] * len(tokens))

    def piece(token: str, kind: int) -> str:
        is_whole = token.startswith(SPACE) or kind != TokenType.NORMAL or (token[:1], token[-1:]) == ("[", "]")
        return token.removeprefix(SPACE) if is_whole else f"##{token}"

    return list(map(piece, tokens, types))


def _wordpiece(keys: Metadata, vocabulary: dict[str, int], unknown: str | None) -> tuple[Any, bool]:
    from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers

    if unknown is None:
        raise keys.error("unknown_token_id", "names no token, and a WordPiece vocabulary needs one")
    backend, lowers = (
        Tokenizer(models.WordPiece(vocabulary, unk_token=unknown)),
        keys.flag("normalizer.lowercase", True),
    )
    strips = keys.flag("normalizer.strip_accents", lowers)
    backend.normalizer = normalizers.BertNormalizer(strip_accents=strips, lowercase=lowers)
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.BertPreTokenizer(), decoders.WordPiece()
    return backend, True


def _unigram(keys: Metadata, vocabulary: dict[str, int], unknown: str | None) -> tuple[Any, bool]:
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    scored = list(zip(vocabulary, map(float, keys.numbers("scores", len(vocabulary))), strict=True))
    if unknown is None or not all(math.isfinite(score) for _, score in scored):
        raise keys.error("scores", "must be finite, and a unigram vocabulary needs an unknown_token_id")
    backend = Tokenizer(models.Unigram(scored, vocabulary[unknown]))
    if isinstance(table := keys.get("precompiled_charsmap"), np.ndarray):
        backend.normalizer = _character_map(keys, table.tobytes())
    prefix = "always" if keys.flag("add_space_prefix", False) else "never"
    splits = [pre_tokenizers.WhitespaceSplit()] * keys.flag("remove_extra_whitespaces", False)
    backend.pre_tokenizer = pre_tokenizers.Sequence([*splits, pre_tokenizers.Metaspace(SPACE, prefix)])
    backend.decoder = decoders.Metaspace(SPACE, prefix)
    return backend, False


def _character_map(keys: Metadata, table: bytes) -> Any:
    """It begins with the size of its trie, for which the tokenizers library makes room unchecked."""
    from tokenizers import normalizers

    if 0 < int.from_bytes(table[:4], "little") <= len(table) - 4:
        with contextlib.suppress(Exception):
            return normalizers.Precompiled(table)
    raise keys.error("precompiled_charsmap", "is damaged")


def _frame_as_an_encoder(tokenizer: Any, is_like_bert: bool) -> None:
    """The special tokens around one text or two, as BERT has them, or else as RoBERTa does."""
    from tokenizers import processors

    first = tokenizer.cls_token or tokenizer.bos_token
    last = tokenizer.sep_token or tokenizer.eos_token
    if first and last:
        closing, opening = ((token, tokenizer.convert_tokens_to_ids(token)) for token in (last, first))
        framing = processors.BertProcessing if is_like_bert else processors.RobertaProcessing
        tokenizer.backend_tokenizer.post_processor = framing(closing, opening)


def _types(keys: Metadata) -> np.ndarray:
    """Of each token, as llama.cpp corrects them."""
    count = len(keys.strings("tokens"))
    types = np.array(keys.numbers("token_type", count, [TokenType.NORMAL.value] * count))
    types[list(control_ids(keys))] = TokenType.CONTROL
    return types


def _of_types(tokens: list[str], types: np.ndarray, *kinds: TokenType) -> dict[str, int]:
    """Those tokens, each with its type."""
    return {tokens[index]: types[index].item() for index in np.flatnonzero(np.isin(types, kinds))}


def _added_tokens(metadata: Metadata, tokens: list[str], types: np.ndarray) -> list[Any]:
    """Those that are found in the text before it is split."""
    from tokenizers import AddedToken

    strips = any(name in str(metadata.get("general.name")).lower() for name in STRIPPING_NAMES)
    return [
        AddedToken(
            token,
            special=kind != TokenType.USER_DEFINED,
            normalized=False,
            lstrip=token == "[MASK]" and metadata.get("general.architecture") == "modern-bert",
            rstrip=strips and token not in NOT_STRIPPING,
        )
        for token, kind in _of_types(
            tokens, types, TokenType.CONTROL, TokenType.USER_DEFINED, TokenType.UNKNOWN
        ).items()
    ]


def _correct_decoding(backend: Any, tokens: list[str], types: np.ndarray, is_byte_level: bool) -> None:
    """An unused token prints nothing. An added one prints as it is, though some of its letters may stand for bytes."""
    from tokenizers import Regex, decoders, pre_tokenizers

    def whole(texts: list[str]) -> Any:
        spelled = ("".join(f"\\x{{{ord(letter):x}}}" for letter in text) for text in texts)
        return Regex(rf"\A(?:{'|'.join(spelled)})\z")

    unused = list(_of_types(tokens, types, TokenType.UNUSED))
    steps = [decoders.Replace(whole(unused), "")] if unused else []
    if is_byte_level:
        alphabet = set(pre_tokenizers.ByteLevel.alphabet())
        as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False).pre_tokenize_str
        for token in _of_types(tokens, types, TokenType.USER_DEFINED):
            if not token.isascii() and set(token) <= alphabet:
                steps.append(decoders.Replace(whole([token]), as_bytes(token)[0][0]))
    if steps:
        backend.decoder = decoders.Sequence([*steps, backend.decoder])


_BACKENDS = {"gpt2": _byte_level, "llama": _sentencepiece, "gemma4": _gemma4, "bert": _wordpiece, "t5": _unigram}


def read_tokenizer(metadata: Metadata) -> Any:
    from transformers import PreTrainedTokenizerFast

    keys = metadata.under("tokenizer.ggml")
    kind = keys.text("model", "none")
    kind = "gemma4" if kind == "gpt2" and keys.text("pre", "") in _LIKE_GEMMA4 else kind
    if kind not in _BACKENDS:
        known = f"and only {', '.join(_BACKENDS)} are read"
        cause = "so the file has no tokenizer" if kind in ("none", "no_vocab") else known
        raise keys.error("model", f"is {kind!r}, {cause}")
    texts, types = _word_pieces(keys) if kind == "bert" else keys.strings("tokens"), _types(keys)
    ids = special_ids(keys, len(texts))
    # The unused tokens at the end only pad the embedding. The tokenizer that the file was made from lacks them too.
    size = 1 + max((*ids.values(), *np.flatnonzero(types != TokenType.UNUSED)[-1:].tolist()), default=0)
    vocabulary, types = _vocabulary(texts[:size]), types[:size]
    tokens = list(vocabulary)
    special = {f"{name}_token": tokens[index] for name, index in ids.items()}
    backend, adds_first = _BACKENDS[kind](keys, vocabulary, special.get("unk_token"))
    backend.add_tokens(_added_tokens(metadata, tokens, types))
    if kind in ("gpt2", "llama", "gemma4"):
        _correct_decoding(backend, tokens, types, is_byte_level=kind == "gpt2")
    options = {
        "add_bos_token": keys.flag("add_bos_token", adds_first) or kind == "gemma4",  # llama.cpp insists.
        "add_eos_token": keys.flag("add_eos_token", False),
        "chat_template": read_templates(metadata.under("tokenizer")),
        FROM_GGUF: True,
        "clean_up_tokenization_spaces": False,
    }
    architecture = metadata.text("general.architecture", "")
    if is_encoder := architecture in _ENCODERS:
        del options["add_bos_token"], options["add_eos_token"]
        has_types = keys.count("token_type_count", 1) > 1
        options["model_input_names"] = ["input_ids", *["token_type_ids"] * has_types, "attention_mask"]
        options["model_max_length"] = metadata.count(f"{architecture}.context_length")
    backend.__deepcopy__ = lambda memo: backend  # transformers would copy it, which takes longer than making it.
    try:
        tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, **special, **options)
    except Exception as error:  # The tokenizers library raises nothing narrower.
        raise keys.error("tokens", f"make no tokenizer: {error}") from error
    del backend.__deepcopy__
    if is_encoder:
        _frame_as_an_encoder(tokenizer, kind == "bert" or architecture == "modern-bert")
    return tokenizer
