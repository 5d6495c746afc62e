"""Tokenizers into metadata, and out of it."""

import copy

import numpy as np
import pytest
import transformers as tf
from gguf import TokenType
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers

import qruntime as qr
from qruntime._checkpoints.gguf.splitting import SPLITTINGS, by_name, name_of
from qruntime._frontend import StoredModel
from qruntime._text.detokenizer import Detokenizer, Vocabulary
from tests.checkpoints.gguf import files
from tests.checkpoints.gguf.models import TEXT, VOCABULARY, exported, tiny, tokenizer


def through_a_file(original, folder):
    model = tiny()
    original.save_pretrained(folder)
    model.name_or_path = str(folder)
    qr.save(model, folder / "model.gguf", format="gguf")
    return StoredModel(folder / "model.gguf").tokenizer(), files.read(folder / "model.gguf")[1]


@pytest.mark.parametrize("kind", ["bytes", "pieces"])
def test_a_tokenizer_comes_back(kind, tmp_path):
    original = tokenizer(kind)
    found, keys = through_a_file(original, tmp_path)
    assert keys["tokenizer.ggml.model"] == {"bytes": "gpt2", "pieces": "llama"}[kind]
    assert len(found) == len(original) < VOCABULARY
    for text in (TEXT, f" {TEXT}  ", f"<|user|>{TEXT}</s> fox<think>\n"):
        assert found(text).input_ids == original(text).input_ids
    assert found.decode(found(TEXT).input_ids, skip_special_tokens=True) == TEXT
    messages = [{"role": "user", "content": TEXT}]
    assert found.apply_chat_template(messages).input_ids == original.apply_chat_template(messages).input_ids


def test_each_way_of_splitting_is_told_from_the_others():
    for splitting in SPLITTINGS:  # All but the last field, which a file's add_bos_token overrules.
        assert by_name(name_of(splitting.pre_tokenizer(), splitting.takes_whole_words))[1:-1] == splitting[1:-1]
    digits = pre_tokenizers.Sequence([pre_tokenizers.Digits(True), pre_tokenizers.ByteLevel(add_prefix_space=False)])
    assert name_of(digits, False) == "smollm"
    assert name_of(tf.Qwen2Tokenizer().backend_tokenizer.pre_tokenizer, False) == "qwen2"


def test_named_templates_and_unicode_normalization(tmp_path):
    original = copy.deepcopy(tokenizer())
    original.chat_template = {"default": "a", "tool_use": "b"}
    original.backend_tokenizer.normalizer = normalizers.NFC()
    found, _ = through_a_file(original, tmp_path)
    assert found.chat_template == original.chat_template
    assert found("cafe\u0301").input_ids == found("caf\xe9").input_ids


def lowering():
    changed = copy.deepcopy(tokenizer())
    changed.backend_tokenizer.normalizer = normalizers.Lowercase()
    return changed


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lowering, "Lowercase"),
        (lambda: tf.PreTrainedTokenizerFast(tokenizer_object=Tokenizer(models.WordLevel({"a": 0}, "a"))), "WordLevel"),
    ],
)
def test_a_tokenizer_that_llama_cpp_would_get_wrong_is_refused(make, cause, tmp_path):
    with pytest.raises(qr.CheckpointError, match=cause):
        through_a_file(make(), tmp_path)


def test_an_unknown_way_of_splitting_stops_only_the_tokenizer(tmp_path):
    file = exported(tiny(), tmp_path / "model.gguf", "bytes")
    stored = StoredModel(files.changed(file, file, keys={"tokenizer.ggml.pre": "novel"}))
    stored.load()
    with pytest.raises(qr.CheckpointError, match=r"model\.gguf: tokenizer\.ggml\.pre is 'novel'"):
        stored.tokenizer()


def test_an_answer_ends_at_any_token_that_llama_cpp_ends_at(tmp_path):
    file = exported(tiny(), tmp_path / "model.gguf", "bytes")
    tokens = files.read(file)[1]["tokenizer.ggml.tokens"]
    tokens[-3:] = "<|end|>", "<|im_end|>", "other"
    keys = {"tokenizer.ggml.tokens": tokens, "tokenizer.ggml.eot_token_id": 4}
    keys |= {"tokenizer.ggml.padding_token_id": np.iinfo(np.uint32).max}
    config = qr.load(files.changed(file, file, keys=keys)).generation_config
    assert (config.eos_token_id, config.pad_token_id) == ([2, 4, VOCABULARY - 3, VOCABULARY - 2], None)


def test_a_template_runs_only_in_the_sandbox(tmp_path):
    file = exported(tiny(), tmp_path / "model.gguf", "bytes")
    stored = StoredModel(
        files.changed(file, file, keys={"tokenizer.chat_template": "{{ messages.__class__.__name__ }}"})
    )
    with pytest.raises(Exception, match="unsafe"):
        stored.tokenizer().apply_chat_template([{"role": "user", "content": "a"}])


def with_last_tokens(file, tokens, **keys):
    """`tokens` maps the texts of the vocabulary's last rows to their types."""
    old = files.read(file)[1]
    texts, types = old["tokenizer.ggml.tokens"], old["tokenizer.ggml.token_type"].copy()
    texts[-len(tokens) :], types[-len(tokens) :] = tokens, list(tokens.values())
    return files.changed(file, file, keys={"tokenizer.ggml.tokens": texts, "tokenizer.ggml.token_type": types} | keys)


def test_the_marks_of_a_code_model_end_an_answer_too(tmp_path):
    marks = dict.fromkeys(("<|fim_prefix|>", "<|fim_pad|>", "<|file_sep|>", "<EOT>", "odd"), TokenType.NORMAL)
    file = exported(tiny(), tmp_path / "model.gguf", "bytes")
    with_last_tokens(file, marks, **{"tokenizer.ggml.fim_rep_token_id": VOCABULARY - 1})
    assert set(qr.load(file).generation_config.eos_token_id) == {2, *range(VOCABULARY - 4, VOCABULARY)}
    assert qr.load_tokenizer(file)("<|fim_prefix|>").input_ids == [VOCABULARY - 5]


def test_unused_tokens_print_nothing_and_added_ones_keep_their_accents(tmp_path):
    tokens = {"[un.used]": TokenType.UNUSED, "Zürich": TokenType.USER_DEFINED, "[PAD]x": TokenType.UNUSED}
    file = with_last_tokens(exported(tiny("qwen2"), tmp_path / "model.gguf", "bytes"), tokens)
    qr.save(qr.load(file), tmp_path / "folder")
    for found in map(qr.load_tokenizer, (file, tmp_path / "folder")):
        ids, detokenizer = range(VOCABULARY - 3, VOCABULARY), Detokenizer(Vocabulary(found))
        assert found.decode(list(ids)) == "".join(map(detokenizer.feed, ids)) == "Zürich"
        assert found(TEXT).input_ids == tokenizer()(TEXT).input_ids  # Not split in the way of Qwen2's class.


def test_end_tokens_that_llama_cpp_knows_by_their_text_take_no_key(tmp_path):
    own, model = copy.deepcopy(tokenizer()), tiny()
    own.add_tokens(names := ["<|im_end|>", "<|eot_id|>", "<one>", "<two>", "<three>"], special_tokens=True)
    ends = model.generation_config.eos_token_id = [2, *own.convert_tokens_to_ids(names)]
    with pytest.raises(qr.CheckpointError, match=r"leaves out \d+ \(<three>\)"):
        qr.save(model, tmp_path / "model.gguf", tokenizer=own)
    ends.pop()
    qr.save(model, tmp_path / "model.gguf", tokenizer=own)
    assert sorted(qr.load(tmp_path / "model.gguf").generation_config.eos_token_id) == ends


def test_the_generation_config_comes_back(tmp_path):
    model = tiny()
    settings = dict(do_sample=True, temperature=0.6, top_k=20, top_p=0.95, min_p=0.1, repetition_penalty=1.05)
    settings |= dict(suppress_tokens=[7, 9], stop_strings=["User:"])
    model.generation_config.update(**settings)
    with pytest.warns(UserWarning, match="llama.cpp ignores the generation config's stop_strings"):
        file = exported(model, tmp_path / "model.gguf", "bytes")
    assert files.read(file)[1]["general.sampling.temp"] == 0.6
    assert qr.load(file).generation_config.to_dict().items() >= settings.items()
    assert not qr.load(files.changed(file, file, keys={"general.sampling.temp": 0.0})).generation_config.do_sample


def test_a_template_may_be_a_name(tmp_path):
    file = exported(tiny(), tmp_path / "model.gguf", "bytes")
    found = qr.load_tokenizer(files.changed(file, file, keys={"tokenizer.chat_template": "mistral-v7-tekken"}))
    assert found.apply_chat_template([{"role": "user", "content": "Hi"}], tokenize=False) == "[INST]Hi[/INST]"
