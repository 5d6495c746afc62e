"""Cut a model, for a calibration run, into stages that hold their float weights only while they run.

A stage is usually one transformer block.
"""

import contextlib
import functools
import random
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from qruntime._conversion.failures import model_code, own_code
from qruntime._conversion.samples import Call
from qruntime._model.snapshot import Snapshot, configs_of
from qruntime._model.targets import Target
from qruntime._model.weight_norm import refresh_normed_weight
from qruntime._optimize.replacement import remove_replacements
from qruntime._tensor.qtensor import QTensor
from qruntime._torch_internals import is_compiler_imported, registers, tree_map_only

Read = Callable[[Target], Tensor]
"""Fetches a weight's float values."""

_CONTAINERS = (nn.ModuleList, nn.Sequential, nn.ModuleDict)
# A block is cut further if it holds more weights than this and more than a third of the model's.
_LARGE_STAGE = 1 << 24


def widened(tensor: Tensor) -> Tensor:
    """Most CPUs multiply 16-bit floats many times slower than fp32."""
    is_half = tensor.dtype in (torch.float16, torch.bfloat16)
    return tensor.float() if is_half and tensor.is_cpu and not isinstance(tensor, QTensor) else tensor


class _Inner(nn.Module):
    """Lets `functional_call` reach a stage's original forward, and not the one that intercepts it."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward(self, original: Callable[..., Any], call: Call) -> Any:
        refresh_normed_weight(self.module)
        with model_code():
            return original(*call.args, **call.kwargs)


class CalibrationStage:
    """A module with weights to convert. The model's own calls of it go to `intercept`."""

    def __init__(self, module: nn.Module, targets: list[Target]) -> None:
        self.module, self.targets = module, targets
        self.dtype = targets[0].weight.dtype
        self.has_fp32_layers = any(target.weight.dtype == torch.float32 for target in targets)
        self.forward = module.forward

    def intercept(self, handler: Callable[["CalibrationStage", Call], Any]) -> None:
        self.forward = self.module.forward  # It may have been wrapped since.

        @functools.wraps(self.forward)  # Models read their own signatures.
        def forward(*args: Any, **kwargs: Any) -> Any:
            with own_code():
                return handler(self, Call(args, kwargs))

        self.module.forward = forward

    def fetch(self, read: Read) -> dict[str, Tensor]:
        return {target.name: widened(read(target).detach()) for target in self.targets}

    def run(self, call: Call, weights: Mapping[str, Tensor]) -> Any:
        """Run with these weights in place of the targets', in fp32 on a CPU. The arguments are never written to."""
        inner, given = _Inner(self.module), {id(target.weight): weights[target.name] for target in self.targets}
        own = (*inner.named_parameters(), *inner.named_buffers())
        tensors = {name: given[id(tensor)] if id(tensor) in given else widened(tensor) for name, tensor in own}
        output = torch.func.functional_call(inner, tensors, (self.forward, call.map(lambda x: widened(x).clone())))
        return output if self.dtype.itemsize > 2 else tree_map_only(Tensor, self._narrowed, output)

    def _narrowed(self, y: Tensor) -> Tensor:
        if not (y.is_cpu and y.dtype == torch.float32):
            return y
        narrow = y.to(self.dtype)
        # A model such as T5 keeps some layers in fp32 because their results overflow fp16.
        return y if self.has_fp32_layers and narrow.isinf().any() else narrow


def _find_stages(model: nn.Module, targets: list[Target]) -> list[CalibrationStage]:
    """The outermost items of the model's lists, and each layer that is in none. Stages do not nest."""
    owned: dict[int, list[Target]] = {}
    for target in targets:
        for owner in target.owners:
            owned.setdefault(id(owner.layer), []).append(target)
    limit = max(_LARGE_STAGE, sum(target.weight.numel() for target in targets) // 3)
    stages: dict[int, CalibrationStage] = {}

    pending = [(model, False)]
    while pending:
        module, is_item = pending.pop()
        inside = list({t.name: t for part in module.modules() for t in owned.get(id(part), ())}.values())
        if not inside:
            continue
        is_callable = type(module).forward is not nn.Module.forward
        is_block = is_item and is_callable and sum(target.weight.numel() for target in inside) <= limit
        if is_block or id(module) in owned:
            stages.setdefault(id(module), CalibrationStage(module, inside))
        else:
            pending += [(child, isinstance(module, _CONTAINERS)) for child in module.children()][::-1]
    return list(stages.values())


@contextlib.contextmanager
def _seeded(device: torch.device) -> Iterator[None]:
    """Seed every generator that a model might draw from, and put each back afterwards."""
    python, numpy = random.getstate(), np.random.get_state()
    kind = None if device.type in ("cpu", "meta") else device.type
    devices = range(torch.get_device_module(kind).device_count()) if kind else ()
    try:
        with torch.random.fork_rng(devices, device_type=kind or "cpu"):
            random.seed(0)
            np.random.seed(0)
            torch.default_generator.manual_seed(0)
            if kind:
                generators = torch.get_device_module(kind)
                (generators.manual_seed if kind == "mps" else generators.manual_seed_all)(0)
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)


def device_of(model: nn.Module) -> torch.device:
    """Where the model takes its inputs."""
    tensors = (*model.parameters(), *model.buffers())
    return next((tensor.device for tensor in tensors if not tensor.is_meta), torch.device("cpu"))


def call_model(model: nn.Module, sample: Call) -> Any:
    """On a copy of the sample. Raises ModelError if the model does."""
    device = device_of(model)
    call = sample.map(lambda tensor: tensor.to(device, copy=True))
    with model_code():
        return model(*call.args, **call.kwargs)


@contextlib.contextmanager
def restored_afterwards(model: nn.Module) -> Iterator[None]:
    """The model is in eval mode, and may be hooked and given other weights. All of that is undone afterwards.

    A copy would not do, as hooks, closures and compiled wrappers would go on calling the original's modules.
    """
    snapshot = Snapshot(model)
    try:
        remove_replacements(model)  # They would warn of the hooks.
        for module in model.modules():
            module.training = False
            _, buffers = registers(module)
            for name, buffer in buffers.items():  # Some modules update a buffer even in eval mode.
                buffers[name] = None if buffer is None else buffer.clone()
        for config in configs_of(model):
            if "use_cache" in config:
                config["use_cache"] = False
        # Setting the stance imports the compiler, which is slow, and a compiled model has imported it already.
        eager = torch.compiler.set_stance("force_eager") if is_compiler_imported() else contextlib.nullcontext()
        with eager, _seeded(device_of(model)):
            yield
    finally:
        snapshot.restore()


@dataclass(frozen=True)
class FloatModel:
    """A module that can be run, with the weights of it that are being converted. Those may still be on disk."""

    module: nn.Module
    targets: list[Target]
    read: Read

    @contextlib.contextmanager
    def in_stages(self) -> Iterator[list[CalibrationStage]]:
        """Each stage has to be intercepted before it runs. The module is restored afterwards."""
        with restored_afterwards(self.module):
            staged = []
            for target in self.targets:
                if not any(isinstance(owner.module, nn.Embedding) for owner in target.owners):
                    staged.append(target)
                elif target.weight.is_meta:  # Every run starts with the embeddings, so they stay.
                    target.replace_weight(nn.Parameter(self.read(target), requires_grad=False))
            stages = _find_stages(self.module, staged)
            self._widen_tied_head(stages)
            yield stages

    def _widen_tied_head(self, stages: list[CalibrationStage]) -> None:
        """A head that is tied to an embedding is in no stage, and would run in 16 bits."""
        model: Any = self.module
        head = model.get_output_embeddings() if hasattr(type(model), "get_output_embeddings") else None
        if type(head) is nn.Linear and not any(head is part for stage in stages for part in stage.module.modules()):
            head.forward = functools.partial(_wide_linear, head)  # type: ignore[method-assign]


def _wide_linear(layer: nn.Linear, x: Tensor) -> Tensor:
    return nn.functional.linear(widened(x), widened(layer.weight), None if layer.bias is None else widened(layer.bias))
