"""Find the factors of an update of low rank, and add them to those that a matrix has."""

import torch
import torch.nn.functional as F
from torch import Tensor

Factors = tuple[Tensor, Tensor]
"""`up [N, rank]` and `down [rank, K]`."""

MAX_RANK = 512
_SPARE_PROBES = 8
_MAX_SWEEPS = 30


def _rank_within(singular_values: Tensor, squared_tolerance: Tensor | float) -> int:
    """How many to keep, so that the squares of the rest add up to no more than this."""
    return int((singular_values.square().flip(0).cumsum(0) > squared_tolerance).sum())


def _row_space(matrix: Tensor, rank: int) -> Tensor:
    """An orthonormal basis `[K, rank]` from a seeded random sketch, sharpened by one step of power iteration."""
    generator = torch.Generator("cpu").manual_seed(0)
    probes = torch.randn(len(matrix), rank, generator=generator, dtype=matrix.dtype, device="cpu")
    return _sharpened(matrix, torch.linalg.qr(matrix.T @ probes.to(matrix.device)).Q)


def _sharpened(matrix: Tensor, basis: Tensor) -> Tensor:
    sharper: Tensor = torch.linalg.qr(matrix.T @ torch.linalg.qr(matrix @ basis).Q).Q
    return sharper


def find_factors(update: Tensor, tolerance: float, noise: float = 0, any_rank: bool = False) -> Factors | None:
    """Those of the lowest rank that come within `tolerance + noise` of an fp32 matrix, in the Frobenius norm.

    `noise` bounds the rounding errors in the update. None if the rank is over 512, or without `any_rank` over half of
    the rows or columns that the update touches. The others get exact zeros.
    """
    rows, columns = update.any(1), update.any(0)
    touched = int(rows.sum()), int(columns.sum())
    limit = min(min(touched) // (1 if any_rank else 2), MAX_RANK)
    if limit == 0:
        return None if rows.any() else (update[:, :0], update[:0])
    # Noise spreads evenly over all directions, so a singular value above this belongs to the update, however small.
    significant = tolerance + noise * sum(count**-0.5 for count in touched)
    tried = 0
    while tried < limit:
        tried = min(max(4 * tried, 32), limit)
        basis = _row_space(update, tried + _SPARE_PROBES)
        sketch = update @ basis
        slack = (tolerance + noise) ** 2 - torch.addmm(update, sketch, basis.T, alpha=-1).square_().sum()
        _, sizes, directions = torch.linalg.svd(sketch, full_matrices=False)
        if slack >= 0 and (rank := max(_rank_within(sizes, slack), int((sizes > significant).sum()))) <= tried:
            down = directions[:rank] @ basis.T * columns
            return update @ down.T, down
        if -slack > 2 * (limit - tried) * sizes[-1] ** 2:  # The directions still allowed cannot hold what is left.
            break
    return None


def find_row_gains(matrix: Tensor, update: Tensor, tolerance: float, most: int = MAX_RANK) -> Tensor | None:
    """`gains [N, 1]` that leave `update - gains * matrix` within `tolerance` of a rank up to `most`, or None.

    That is the form of a DoRA merge. It alternates between the row space of what the gains leave, and the gains that
    best explain the update outside that space.
    """

    def regress(update: Tensor, matrix: Tensor) -> tuple[Tensor, float]:
        gains = ((update * matrix).sum(1, keepdim=True) / matrix.square().sum(1, keepdim=True)).nan_to_num_(0, 0, 0)
        return gains, float(torch.linalg.vector_norm(update - gains * matrix))

    gains, miss = regress(update, matrix)
    rank, limit = 0, min(min(matrix.shape) // 2, most)
    while miss > tolerance and rank < limit:
        rank = min(max(4 * rank, 8), limit)
        basis = _row_space(update - gains * matrix, rank)
        for _ in range(_MAX_SWEEPS):
            before = miss
            gains, miss = regress(*(each - each @ basis @ basis.T for each in (update, matrix)))
            if miss > 0.9 * before or miss < tolerance / 16:
                break
            basis = _sharpened(update - gains * matrix, basis)
    return gains if miss <= tolerance else None


def add_factors(old: Factors, new: Factors, tolerance: float) -> Factors:
    """Their sum. Where the new undo some of the old, as when an adapter is unmerged, those go."""
    is_used = old[0].any(0) & old[1].any(1)  # A stack pads its matrices' factors to one rank.
    old = old[0][:, is_used].float(), old[1][is_used].float()
    up, down = torch.cat([old[0], new[0]], 1), torch.cat([old[1], new[1]])
    is_overfull = len(down) > min(len(up), down.shape[1])
    # Factoring the sum anew moves the last bits of all its values, which a write to only some of them must not do.
    is_covered = (new[0].any(1) | ~old[0].any(1)).all() and (new[1].any(0) | ~old[1].any(0)).all()
    if not (len(old[1]) and len(new[1]) and (is_covered or is_overfull)):
        return up, down
    basis, triangle = torch.linalg.qr(down.T)
    _, sizes, directions = torch.linalg.svd(up @ triangle.T, full_matrices=False)
    rank = _rank_within(sizes, tolerance**2)
    if rank > len(old[1]) and not is_overfull:
        return up, down
    return up @ (directions[:rank] @ triangle).T, directions[:rank] @ basis.T * down.any(0)


def stack_factors(factors: list[Factors]) -> Factors:
    """Padded with zeros to the highest rank."""
    rank = max(len(down) for _, down in factors)
    ups = [F.pad(up, (0, rank - len(down))) for up, down in factors]
    return torch.stack(ups), torch.stack([F.pad(down, (0, 0, 0, rank - len(down))) for _, down in factors])
