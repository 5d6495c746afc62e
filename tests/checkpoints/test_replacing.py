"""A save replaces what an earlier save wrote, all of it, and nothing else."""

import copy
import hashlib
import json
import os
import shutil
import sys

import pytest
import torch
import transformers as tf

import qruntime as qr
from qruntime._cli.main import main
from tests.checkpoints.gguf.models import TEMPLATE, assert_same_weights, exported, tiny, tokenizer
from tests.checkpoints.helpers import files, rewrite

posix_only = pytest.mark.skipif(sys.platform == "win32", reason="needs links and resource limits")
pytestmark = pytest.mark.filterwarnings("ignore:.*may be damaged")


def float_folder(folder, kind="bytes", templates=TEMPLATE, **options):
    tiny().save_pretrained(folder, **options)
    own = copy.deepcopy(tokenizer(kind))
    own.chat_template = templates
    own.save_pretrained(folder)
    return folder


def quantized(folder):
    qr.quantize_model(model := qr.load(folder), "int8-g32", method="round")
    return model


@pytest.fixture
def source(tmp_path):
    return float_folder(tmp_path / "float", templates={"default": TEMPLATE, "tool_use": "{{ tools }}"})


@pytest.fixture
def out(tmp_path):
    (tmp_path / "out").mkdir()
    return tmp_path / "out"


def assert_refused(save, folder, cause):
    before = files(folder)
    with pytest.raises(FileExistsError, match=cause):
        save()
    assert files(folder) == before


@pytest.mark.parametrize("format", ["qruntime", "compressed-tensors"])
def test_all_of_an_earlier_save_goes_and_the_users_files_stay(format, source, out, tmp_path):
    (source / "LICENSE").write_text("the model's")
    own = dict.fromkeys(("word2vec.model", "vocab.txt", "LICENSE", "model.fp16.safetensors"), b"mine")
    for name, content in own.items():
        (out / name).write_bytes(content)
    qr.save(quantized(source), out, format=format, max_shard_size="20KB")
    assert (out / "LICENSE-model").read_text() == "the model's"
    other = quantized(float_folder(tmp_path / "other", "pieces"))
    for folder in (out, tmp_path / "fresh"):
        qr.save(other, folder, format=format)
    assert files(out) == files(tmp_path / "fresh") | own


@pytest.mark.parametrize("shard_size", ["1GB", "20KB"])
def test_float_weights_are_never_replaced_by_quantized_ones(shard_size, source, out, tmp_path):
    float_folder(out, max_shard_size=shard_size)
    qr.save(tiny(), ours := tmp_path / "ours", max_shard_size=shard_size)
    model = quantized(source)
    for folder in (source, out, ours):
        assert_refused(lambda: qr.save(model, folder), folder, "float weights")  # noqa: B023
        assert_refused(lambda: model.save_pretrained(folder), folder, "float weights")  # noqa: B023


def test_a_damaged_save_is_replaced_but_not_what_is_left_of_a_float_model(source, out):
    qr.save(model := quantized(source), out)
    (out / "model.safetensors").write_bytes(b"cut")
    qr.save(model, out)
    config = (out / "config.json").read_bytes()
    (out / "model.safetensors").unlink()
    min(float_folder(out, max_shard_size="20KB").glob("model-*")).unlink()
    (out / "config.json").write_bytes(config)
    assert_refused(lambda: qr.save(model, out), out, "model-0")


def test_the_command_refuses_that_before_it_works(source, out, monkeypatch, capsys):
    monkeypatch.delattr("qruntime._frontend.StoredModel.load_converting")
    assert main(["quantize", str(source), "--scheme", "w8a8", "-o", str(float_folder(out))]) == 1
    assert "float weights" in capsys.readouterr().err


def test_a_float_model_replaces_its_own_source_and_no_other_model(source, out):
    assert_refused(lambda: qr.save(qr.load(source), out), float_folder(out), "another model")
    qr.save(qr.load(source), source)
    assert qr.load_tokenizer(source).chat_template.keys() == {"default", "tool_use"}


@pytest.mark.parametrize(
    ("names", "cause"),
    [
        (["config.json"], "not this model's"),
        (["config.json", "pytorch_model.bin"], "may describe pytorch_model.bin"),
        (["model.safetensors"], "cannot be told"),
        (["special_tokens_map.json"], "another tokenizer"),
        (["additional_chat_templates/notes.txt"], "among the chat templates"),
    ],
)
def test_a_file_that_no_save_wrote_is_not_overwritten(names, cause, source, out):
    for name in names:
        (out / name).parent.mkdir(exist_ok=True)
        (out / name).write_text('{"mine": 1}')
    assert_refused(lambda: qr.save(quantized(source), out), out, cause)


@pytest.mark.parametrize("is_saved_before", [False, True])
def test_the_users_own_version_of_the_tokenizer_stays(is_saved_before, source, out, tmp_path):
    model, own = quantized(source), qr.load_tokenizer(source)
    if is_saved_before:
        qr.save(model, out)
    own.add_tokens(["<tool>"])
    own.save_pretrained(out)
    qr.save(model, out)
    assert "<tool>" in qr.load_tokenizer(out).get_vocab()
    other = quantized(float_folder(tmp_path / "other", "pieces"))
    assert_refused(lambda: qr.save(other, out), out, "another tokenizer")


def test_so_does_the_users_version_of_the_processor(source, out):
    (source / "preprocessor_config.json").write_text('{"size": 224}')
    (out / "preprocessor_config.json").write_text('{"size": 384}')
    for _ in range(2):
        qr.save(quantized(source), out)
        assert (out / "preprocessor_config.json").read_text() == '{"size": 384}'


def test_the_command_keeps_no_other_template_for_the_same_tokens(source, out, tmp_path):
    quantized(source).save_pretrained(out)
    qr.load_tokenizer(source).save_pretrained(out)
    other = float_folder(tmp_path / "other", templates="{{ messages }}")
    assert main(["quantize", str(other), "--scheme", "int8", "--method", "round", "-o", str(out)]) == 0
    assert qr.load_tokenizer(out).chat_template == "{{ messages }}"


def test_a_save_that_lists_no_files_is_replaced_with_its_tokenizer(source, out, tmp_path):
    quantized(source).save_pretrained(out)
    qr.load_tokenizer(source).save_pretrained(out)
    other = quantized(float_folder(tmp_path / "other", "pieces"))
    for folder in (out, tmp_path / "fresh"):
        qr.save(other, folder)
    assert files(out) == files(tmp_path / "fresh")


def test_a_header_cannot_claim_other_files(source, out, tmp_path):
    qr.save(model := quantized(source), out)
    for file in (out / "notes.txt", tmp_path / "thesis.txt"):
        file.write_text("mine")
    claims = dict.fromkeys(("notes.txt", "../thesis.txt"), hashlib.sha256(b"mine").hexdigest())
    rewrite(out / "model.safetensors", lambda tensors: None, qruntime_files=json.dumps(claims))
    qr.save(model, out)
    assert (out / "notes.txt").exists() and (tmp_path / "thesis.txt").exists()


@posix_only
@pytest.mark.parametrize(
    "link",
    [".qruntime-save", ".qruntime-save/old", ".qruntime-save/new", "additional_chat_templates", "tokenizer.json"],
)
def test_no_link_leads_a_load_or_a_save_outside(link, source, out, tmp_path):
    qr.save(model := quantized(source), out)
    (work := out / ".qruntime-save").mkdir()
    for name in ("old", "new"):
        (work / name).mkdir()
    (work / "journal.json").write_text('{"added": ["../documents/thesis.txt"]}')
    (documents := tmp_path / "documents").mkdir()
    shutil.move(out / link, target := documents / "linked")
    (out / link).symlink_to(target)
    ((target if link.startswith(".") else documents) / "thesis.txt").write_text("the only copy")
    outside, inside = files(documents), files(out)
    assert_same_weights(qr.load(out), model)
    assert files(out) == inside
    qr.save(quantized(float_folder(tmp_path / "other", "pieces", {"default": "{{ 1 }}", "tool_use": "{{ 2 }}"})), out)
    assert files(documents) == outside


@posix_only
def test_a_link_does_not_carry_a_private_file_into_the_save(source, out, tmp_path):
    (tmp_path / "secret").write_text("private")
    (source / "LICENSE").symlink_to(tmp_path / "secret")
    with pytest.raises(qr.CheckpointError, match="LICENSE is a link"):
        qr.save(quantized(source), out)


def test_a_gguf_save_replaces_its_earlier_splits_and_no_others(source, out):
    model = quantized(source)
    qr.save(model, out / "model-b.gguf", max_shard_size="60KB")
    others = set(os.listdir(out))
    for size in (None, "30KB", "60KB", None):
        model.model.norm.weight.data += 1
        qr.save(model, out / "model.gguf", max_shard_size=size)
        names = sorted(set(os.listdir(out)) - others)
        assert names[-1] == ("model.gguf" if size is None else f"model-{len(names):05}-of-{len(names):05}.gguf")
        assert torch.equal(qr.load(out / "model.gguf").model.norm.weight, model.model.norm.weight)
    assert others < set(os.listdir(out))


@pytest.mark.parametrize("size", [None, "60KB"])
def test_a_float_gguf_file_is_never_replaced_by_a_quantized_one(size, out):
    file = exported(tiny(), out / "model.gguf", max_shard_size=size)
    assert_refused(lambda: exported(tiny("llama", "int8-g32"), file), out, "float weights")


@pytest.mark.parametrize("size", [None, "60KB"])
def test_nor_is_one_that_we_cannot_read(size, out):
    exported(tiny(), out / "model.gguf", max_shard_size=size)
    with max(out.glob("*.gguf")).open("r+b") as stream:
        stream.write(b"GGUF" + (3).to_bytes(4, "big"))
    assert_refused(lambda: exported(tiny("llama", "int8-g32"), out / "model.gguf"), out, "float weights.*big-endian")


def test_a_gguf_name_means_gguf(source, out):
    assert main(["quantize", str(source), "--scheme", "int8-g32", "--method", "round", "-o", str(out / "a.GGUF")]) == 0
    assert (out / "a.GGUF").read_bytes().startswith(b"GGUF")
    with pytest.raises(ValueError, match="names a GGUF file"):
        qr.save(tiny(), out / "b.gguf", format="compressed-tensors")
    assert_refused(lambda: qr.save(qr.load(source), source / "config.json", format="gguf"), source, "not a GGUF file")


@posix_only
@pytest.mark.parametrize("missing", [1, 100, 5000])
def test_a_short_write_is_an_error(missing, source, out):
    import resource

    qr.save(model := quantized(source), file := out / "model.gguf")
    old, limits = files(out), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (file.stat().st_size - missing, limits[1]))
    try:
        with pytest.raises(OSError, match="too large"):
            qr.save(model, file)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert files(out) == old


def test_a_pickled_source_is_spared_too(source):
    model = tf.AutoModelForCausalLM.from_pretrained(source)
    (source / "model.safetensors").rename(source / "pytorch_model.bin")
    qr.quantize_model(model, "int8", method="round")
    assert_refused(lambda: qr.save(model, source), source, "pytorch_model.bin")
