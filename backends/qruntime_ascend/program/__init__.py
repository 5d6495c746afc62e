"""A whole model's program on the vendor's operators. Each rule here says which ops some of those run, and calls them.

Values pass between them in the model's dtype, the residual stream too, as in transformers.
"""

import functools

import torch

from qruntime._program import State, StateMemory
from qruntime._program.device import DeviceExecutor
from qruntime_ascend.limits import Chip
from qruntime_ascend.program.attention import attention
from qruntime_ascend.program.matmuls import linear, moe
from qruntime_ascend.program.pages import ClearingStore, SplitPages, has_split_pages
from qruntime_ascend.program.rows import glu, norm, router


class AscendExecutor(DeviceExecutor):
    least_table_width = 8  # Attention reads every page of a block table, so those are kept narrow.
    store_class = ClearingStore

    def __init__(self, chip: Chip) -> None:
        super().__init__("ascend", (linear, functools.partial(moe, chip), router, attention, norm, glu))

    def allocate(self, state: State, count: int, dtype: torch.dtype, device: torch.device) -> StateMemory:
        if has_split_pages(state, dtype):
            return SplitPages(state, count, dtype, device)
        return super().allocate(state, count, dtype, device)
