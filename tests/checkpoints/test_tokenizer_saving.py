"""`save` writes the model's own tokenizer, and `load_tokenizer` opens it."""

import fnmatch
import shutil
import sys

import pytest
import transformers as tf

import qruntime as qr
from tests.checkpoints.gguf.models import TEMPLATE, TEXT, VOCABULARY, tiny, tokenizer
from tests.checkpoints.test_replacing import float_folder

TEMPLATES = {"default": TEMPLATE, "tool_use": "{{ tools }}"}
both_formats = pytest.mark.parametrize("name", ["out", "out.gguf"])


@both_formats
def test_it_comes_along_even_from_a_relative_path(name, tmp_path, monkeypatch):
    float_folder(tmp_path / "float", templates=TEMPLATES)
    monkeypatch.chdir(tmp_path)
    model = qr.load("float")
    monkeypatch.chdir(tmp_path / "float")
    qr.save(model, tmp_path / name)
    found = qr.load_tokenizer(tmp_path / name)
    assert found.chat_template == TEMPLATES and found(TEXT).input_ids == tokenizer()(TEXT).input_ids


def test_load_into_brings_it_too(tmp_path):
    qr.save(qr.load_into(tiny(), float_folder(tmp_path / "float")), tmp_path / "out")
    assert qr.load_tokenizer(tmp_path / "out").chat_template == TEMPLATE


def test_no_tokenizer_is_an_error_that_says_so(tmp_path):
    qr.save(tiny(), tmp_path)
    (tmp_path / "word2vec.model").write_text("no tokenizer")
    with pytest.raises(qr.CheckpointError, match="no tokenizer files"):
        qr.load_tokenizer(tmp_path)


@both_formats
def test_added_tokens_are_written_or_asked_for(name, tmp_path):
    model, own = qr.load(float_folder(tmp_path / "float")), qr.load_tokenizer(tmp_path / "float")
    own.add_tokens([f"<tool{number}>" for number in range(VOCABULARY + 2 - len(own))])
    model.resize_token_embeddings(len(own), mean_resizing=False)
    told = (
        pytest.warns(UserWarning, match="tokenizer=")
        if name == "out"
        else pytest.raises(ValueError, match="tokenizer=")
    )
    with told:
        qr.save(model, tmp_path / name)
    assert not list(tmp_path.glob("out/tokenizer*"))
    qr.save(model, tmp_path / name, tokenizer=own)
    assert qr.load_tokenizer(tmp_path / name).get_vocab() == own.get_vocab()


def test_a_cached_model_opens_offline_without_its_licence(tmp_path, monkeypatch):
    def snapshot_download(repository, allow_patterns, ignore_patterns):
        if any(fnmatch.fnmatch("LICENSE", pattern) for pattern in allow_patterns):
            error = FileNotFoundError("the cached snapshot is incomplete")
            error.snapshot_path = tmp_path
            raise error
        return float_folder(tmp_path)

    monkeypatch.setattr("huggingface_hub.snapshot_download", snapshot_download)
    assert qr.load("some/model").name_or_path == str(tmp_path)


@pytest.fixture
def revisions(tmp_path, monkeypatch):
    """Two of `some/model`, each with a template of its own, laid out as the hub's cache is. The second is main."""
    repository = tmp_path / "cache/models--some--model"
    folders = [repository / "snapshots" / (letter * 40) for letter in "ab"]
    (repository / "blobs").mkdir(parents=True)
    for number, folder in enumerate(folders):
        float_folder(folder, templates=f"{{{{ {number} }}}}")
        (model := tiny()).model.norm.weight.data.add_(number)
        model.save_pretrained(folder)
        for index, file in enumerate(list(folder.iterdir())):
            file.symlink_to(file.rename(repository / "blobs" / f"{number}{index}"))
    by_revision = {None: folders[1]} | {folder.name: folder for folder in folders}
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr("huggingface_hub.snapshot_download", lambda _, revision=None, **options: by_revision[revision])
    return folders


def from_hub(folder, **options):
    model = tf.AutoModelForCausalLM.from_pretrained(folder, **options)
    model.name_or_path = "some/model"  # All that recent releases keep of a hub id and a revision.
    vars(model.config).pop("_commit_hash", None)
    return model


@pytest.mark.skipif(sys.platform == "win32", reason="needs links")
@both_formats
def test_it_is_that_of_the_revision_that_was_loaded(name, revisions, tmp_path):
    for number, folder in enumerate(revisions):
        qr.save(from_hub(folder), tmp_path / name)
        assert qr.load_tokenizer(tmp_path / name).chat_template == f"{{{{ {number} }}}}"


@pytest.mark.skipif(sys.platform == "win32", reason="needs links")
def test_revisions_that_cannot_be_told_apart_are_not_guessed_at(revisions, tmp_path):
    shutil.copyfile(revisions[0] / "model.safetensors", revisions[1] / "model.safetensors")
    with pytest.raises(qr.CheckpointError, match=r"revisions aaaaaaa, bbbbbbb .*tokenizer="):
        qr.save(from_hub(revisions[0]), tmp_path / "out.gguf")
    qr.save(from_hub(revisions[0]), tmp_path / "out.gguf", tokenizer=revisions[0])
    assert qr.load_tokenizer(tmp_path / "out.gguf").chat_template == "{{ 0 }}"
