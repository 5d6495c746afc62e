"""How a cache holds one layer's keys and values."""

import torch
from torch import Tensor

POSITIONS = 64
"""In a tile."""
_HEAD_PADDING = 16


class Tiles:
    """`memory` is `[batch, KV heads, tiles, items]` of fp32, fp16, bf16 or int8, from the position `first` on.

    A tile holds keys `[padded size, 64]`, so that a vector of them gives scores, and then values `[64, padded size]`.
    Heads are padded to 16. An int8 tile ends in fp32 scales `[2, 64]`: one for each key, and one for each value.
    What has not been written may hold anything.
    """

    __slots__ = ("batch", "count", "first", "head_size", "kv_heads", "memory")

    def __init__(self, memory: Tensor, head_size: int, first: int) -> None:
        self.memory, self.head_size, self.first = memory, head_size, first
        self.batch, self.kv_heads, self.count = memory.shape[:3]

    @staticmethod
    def empty(
        batch: int, kv_heads: int, head_size: int, positions: range, dtype: torch.dtype, device: torch.device
    ) -> "Tiles":
        """With room for at least these positions."""
        first = positions.start - positions.start % POSITIONS
        items = 2 * POSITIONS * (_padded(head_size) + (4 if dtype == torch.int8 else 0))
        shape = (batch, kv_heads, -((first - positions.stop) // POSITIONS), items)
        with torch.inference_mode(False):  # A cache may outlive the mode that it was made in.
            return Tiles(torch.empty(shape, dtype=dtype, device=device), head_size, first)

    @property
    def end(self) -> int:
        return self.first + self.count * POSITIONS

    def moved(self, kept: range, end: int) -> "Tiles":
        """New tiles that hold the positions `kept` of these, and have room up to `end`."""
        old = self.memory
        new = Tiles.empty(self.batch, self.kv_heads, self.head_size, range(kept.start, end), old.dtype, old.device)
        skipped, used = (new.first - self.first) // POSITIONS, -((new.first - kept.stop) // POSITIONS)
        new.memory[:, :, :used] = old[:, :, skipped : skipped + used]
        return new

    def read(self, positions: range) -> tuple[Tensor, Tensor]:
        """fp32 keys and values, `[batch, KV heads, positions, head size]`."""
        index = self._index(positions)
        keys, values = (
            part[index].float() if scale is None else part[index] * scale[index].unsqueeze(-1)
            for part, scale in self._parts()
        )
        return keys, values

    def write(self, start: int, keys: Tensor, values: Tensor) -> None:
        index = self._index(range(start, start + keys.shape[2]))
        for (part, scale), new in zip(self._parts(), (keys.detach(), values.detach()), strict=True):
            if scale is not None:
                scale[index] = step = new.float().abs().amax(-1) / 127
                new = (new.float() / step.unsqueeze(-1)).nan_to_num(0.0).round()
            part[index] = new.to(part.dtype)

    def _index(self, positions: range) -> tuple[slice, slice, Tensor, Tensor]:
        slots = torch.arange(positions.start, positions.stop, device=self.memory.device) - self.first
        return slice(None), slice(None), slots // POSITIONS, slots % POSITIONS

    def _parts(self) -> list[tuple[Tensor, Tensor | None]]:
        """Keys and values as `[batch, KV heads, tiles, 64, head size]`, each with its scales."""
        size = POSITIONS * _padded(self.head_size)
        keys, values, rest = self.memory.tensor_split((size, 2 * size), -1)
        parts = keys.unflatten(-1, (-1, POSITIONS)).mT, values.unflatten(-1, (POSITIONS, -1))
        scales = rest.view(torch.float32).chunk(2, -1) if self.memory.dtype == torch.int8 else (None, None)
        return [(part[..., : self.head_size], scale) for part, scale in zip(parts, scales, strict=True)]


def _padded(head_size: int) -> int:
    return head_size + -head_size % _HEAD_PADDING
