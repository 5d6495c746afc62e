"""What ops keep between steps, and the plain way to hold it. An executor may lay its memory out otherwise."""

from dataclasses import dataclass
from typing import Literal, TypeAlias

import torch
from torch import Tensor

PAGE = 64
"""Positions in a page of a KV cache."""


@dataclass(frozen=True)
class KVCache:
    layer: int
    """Its place in transformers' cache, here and in the other states."""
    heads: int
    key_dim: int
    value_dim: int
    window: int | None = None
    """How many positions a token sees, its own included."""
    is_latent: bool = False
    """Whether each value is the start of its key. transformers holds that as the key, and the rest as the value."""


@dataclass(frozen=True)
class BlockKeys:
    """An indexer's key for each complete block of positions. It lies in the page of the block's last position."""

    layer: int
    dim: int
    block_size: int
    window = None


@dataclass(frozen=True)
class ConvState:
    """The last `length` input rows of a causal convolution."""

    layer: int
    length: int
    width: int
    index: int = 0
    """Among the layer's convolutions."""
    holds: Literal["inputs", "ids", "block_tail"] = "inputs"
    """Token ids are held less `blank_id`, which thus precedes a sequence. Of a block's tail, transformers keeps only
    the rows since the last complete block of `length` tokens."""
    blank_id: int = 0

    @property
    def shape(self) -> tuple[int, ...]:
        return self.length, self.width


@dataclass(frozen=True)
class MatrixState:
    """The matrices of a recurrence."""

    layer: int
    heads: int
    key_dim: int
    value_dim: int
    shown_transposed: bool = False
    """Whether transformers holds it as `[heads, value_dim, key_dim]`."""

    @property
    def shape(self) -> tuple[int, ...]:
        return self.heads, self.key_dim, self.value_dim


PagedState: TypeAlias = KVCache | BlockKeys
State: TypeAlias = PagedState | ConvState | MatrixState


class StateMemory:
    """Numbered pages or slots of one state. What has not been written may hold anything, and must never be shown."""

    tensor: Tensor

    @property
    def items(self) -> Tensor:
        """A view of the tensor with the pages or slots on its first axis."""
        return self.tensor


class Slots(StateMemory):
    """Each slot holds one fp32 recurrent state."""

    def __init__(self, state: ConvState | MatrixState, count: int, device: torch.device) -> None:
        self.state, self.tensor = state, torch.empty(count, *state.shape, dtype=torch.float32, device=device)

    def read(self, slot: int) -> Tensor:
        return self.tensor[slot].clone()

    def write(self, slot: int, values: Tensor) -> None:
        self.tensor[slot] = values


class Pages(StateMemory):
    """Keys and values in any float dtype, or in int8 with an fp32 scale for each head of each position."""

    def __init__(self, state: KVCache, count: int, dtype: torch.dtype, device: torch.device) -> None:
        self.state = state
        self.tensor = torch.empty(count, PAGE, state.heads, self.width(state, dtype), dtype=dtype, device=device)

    @staticmethod
    def width(state: KVCache, dtype: torch.dtype) -> int:
        """Of one head of one position: its key, its value, and for int8 their two scales in the last 8 bytes."""
        both = state.key_dim + state.value_dim
        return both + (-both % 4 + 8 if dtype == torch.int8 else 0)

    def parts(self) -> list[tuple[Tensor, Tensor | None]]:
        """Views of the keys and of the values, `[pages, PAGE, heads, dim]`, each with its scales if it has any."""
        keys, values, rest = self.tensor.tensor_split(
            (self.state.key_dim, self.state.key_dim + self.state.value_dim), 3
        )
        scales = rest[..., -8:].view(torch.float32).unbind(3) if self.tensor.dtype == torch.int8 else (None, None)
        return list(zip((keys, values), scales, strict=True))

    def read(self, table: tuple[int, ...], positions: range) -> tuple[Tensor, Tensor]:
        """Keys and values, `[positions, heads, dim]`."""
        return self.gather(self.index(table, positions))

    def gather(self, index: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
        """The same, from each position's page and its place in that."""
        keys, values = (
            part[index] if scales is None else part[index] * scales[index].unsqueeze(2) for part, scales in self.parts()
        )
        return keys, values

    def write(self, table: tuple[int, ...], start: int, keys: Tensor, values: Tensor) -> None:
        index = self.index(table, range(start, start + len(keys)))
        for (part, scales), new in zip(self.parts(), (keys, values), strict=True):
            if scales is not None:
                scales[index] = step = _step(new.float().abs().amax(2), part.dtype)
                new = new.float() / step.unsqueeze(2)
            part[index] = (new.nan_to_num(0.0).round() if part.dtype == torch.int8 else new).to(part.dtype)

    def index(self, table: tuple[int, ...], positions: range) -> tuple[Tensor, Tensor]:
        places = torch.arange(positions.start, positions.stop, device=self.tensor.device)
        return torch.tensor(table, dtype=torch.int64, device=places.device)[places // PAGE], places % PAGE


class BlockPages(StateMemory):
    """fp32 `[pages, keys, dim]`"""

    def __init__(self, state: BlockKeys, count: int, device: torch.device) -> None:
        shape = count, -(-PAGE // state.block_size), state.dim
        self.state, self.tensor = state, torch.empty(shape, dtype=torch.float32, device=device)

    def read(self, table: tuple[int, ...], blocks: int) -> Tensor:
        return self.tensor[self._index(table, 0, blocks)]

    def write(self, table: tuple[int, ...], first_block: int, keys: Tensor) -> None:
        self.tensor[self._index(table, first_block, len(keys))] = keys.float()

    def _index(self, table: tuple[int, ...], first: int, count: int) -> tuple[Tensor, Tensor]:
        size, device = self.state.block_size, self.tensor.device
        last = torch.arange(first + 1, first + count + 1, device=device) * size - 1
        return torch.tensor(table, dtype=torch.int64, device=device)[last // PAGE], last % PAGE // size


def _step(largest: Tensor, dtype: torch.dtype) -> Tensor:
    """For fp16 it is 1, or the power of two that brings a head into the range where fp16 has all its bits."""
    if dtype == torch.int8:
        return largest / 127
    exponent = torch.frexp(largest).exponent.clamp(min=-100)
    return torch.exp2((exponent - exponent.clamp(-4, 15)).float())
