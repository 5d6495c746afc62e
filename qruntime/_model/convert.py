"""`quantize_model`."""

import warnings
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from tqdm.auto import tqdm

from qruntime._model.install import release_memory, set_weight
from qruntime._model.recipe import Method, Recipe
from qruntime._model.report import Report, WeightReport, format_bytes, parameter_bytes
from qruntime._model.schemes import Scheme
from qruntime._model.targets import Target, find_targets
from qruntime._quant.format import Format
from qruntime._tensor.qtensor import QTensor

# A weight that cannot be converted earns a warning from this many elements, or this share of the model's bytes.
_LARGE_ELEMENTS = 1 << 20
_LARGE_SHARE = 0.05
_REASONS = {"head": "the output head stays at 8 bits", "conv": "convolution; its inputs stay float"}


def _entry(target: Target, q: QTensor | None) -> WeightReport:
    weight = target.weight
    name, shape = " = ".join(dict.fromkeys(owner.name for owner in target.owners)), tuple(weight.shape)
    if q is None:
        return WeightReport(target.name, shape, None, None, target.why_left or "", weight.nbytes, weight.nbytes)
    reason = _REASONS.get(target.role, target.role) + (f"; tied: {name}" if len(target.owners) > 1 else "")
    return WeightReport(target.name, shape, q.format, q.input_format, reason, weight.nbytes, q.nbytes)


def _check_finite(target: Target, weight: Tensor) -> None:
    weight = weight.detach()
    if not weight.is_meta and not torch.stack(weight.aminmax()).isfinite().all():
        raise ValueError(f"{target.name} holds NaN or Inf; the model was left as it was")


def _warn_of_misses(targets: list[Target], skip: tuple[str, ...], model_bytes: int) -> None:
    if unused := [pattern for pattern in skip if not any(target.matches([pattern]) for target in targets)]:
        warnings.warn(f"no weight matches skip={unused}", stacklevel=4)
    large = [
        f"{target.name} ({format_bytes(target.weight.nbytes)}: {target.why_left})"
        for target in targets
        if target.is_unsupported
        and (target.weight.numel() >= _LARGE_ELEMENTS or target.weight.nbytes >= _LARGE_SHARE * model_bytes)
    ]
    if large:
        more = f", and {len(large) - 5} more that the report lists" if len(large) > 5 else ""
        warnings.warn(f"large weights were left in float: {', '.join(large[:5])}{more}", stacklevel=4)


def quantize_weight(target: Target, weight: Tensor, scheme: Scheme, method: Method = "auto") -> QTensor:
    """Convert one weight with no knowledge of its inputs."""
    _check_finite(target, weight)
    return target.rounded(weight, scheme)


@torch.inference_mode(False)
def convert_model(model: nn.Module, recipe: Recipe, read: Callable[[Target], Tensor] | None = None) -> Report:
    """`quantize_model`. With `read`, the weights to convert may be on the meta device: it fetches their values."""
    if recipe.calibration is not None or recipe.bits_per_weight is not None:
        raise NotImplementedError("calibration and bits_per_weight are not implemented")
    targets = find_targets(model, recipe.skip, recipe.embeddings)
    bytes_before = parameter_bytes(model)
    _warn_of_misses(targets, recipe.skip, bytes_before)

    staged: dict[str, QTensor] = {}
    chosen = [target for target in targets if target.why_left is None]
    for target in tqdm(chosen, "quantizing", unit="weight", delay=2, leave=False, disable=None):
        weight = read(target) if read else target.weight
        staged[target.name] = quantize_weight(target, weight, recipe.scheme_for(target), recipe.method)
    entries = tuple(_entry(target, staged.get(target.name)) for target in targets)
    for target in chosen:
        set_weight(target.owners, staged[target.name])
    release_memory(model)
    return Report(entries, bytes_before, parameter_bytes(model))


def quantize_model(
    model: nn.Module,
    scheme: Format | str,
    *,
    input_format: Format | str | None = None,
    skip: Iterable[str] | str = (),
    calibration: Iterable[Any] | None = None,
    embeddings: bool = False,
    method: Method = "auto",
    overrides: Mapping[str, Format | str] | None = None,
    bits_per_weight: float | None = None,
    static_inputs: bool = False,
) -> Report:
    """Quantize a model's linear layers, convolutions and experts in place.

    The new weights are swapped in at the end, so a failure or Ctrl-C leaves the model as it was.

    Args:
        model: Any module. Its layers keep their classes, and get a QTensor as their weight.
        scheme: A preset such as "w4a8", a weight format such as "int4-g128", or a LightX2V name.
        input_format: For the layers' inputs, in place of the scheme's own.
        skip: Globs of module names to leave in float, such as "lm_head" or "*.attn.*".
        calibration: Inputs of the model: each is a tensor, a tuple of arguments or a dict of keywords.
        embeddings: Whether to convert embeddings that are not tied to the output head.
        method: "auto" is the most accurate that the model and the calibration allow. "search" only looks for each
            group's best range. "round" is plain rounding, as in `quantize`, and the quickest.
        overrides: Schemes for some layers, such as `{"*.down_proj": "w8a16"}`. The first glob that matches decides.
        bits_per_weight: A size budget, scales included. What the scheme leaves of it widens the most sensitive layers.
        static_inputs: Give each linear layer one fixed input scale, measured on the calibration inputs.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"quantize_model takes a torch.nn.Module, got {type(model).__name__}")
    recipe = Recipe(
        scheme,
        input_format=input_format,
        skip=skip,
        calibration=calibration,
        embeddings=embeddings,
        method=method,
        overrides=overrides,
        bits_per_weight=bits_per_weight,
        static_inputs=static_inputs,
    )
    return convert_model(model, recipe)
