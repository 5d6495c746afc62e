"""The layouts in which the CPU's kernels keep KV pages and recurrent states."""

import torch
import torch.nn.functional as F
from torch import Tensor

from qruntime._program import PAGE, KVCache, MatrixState, Pages, Slots
from qruntime_cpu.describe import CPU

# As in csrc/kernels.h and csrc/kernels/kv_pages.h.
_HEAD_PADDING, _STATE_COLUMNS, _LONGEST_KEY = 16, 32, 46000


class TransposedPages(Pages):
    """`[heads, pages, items]`, in the `PageLayout` of csrc/kernels.h."""

    def __init__(self, state: KVCache, count: int, dtype: torch.dtype) -> None:
        self.state, self.dims = state, (state.key_dim, state.value_dim)
        self.sizes = [PAGE * (dim + -dim % _HEAD_PADDING) for dim in self.dims]
        scales = 0 if dtype == torch.float32 else 2 * PAGE * 4 // dtype.itemsize
        self.tensor = torch.empty(state.heads, count, sum(self.sizes) + scales, dtype=dtype, device=CPU)

    @property
    def items(self) -> Tensor:
        return self.tensor.transpose(0, 1)

    def parts(self) -> list[tuple[Tensor, Tensor | None]]:
        keys, values, rest = self.items.tensor_split((self.sizes[0], sum(self.sizes)), 2)
        parts = keys.unflatten(2, (-1, PAGE)).permute(0, 3, 1, 2), values.unflatten(2, (PAGE, -1)).transpose(1, 2)
        scales = rest.view(torch.float32).mT.chunk(2, 1) if rest.numel() else (None, None)
        return [(part[..., :dim], scale) for part, dim, scale in zip(parts, self.dims, scales, strict=True)]

    def write(self, table: tuple[int, ...], start: int, keys: Tensor, values: Tensor) -> None:
        # The kernel multiplies a value's padding too, and subnormal garbage there would slow it.
        pages = self.items[..., self.sizes[0] : sum(self.sizes)].unflatten(2, (PAGE, -1)).transpose(1, 2)
        pages[..., self.dims[1] :][self.index(table, range(start, start + len(keys)))] = 0
        super().write(table, start, keys, values)


class PairedPages(TransposedPages):
    """In int16, where neighbouring columns of a key, and the values of neighbouring positions, lie in pairs."""

    def read(self, table: tuple[int, ...], positions: range) -> tuple[Tensor, Tensor]:
        keys, values = (
            part[index].flatten(2)[..., :dim] * steps[self.index(table, positions)].unsqueeze(2)
            for (part, index, steps), dim in zip(self._places(table, positions), self.dims, strict=True)
        )
        return keys, values

    def write(self, table: tuple[int, ...], start: int, keys: Tensor, values: Tensor) -> None:
        positions = range(start, start + len(keys))
        for (part, index, steps), new, is_key in zip(
            self._places(table, positions), (keys, values), (1, 0), strict=True
        ):
            new = F.pad(new.double(), (0, -new.shape[2] % _HEAD_PADDING))
            size = torch.maximum(new.abs().amax(2) / 2**15, new.norm(dim=2) * is_key / _LONGEST_KEY)
            step = torch.exp2(torch.frexp(size).exponent.clamp(min=-115)).where(size.isfinite(), torch.nan)
            codes = (new / step.unsqueeze(2)).nan_to_num(0.0).round().clamp(max=2**15 - 1).short()
            part[index] = codes.unflatten(2, part.shape[len(index) + 1 :])
            steps[self.index(table, positions)] = step.float()

    def _places(self, table: tuple[int, ...], positions: range) -> list[tuple[Tensor, tuple[Tensor, ...], Tensor]]:
        """For keys and for values: a view, the index that gives `[positions, heads, ...]` of it, and the steps."""
        keys, values, rest = self.items.tensor_split((self.sizes[0], sum(self.sizes)), 2)
        (page, slot), steps = self.index(table, positions), rest.view(torch.float32).mT.chunk(2, 1)
        return [
            (keys.unflatten(2, (-1, PAGE, 2)).permute(0, 3, 1, 2, 4), (page, slot), steps[0]),
            (values.unflatten(2, (PAGE // 2, -1, 2)).permute(0, 2, 4, 1, 3), (page, slot // 2, slot % 2), steps[1]),
        ]


class BlockedSlots(Slots):
    """`[slots, heads, blocks, key_dim, 32]`, where a block is 32 of a head's value columns."""

    def __init__(self, state: MatrixState, count: int) -> None:
        self.state, (heads, key_dim, self.value_dim) = state, state.shape
        blocks = -(-self.value_dim // _STATE_COLUMNS)
        self.tensor = torch.empty(count, heads, blocks, key_dim, _STATE_COLUMNS, dtype=torch.float32, device=CPU)

    def read(self, slot: int) -> Tensor:
        return self.tensor[slot].transpose(1, 2).flatten(2)[..., : self.value_dim].clone()

    def write(self, slot: int, values: Tensor) -> None:
        padded = F.pad(values, (0, -self.value_dim % _STATE_COLUMNS))
        self.tensor[slot] = padded.unflatten(2, (-1, _STATE_COLUMNS)).transpose(1, 2)
