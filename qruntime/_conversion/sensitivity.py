"""The questions that a conversion asks of a backward pass."""

import functools
import math
from collections.abc import Mapping, Sequence

from torch import Tensor

from qruntime._accuracy.fisher import InputFisher, Rounding, WeightFisher
from qruntime._accuracy.statistics import OutputHessian
from qruntime._api.linear import linear
from qruntime._conversion.backward import Listener, backward_pass
from qruntime._conversion.failures import ModelError
from qruntime._conversion.samples import Call, excerpts
from qruntime._conversion.stages import FloatModel
from qruntime._model.targets import Target
from qruntime._quant.transform import Transform
from qruntime._tensor.arrangement import TRANSPOSED
from qruntime._tensor.qtensor import QTensor

_HESSIAN_SEQUENCES, _HESSIAN_LENGTH = 16, 256
# All the layers' output Hessians exist at once, so a larger model gets smaller blocks. Those still hold whole
# attention heads.
_MOST_BYTES = 1 << 30
_BLOCKS = (1024, 512, 256, 128)


def _from_tokens(fisher: WeightFisher, transform: Transform, x: Tensor, gradient: Tensor) -> None:
    fisher.add_tokens(transform.moved(x), gradient)


def _from_gradient(fisher: WeightFisher, transform: Transform, target: Target, _: Tensor, gradient: Tensor) -> None:
    fisher.add_gradient(transform.moved(target.arrangement.store(gradient)))


def fisher_information(
    model: FloatModel, samples: list[Call], rotations: Mapping[str, int], roundings: Mapping[str, Sequence[Rounding]]
) -> tuple[dict[str, WeightFisher], dict[str, InputFisher]]:
    """For the weights that `rotations` names, after that rotation; and for the inputs that `roundings` names."""
    weights = {name: WeightFisher() for name in rotations}
    inputs = {name: InputFisher(each) for name, each in roundings.items()}
    at_outputs: dict[str, Listener] = {}
    at_weights: dict[str, Listener] = {}
    for target in (target for target in model.targets if target.name in weights):
        fisher, transform = weights[target.name], Transform(rotation=rotations[target.name])
        if target.role == "linear":
            at_outputs[target.name] = functools.partial(_from_tokens, fisher, transform)
        else:
            at_weights[target.name] = functools.partial(_from_gradient, fisher, transform, target)
    at_inputs = {name: fisher.add for name, fisher in inputs.items()}
    backward_pass(model, samples, at_inputs=at_inputs, at_outputs=at_outputs, at_weights=at_weights)
    input_losses = (loss for fisher in inputs.values() for loss in fisher.losses.values())
    if not (all(fisher.is_finite() for fisher in weights.values()) and math.isfinite(sum(input_losses))):
        raise ModelError("its gradients are not finite")
    return weights, inputs


def losses_of(
    model: FloatModel,
    samples: list[Call],
    quantized: Mapping[str, QTensor],
    input_scales: Mapping[str, Tensor | None] | None = None,
) -> dict[str, float]:
    """For each name in `quantized`, the KL divergence per token that it adds; or, without logits, a relative error.

    Given each weight's static scale or None, `input_scales`, the rounding of linear layers' inputs counts too.
    """
    totals = dict.fromkeys(quantized, 0.0)

    def add(name: str, by_output: Tensor) -> None:
        totals[name] += float(by_output.square().sum()) / (2 * len(samples))

    def weight_error(target: Target, weight: Tensor, gradient: Tensor) -> None:
        error = quantized[target.name].dequantize(weight.dtype) - weight
        add(target.name, target.arrangement.store(error * gradient).sum(-1))

    def input_error(name: str, scale: Tensor | None, x: Tensor, gradient: Tensor) -> None:
        q = quantized[name]
        w = q.t() if q._arrangement == TRANSPOSED else q
        error = linear(x, w, input_format=q.input_format, input_scale=scale) - linear(x, w)
        add(name, (error * gradient).sum(0))

    targets = [target for target in model.targets if target.name in quantized]
    at_outputs: dict[str, Listener] = {
        target.name: functools.partial(input_error, target.name, input_scales.get(target.name))
        for target in targets
        if input_scales is not None and target.role == "linear" and quantized[target.name].input_format
    }
    at_weights: dict[str, Listener] = {target.name: functools.partial(weight_error, target) for target in targets}
    backward_pass(model, samples, at_outputs=at_outputs, at_weights=at_weights)
    return totals


def _largest_divisor(outputs: int, most: int) -> int:
    return next(size for size in range(min(outputs, most), 0, -1) if outputs % size == 0)


def output_hessians(model: FloatModel, samples: list[Call], layers: list[Target]) -> dict[str, OutputHessian]:
    """For each of these linear layers that has a finite gradient."""
    widths = {target.name: target.arrangement.stored_shape(target.weight.shape)[0] for target in layers}
    most = next((size for size in _BLOCKS if 4 * size * sum(widths.values()) <= _MOST_BYTES), _BLOCKS[-1])
    found = {name: OutputHessian(_largest_divisor(width, most)) for name, width in widths.items()}
    samples = excerpts(model.module, samples, _HESSIAN_SEQUENCES, _HESSIAN_LENGTH)
    backward_pass(model, samples, at_outputs={name: hessian.add for name, hessian in found.items()})
    return {name: each for name, each in found.items() if each.blocks is not None and each.blocks.isfinite().all()}
