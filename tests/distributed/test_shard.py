import pytest
import torch

import qruntime as qr
from qruntime.distributed import shard

FORMATS = ["int8", "int8-tensor", "int3-g32", "uint4-g64", "uint5-g7", "fp8-b16x32", "fp8-expert", "nf4", "nvfp4"]


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize(("shape", "dim"), [((50, 203), 0), ((50, 203), -1), *(((4, 50, 203), d) for d in range(3))])
@pytest.mark.parametrize("transposed", [False, True])
def test_the_pieces_hold_exactly_the_values_of_the_whole(format, shape, dim, transposed):
    whole = qr.quantize(torch.randn(shape), format)
    whole = whole.mT if transposed else whole
    pieces = [shard(whole, dim, rank, 3) for rank in range(3)]
    assert all(isinstance(piece, qr.QTensor) and piece.format == whole.format for piece in pieces)
    assert torch.equal(torch.cat([piece.dequantize() for piece in pieces], dim), whole.dequantize())
    assert torch.equal(torch.cat([piece.codes.float() for piece in pieces], dim), whole.codes.float())


@pytest.mark.parametrize("format", ["int8", "uint4-g64"])
@pytest.mark.parametrize("dim", [0, 1, 2])
def test_a_piece_does_not_keep_the_whole_alive(format, dim):
    whole = qr.quantize(torch.randn(4, 128, 512), format)
    parts = shard(whole, dim, 1, 2)._contents.packed.parts
    assert sum(part.untyped_storage().nbytes() for part in parts) <= 0.51 * whole.nbytes


def test_cuts_fall_on_groups_and_on_multiple_of():
    q = qr.quantize(torch.randn(8, 330), "int4-g64")
    assert [shard(q, 1, rank, 2).shape[1] for rank in range(2)] == [192, 138]
    assert [shard(q, 1, rank, 2, multiple_of=128).shape[1] for rank in range(2)] == [256, 74]
    assert shard(torch.arange(5), 0, 1, 2).tolist() == [3, 4]


@pytest.mark.parametrize(
    ("arguments", "error", "cause"),
    [
        ((1, 0, 3), ValueError, "multiples of 64, is too small for 3 ranks"),
        ((2, 0, 2), ValueError, "has no dim 2"),
        ((0, 2, 2), ValueError, "rank 2 of 2"),
        ((0, 0, 0), ValueError, "rank 0 of 0"),
        (("rows", 0, 2), TypeError, "dim must be an int"),
    ],
)
def test_bad_arguments(arguments, error, cause):
    with pytest.raises(error, match=cause):
        shard(qr.quantize(torch.randn(8, 128), "int4-g64"), *arguments)
