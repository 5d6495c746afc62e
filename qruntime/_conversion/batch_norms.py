"""What a network's batch norms say of its convolutions' inputs, with no data."""

import itertools
import math
from collections.abc import Mapping
from dataclasses import replace

import torch
from torch import Tensor, nn

from qruntime._accuracy.statistics import InputStats
from qruntime._conversion.recording import can_record
from qruntime._model.schemes import Scheme
from qruntime._model.targets import Target
from qruntime._quant.format import Format

_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)
_UNEVEN = 20
# At most these shares of the weights get a finer scheme than was asked for.
_FIRST_SHARE = 0.01
_CLASSIFIER_SHARE = 0.1
_INT8 = Format("int8")


def has_batch_norms(model: nn.Module) -> bool:
    return any(isinstance(module, _NORMS) for module in model.modules())


def _after_relu(center: Tensor, deviation: Tensor) -> tuple[Tensor, Tensor]:
    """The mean and the mean square of a normal variable, once it is clipped at zero."""
    z = center / deviation
    below, density = (1 + torch.erf(z / math.sqrt(2))) / 2, torch.exp(-z.square() / 2) / math.sqrt(2 * math.pi)
    mean = center * below + deviation * density
    return mean, center * mean + deviation.square() * below


def _is_uneven(inputs: InputStats) -> bool:
    """Whether some channels are so large that a scale which covers them rounds the others to zero."""
    mean, variance = inputs.mean_and_variance()
    return bool((mean.square() + variance).max().sqrt() > _UNEVEN * variance.sqrt().mean())


def estimated_inputs(model: nn.Module, targets: list[Target]) -> dict[str, InputStats]:
    """Takes each convolution to read, through a ReLU, the last norm before it that has as many channels.

    That is a guess. A wrong one only rounds a few near ties the other way, or gives a small layer more bits.
    """
    by_layer = {target.owners[0].layer: target for target in targets if target.role == "conv" and can_record(target)}
    latest: dict[int, tuple[Tensor, Tensor]] = {}
    found = {}
    for module in model.modules():
        if isinstance(module, _NORMS) and module.affine and not module.weight.is_meta:
            latest[module.num_features] = _after_relu(module.bias.float(), module.weight.float().abs().clamp(min=1e-6))
        elif (target := by_layer.get(module)) and (known := latest.get(target.weight.shape[1])):
            shape = (1, *target.weight.shape[1:])
            stats = found[target.name] = InputStats()
            stats.rows = 1
            stats.sums, stats.clipped_squares = (
                target.arrangement.store(each.view(-1, *[1] * (len(shape) - 2)).expand(shape))[0] for each in known
            )
    return found


def finer_schemes(
    targets: list[Target], schemes: Mapping[str, Scheme], inputs: Mapping[str, InputStats]
) -> dict[str, Scheme]:
    """int8 weights for the layers that such a network is most sensitive to: its first convolutions and its classifier.

    Pointwise ones whose inputs are uneven also keep them in float.
    """
    if not inputs:
        return {}
    sizes = [target.weight.numel() for target in targets]
    delicate = [
        target
        for target, so_far in zip(targets, itertools.accumulate(sizes), strict=True)
        if target.role == "conv" and so_far <= _FIRST_SHARE * sum(sizes)
    ]
    if delicate and targets[-1].role == "linear" and sizes[-1] <= _CLASSIFIER_SHARE * sum(sizes):
        delicate.append(targets[-1])
    finer = {}
    for target in delicate:
        scheme, known = schemes[target.name], inputs.get(target.name)
        is_pointwise = target.weight.shape[2:].numel() == 1  # A larger kernel would take too long in float.
        rounded = None if known and is_pointwise and _is_uneven(known) else scheme.inputs
        # On x86 without VNNI, 7 bits are what makes the integer kernels fast.
        if rounded != scheme.inputs or scheme.weights.bits < (7 if rounded else 8):
            finer[target.name] = replace(scheme, weights=_INT8, inputs=rounded)
    return finer
