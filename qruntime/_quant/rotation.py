"""Rotate a row in blocks, so that its outliers spread over their neighbours."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor


def rotation_blocks(columns: int, size: int) -> Iterator[tuple[slice, int]]:
    """Stretches of a row, each with the size of its blocks.

    `size` is a power of 2. What is left after its whole blocks is taken in ever smaller powers of 4.
    """
    done = 0
    while done < columns:
        if whole := (columns - done) // size * size:
            yield slice(done, done + whole), size
        done, size = done + whole, size // (4 if size.bit_length() % 2 else 2)


def hadamard(size: int, device: torch.device) -> Tensor:
    """Symmetric and orthogonal, and so its own inverse.

    For a power of 4 it is ConvRot's: a Kronecker power of the 4 x 4 matrix of ones with -1 on its antidiagonal, which
    leaves a constant row as it is. For the other powers of 2 it is Sylvester's.
    """
    is_regular = size.bit_length() % 2
    index = torch.arange(4 if is_regular else 2, device=device)
    step = 1.0 - 2.0 * (index[:, None] + index == (3 if is_regular else 2))
    matrix = torch.full((1, 1), 1 / math.sqrt(size), dtype=torch.float32, device=device)
    while len(matrix) < size:
        matrix = torch.kron(matrix, step.float())
    return matrix


def rotate(x: Tensor, size: int) -> Tensor:
    """Along the last axis, in x's dtype. Rotating twice gives x again."""
    pieces = [
        (x[..., columns].unflatten(-1, (-1, block)) @ hadamard(block, x.device).to(x.dtype)).flatten(-2)
        for columns, block in rotation_blocks(x.shape[-1], size)
    ]
    return pieces[0] if len(pieces) == 1 else torch.cat(pieces or [x], -1)
