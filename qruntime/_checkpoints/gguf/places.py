"""`Place`: where a file has one tensor of a model, and how llama.cpp's converter has rearranged it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from qruntime._quant.packed import Shape

Order = Callable[[int], Tensor]
"""Given their number, the file's index for each of the model's rows or columns."""


class Change(NamedTuple):
    """Of fp32 values."""

    to_file: Callable[[Tensor], Tensor]
    from_file: Callable[[Tensor], Tensor]


PLUS_ONE = Change(lambda values: values + 1, lambda values: values - 1)
NEGATIVE_EXP = Change(lambda values: -values.exp(), lambda values: (-values).log())


@dataclass(frozen=True)
class Place:
    """A file has a matrix as `[..., N, K]`, and a vector as `[..., N]`."""

    names: str = ""
    """The tensors whose rows it has, in order and separated by spaces. By default, the gguf package knows the name."""
    heights: tuple[int, ...] = ()
    """How many rows each of them has, unless all have as many."""
    rows: Order | None = None
    columns: Order | None = None
    is_transposed: bool = False
    """Whether the model has it as `[..., K, N]`."""
    is_vector: bool = False
    """Any tensor with one axis is."""
    reshaped: Shape | None = None
    """The file's shape for a small tensor, where it is not the model's. It may hold a -1."""
    change: Change | None = None
    latent_heads: int = 0
    """For latent attention's `kv_b_proj`, whose `heights` are then those of one head. See `latent.py`."""
    is_outside_blocks: bool = False
    """For a tensor of one of the model's blocks that has no `blk.N.` in the file."""
    otherwise: "Place | None" = None
    """Where older files have it."""

    @property
    def tensors(self) -> list[str]:
        return self.names.split()

    @property
    def is_matrix(self) -> bool:
        """If not, llama.cpp computes with it in fp32 alone."""
        return not (self.is_vector or self.reshaped or self.names.endswith(_ALWAYS_F32))


_ALWAYS_F32 = ("ffn_gate_inp.weight", "position_embd.weight", "token_types.weight")


def _transposed_grid(count: int, outer: int, inner: int, run: int = 1) -> Tensor:
    """`range(count)` seen as `[-1, outer, inner, run]`, with the two middle axes swapped."""
    if not outer * inner * run or count % (outer * inner * run):
        raise ValueError(f"its {count} rows or columns are not a whole number of heads")
    return torch.arange(count, device="cpu").view(-1, outer, inner, run).transpose(1, 2).flatten()


def interleaved_halves(head_size: int) -> Order:
    """transformers rotates one half of a head against the other, and llama.cpp may rotate neighbours."""
    return lambda count: _transposed_grid(count, head_size // 2, 2)


def alternating(count: int) -> Tensor:
    """The model takes rows from two tensors in turn."""
    return _transposed_grid(count, 2, count // 2)


def tiled_heads(key_heads: int, head_size: int, skipped: int = 0) -> Order:
    """In a model, the value heads of one key head are neighbours. In a file, they are `key_heads` apart."""

    def order(count: int) -> Tensor:
        values = _transposed_grid(count - skipped, (count - skipped) // (key_heads * head_size), key_heads, head_size)
        return torch.cat([torch.arange(skipped, device="cpu"), values + skipped])

    return order


def by_head(heads: int, *heights: int) -> Order:
    """A model has all the pieces of one head together. A file has each piece for all heads, and then the next piece."""

    def order(count: int) -> Tensor:
        pieces = torch.arange(count, device="cpu").split([heads * height for height in heights])
        return torch.cat([piece.view(heads, -1) for piece in pieces], 1).flatten()

    return order


def block_order(order: Tensor, size: int) -> Tensor | None:
    """The same order for blocks of `size` columns, if it keeps each one whole."""
    firsts = order[::size] // size
    return firsts if torch.equal(order, (firsts[:, None] * size + torch.arange(size, device="cpu")).flatten()) else None
