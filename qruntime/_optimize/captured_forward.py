"""The `forward` of a convolutional network, which has no family and is captured when it is first called."""

import inspect
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from qruntime._api.conv import is_integer_convolution
from qruntime._dispatch.selection import backend_for
from qruntime._lowering.weights import Unsupported
from qruntime._optimize.capture import Capture, NotCaptured, Plans, try_capture
from qruntime._optimize.guards import Reliance, fingerprint
from qruntime._optimize.replacement import FastPath, Replacement
from qruntime._optimize.unaltered import check_no_hooks, is_replaced_by_others
from qruntime._torch_internals import mark_as_dynamo_would, tree_leaves

_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
_LEAST_SHARE = 0.02  # Of a module's weights that integer convolutions must hold for it to be worth capturing.
_TRIAL_SIZE = 64
_LIBRARIES = ("torch", "transformers", "diffusers", "peft", "qruntime")


class CapturedForward(Replacement):
    """If it cannot be captured after all, it hands over to the module's parts."""

    def _own(self, module: nn.Module) -> None:
        super()._own(module)
        self._capture: tuple[object, Capture] | None = None
        self._changing_calls = 0

    def prepare(self) -> tuple[FastPath, Reliance]:
        module = self.module
        if any(layer.training and getattr(layer, "track_running_stats", False) for layer in module.modules()):
            return lambda call: None, Reliance()
        check_no_hooks(module)
        plans = Plans(module, _executor_for(module))
        for weight in plans.quantized:  # During a call, it would look like a change that the forward has made.
            mark_as_dynamo_would(weight)
        # Capturing takes seconds. It need not be done again after a write to a weight, or a while in training mode.
        formats = [(repr(t), t._arrangement) for t in plans.quantized]
        layers = [(name, id(layer), *vars(layer)) for name, layer in module.named_modules(remove_duplicate=False)]
        tensors = [*module.named_parameters(remove_duplicate=False), *module.named_buffers(remove_duplicate=False)]
        state = fingerprint(module), formats, layers, [(name, id(tensor), tensor.stride()) for name, tensor in tensors]
        if self._capture is None or self._capture[0] != state:
            self._capture = state, Capture()
        return _Calls(self._capture[1], plans), Reliance(copied=list(plans.codes.values()))

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        try:
            return super().__call__(*arguments, **options)
        except NotCaptured as error:
            reason = str(error)
        result = self.__wrapped__(*arguments, **options)  # If the arguments are at fault, this says how.
        self._hand_over(reason)
        return result

    def _call(self, fast_path: FastPath, arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
        given = tree_leaves((arguments, options)) if torch.is_grad_enabled() else ()
        if not isinstance(fast_path, _Calls) or any(isinstance(x, Tensor) and x.requires_grad for x in given):
            return None
        module, made = self.module, fast_path.plans.programs
        result = fast_path({"module": module, "arguments": arguments, "options": options})
        if fast_path.plans.programs is not made:  # Once may be a cache that it fills. Twice would go on for good.
            self._changing_calls = 0 if self._is_current(module) else self._changing_calls + 1
            if self._changing_calls > 1:
                self._hand_over("its forward changes the module at each call")
        return result

    def _hand_over(self, reason: str) -> None:
        module = self.module
        if vars(module).get("forward") is self:
            del vars(module)["forward"]
            for child in module.children():
                list(attach_captures(child))
        self._warn(reason)


class _Calls:
    def __init__(self, capture: Capture, plans: Plans) -> None:
        self.capture, self.plans = capture, plans

    def __call__(self, call: dict[str, Any]) -> Any:
        return self.capture(plans=self.plans, **call)


def _executor_for(module: nn.Module) -> Any:
    weights = [weight for weight in module.parameters() if is_integer_convolution(weight)]
    backend = backend_for(weights[0].device) if weights else None
    if backend is None or backend.executor is None or backend.executor.path != "native":
        raise Unsupported("it has no convolutions with quantized inputs on a backend with a native path")
    return backend.executor


def _try(module: nn.Module) -> None:
    """Raises Unsupported where it is clear before any call that the module cannot be captured."""
    _executor_for(module)
    check_no_hooks(module)
    parameters = list(inspect.signature(module.forward).parameters.values())
    takes_one = parameters and all(p.default is not p.empty or p.kind >= p.VAR_POSITIONAL for p in parameters[1:])
    is_known = all(type(layer).__module__.partition(".")[0] in _LIBRARIES for layer in module.modules())
    first = next((layer for layer in module.modules() if isinstance(layer, _CONVOLUTIONS)), None)
    if takes_one and first and not is_known and not module.training:
        shape = (1, first.in_channels, *[_TRIAL_SIZE] * len(first.kernel_size))
        try:
            try_capture(module, torch.empty(shape, dtype=first.weight.dtype, device=first.weight.device))
        except NotCaptured as error:
            if error.is_certain:
                raise Unsupported(str(error)) from None


def attach_captures(module: nn.Module) -> Iterator[tuple[nn.Module, str]]:
    """Gives each outermost convolutional part that is to be captured, and those that cannot be with the reason."""
    weights = list(module.parameters())
    integer = sum(weight.numel() for weight in weights if is_integer_convolution(weight))
    if not integer or isinstance(module, _CONVOLUTIONS) or isinstance(vars(module).get("forward"), Replacement):
        return
    has_program = any(isinstance(vars(part).get("forward"), Replacement) for part in module.modules())
    # A pipeline calls an autoencoder's halves, and never its forward.
    is_called = type(module).forward is not nn.Module.forward and not hasattr(type(module), "decode")
    if is_called and not has_program and integer >= _LEAST_SHARE * sum(weight.numel() for weight in weights):
        try:
            if is_replaced_by_others(module):
                raise Unsupported("its forward has been replaced")
            _try(module)
            module.forward = CapturedForward(module)
            yield module, ""
            return
        except Unsupported as error:
            yield module, f"{type(module).__name__}: {error}"
    for child in module.children():
        yield from attach_captures(child)
