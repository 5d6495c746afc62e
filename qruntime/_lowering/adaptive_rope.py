"""Dynamic scaling and longrope choose their frequencies by the last position of each call."""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor

ROPE_LENGTHS = "rope_lengths"
"""An optional input: for each row, the length to choose its frequencies for, or 0 for the unscaled ones.

With it, a row's table depends neither on the other rows of the call nor on earlier calls.
"""


def adaptive_table(table_at: Callable[[Tensor], Tensor], inputs: Mapping[str, Tensor]) -> Tensor:
    """`table_at` calls the model's own rotary embedding, on positions `[rows, axes]`."""
    positions = inputs["positions"]
    if ROPE_LENGTHS not in inputs:
        return table_at(positions)
    lengths, first = inputs[ROPE_LENGTHS].flatten(), torch.zeros_like(positions[:1])
    table = table_at(first).repeat(len(positions), 1)
    for length in lengths.unique().tolist():  # In rising order, since dynamic scaling remembers the longest call.
        rows = lengths == length
        table[rows] = table_at(torch.cat([positions[rows], first + max(length - 1, 0)]))[:-1]
    return table
