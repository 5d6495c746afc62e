"""Slices and stacks hold exactly the values of what they were made from."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import save_file

import qruntime as qr
from qruntime._checkpoints.building import build_model
from qruntime._checkpoints.entry_checks import read_quantized
from qruntime._checkpoints.files.entries import Expected, PlainEntry, QuantizedEntry, QuantizedWeight
from qruntime._checkpoints.files.source import Source
from qruntime._checkpoints.fusing import join, split
from qruntime._checkpoints.loader import Checkpoint, Loader
from qruntime._quant import joining
from qruntime._quant.slicing import Slice, slice_packed
from qruntime._quant.transform import NO_TRANSFORM
from qruntime._tensor.qtensor import canonical, wrap
from tests.checkpoints.helpers import float_model, formats, output, quantized_model

FORMATS = ["int8", "int8-tensor", "fp8-b4x8", "fp8-b3x8", "int3", "uint5-g4", "int4-expert", "mxfp4-g8", "nvfp4-g8"]


def packed(format, *shape):
    return canonical(qr.quantize(torch.randn(shape), format))


def values(packed):
    return wrap(packed, torch.float32).dequantize()


@given(st.sampled_from(FORMATS), st.integers(0, 2), st.data())
def test_slices(format, axis, data):
    whole = packed(format, 3, 10, 27)
    side = (1, *(whole.format.block or (1, 1)))[axis]
    start = side * data.draw(st.integers(0, (whole.shape[axis] - 1) // side))
    part = Slice(axis, start, data.draw(st.integers(start + 1, whole.shape[axis])))
    assert torch.equal(values(slice_packed(whole, part)), values(whole)[part.index])


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("pieces", [1, 2])
def test_stacks(format, pieces):
    experts = [[packed(format, 8, 27) for _ in range(pieces)] for _ in range(3)]
    expected = torch.stack([torch.cat([values(matrix) for matrix in matrices]) for matrices in experts])
    joined = [joining.join([(matrix, NO_TRANSFORM) for matrix in matrices], -2) for matrices in experts]
    assert torch.equal(values(joining.stack(joined)[0]), expected)


@pytest.mark.parametrize("format", FORMATS)
def test_a_fused_projection_splits_and_joins(format, tmp_path):
    whole = packed(format, 15, 27)
    entry = QuantizedEntry("qkv", tmp_path, lambda expected: QuantizedWeight(whole))
    pieces = split(entry, dict.fromkeys("qkv", (5, 27)))
    assert torch.equal(values(read_quantized(pieces[1], Expected((5, 27))).packed), values(whole)[5:10])
    assert torch.equal(values(read_quantized(join("qkv", pieces), Expected((15, 27))).packed), values(whole))


def test_slices_of_a_stored_tensor(tmp_path):
    tensor = torch.randn(3, 4, 5)
    save_file({"t": tensor}, tmp_path / "model.safetensors")
    stored = Source(tmp_path)["t"]
    for index in [(), (slice(1, 2),), (slice(None), slice(1, 3)), (slice(1, 3), slice(None), slice(2, 4))]:
        assert torch.equal(stored.read(index), tensor[index])


@pytest.mark.parametrize("name", ["mixtral", "gpt_oss"])
def test_loading_a_slice_of_each_weight(name, tmp_path):
    model, _ = quantized_model(name, "uint4-g16")
    qr.save(model, tmp_path)
    loader = build_model(tmp_path, None, torch.device("cpu"))
    assert loader.formats() == {key: described[:2] for key, described in formats(model).items()}
    slices = {
        "model.layers.0.mlp.experts.gate_up_proj": (0, 1, 3),
        "model.layers.0.mlp.experts.down_proj": (1, 16, 48),
        "model.layers.1.mlp.experts.down_proj": (2, 16, 32),
        "model.layers.0.self_attn.o_proj.weight": (1, 32, 64),
        "model.norm.weight": (0, 5, 9),
    }
    loader.load(slices=slices)
    for key, part in slices.items():
        assert torch.equal(loader.model.get_parameter(key), (model.get_parameter(key) + 0)[Slice(*part).index])
    with pytest.raises(qr.CheckpointError, match="multiple of 16"):
        loader.read("model.layers.1.self_attn.o_proj.weight", part=Slice(1, 3, 20))


def per_expert_checkpoint(folder, format_of):
    """A float checkpoint, as a reader would list it if its experts were quantized."""
    source, dequantized, entries = Source(folder), {}, []
    for name, stored in source.tensors.items():
        if ".experts." in name and (format := format_of(name)):
            q = qr.quantize(stored.read(), format)
            dequantized[name] = q.dequantize()
            entries.append(QuantizedEntry(name, stored.file, lambda expected, q=q: QuantizedWeight(canonical(q))))
        else:
            dequantized[name] = stored.read()
            entries.append(PlainEntry.of(stored))
    return Checkpoint(source, entries, False), dequantized


@pytest.mark.parametrize("name", ["mixtral", "deepseek_v3"])
def test_quantized_experts_are_stacked(name, tmp_path):
    model, inputs = float_model(name)
    model.save_pretrained(tmp_path)
    checkpoint, dequantized = per_expert_checkpoint(tmp_path, lambda name: "fp8-b32x32")
    Loader(model, checkpoint).load()
    save_file(dequantized, tmp_path / "model.safetensors")
    twin = type(model).from_pretrained(tmp_path)
    assert formats(model) and all(
        torch.equal(model.get_parameter(key), twin.get_parameter(key)) for key in formats(model)
    )
    torch.testing.assert_close(output(model, inputs), output(twin, inputs), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(("odd_one", "cause"), [(None, "is float, but other pieces"), ("int4", "stored differently")])
def test_experts_that_differ_are_refused(odd_one, cause, tmp_path):
    model, _ = float_model("mixtral")
    model.save_pretrained(tmp_path)
    checkpoint, _ = per_expert_checkpoint(tmp_path, lambda name: odd_one if ".experts.2.w2" in name else "int8")
    with pytest.raises(qr.CheckpointError, match=cause):
        Loader(model, checkpoint).load()


def test_a_missing_expert_is_named(tmp_path):
    model, _ = float_model("mixtral")
    model.save_pretrained(tmp_path)
    checkpoint, _ = per_expert_checkpoint(tmp_path, lambda name: "int8")
    checkpoint.entries[:] = [entry for entry in checkpoint.entries if ".experts.2.w3" not in entry.name]
    with pytest.raises(qr.CheckpointError, match=r"expert 2 of .*gate_up_proj is missing"):
        Loader(model, checkpoint)


def test_experts_one_by_one_fill_our_own_module(tmp_path):
    shapes = {"gate_proj": (5, 8), "up_proj": (5, 8), "down_proj": (8, 5)}
    tensors = {f"experts.{e}.{name}.weight": torch.randn(shape) for e in range(11) for name, shape in shapes.items()}
    save_file(tensors, tmp_path / "model.safetensors")
    model = qr.load_into(torch.nn.ModuleDict({"experts": qr.nn.Experts(11, 8, 5)}), tmp_path)
    assert torch.equal(model.experts.gate_up[10, 5:], tensors["experts.10.up_proj.weight"])
    assert torch.equal(model.experts.down[2], tensors["experts.2.down_proj.weight"])
