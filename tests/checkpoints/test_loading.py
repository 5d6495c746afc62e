"""Loading in threads, and from a folder that holds two checkpoints."""

import os
import shutil
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import qruntime as qr
from tests.checkpoints.helpers import float_model, output, quantized_model

INDEX = "model.safetensors.index.json"


@pytest.mark.parametrize("name", ["llama", "dit"])
def test_each_thread_gets_the_dtype_that_it_asked_for(name, tmp_path):
    qr.save(quantized_model(name)[0], tmp_path)
    dtypes = [torch.float32, torch.bfloat16, torch.float16]
    together = threading.Barrier(len(dtypes))

    def load(dtype):
        together.wait(60)
        return {weight.dtype for weight in qr.load(tmp_path, dtype=dtype).parameters()}

    with ThreadPoolExecutor(len(dtypes)) as pool:
        assert list(pool.map(load, dtypes * 3)) == [{dtype} for dtype in dtypes * 3]
    assert torch.get_default_dtype() == torch.float32
    assert not torch.nn.Linear(2, 2).weight.is_meta


@pytest.fixture
def two(tmp_path):
    """The outputs of the two checkpoints in one folder, and their inputs."""
    (whole, inputs), (sharded, _) = quantized_model("llama"), quantized_model("llama")
    qr.save(sharded, tmp_path, max_shard_size="20KB")
    qr.save(whole, tmp_path / "whole")
    shutil.move(tmp_path / "whole/model.safetensors", tmp_path)
    return {"model.safetensors": output(whole, inputs), INDEX: output(sharded, inputs)}, inputs


@pytest.mark.parametrize(("older", "newer"), [("model.safetensors", INDEX), (INDEX, "model.safetensors")])
def test_the_newer_of_two_checkpoints_is_read(older, newer, two, tmp_path):
    outputs, inputs = two
    os.utime(tmp_path / older, (0, 0))
    with pytest.warns(UserWarning, match=f"two checkpoints: {newer} is read"):
        assert torch.equal(output(qr.load(tmp_path), inputs), outputs[newer])
    with warnings.catch_warnings(action="error"):
        assert torch.equal(output(qr.load(tmp_path / older), inputs), outputs[older])


def test_from_pretrained_tells_of_two_checkpoints(two, tmp_path):
    with pytest.warns(UserWarning, match="two checkpoints: model.safetensors is read"):
        type(float_model("llama")[0]).from_pretrained(tmp_path)


def test_an_index_whose_shards_are_gone_is_no_rival(two, tmp_path):
    outputs, inputs = two
    os.utime(tmp_path / "model.safetensors", (0, 0))
    for shard in tmp_path.glob("model-*"):
        shard.unlink()
    with warnings.catch_warnings(action="error"):
        assert torch.equal(output(qr.load(tmp_path), inputs), outputs["model.safetensors"])
