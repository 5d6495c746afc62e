"""The KV pages in int16, which Python reads and writes when a cache is shown to transformers or taken from it."""

import pytest
import torch

from qruntime._program import PAGE, KVCache
from qruntime_cpu.states import PairedPages


@pytest.mark.parametrize("size", [1e-20, 1, 1e20])
@pytest.mark.parametrize("dims", [(64, 64), (21, 5), (576, 512)])
def test_int16_pages_keep_twelve_bits_of_any_size(dims, size):
    pages = PairedPages(KVCache(layer=0, heads=3, key_dim=dims[0], value_dim=dims[1]), 4, torch.int16)
    table, positions = (3, 1), range(PAGE - 3, PAGE + 4)
    written = [torch.randn(len(positions), 3, dim) * size for dim in dims]
    pages.write(table, positions.start, *written)
    for found, expected in zip(pages.read(table, positions), written, strict=True):
        assert ((found - expected).abs() <= expected.abs().amax(2, keepdim=True) / 2**12).all()
