"""Find a model's weights, and decide what each one is. Reads no values, so a model on the meta device will do."""

import fnmatch
import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
from torch import Tensor, nn

from qruntime._model.hf_libraries import has_offloading_hook, library_of, main_part
from qruntime._model.routers import Routers
from qruntime._model.schemes import Scheme
from qruntime._model.stacks import experts_adapter_of
from qruntime._model.weight_norm import weight_norm_of
from qruntime._quant.format import Format
from qruntime._quant.packed import Packed
from qruntime._quant.transform import NO_TRANSFORM, Transform
from qruntime._quant.values import has_integer_levels
from qruntime._tensor.arrangement import BY_TAPS, PLAIN, TRANSPOSED, Arrangement
from qruntime._tensor.qtensor import SHOWN_DTYPES, QTensor, wrap

Role = Literal["linear", "head", "experts", "conv", "embedding", "table", "router", "projection", "magnitude", "other"]
"""A projection is a matrix that is no linear layer's `weight`. A magnitude is a weight norm's. A table is a language
model's large embedding, which gets int8 whatever the scheme."""

_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)
ALREADY_QUANTIZED = "already quantized"
_INT8 = Format("int8")
# Integer kernels take channels so many at a time.
_RUN = 16
_LARGE_TABLE = 1 << 20
# The parameters of state-space and linear-attention layers that set how fast their state fades.
_DECAY_PARAMETERS = ("A_log", "A", "D", "dt_bias", "time_decay", "time_first")


@dataclass(frozen=True)
class Owner:
    """One place where a parameter is registered."""

    module_name: str
    module: nn.Module
    attribute: str
    borrower: nn.Module | None = None

    @property
    def layer(self) -> Any:
        """The module whose call applies the parameter. A few keep theirs in a child."""
        return self.module if self.borrower is None else self.borrower

    @property
    def name(self) -> str:
        return f"{self.module_name}.{self.attribute}".removeprefix(".")

    @property
    def tensor(self) -> Tensor:
        tensor: Tensor = getattr(self.module, self.attribute)
        return tensor

    def put(self, tensor: Tensor) -> None:
        setattr(self.module, self.attribute, tensor)


@dataclass
class Target:
    """One weight, with all the places that share it."""

    role: Role
    arrangement: Arrangement
    owners: list[Owner] = field(default_factory=list)
    why_left: str | None = None
    """Why it stays as it is; None if it is to be converted."""
    is_unsupported: bool = False
    """Whether it is left for want of support, and not by choice."""

    @property
    def name(self) -> str:
        return self.owners[0].name

    @property
    def weight(self) -> Tensor:
        return self.owners[0].tensor

    @property
    def is_vocabulary(self) -> bool:
        """Such a weight has its own width, and so is left out of a size budget."""
        return self.role in ("head", "table")

    @property
    def keeps_its_rows(self) -> bool:
        """False under a weight norm that scales the values of one output differently."""
        return all(normed.axis == 0 for owner in self.owners if (normed := weight_norm_of(owner.layer)))

    def replace_weight(self, weight: nn.Parameter) -> None:
        for owner in self.owners:
            owner.put(weight)

    def matches(self, patterns: Iterable[str]) -> bool:
        return any(matches(owner.name, pattern) for pattern in patterns for owner in self.owners)

    def scheme(self, requested: Scheme) -> Scheme:
        """What a weight in this role gets when a model is given the requested scheme."""
        if self.role == "head":
            has_int8_inputs = requested.inputs is not None and requested.inputs.element == "int8"
            inputs = requested.inputs if has_int8_inputs and not requested.static_inputs else None
            return Scheme(_INT8, inputs, adapts_inputs=requested.adapts_inputs)
        if self.role == "table":
            return Scheme(_INT8)
        if self.role == "conv" and self._runs_in_integers(requested):
            return Scheme(requested.weights, requested.inputs, requested.static_inputs)
        return Scheme(requested.weights) if self.role in ("conv", "embedding") else requested

    def _runs_in_integers(self, scheme: Scheme) -> bool:
        """A convolution's inputs are quantized only where that saves time: not for stems or depthwise ones."""
        weight, inputs, modules = self.weight, scheme.inputs, [owner.layer for owner in self.owners]
        if inputs is None or inputs.element != "int8" or inputs.granularity not in ("channel", "group"):
            return False
        outputs, channels, *kernel = weight.shape
        runs = (scheme.weights.group_size or 0, inputs.group_size or 0, channels if math.prod(kernel) > 1 else 0)
        return (
            weight.device.type in ("cpu", "meta")
            and has_integer_levels(scheme.weights)
            and channels >= _RUN
            and self.keeps_its_rows
            and all(size % _RUN == 0 for size in runs)
            and not any(m.transposed or (m.groups > 1 and outputs // m.groups % _RUN) for m in modules)
        )

    def arrange_for(self, scheme: Scheme) -> None:
        """Choose how it is stored, given what `scheme()` returned."""
        if self.role == "conv" and scheme.inputs:
            self.arrangement = BY_TAPS

    def stored(self, weight: Tensor) -> Tensor:
        """The weight as the matrix `[N, K]` or stack `[E, N, K]` that is quantized."""
        weight = weight.detach()
        return self.arrangement.store(weight.float() if weight.dtype == torch.float64 else weight)

    def wrap(
        self, packed: Packed, dtype: torch.dtype, input_format: Format | None, transform: Transform = NO_TRANSFORM
    ) -> QTensor:
        """The stored matrix as a QTensor of the shape that the layer expects. Quantize `transform.to_stored(rows)`."""
        return wrap(packed, dtype, self.arrangement, self.weight.shape, input_format, transform)


def matches(name: str, pattern: str) -> bool:
    """Whether a glob names this parameter or a module above it, in full or by its last parts."""
    parts = name.split(".")
    is_position = pattern.partition(".")[0].isdigit()  # "2" means the model's own third child, not every third child.
    spans = (
        ".".join(parts[start:end]) for end in range(1, len(parts) + 1) for start in range(1 if is_position else end)
    )
    return any(fnmatch.fnmatchcase(span, pattern) for span in spans)


def is_gpt2_conv(module: nn.Module) -> bool:
    return any(cls.__name__ == "Conv1D" for cls in type(module).__mro__) and hasattr(module, "nf")


def _borrowers(model: nn.Module) -> dict[tuple[int, str], tuple[nn.Module, Role, Arrangement]]:
    """Weights that only their layer's class explains, by their holder's id and their attribute, with that layer."""
    found = {}
    for layer in model.modules():
        paths: dict[str, tuple[Role, Arrangement]] = {}
        if adapter := experts_adapter_of(layer):
            paths = {path: ("experts", arrangement) for path, arrangement in adapter.arrangements(layer).items()}
        elif isinstance(layer, nn.MultiheadAttention):
            paths = {f"{name}_proj_weight": ("projection", PLAIN) for name in ("in", "q", "k", "v")}
        elif isinstance(layer, (*_CONVOLUTIONS, nn.Linear)) and (normed := weight_norm_of(layer)):
            paths[normed.magnitude] = "magnitude", PLAIN
            paths[normed.direction] = ("projection", PLAIN) if isinstance(layer, nn.Linear) else _convolution(layer)
        for path, role in paths.items():
            holder, _, attribute = path.rpartition(".")
            found[id(layer.get_submodule(holder)), attribute] = (layer, *role)
    return found


def _convolution(layer: Any) -> tuple[Role, Arrangement]:
    return "conv", Arrangement("conv_transposed", layer.groups) if layer.transposed else Arrangement("conv")


def _role(owner: Owner, weight: Tensor, routers: Routers, heads: list[nn.Module]) -> tuple[Role, Arrangement]:
    module = owner.module
    if isinstance(module, nn.Embedding) and owner.attribute == "weight":
        return "embedding", PLAIN
    is_head = any(module is head for head in heads) or owner.module_name.rpartition(".")[2] == "lm_head"
    if not is_head and routers.holds(owner.module_name, owner.attribute, weight):
        return "router", PLAIN
    if owner.attribute != "weight":
        return "other", PLAIN
    if isinstance(module, _CONVOLUTIONS):
        return _convolution(module)
    if weight.dim() != 2:
        return "other", PLAIN
    if isinstance(module, nn.Linear):
        return "head" if is_head else "linear", PLAIN
    return ("linear", TRANSPOSED) if is_gpt2_conv(module) else ("other", PLAIN)


def _is_depthwise_1d(module: nn.Module) -> bool:
    return isinstance(module, nn.Conv1d) and module.groups == module.in_channels > 1


def _decide(target: Target, skip: tuple[str, ...], embeddings: bool, is_in_text_model: bool) -> None:
    weight, modules = target.weight, [owner.module for owner in target.owners]
    if isinstance(weight, QTensor):
        target.why_left = ALREADY_QUANTIZED
    elif target.matches(skip):
        target.why_left = "skipped on request"
    elif target.role == "router":
        target.why_left = "routers stay float"
    elif target.role == "magnitude":
        target.why_left = "a weight norm's magnitudes stay float"
    elif is_in_text_model and any(map(_is_depthwise_1d, modules)):
        target.why_left = "a language model's depthwise convolutions stay float"
    elif target.role == "other" and target.owners[0].attribute in _DECAY_PARAMETERS:
        target.why_left = "decay parameters stay float"
    elif target.role == "embedding" and not embeddings:
        target.why_left = "embeddings stay float unless embeddings=True"
    elif weight.numel() == 0:
        target.why_left = "empty"
    else:
        if target.role == "other":
            target.why_left = f"no quantized form of {type(modules[0]).__name__}.{target.owners[0].attribute} is known"
        elif weight.dtype not in SHOWN_DTYPES or type(weight) is not nn.Parameter:
            target.why_left = f"it is a {type(weight).__name__} of {weight.dtype}, not a plain float parameter"
        elif any(getattr(module, "max_norm", None) is not None for module in modules):
            target.why_left = "max_norm rewrites the embedding on every call"
        elif weight.is_meta and any(map(has_offloading_hook, modules)):
            target.why_left = "it is offloaded"
        target.is_unsupported = target.why_left is not None


def find_targets(
    model: nn.Module, skip: Iterable[str] = (), embeddings: bool = False, tables: bool = True
) -> list[Target]:
    """Every parameter with two or more axes, in the model's order. Without `tables`, no embedding is one."""
    heads = [m.get_output_embeddings() for m in model.modules() if hasattr(type(m), "get_output_embeddings")]  # type: ignore[operator]
    if lazy := [name for name, weight in model.named_parameters() if nn.parameter.is_lazy(weight)]:
        raise ValueError(f"{lazy[0]} is not initialized yet; run the model once first")
    targets: dict[int, Target] = {}
    routers, borrowers = Routers(model), _borrowers(model)
    for module_name, module in model.named_modules(remove_duplicate=False):
        for attribute, weight in module.named_parameters(recurse=False, remove_duplicate=False):
            if weight.dim() < 2 or attribute.endswith("bias"):
                continue
            if (id(module), attribute) in borrowers:
                layer, role, arrangement = borrowers[id(module), attribute]
                owner = Owner(module_name, module, attribute, layer)
            else:
                owner = Owner(module_name, module, attribute)
                role, arrangement = _role(owner, weight, routers, heads)
            target = targets.setdefault(id(weight), Target(role, arrangement))
            target.owners.append(owner)
            if role != target.role:
                roles = {role, target.role}
                is_tied_head = roles <= {"head", "linear", "embedding"} and arrangement == target.arrangement
                target.role = "head" if is_tied_head else "router" if "router" in roles else "other"
    part: Any = main_part(model)
    reads_tokens = library_of(part) == "transformers" and part.main_input_name == "input_ids"
    has_tables = tables and not embeddings and reads_tokens and part.can_generate()
    for target in targets.values():
        if has_tables and target.role == "embedding" and target.weight.numel() >= _LARGE_TABLE:
            target.role = "table"
        _decide(target, tuple(skip), embeddings, reads_tokens)
    return list(targets.values())
