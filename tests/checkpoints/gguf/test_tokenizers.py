"""Tokenizers into metadata, and out of it."""

import copy

import numpy as np
import pytest
import transformers as tf
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers

import qruntime as qr
from qruntime._checkpoints.gguf.splitting import SPLITTINGS, name_of
from qruntime._models import StoredModel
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
    assert len(found) == VOCABULARY
    for text in (TEXT, f" {TEXT}  ", f"<|user|>{TEXT}</s> fox<think>\n"):
        assert found(text).input_ids == original(text).input_ids
    assert found.decode(found(TEXT).input_ids, skip_special_tokens=True) == TEXT
    messages = [{"role": "user", "content": TEXT}]
    assert found.apply_chat_template(messages).input_ids == original.apply_chat_template(messages).input_ids


def test_each_way_of_splitting_is_told_from_the_others():
    for splitting in SPLITTINGS:
        assert name_of(splitting.pre_tokenizer(), splitting.takes_whole_words) == splitting.names.split()[0]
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
