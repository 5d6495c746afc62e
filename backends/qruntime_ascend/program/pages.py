"""KV pages as the vendor's attention reads them.

It reads whole pages and hides the unwritten places with a mask. A NaN there would still reach the result, so every
page starts as zeros.
"""

from typing import TypeGuard

import torch
from torch import Tensor

from qruntime._program import PAGE, KVCache, Pages, State, Store
from qruntime_ascend.limits import HALF_DTYPES

_DIM_MULTIPLE, _MAX_DIM = 16, 512


def has_split_pages(state: State, dtype: torch.dtype) -> TypeGuard[KVCache]:
    if not isinstance(state, KVCache) or dtype not in HALF_DTYPES:
        return False
    return state.key_dim == state.value_dim <= _MAX_DIM and state.key_dim % _DIM_MULTIPLE == 0


class SplitPages(Pages):
    """`[2, pages, PAGE, heads, dim]`: all the keys, and then all the values."""

    def __init__(self, state: KVCache, count: int, dtype: torch.dtype, device: torch.device) -> None:
        self.state = state
        self.tensor = torch.zeros(2, count, PAGE, state.heads, state.key_dim, dtype=dtype, device=device)

    @property
    def items(self) -> Tensor:
        return self.tensor.transpose(0, 1)

    def parts(self) -> list[tuple[Tensor, Tensor | None]]:
        return [(part, None) for part in self.tensor]


class ClearingStore(Store):
    """One sequence that has overflowed must not spoil the next one that gets its pages."""

    def prepare_for_reuse(self, states: list[State], number: int) -> None:
        for memory in map(self.memories.__getitem__, states):
            if isinstance(memory, SplitPages):
                memory.items[number].zero_()
