"""Each quantized type, against the gguf package's own dequantizer."""

import itertools

import numpy as np
import pytest
import torch
from torch import nn

import qruntime as qr
from qruntime._checkpoints.gguf import unpacking
from qruntime._checkpoints.gguf.bit_planes import read_in_numpy
from qruntime._checkpoints.gguf.blocks import LAYOUTS
from qruntime._checkpoints.gguf.codebooks import CODEBOOK_READERS
from qruntime._checkpoints.gguf.packing import choose_type, pack
from qruntime._tensor.qtensor import canonical
from qruntime_cpu import _native
from qruntime_cpu.bit_planes import read_bit_planes
from tests.checkpoints.gguf.files import random_blocks, values_of, write

pytestmark = pytest.mark.filterwarnings("ignore:.*are widened")
TYPES = [type for type in unpacking.READABLE if type != "Q1_0"]  # The package cannot dequantize that one.


def loaded(tensor, shape, folder):
    with torch.device("meta"):
        layer = nn.Linear(shape[1], shape[0], bias=False)
    return qr.load_into(layer, write(folder / "layer.gguf", {"weight": tensor})).weight


def unpacked(tensor, shape):
    return unpacking.unpack(tensor[1], torch.from_numpy(tensor[0]), shape)


@pytest.mark.parametrize("size", [2**-9, None], ids=["usual", "every size"])
@pytest.mark.parametrize("type", TYPES)
def test_a_type_opens_bit_for_bit_and_runs_on_the_native_kernels(type, size, tmp_path, monkeypatch):
    monkeypatch.setattr(unpacking, "CHUNK_VALUES", 1024)
    tensor = random_blocks(type, shape := (37, 768), size)
    weight, expected = loaded(tensor, shape, tmp_path), values_of(tensor)
    assert isinstance(weight, qr.QTensor)
    found = weight.dequantize()
    assert torch.equal(found, expected)
    if not type.startswith("TQ"):  # Their zeros are sums here, so they have lost their signs.
        assert torch.equal(found.view(torch.int32), expected.view(torch.int32))
    if size:
        x = torch.randn(3, 768)
        assert weight.input_format == qr.Format.parse("int8-g32")
        assert qr.explain(x, weight, input_format=weight.input_format).backend == "cpu"
        exact = qr.quantize(x, "int8-g32").dequantize().double() @ expected.double().T
        assert (nn.functional.linear(x, weight) - exact).norm() < 1e-5 * exact.norm()


@pytest.mark.parametrize("type", LAYOUTS)
def test_the_kernel_reads_bit_planes_as_numpy_does(type, monkeypatch):
    calls, kernel = [], _native.read_bit_planes
    monkeypatch.setattr(_native, "read_bit_planes", lambda *arguments: calls.append(kernel(*arguments)))
    tensor = random_blocks(type, shape := (67, 768))
    found = unpacked(tensor, shape)
    assert calls
    monkeypatch.setattr(torch.ops.qruntime, "read_bit_planes", read_in_numpy)
    pairs = zip(found.parts, unpacked(tensor, shape).parts, strict=True)
    assert all(torch.equal(one.view(torch.uint8), other.view(torch.uint8)) for one, other in pairs)


def test_the_kernel_refuses_a_plane_outside_its_block():
    with pytest.raises(ValueError, match="blocks of 18"):
        read_bit_planes(torch.zeros(1, 18, dtype=torch.uint8), 32, [3], [4], [16], 4)


def test_one_bit_weights(tmp_path):
    data = np.hstack([np.float16([[0.25]]).view(np.uint8), np.uint8([[0b101, *[0] * 14, 0b10000000]])])
    expected = torch.full((1, 128), -0.25).index_fill(1, torch.tensor([0, 2, 127]), 0.25)
    assert torch.equal(loaded((data, "Q1_0"), (1, 128), tmp_path).dequantize(), expected)


@pytest.mark.parametrize("type", LAYOUTS)
def test_a_type_takes_little_more_than_its_bytes_and_is_written_back_as_it_was(type, tmp_path):
    data, _ = tensor = random_blocks(type, shape := (32, 1024))
    weight = loaded(tensor, shape, tmp_path)
    assert weight.nbytes <= 1.1 * data.nbytes
    assert choose_type(canonical(weight)) == (type, False)
    written = pack(canonical(weight), type).reshape(data.shape)
    assert torch.equal(values_of((written, type)), values_of(tensor))
    assert type == "MXFP4" or np.array_equal(written, data)  # That type has two codes for zero.


@pytest.mark.parametrize("type", CODEBOOK_READERS)
def test_loading_says_how_far_a_codebook_type_widens(type, tmp_path):
    tensor = random_blocks(type, shape := (32, 1024))
    with pytest.warns(UserWarning, match=rf"{type} are widened.* \d\.\dx") as caught:
        weight = loaded(tensor, shape, tmp_path)
    said = float(str(caught[0].message).rpartition(" ")[2].removesuffix("x"))
    assert 0.8 * said < weight.nbytes / tensor[0].nbytes < said + 0.05


def test_any_two_types_have_a_common_format_that_changes_no_value():
    tensors = {type: random_blocks(type, (2, 3, 256), 2**-9) for type in TYPES}
    for pair in itertools.combinations(tensors.values(), 2):
        pieces = unpacking.in_one_format([unpacked(tensor, (2, 3, 256)) for tensor in pair])
        assert pieces[0].format == pieces[1].format
        for piece, tensor in zip(pieces, pair, strict=True):
            assert torch.equal(piece.to_quantized().values(), values_of(tensor)), [type for _, type in pair]


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("type", [type for type in TYPES if not type.endswith("FP4")])
def test_any_bytes_at_all_are_blocks(type):
    """Their scales may be infinite or NaN, and then give no finite weight."""
    data = np.random.default_rng(1).integers(0, 256, random_blocks(type, (256, 256))[0].shape, np.uint8)
    found, expected = unpacked((data, type), (256, 256)).to_quantized().values(), values_of((data, type))
    assert torch.equal(found.isfinite(), expected.isfinite())
    assert torch.equal(found[expected.isfinite()], expected[expected.isfinite()])
