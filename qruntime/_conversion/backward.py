"""One backward pass through the float model, which shows its gradients to whoever asks and keeps none.

The loss is random, such that the variance of a gradient is the Fisher information. Half of `error.T @ F @ error` is the
KL divergence that a small error adds.
"""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint, set_checkpoint_early_stop
from tqdm.auto import tqdm

from qruntime._conversion.failures import ModelError, model_code, own_code
from qruntime._conversion.samples import Call, tensors_in
from qruntime._conversion.stages import CalibrationStage, FloatModel, call_model, device_of
from qruntime._model.targets import Target

Listener = Callable[[Tensor, Tensor], None]
"""Takes a tensor that the forward pass saved for it, and a gradient."""


class _Tap(torch.autograd.Function):
    """The identity, which hands its gradient to a listener. It depends on `leaf`, so that autograd visits it."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, leaf: Tensor, saved: Tensor, listen: Listener, copy: bool) -> Tensor:
        ctx.listen = listen
        ctx.save_for_backward(saved)
        return tensor.clone() if copy else tensor.view_as(tensor)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (saved,) = ctx.saved_tensors
        with own_code():
            ctx.listen(saved, gradient)
        return gradient if ctx.needs_input_grad[0] else None, None, None, None, None


def _random_loss(output: Any) -> Tensor:
    """Without logits, it measures the squared error of the first output, relative to that output's size."""
    logits = getattr(output, "logits", None)
    if isinstance(logits, Tensor) and logits.shape[-1] > 1:
        scores = logits.flatten(0, -2).float().log_softmax(-1)
        if scores.isnan().any():
            raise ModelError("the model's logits hold NaN")
        totals = scores.detach().exp().cumsum_(-1)
        drawn = (totals < torch.rand_like(totals[:, -1:]) * totals[:, -1:]).count_nonzero(-1)
        return scores.gather(1, drawn[:, None]).sum() / len(scores) ** 0.5
    if isinstance(output, Mapping) and {"text_embeds", "image_embeds"} <= output.keys():  # CLIP starts with scores.
        output = torch.cat([output["text_embeds"], output["image_embeds"]])
    tracked = [tensor for tensor in tensors_in(output) if tensor.requires_grad]
    if not tracked:
        raise ModelError("none of the model's outputs has a gradient")
    y = tracked[0].float()
    return (y * torch.randn_like(y)).sum() / y.detach().norm().clamp(min=1e-30)


def is_matmul(target: Target, x: Any, y: Any) -> bool:
    """Whether a layer's input and output are what its weight multiplies and gives, which a subclass may change."""
    outputs, columns = target.arrangement.stored_shape(target.weight.shape)
    if not (isinstance(x, Tensor) and isinstance(y, Tensor)) or x.is_nested or not y.numel():
        return False
    return x.shape[-1:] == (columns,) and y.shape == (*x.shape[:-1], outputs)


def _rows(listen: Listener, saved: Tensor, gradient: Tensor) -> None:
    listen(*(tensor.reshape(-1, tensor.shape[-1]).float() for tensor in (saved, gradient)))


class _Hooks:
    def __init__(self, leaf: Tensor) -> None:
        self.leaf = leaf

    @own_code()
    def on_input(self, target: Target, listen: Listener, module: nn.Module, inputs: tuple[Any, ...]) -> Any:
        x, columns = inputs[0] if inputs else None, target.arrangement.stored_shape(target.weight.shape)[-1]
        if not isinstance(x, Tensor) or x.is_nested or x.shape[-1:] != (columns,) or not x.numel():
            return None
        return _Tap.apply(x, self.leaf, x.detach(), functools.partial(_rows, listen), True), *inputs[1:]

    @own_code()
    def on_output(self, target: Target, listen: Listener, module: nn.Module, inputs: tuple[Any, ...], y: Any) -> Any:
        if not (inputs and is_matmul(target, inputs[0], y)):
            return None
        return _Tap.apply(y, self.leaf, inputs[0].detach(), functools.partial(_rows, listen), True)


def backward_pass(
    model: FloatModel,
    samples: list[Call],
    *,
    at_inputs: Mapping[str, Listener] = {},
    at_outputs: Mapping[str, Listener] = {},
    at_weights: Mapping[str, Listener] = {},
) -> None:
    """Each mapping goes by the names of weights. Only one stage's weights and activations exist at a time.

    Args:
        at_inputs: These get the rows `[M, K]` that a layer is given, and their gradient.
        at_outputs: These get the same rows of a linear layer, and the gradient `[M, N]` of its outputs.
        at_weights: These get the weight and its gradient.
    """
    leaf = torch.zeros((), dtype=torch.float32, device=device_of(model.module), requires_grad=True)
    hooks = _Hooks(leaf)

    def run(stage: CalibrationStage, call: Call) -> Any:
        weights = stage.fetch(model.read)
        for name in weights.keys() & at_weights.keys():
            weights[name] = _Tap.apply(weights[name], leaf, weights[name], at_weights[name], False)
        return stage.run(call, weights)

    with model.in_stages() as stages:
        for target in model.targets:
            for module in {owner.module for owner in target.owners}:
                if listen := at_inputs.get(target.name):
                    module.register_forward_pre_hook(functools.partial(hooks.on_input, target, listen))
                if listen := at_outputs.get(target.name):
                    module.register_forward_hook(functools.partial(hooks.on_output, target, listen))
        for stage in stages:
            stage.intercept(functools.partial(checkpoint, run, use_reentrant=False))
        for sample in tqdm(samples, "measuring sensitivity", unit="input", delay=2, leave=False, disable=None):
            # An early stop is an exception inside the model, which would be taken for its failure.
            with torch.enable_grad(), set_checkpoint_early_stop(False):
                loss = _random_loss(call_model(model.module, sample))
            with model_code():
                torch.autograd.grad(loss, leaf, allow_unused=True)
