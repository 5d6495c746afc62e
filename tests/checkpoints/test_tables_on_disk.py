"""Embedding tables above a size stay on disk. Here that size is a few kilobytes."""

import copy
import errno
import tempfile

import pytest
import torch
import transformers as tf

import qruntime as qr
from qruntime._model import on_disk
from qruntime._model.on_disk import is_on_disk
from tests.optimize.families import assert_close, language_model, native_calls, tokens

NGRAMS = "model.layers.0.ple.ple_embedding.ngram_embedding.weight"


@pytest.fixture(autouse=True)
def _small_limits(monkeypatch):
    monkeypatch.setattr(on_disk, "LEAST_BYTES", 2000)
    monkeypatch.setattr(on_disk, "_PIECE_VALUES", 700)
    with torch.no_grad():
        yield


def names_on_disk(model):
    return {name for name, weight in model.named_parameters() if is_on_disk(weight)}


def assert_same_and_native(loaded, model):
    ids = tokens(2, 20)
    expected = model(ids).logits
    assert torch.equal(loaded(ids).logits, expected)
    assert qr.optimize(loaded).path == "native"
    with native_calls() as calls:
        assert_close(loaded(ids).logits, expected)
    assert calls


@pytest.mark.parametrize(("scheme", "embeddings"), [("w8a16", False), ("w8a16", True), ("w4a16", True)])
def test_our_files_are_read_in_place_and_may_be_saved_over(scheme, embeddings, tmp_path, monkeypatch):
    model = language_model("qwen4_moe", scheme, embeddings=embeddings)
    qr.save(model, tmp_path)
    monkeypatch.setattr(on_disk, "spilled", None)
    loaded = qr.load(tmp_path)
    assert names_on_disk(loaded) == {NGRAMS, "model.embed_tokens.weight"}
    qr.save(loaded, tmp_path)
    assert_same_and_native(loaded, model)
    again = tf.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert NGRAMS in names_on_disk(again) or not embeddings
    assert_same_and_native(copy.deepcopy(again), model)


@pytest.mark.parametrize("dtype", [None, torch.bfloat16])
def test_a_table_in_shards_is_joined_on_disk(dtype, tmp_path):
    model = language_model("qwen4_moe", None)
    model.save_pretrained(tmp_path)
    assert b"ngram_embedding.shard_3.weight" in (tmp_path / "model.safetensors").read_bytes()
    table = qr.load(tmp_path, dtype=dtype).get_parameter(NGRAMS)
    assert is_on_disk(table) and torch.equal(table, model.get_parameter(NGRAMS).to(table.dtype))


def test_a_tied_table_is_read_and_a_write_stays_out_of_the_file(tmp_path):
    language_model("gemma4", None).save_pretrained(tmp_path)
    before, model = (tmp_path / "model.safetensors").read_bytes(), qr.load(tmp_path)
    assert names_on_disk(model) == {"model.embed_tokens_per_layer.weight"}
    model.model.embed_tokens_per_layer.weight.zero_()
    assert (tmp_path / "model.safetensors").read_bytes() == before


def test_transformers_may_save_over_a_mapped_table(tmp_path):
    model = language_model("gemma4", None)
    model.save_pretrained(tmp_path)
    loaded = qr.load(tmp_path)
    assert names_on_disk(loaded)
    loaded.save_pretrained(tmp_path)
    assert_same_and_native(loaded, model)
    assert_same_and_native(qr.load(tmp_path), model)


def test_a_full_disk_is_named(tmp_path, monkeypatch):
    def full(**options):
        raise OSError(errno.ENOSPC, "No space left on device")

    language_model("qwen4_moe", None).save_pretrained(tmp_path)
    monkeypatch.setattr(tempfile, "TemporaryFile", full)
    with pytest.raises(OSError, match=r"No space left on device.*set TMPDIR"):
        qr.load(tmp_path)
