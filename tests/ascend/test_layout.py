import itertools

import pytest
import torch

import qruntime as qr
from qruntime._ops.convert import repack
from qruntime_ascend import make_backend
from tests.cuda.unwritten import assert_all_is_written


@pytest.fixture(autouse=True)
def _in_the_ascend_layout():
    """Holding a weight takes no vendor op."""
    with qr.use_backend(make_backend("cpu")):
        yield


def held(format, *shape):
    with qr.use_backend("reference"):
        source = qr.quantize(torch.randn(shape), format)
    q = qr.QTensor.from_codes(source.codes, source.scale, format, offset=source.offset)
    assert q._contents.packed.encoding.layout.startswith("ascend-") and torch.equal(q.codes, source.codes)
    return q


def test_int4_words_hold_eight_outputs_with_the_first_lowest():
    codes = torch.tensor([[1], [-1], [2], [-8], [7], [0], [3], [4]], dtype=torch.int8)
    words = qr.QTensor.from_codes(codes, 1.0, "int4")._contents.packed.parts[0]
    assert words.dtype == torch.int32 and words.tolist() == [[0x430782F1]]


@pytest.mark.parametrize(
    ("format", "shape"),
    [
        *itertools.product(["int8", "uint8", "int4", "uint4-g32"], [(13, 71), (3, 13, 71), (1, 13, 71), (3, 32, 64)]),
        *itertools.product(["uint1", "int3-g32", "uint5", "int7"], [(13, 71), (3, 32, 64)]),
        ("uint8-g32", (13, 71)),
        ("uint4-g96", (3, 13, 200)),
    ],
)
def test_selected_rows_and_matrices_are_those_of_the_whole(format, shape):
    q, index = held(format, *shape), torch.tensor([12, 0, 5, 5]) % shape[0]
    assert torch.equal(q.index_select(0, index).dequantize(), q.dequantize()[index])
    if len(shape) == 2:
        assert torch.equal(torch.nn.functional.embedding(index, q), q.dequantize()[index])


@pytest.mark.parametrize("format", ["uint2-g32", "int3", "uint4-g96", "int4", "int6-g32", "uint7", "int8"])
@pytest.mark.parametrize("shape", [(13, 71), (3, 13, 200), (3, 16, 64)])
def test_padding_does_not_depend_on_what_the_memory_held(format, shape):
    if format == "int6-g32" and len(shape) == 3:
        shape = shape[1:]
    assert_all_is_written(lambda: held(format, *shape))


def test_the_first_layout_keeps_its_arrangement():
    """Exported programs carry its name, also for the weights that now get the other."""
    codes, scale = torch.arange(-64, 64, dtype=torch.int8).view(2, 64), torch.tensor([[1.0, 2.0], [3.0, 4.0]])
    packed = qr.QTensor.from_codes(codes, scale, "int8-g32")._contents.packed
    first = repack(packed, "ascend-nd")
    assert packed.encoding.layout == "ascend-v2"
    assert [part.tolist() for part in first.parts] == [codes.tolist(), scale.T.tolist(), scale.T.tolist()]
    assert all(map(torch.equal, repack(first).parts, (codes, scale)))


@pytest.mark.parametrize(
    ("format", "stack", "bits"),
    [("int4-g128", (), 4.125), ("int4-g128", (2,), 4.25), ("uint4-g64", (), 5), ("uint4-g64", (2,), 5)],
)
def test_bits_per_weight_are_as_documented(format, stack, bits):
    q = held(format, *stack, 16, 256)
    assert q.nbytes * 8 / q.numel() == bits
