"""What is saved does not depend on what the memory held before, in padded layouts either."""

import contextlib
import pickle

import numpy as np
import pytest
import torch
from torch import nn

import qruntime as qr
from tests.checkpoints.gguf.models import exported, tiny
from tests.checkpoints.helpers import files, quantized_model


@contextlib.contextmanager
def new_memory_holding(byte):
    def filled(allocate):
        def allocate_filled(*arguments, **options):
            made = allocate(*arguments, **options)
            if isinstance(made, np.ndarray) and not made.dtype.hasobject:
                made.reshape(-1).view(np.uint8)[:] = byte
            elif type(made) is torch.Tensor and made.is_cpu:
                made.untyped_storage().fill_(byte)
            return made

        return allocate_filled

    with pytest.MonkeyPatch.context() as patch:
        for owner, name in ((torch, "empty"), (torch, "empty_like"), (torch.Tensor, "new_empty"), (np, "empty")):
            patch.setattr(owner, name, filled(getattr(owner, name)))
        torch.manual_seed(0)
        yield


@pytest.mark.parametrize(
    "format", ["int2-g16", "uint3-g8", "uint4-g32", "int5", "int7-tensor", "int8-g32", "nf4", "mxfp4", "nvfp4"]
)
@pytest.mark.parametrize("shape", [(5, 21), (17, 70), (3, 7, 33)])
def test_ragged_weights(format, shape, tmp_path):
    def saved(byte):
        with new_memory_holding(byte):
            holder = nn.Module()
            holder.weight = nn.Parameter(q := qr.quantize(torch.randn(shape), format), requires_grad=False)
            qr.save(holder, tmp_path / str(byte))
            # Exported programs and shared memory hold the backend's own parts.
            parts = (*q._contents.packed.parts, *pickle.loads(pickle.dumps(q))._contents.packed.parts)
            return files(tmp_path / str(byte)), [part.flatten().view(torch.uint8).tolist() for part in parts]

    assert saved(0) == saved(0xA5)


@pytest.mark.parametrize("scheme", ["uint4-g32", "int5-g32", "int8-g32", "iq4", "mxfp4"])
def test_gguf_blocks(scheme, tmp_path):
    def saved(byte):
        with new_memory_holding(byte):
            return exported(tiny("llama", scheme, num_hidden_layers=1), tmp_path / f"{byte}.gguf").read_bytes()

    assert saved(0) == saved(0xA5)


def test_a_model_whose_weights_are_on_the_disk_is_refused(tmp_path):
    from diffusers.hooks import apply_group_offloading

    model, _ = quantized_model("dit")
    cpu = torch.device("cpu")
    apply_group_offloading(model, cpu, cpu, "leaf_level", offload_to_disk_path=str(tmp_path / "offload"))
    for save in (lambda folder: qr.save(model, folder), model.save_pretrained):
        with pytest.raises(ValueError, match="offloaded to the disk"):
            save(tmp_path / "out")
