"""A schema is followed whatever the tokenizer's kind, and whichever of its added tokens the schema spells."""

import json
from types import SimpleNamespace

import pytest
import torch
import transformers as tf
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers

from qruntime._server.grammars import GrammarCompiler, GrammarMask, json_grammar
from qruntime._text.detokenizer import Detokenizer, Vocabulary
from tests.server.servers import byte_tokenizer


def byte_level():
    tokenizer = byte_tokenizer()
    tokenizer.add_tokens(["<think>", "café"])
    return tokenizer


def with_unused_tokens():
    """As from a GGUF file."""
    backend = (tokenizer := byte_level()).backend_tokenizer
    backend.decoder = decoders.Sequence([decoders.Replace(Regex("^unused$"), ""), decoders.ByteLevel()])
    return tokenizer


def sentencepiece(byte_fallback):
    letters = [f"<0x{byte:02X}>" for byte in range(256)] if byte_fallback else [*map(chr, range(33, 256))]
    pieces = [(piece, -1.0) for piece in ("<unk>", "▁", "▁a", '{"', "key", *letters)]
    backend = Tokenizer(models.Unigram(pieces, 0, byte_fallback))
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1)]
    backend.pre_tokenizer = pre_tokenizers.Metaspace()
    backend.decoder = decoders.Sequence(steps) if byte_fallback else decoders.Metaspace()
    return tf.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<end>", unk_token="<unk>")


def written(tokenizer, schema):
    """By a model that likes tokens in a random order, and has two end tokens and rows that only pad."""
    vocabulary, ends, size = Vocabulary(tokenizer), {tokenizer.eos_token_id, len(tokenizer)}, len(tokenizer) + 9
    engine = SimpleNamespace(vocabulary=size)
    generator = SimpleNamespace(tokenizer=tokenizer, vocabulary=vocabulary, ends=ends, engine=engine)
    mask, tokens = GrammarMask(GrammarCompiler(generator).compile(json_grammar(schema)), 0), []
    while not ends & {*tokens}:
        scores = mask(torch.tensor([tokens], dtype=torch.int64), torch.rand(1, size))
        tokens.append(int(scores.argmax()))
    assert set(scores[0].isfinite().nonzero().flatten().tolist()) == ends
    return tokens[:-1], "".join(map(Detokenizer(vocabulary).feed, tokens))


@pytest.mark.parametrize(
    "make", [byte_level, with_unused_tokens, lambda: sentencepiece(True), lambda: sentencepiece(False)]
)
def test_an_answer_spells_what_the_schema_says(make):
    torch.manual_seed(0)
    for value in ({"key": "a a"}, {"<think>": "café"}, "<end> <unk>"):
        assert json.loads(written(make(), {"const": value})[1]) == value
    assert len(json.loads(written(make(), {"type": "string", "minLength": 40, "maxLength": 40})[1])) == 40


def test_text_that_the_schema_forces_is_split_as_the_tokenizer_splits_it():
    torch.manual_seed(0)
    tokens, _ = written(tokenizer := sentencepiece(True), {"const": {"key": "a a."}})
    assert tokenizer.convert_ids_to_tokens(tokens)[:2] == ['{"', "key"]


def test_a_character_that_no_token_spells_is_an_error():
    with pytest.raises(ValueError, match="schema"):
        written(sentencepiece(False), {"const": "a→b"})
