"""Find which mixes of each layer's outputs the model is sensitive to, by a backward pass over a few tokens."""

import functools
from typing import Any

import torch
from torch import Tensor, nn

from qruntime._accuracy.moments import OutputMoments
from qruntime._conversion.failures import own_code
from qruntime._conversion.samples import Call, excerpts
from qruntime._conversion.sensitivity import random_gradients
from qruntime._conversion.stages import Read, Stage, borrowed, device_of
from qruntime._model.targets import Target

_SEQUENCES, _LENGTH = 16, 256
# All the layers' sums exist at once, so a larger model gets smaller blocks. Those still hold whole attention heads.
_MOST_BYTES = 1 << 29
_BLOCKS = (1024, 512, 256, 128)


def _block(outputs: int, most: int) -> int:
    return next(size for size in range(min(outputs, most), 0, -1) if outputs % size == 0)


@own_code()
def _tap(moments: OutputMoments, width: int, leaf: Tensor, module: nn.Module, inputs: Any, y: Any) -> Any:
    """Adding the leaf, a zero, has autograd come by."""
    if not (isinstance(y, Tensor) and y.shape[-1:] == (width,) and y.numel()):
        return y
    y = y + leaf.to(y.device)
    y.register_hook(own_code()(lambda gradient: moments.add(gradient.reshape(-1, width).float())))
    return y


def output_moments(
    model: nn.Module, samples: list[Call], targets: list[Target], linear: list[Target], read: Read
) -> dict[str, OutputMoments]:
    """For each of the `linear` weights that has a finite gradient. `targets` are those that `read` has to fetch."""
    widths = {target.name: target.arrangement.stored_shape(target.weight.shape)[0] for target in linear}
    most = next((size for size in _BLOCKS if 4 * size * sum(widths.values()) <= 2 * _MOST_BYTES), _BLOCKS[-1])
    found = {name: OutputMoments(_block(width, most)) for name, width in widths.items()}
    leaf = torch.zeros((), dtype=torch.float32, device=device_of(model), requires_grad=True)

    def run(stage: Stage, call: Call) -> Any:
        return stage.run(call, stage.fetch(read))

    with borrowed(model, targets, read) as stages:
        for target in linear:
            for module in {owner.module for owner in target.owners}:
                module.register_forward_hook(functools.partial(_tap, found[target.name], widths[target.name], leaf))
        for _ in random_gradients(model, stages, run, excerpts(model, samples, _SEQUENCES, _LENGTH), [leaf]):
            pass
    return {name: each for name, each in found.items() if each.products is not None and each.products.isfinite().all()}
