"""`save_pretrained`, `get_memory_footprint` and diffusers' group offloading, on quantized models."""

import copy
import gc
import os
import sys
import weakref
from unittest import mock

import pytest
import torch
from diffusers.hooks import apply_group_offloading

import qruntime as qr
from tests.checkpoints.helpers import add_extras, files, float_model, formats, output, quantized_model

both_libraries = pytest.mark.parametrize("name", ["llama", "dit"])


@both_libraries
@pytest.mark.skipif(sys.platform == "win32", reason="needs resource limits")
def test_a_failed_save_leaves_the_previous_checkpoint(name, tmp_path):
    import resource

    quantized_model(name, "int8")[0].save_pretrained(tmp_path, max_shard_size="20KB")
    model, _ = quantized_model(name)
    old, limits = files(tmp_path), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (3000, limits[1]))
    try:
        with pytest.raises(Exception, match="too large"):
            copy.deepcopy(model).save_pretrained(save_directory=tmp_path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert files(tmp_path) == old


@both_libraries
@pytest.mark.parametrize("variant", [None, "small"])
def test_a_save_replaces_its_own_variant_and_nothing_else(name, variant, tmp_path):
    model, inputs = quantized_model(name)
    model.save_pretrained(tmp_path, variant="other", max_shard_size="20KB")
    (tmp_path / "notes.txt").write_text("mine")
    kept = set(os.listdir(tmp_path))
    for size in ("1GB", "20KB", "1GB"):
        model, inputs = quantized_model(name)
        model.save_pretrained(tmp_path, variant=variant, max_shard_size=size)
        loaded = type(model).from_pretrained(tmp_path, variant=variant)
        assert torch.equal(output(loaded, inputs), output(model, inputs))
    assert kept < set(os.listdir(tmp_path)) and len(os.listdir(tmp_path)) == len(kept) + 1


def test_an_adapter_or_another_rank_leaves_the_weights(tmp_path):
    import peft

    model, _ = quantized_model("llama")
    model.save_pretrained(tmp_path)
    old = files(tmp_path)
    model.save_pretrained(tmp_path, is_main_process=False, max_shard_size="20KB")
    assert files(tmp_path) == old
    model.add_adapter(peft.LoraConfig(target_modules=["q_proj"]))
    model.save_pretrained(tmp_path)
    assert files(tmp_path).items() > old.items()


def test_a_push_is_named_after_the_folder(tmp_path, monkeypatch):
    from diffusers.models import modeling_utils

    model, _ = quantized_model("dit")
    for name in ("create_repo", "load_or_create_model_card", "populate_model_card"):
        monkeypatch.setattr(modeling_utils, name, mock.MagicMock())
    uploaded = []
    model._upload_folder = lambda folder, *arguments, **options: uploaded.extend(os.listdir(folder))
    model.save_pretrained(tmp_path / "my-model", push_to_hub=True)
    assert modeling_utils.create_repo.call_args.args == ("my-model",)
    assert sorted(uploaded) == sorted(os.listdir(tmp_path / "my-model")) != []


@both_libraries
def test_the_footprint_is_the_real_bytes(name):
    model, _ = float_model(name)
    before, buffers = model.get_memory_footprint(return_buffers=False), sum(b.nbytes for b in model.buffers())
    report = qr.quantize_model(model, "w4a8", method="round")
    assert (before, model.get_memory_footprint(False)) == (report.bytes_before, report.bytes_after)
    assert model.get_memory_footprint() == report.bytes_after + buffers


@both_libraries
def test_a_deleted_model_is_freed_at_once(name):
    model = copy.deepcopy(quantized_model(name)[0])
    gc.disable()
    try:
        alive = weakref.ref(model)
        del model
        assert alive() is None
    finally:
        gc.enable()


@pytest.mark.parametrize(
    ("name", "scheme", "level"),
    [("unet", "w4a8", "block_level"), ("unet", "nvfp4", "leaf_level"), ("gpt2", "fp8-b16x16", "block_level")],
)
@pytest.mark.parametrize("to_disk", [False, True])
def test_group_offloading(name, scheme, level, to_disk, tmp_path):
    model, inputs = quantized_model(name, scheme)
    if scheme == "w4a8":
        add_extras(model.time_embedding.linear_1)
    right, before = output(model, inputs), formats(model)
    folder = str(tmp_path) if to_disk else None
    apply_group_offloading(model, "cpu", offload_type=level, num_blocks_per_group=1, offload_to_disk_path=folder)
    for mode in (torch.no_grad, torch.inference_mode, torch.no_grad):
        with mode():
            assert torch.equal(output(model, inputs), right)
    assert formats(model) == before
    assert any(tmp_path.glob("qruntime_*")) == to_disk


def test_an_offload_folder_serves_another_scheme_too(tmp_path):
    original, inputs = float_model("unet")
    for scheme in ("int4-g16", "nf4-g16"):
        qr.quantize_model(model := copy.deepcopy(original), scheme)
        right = output(model, inputs)
        model.enable_group_offload(torch.device("cpu"), offload_type="leaf_level", offload_to_disk_path=str(tmp_path))
        assert torch.equal(output(model, inputs), right)
