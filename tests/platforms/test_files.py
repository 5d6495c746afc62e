"""Where Windows differs: locks, open files, paths and encodings. `make check-windows` runs these under wine too."""

import io
import json
import os
import shutil
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import qruntime as qr
from qruntime._checkpoints.files import atomic
from qruntime._cli import doctor
from qruntime._cli.main import main

windows_only = pytest.mark.skipif(sys.platform != "win32", reason="other systems move open files")


def layers():
    return nn.Sequential(nn.Linear(32, 16))


def saved(folder):
    model = layers()
    qr.quantize_model(model, "w8a16")
    qr.save(model, folder)
    return model[0].weight.dequantize()


def loaded(folder):
    return qr.load_into(layers(), folder)[0].weight.dequantize()


def test_a_second_writer_waits_for_the_first(tmp_path):
    with ThreadPoolExecutor(1) as pool:
        with atomic.staged(tmp_path, lambda name: False) as new:
            (new / "notes.txt").write_text("first")
            second = pool.submit(saved, tmp_path)
            with pytest.raises(TimeoutError):
                second.result(0.5)
        assert torch.equal(second.result(), loaded(tmp_path))
    assert sorted(os.listdir(tmp_path)) == ["config.json", "model.safetensors", "notes.txt"]


@windows_only
def test_an_open_file_is_named_and_nothing_is_lost(tmp_path):
    weight = saved(tmp_path)
    with (tmp_path / "model.safetensors").open("rb"), pytest.raises(PermissionError, match="has open") as error:
        saved(tmp_path)
    assert "model.safetensors" in str(error.value)
    assert torch.equal(loaded(tmp_path), weight) and len(os.listdir(tmp_path)) == 2


@windows_only
def test_a_save_outlasts_a_brief_reader(tmp_path, monkeypatch):
    saved(tmp_path)
    monkeypatch.setattr(atomic, "_SECONDS_BETWEEN_TRIES", (0.1,) * 300)
    threading.Timer(1, (tmp_path / "model.safetensors").open("rb").close).start()
    assert torch.equal(saved(tmp_path), loaded(tmp_path))


def test_an_old_file_that_cannot_be_deleted_blocks_no_later_save(tmp_path, monkeypatch):
    def sparing_files(folder, ignore_errors):
        for path in filter(os.path.isdir, list(folder.glob("*"))):
            if not os.listdir(path):
                path.rmdir()

    with monkeypatch.context() as patch:
        patch.setattr(shutil, "rmtree", sparing_files)
        for _ in range(3):
            assert torch.equal(saved(tmp_path), loaded(tmp_path))
    saved(tmp_path)
    assert not (tmp_path / atomic.WORK).exists()


def test_a_folder_may_have_spaces_and_any_letters(tmp_path):
    folder = tmp_path / "my models" / "модель 模型"
    assert torch.equal(saved(folder), loaded(str(folder)))


@pytest.mark.parametrize("shard", ["/w.safetensors", r"\w.safetensors", "C:w.safetensors", r"..\w.safetensors"])
def test_a_shard_outside_the_folder_is_refused_in_either_spelling(tmp_path, shard):
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"w": shard}}))
    with pytest.raises(qr.CheckpointError, match="outside the folder"):
        loaded(tmp_path)


def test_output_is_utf8_whatever_the_code_page(monkeypatch):
    monkeypatch.setattr(doctor, "show", lambda result: "naïve 模型 🙂")
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(written := io.BytesIO(), "cp1252", write_through=True))
    assert main(["doctor"]) == 0
    assert written.getvalue().decode().strip() == "naïve 模型 🙂"
