"""Find the factors of an update of low rank, and add them to those that a matrix has."""

import torch
import torch.nn.functional as F
from torch import Tensor

Factors = tuple[Tensor, Tensor]
"""`up [N, rank]` and `down [rank, K]`."""

_MAX_RANK = 512
_SPARE_PROBES = 8


def _rank_within(singular_values: Tensor, squared_tolerance: Tensor | float) -> int:
    """How many to keep, so that the squares of the rest add up to no more than this."""
    return int((singular_values.square().flip(0).cumsum(0) > squared_tolerance).sum())


def find_factors(update: Tensor, tolerance: float) -> Factors | None:
    """Those of the lowest rank that come within `tolerance` of an fp32 matrix, in the Frobenius norm.

    None if that is over half of the rows or columns that the update touches. The others get exact zeros.
    """
    rows, columns = update.any(1), update.any(0)
    limit = min(int(rows.sum()) // 2, int(columns.sum()) // 2, _MAX_RANK)
    if limit == 0:
        return None if rows.any() else (update[:, :0], update[:0])
    generator, tried = torch.Generator("cpu").manual_seed(0), 0
    while tried < limit:
        # A random sketch of the row space, sharpened by one step of power iteration.
        tried = min(max(4 * tried, 32), limit)
        probes = torch.randn(len(update), tried + _SPARE_PROBES, generator=generator, dtype=update.dtype, device="cpu")
        basis = torch.linalg.qr(update.T @ probes.to(update.device)).Q
        basis = torch.linalg.qr(update.T @ torch.linalg.qr(update @ basis).Q).Q
        sketch = update @ basis
        slack = tolerance**2 - torch.addmm(update, sketch, basis.T, alpha=-1).square_().sum()
        _, sizes, directions = torch.linalg.svd(sketch, full_matrices=False)
        if slack >= 0 and (rank := _rank_within(sizes, slack)) <= tried:
            down = directions[:rank] @ basis.T * columns
            return update @ down.T, down
        if -slack > 2 * (limit - tried) * sizes[-1] ** 2:  # The directions still allowed cannot hold what is left.
            break
    return None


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
