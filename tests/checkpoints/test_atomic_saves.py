"""However a save ends, the folder holds a whole checkpoint."""

import errno
import itertools
import os
import shutil
import signal
import sys

import pytest
import torch

import qruntime as qr
from qruntime._checkpoints.files.atomic import staged
from qruntime._checkpoints.files.source import Source
from qruntime._checkpoints.loader import Checkpoint, Loader
from tests.checkpoints.helpers import Plain, files, output, quantized_model

posix_only = pytest.mark.skipif(sys.platform == "win32", reason="needs fork and resource limits")
STEPS = ("replace", "fsync", "unlink", "mkdir")


@pytest.fixture
def folder(tmp_path):
    """With an older checkpoint of several shards, and a file of the user's."""
    qr.save(quantized_model("plain", "int8")[0], tmp_path / "checkpoint", max_shard_size=700)
    (tmp_path / "checkpoint/notes.txt").write_text("mine")
    return tmp_path / "checkpoint"


def stop_at(monkeypatch, step, stop):
    """Call `stop` in place of the save's `step`-th change to the file system."""
    count = itertools.count()
    for name in STEPS:

        def counted(*arguments, real=getattr(os, name), **options):  # noqa: B008
            return stop() if next(count) == step else real(*arguments, **options)

        monkeypatch.setattr(os, name, counted)


def finished_save(model, folder):
    copy = shutil.copytree(folder, folder.with_name("finished"))
    qr.save(model, copy, max_shard_size=1500)
    return files(copy)


def visible(folder):
    return {name: content for name, content in files(folder).items() if not name.startswith(".")}


def test_a_save_replaces_the_old_shards_and_nothing_else(folder, monkeypatch):
    model, inputs = quantized_model("plain")
    monkeypatch.chdir(folder)
    qr.save(model, ".")
    assert sorted(os.listdir()) == ["config.json", "model.safetensors", "notes.txt"]
    assert torch.equal(output(qr.load_into(Plain(), folder), inputs), output(model, inputs))


def test_an_interrupt_at_any_step(folder, monkeypatch):
    model, _ = quantized_model("plain")
    old, new = files(folder), finished_save(model, folder)

    def interrupt():
        raise KeyboardInterrupt

    for step in itertools.count():
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            stop_at(patch, step, interrupt)
            qr.save(model, folder, max_shard_size=1500)
        if files(folder) != old:
            break
    assert step > len(old) + len(new) and visible(folder) == new


@posix_only
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_kill_at_any_step(folder, monkeypatch):
    model, inputs = quantized_model("plain", "int8-tensor")
    before = output(qr.load_into(Plain(), folder), inputs)
    old, new = files(folder), finished_save(model, folder)
    for step in itertools.count(step=3):
        if (child := os.fork()) == 0:
            try:
                stop_at(monkeypatch, step, lambda: os.kill(os.getpid(), signal.SIGKILL))
                qr.save(model, folder, max_shard_size=1500)
            finally:
                os._exit(0)
        os.waitpid(child, 0)
        left = files(folder)
        found = output(qr.load_into(Plain(), folder), inputs)
        assert files(folder) == left
        if not torch.equal(found, before):
            break
        with pytest.raises(ZeroDivisionError), staged(folder, lambda name: False):
            raise ZeroDivisionError
        assert files(folder) == old  # Even a save that fails moves the previous files back.
    assert step > len(old) + len(new) and visible(folder) == new
    qr.save(model, folder, max_shard_size=1500)
    assert files(folder) == new


@posix_only
@pytest.mark.parametrize("name", ["plain", "mixtral", "unet"])
def test_running_out_of_room(name, folder):
    import resource

    model, _ = quantized_model(name)
    old, limits = files(folder), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (3000, limits[1]))
    try:
        with pytest.raises(OSError) as replacing:
            qr.save(model, folder)
        with pytest.raises(OSError):
            qr.save(model, folder.with_name("fresh"))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert replacing.value.errno == errno.EFBIG and str(folder) in str(replacing.value)
    assert files(folder) == old and not folder.with_name("fresh").exists()


def test_what_cannot_be_saved_is_refused(folder):
    old = files(folder)
    with pytest.raises(ValueError, match="meta device"):
        qr.save(Plain().to("meta"), folder)
    with pytest.raises(TypeError, match="Module"):
        qr.save(Plain().state_dict(), folder)
    with pytest.raises(ValueError, match="shard size"):
        qr.save(Plain(), folder, max_shard_size="big")
    with pytest.raises(ValueError, match="unknown checkpoint format"):
        qr.save(Plain(), folder, format="onnx")
    with pytest.raises(NotADirectoryError):
        qr.save(Plain(), folder / "notes.txt")
    assert files(folder) == old


def test_a_load_notices_a_save_that_overtakes_it(tmp_path):
    qr.save(quantized_model("plain")[0], tmp_path)
    loader = Loader(Plain(), Checkpoint.of(Source(tmp_path)))
    qr.save(Plain(), tmp_path)
    with pytest.raises(qr.CheckpointError, match="changed while it was being read"):
        loader.load()
