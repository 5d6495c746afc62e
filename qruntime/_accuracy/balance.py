"""Make each row's rounding errors cancel on the mean input.

After a ReLU, inputs are never negative, and that mean is often several times their spread. Errors that lean one way
then shift the output by more than all the noise, and the batch norm that follows magnifies the shift.
"""

from dataclasses import replace

import torch
from torch import Tensor

from qruntime._quant.packed import Packed
from qruntime._quant.values import spread

# The errors of K columns add up to 0.3 * sqrt(K) steps, so this many flips will do for the widest convolutions.
_CANDIDATES = 48


def balanced(packed: Packed, matrix: Tensor, mean: Tensor, variance: Tensor) -> Packed:
    """Round a few integer codes of `matrix[N, K]` the other way, given each input's mean and variance `[K]`."""
    q = packed.to_quantized()
    errors, steps = matrix.float() - q.values(), spread(q.scale.float(), q.format, matrix.shape)
    mean, variance = mean.to(matrix.device), (variance + variance.median()).to(matrix.device)
    low, high = q.format.code_range
    flips = (errors * steps).sign_()
    flipped = flips + q.codes
    moves = (flips * steps).masked_fill_((flipped < max(low, -127)) | (flipped > high), 0)
    noises, shifts, shift = (moves - 2 * errors).mul_(moves).mul_(variance), moves.mul_(mean), errors @ mean
    # The cheapest for what they take off the shift come first.
    prices = (noises / shifts.abs()).masked_fill_(shifts * shift[:, None] <= 0, torch.inf)
    columns = prices.topk(min(_CANDIDATES, matrix.shape[1]), largest=False).indices
    taken = []
    for noise, change in zip(noises.gather(1, columns).T, shifts.gather(1, columns).T, strict=True):
        taken.append(change * (2 * shift - change) > noise)
        shift = shift - change * taken[-1]
    changed = flipped.gather(1, columns).to(q.codes.dtype).where(torch.stack(taken, 1), q.codes.gather(1, columns))
    return Packed.from_quantized(replace(q, codes=q.codes.scatter(1, columns, changed)))
