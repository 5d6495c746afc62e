"""Record the statistics of the inputs that a model's layers are given."""

import functools
import inspect
import math
from collections.abc import Iterator, Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from qruntime._accuracy.statistics import InputStats
from qruntime._conversion.failures import ModelError, own_code
from qruntime._conversion.residuals import Addition
from qruntime._model.stacks import experts_adapter_of
from qruntime._model.targets import Target
from qruntime._quant.transform import Transform
from qruntime._tensor.arrangement import Arrangement
from qruntime._torch_internals import conv_padding

# Neighbouring patches of an image say nearly the same, so a convolution's are thinned to about this many a call.
_MAX_PATCHES = 4096


def can_record(target: Target) -> bool:
    """Each row of a grouped or transposed convolution sees other inputs, and an embedding has none."""
    modules = [owner.layer for owner in target.owners]
    if not target.keeps_its_rows:
        return False
    if target.role == "conv":
        return all(module.groups == 1 and not module.transposed for module in modules)
    return not any(isinstance(module, nn.Embedding) for module in modules)


def is_down_projection(target: Target) -> bool:
    """Of a stack of experts. Each of these reads features of its own, where the other stack's all read the same."""
    return target.owners[0].attribute.startswith("down")


def _patches(conv: Any, arrangement: Arrangement, x: Tensor) -> Tensor:
    """Rows of `in * kernel` values, in the order of the stored weight's columns."""
    axes = len(conv.kernel_size)
    mode = "constant" if conv.padding_mode == "zeros" else conv.padding_mode
    x = F.pad(x.reshape(-1, *x.shape[-axes - 1 :]), conv_padding(conv), mode)
    for axis, (size, stride, dilation) in enumerate(zip(conv.kernel_size, conv.stride, conv.dilation, strict=True)):
        if x.shape[axis + 2] <= dilation * (size - 1):  # A subclass that pads for itself.
            return x.new_empty(0, 0)
        x = x.unfold(axis + 2, dilation * (size - 1) + 1, stride)[..., ::dilation]
    x = x.movedim(1, axes + 1)  # [batch, *positions, in, *kernel]
    positions = x.shape[: axes + 1]
    chosen = torch.linspace(0, positions.numel() - 1, min(positions.numel(), _MAX_PATCHES), dtype=torch.float64).long()
    index = [(chosen // positions[axis + 1 :].numel() % size).to(x.device) for axis, size in enumerate(positions)]
    return arrangement.store(x[tuple(index)])


def _attention_rows(attribute: str, *inputs: Tensor) -> Tensor:
    """From the query, key and value. One matrix may serve all three."""
    used = inputs if attribute == "in_proj_weight" else [inputs["qkv".index(attribute[0])]]
    return torch.cat([x.reshape(-1, x.shape[-1]) for x in {id(x): x for x in used}.values()])


class Recorder:
    """Wraps the layers' `forward`, so use it within `restored_afterwards`."""

    def __init__(self, targets: list[Target], rotations: Mapping[str, int]) -> None:
        self.transforms = {target.name: Transform(rotation=rotations.get(target.name, 0)) for target in targets}
        self.stats: dict[str, list[InputStats]] = {}
        """For each weight that is being recorded, those of each of its matrices."""
        self.with_hessian: set[str] = set()
        self.mask: Tensor | None = None
        """`[batch, length]`: zero where the sample that is running has padding."""
        self.is_paused = False
        self._latest: tuple[Tensor, bool, InputStats] | None = None
        for target in targets:
            for module, attribute in {(owner.layer, owner.attribute) for owner in target.owners}:
                self._hook(target, module, attribute)

    def start(self, targets: list[Target], with_hessian: set[str]) -> None:
        counts = {
            target.name: math.prod(target.arrangement.stored_shape(target.weight.shape)[:-2]) for target in targets
        }
        self.stats = {name: [InputStats() for _ in range(count)] for name, count in counts.items()}
        self.with_hessian, self.is_paused, self._latest = with_hessian, False, None

    def add_residual_errors(self, found: list[Addition], exact: list[Addition]) -> None:
        """From one sample's runs on the quantized stream and on the float one, if those made the same calls."""
        if [(each.name, each.total.shape) for each in found] != [(each.name, each.total.shape) for each in exact]:
            return
        for (name, x, total), wanted in zip(found, exact, strict=True):
            if name in self.stats and (is_real := self._is_real(x)).any():
                error = wanted.total[is_real].float() - total[is_real].float()
                if not error.isfinite().all():
                    raise ModelError(f"the outputs of {name} hold NaN or Inf")
                self.stats[name][0].add_residual_error(self.transforms[name].moved(x[is_real].float()), error)

    def _is_real(self, x: Tensor) -> Tensor:
        """False for the rows of padding."""
        if x.dim() == 3 and self.mask is not None and self.mask.shape == x.shape[:-1]:
            return self.mask.to(x.device) != 0
        return torch.ones_like(x[..., 0], dtype=torch.bool)

    def _hook(self, target: Target, module: nn.Module, attribute: str) -> None:
        original = module.forward

        @own_code()
        def record(*args: Any, **kwargs: Any) -> None:
            inputs = inspect.signature(original).bind(*args, **kwargs).args if kwargs else args
            matrices = self._rows(target, module, attribute, inputs)
            for stats, x in zip(self.stats[target.name], matrices, strict=False):
                self._add(target.name, stats, self.transforms[target.name].moved(x.float()))

        @functools.wraps(original)
        def forward(*args: Any, **kwargs: Any) -> Any:
            y = original(*args, **kwargs)  # First, so that the layer is the one to refuse bad inputs.
            if target.name in self.stats and not self.is_paused:
                record(*args, **kwargs)
            return y

        module.forward = forward
        module.register_forward_pre_hook(lambda *_: None)  # Without a hook, torch's fused encoder bypasses the layer.

    def _rows(self, target: Target, module: nn.Module, attribute: str, inputs: tuple[Any, ...]) -> Iterator[Tensor]:
        """The rows for each matrix; none if this is a subclass whose input is not what its weight multiplies."""
        x, shape = inputs[0] if inputs else None, target.arrangement.stored_shape(target.weight.shape)
        if not isinstance(x, Tensor) or x.is_nested:
            return
        if target.role == "experts" and (adapter := experts_adapter_of(module)):
            yield from adapter.rows(module, attribute, *inputs)
            return
        if isinstance(module, nn.MultiheadAttention):
            x = _attention_rows(attribute, *inputs[:3])
        if target.role == "conv":
            x = _patches(module, target.arrangement, x) if x.dim() > len(module.kernel_size) else x.new_empty(0, 0)  # type: ignore[arg-type]
        if x.shape[-1] != shape[-1] or x.numel() == 0:
            return
        if x.dim() == 3:  # [batch, length, K]
            is_real = self._is_real(x)
            first_tokens = x[is_real & (is_real.cumsum(1) == 1)].float()
            self.stats[target.name][0].add_first_tokens(self.transforms[target.name].moved(first_tokens))
            x = x if is_real.all() else x[is_real]
        yield x.reshape(-1, shape[-1])

    def _add(self, name: str, stats: InputStats, x: Tensor) -> None:
        if len(x) == 0:
            return
        # Layers that read one input, as attention's three projections do, come one after another.
        latest, with_hessian = self._latest, name in self.with_hessian
        if not (latest and latest[1] == with_hessian and latest[0].device == x.device and torch.equal(latest[0], x)):
            latest = self._latest = x.clone(), with_hessian, InputStats.of(x, with_hessian)
        stats.add(latest[2])
        assert stats.squares is not None
        if not stats.squares.isfinite().all():
            raise ModelError(f"the inputs of {name} hold NaN or Inf")
