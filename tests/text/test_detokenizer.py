import types

import pytest
import transformers as tf
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models

from qruntime._text.detokenizer import Vocabulary
from qruntime._text.endings import StopFilter, end_tokens
from qruntime._text.reply import Reply
from tests.checkpoints.gguf.models import tokenizer

both_kinds = pytest.mark.parametrize("kind", ["bytes", "pieces"])


def text_of(tokenizer, ids, **options):
    reply = Reply(Vocabulary(tokenizer), **options)
    return "".join(piece.text for pieces in (*map(reply.feed, ids), reply.finish()) for piece in pieces)


@both_kinds
@given(text=st.text(st.sampled_from("a the fox\n\t é日ก🦊\ufffd"), min_size=1))
def test_any_start_of_the_tokens_gives_a_start_of_the_text(kind, text):
    ids = tokenizer(kind)(text).input_ids
    whole = " " * (kind == "pieces") + text  # sentencepiece puts a space first, and a continuation keeps it.
    assert text_of(tokenizer(kind), ids) == whole
    assert all(whole.startswith(text_of(tokenizer(kind), ids[:count])) for count in range(len(ids)))


@both_kinds
def test_a_cut_character_takes_no_other_with_it(kind):
    assert text_of(tokenizer(kind), tokenizer(kind)("日ก🦊").input_ids[:-1]).strip() == "日ก"


def test_added_tokens_print_as_they_are_and_padding_not_at_all():
    own = tf.PreTrainedTokenizerFast(tokenizer_object=Tokenizer.from_str(tokenizer().backend_tokenizer.to_str()))
    own.add_tokens(["Zürich"])
    assert text_of(own, [*own("in Zürich<|user|>").input_ids, len(own) + 5, *own("!").input_ids]) == "in Zürich!"


@pytest.mark.parametrize(
    ("decoder", "tokens"),
    [
        (decoders.WordPiece(), ["green", "te", "##a"]),
        (decoders.BPEDecoder(), ["green</w>", "te", "a</w>"]),
        (decoders.Metaspace(), ["▁green", "▁te", "a"]),
    ],
)
def test_other_ways_to_mark_words(decoder, tokens):
    backend = Tokenizer(models.WordLevel({token: index for index, token in enumerate(tokens)}))
    backend.decoder = decoder
    assert text_of(tf.PreTrainedTokenizerFast(tokenizer_object=backend), [0, 1, 2]).strip() == "green tea"


def test_an_end_token_prints_nothing_and_neither_does_what_follows():
    ids = tokenizer()("1!2").input_ids
    assert text_of(tokenizer(), ids, ends={ids[1]}) == "1"


@given(st.lists(st.text("ab", max_size=4)), st.lists(st.text("ab", min_size=1, max_size=6), max_size=3))
def test_stop_strings_against_a_plain_search(pieces, stops):
    stop_filter, text, shown = StopFilter(stops), "", ""
    for piece in pieces:
        text, shown = text + piece, shown + stop_filter.feed(piece)
        if starts := [text.index(stop) for stop in stops if stop in text]:
            assert shown + stop_filter.flush() == text[: min(starts)] and stop_filter.found in stops
            return
        undecided = [at for at in range(len(text)) if any(stop.startswith(text[at:]) for stop in stops)]
        assert shown == text[: min(undecided, default=len(text))]
    assert shown + stop_filter.flush() == text


@pytest.mark.parametrize(("named", "ends"), [([7, 8], {2, 7, 8}), (0, {0, 2}), (None, {2, 9})])
def test_the_tokenizers_end_token_counts_too(named, ends):
    settings = dict(config=tf.LlamaConfig(eos_token_id=9), generation_config=tf.GenerationConfig(eos_token_id=named))
    assert end_tokens(types.SimpleNamespace(**settings), tokenizer()) == ends
