"""Layers that a server runs as one matrix can have only one global scale."""

from dataclasses import replace

import torch

from qruntime._conversion.stages import Read
from qruntime._model.fused import fused_groups
from qruntime._model.schemes import Scheme
from qruntime._model.targets import Target


def _may_share(scheme: Scheme) -> bool:
    """A transform changes a weight's peak, and no server takes one."""
    return scheme.weights.has_global_scale and not scheme.rotation


def with_shared_peaks(schemes: dict[str, Scheme], targets: list[Target], read: Read) -> dict[str, Scheme]:
    """The schemes, of which those of fused nvfp4 layers now know the largest weight among them."""
    scaled = {target.name: target for target in targets if _may_share(schemes[target.name])}
    shared: dict[str, Scheme] = {}
    for group in fused_groups(scaled):
        peak = max(float(torch.stack(read(scaled[name]).aminmax()).abs().max()) for name in group)
        shared |= {name: replace(schemes[name], shared_peak=peak) for name in group}
    return schemes | shared
