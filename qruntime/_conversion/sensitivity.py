"""How much of a model's loss of accuracy each weight's error causes, from one backward pass.

Each row's error is added with a factor of zero. The squared gradients of those factors estimate `error.T @ F @ error`
for the Fisher information F, and half of that is the KL divergence that the error adds.
"""

import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint, set_checkpoint_early_stop
from tqdm.auto import tqdm

from qruntime._api.linear import linear
from qruntime._conversion.failures import ModelError, model_code, own_code
from qruntime._conversion.samples import Call, tensors_in
from qruntime._conversion.stages import Read, Stage, borrowed, device_of, widened
from qruntime._model.targets import Target
from qruntime._tensor.arrangement import TRANSPOSED
from qruntime._tensor.qtensor import QTensor


def _random_loss(output: Any) -> Tensor:
    """A sum whose gradient has the output's Fisher information as its variance."""
    logits = getattr(output, "logits", None)
    if isinstance(logits, Tensor) and logits.shape[-1] > 1:
        scores = logits.flatten(0, -2).float().log_softmax(-1)
        if scores.isnan().any():
            raise ModelError("the model's logits hold NaN")
        return scores.gather(1, scores.detach().exp().multinomial(1)).sum() / len(scores) ** 0.5
    tracked = [tensor for tensor in tensors_in(output) if tensor.requires_grad]
    if not tracked:
        raise ModelError("none of the model's outputs has a gradient")
    y = tracked[0].float()
    return (y * torch.randn_like(y)).sum() / y.detach().norm().clamp(min=1e-30)


def random_gradients(
    model: nn.Module, stages: list[Stage], run: Callable[[Stage, Call], Any], samples: list[Call], leaves: list[Tensor]
) -> Iterator[tuple[Tensor, ...]]:
    """For each sample, those of a random loss. The model is borrowed, and `run` stands in for each of its stages."""
    for stage in stages:
        stage.intercept(functools.partial(checkpoint, run, use_reentrant=False))
    head = model.get_output_embeddings() if hasattr(type(model), "get_output_embeddings") else None  # type: ignore[operator]
    if type(head) is nn.Linear and not any(head is part for stage in stages for part in stage.module.modules()):
        # A head that is tied to an embedding is in no stage, and would run in 16 bits.
        head.forward = functools.partial(_wide_linear, head)  # type: ignore[method-assign]
    for sample in tqdm(samples, "measuring sensitivity", unit="input", delay=2, leave=False, disable=None):
        call = sample.map(lambda tensor: tensor.to(device_of(model), copy=True))
        # An early stop is an exception inside the model, which would be taken for its failure.
        with torch.enable_grad(), set_checkpoint_early_stop(False):
            with model_code():
                output = model(*call.args, **call.kwargs)
            loss = _random_loss(output)
        with model_code():
            gradients = torch.autograd.grad(loss, leaves, materialize_grads=True)
        yield gradients


@own_code()
def _add_input_error(q: QTensor, scale: Tensor | None, factors: Tensor, _: Any, inputs: Any, y: Tensor) -> Tensor:
    """A forward hook. It adds what the rounding of a linear layer's inputs changes, times each output's factor."""
    with torch.no_grad():
        x, w = inputs[0].float(), q.t() if q._arrangement == TRANSPOSED else q
        error = linear(x, w, input_format=q.input_format, input_scale=scale) - linear(x, w)
    return y + (error * factors[:, 0]).to(y.dtype)


def sensitivities(
    model: nn.Module,
    samples: list[Call],
    targets: list[Target],
    quantized: Mapping[str, QTensor],
    read: Read,
    input_scales: Mapping[str, Tensor | None] | None = None,
) -> dict[str, float]:
    """For each name in `quantized`, the KL divergence per token that it adds; or, without logits, a relative error.

    `targets` are the weights that `read` has to fetch. Only one stage's weights and activations exist at a time.
    Given each weight's static scale or None, `input_scales`, the rounding of linear layers' inputs counts too.
    """
    factors = {
        name: torch.zeros(*q._contents.packed.shape[:-1], 1, dtype=torch.float32, device=q.device, requires_grad=True)
        for name, q in quantized.items()
    }

    def perturbed(stage: Stage, call: Call) -> Any:
        weights = stage.fetch(read)
        for target in (target for target in stage.targets if target.name in factors):
            weight = weights[target.name]
            error = target.arrangement.store(quantized[target.name].dequantize(weight.dtype) - weight)
            change = target.arrangement.show(error * factors[target.name].to(weight.dtype), weight.shape)
            weights[target.name] = weight + change
        return stage.run(call, weights)

    totals = dict.fromkeys(factors, 0.0)
    with borrowed(model, targets, read) as stages:
        for target in targets if input_scales is not None else ():
            if (q := quantized.get(target.name)) is not None and q.input_format and target.role == "linear":
                assert input_scales is not None
                hook = functools.partial(_add_input_error, q, input_scales.get(target.name), factors[target.name])
                target.owners[0].module.register_forward_hook(hook)
        for gradients in random_gradients(model, stages, perturbed, samples, list(factors.values())):
            for name, gradient in zip(factors, gradients, strict=True):
                totals[name] += gradient.square().sum().item() / (2 * len(samples))
    return totals


def _wide_linear(layer: nn.Linear, x: Tensor) -> Tensor:
    return nn.functional.linear(widened(x), widened(layer.weight), None if layer.bias is None else widened(layer.bias))
