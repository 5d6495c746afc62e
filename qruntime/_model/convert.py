"""`quantize_model`."""

import warnings
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from qruntime._accuracy.conversion import Conversion, Converted, checked, convert_weight
from qruntime._accuracy.stages import Read, device_of
from qruntime._model.extras import Extras, set_extras
from qruntime._model.install import release_memory, set_weight
from qruntime._model.recipe import Method, Recipe
from qruntime._model.report import HEAD_REASON, Report, WeightReport, format_bytes, parameter_bytes
from qruntime._model.schemes import Scheme
from qruntime._model.snapshot import Snapshot
from qruntime._model.targets import Target, find_targets
from qruntime._quant.format import Format
from qruntime._tensor.qtensor import QTensor
from qruntime.integrations import _attach

# A weight that cannot be converted earns a warning from this many elements, or this share of the model's bytes.
_LARGE_ELEMENTS = 1 << 20
_LARGE_SHARE = 0.05
_METHODS_BY_RANK = ("gptq", "weighted search", "search", "round")
_CALLER = 5  # The stack level of quantize_model's caller, seen from _warn_of_misses.


def _entry(target: Target, converted: Converted | None) -> WeightReport:
    weight, shape = target.weight, tuple(target.weight.shape)
    if converted is None:
        return WeightReport(target.name, shape, None, None, target.why_left or "", weight.nbytes, weight.nbytes)
    q, methods = converted.weight, converted.methods
    method = min(methods, key=_METHODS_BY_RANK.index)
    head = HEAD_REASON + (" stays at 8 bits" if q.format.bits == 8 else "")
    reasons = [{"head": head, "conv": "convolution; its inputs stay float"}.get(target.role, target.role)]
    if len(target.owners) > 1:
        reasons.append("tied: " + " = ".join(dict.fromkeys(owner.name for owner in target.owners)))
    if fewer := len(methods) - methods.count(method):
        reasons.append(f"{fewer} of {len(methods)} saw too few tokens, and fell back to the search")
    if converted.input_scale is not None:
        reasons.append("static input scale")
    reason = "; ".join(reasons)
    return WeightReport(target.name, shape, q.format, q.input_format, reason, weight.nbytes, q.nbytes, method)


def _warn_of_misses(targets: list[Target], recipe: Recipe, model_bytes: int) -> None:
    if unused := [pattern for pattern in recipe.skip if not any(target.matches([pattern]) for target in targets)]:
        warnings.warn(f"no weight matches skip={unused}", stacklevel=_CALLER)
    chosen = [target for target in targets if target.why_left is None]
    if unused := [pattern for pattern in recipe.overrides if not any(target.matches([pattern]) for target in chosen)]:
        warnings.warn(f"no weight that is converted matches the overrides {unused}", stacklevel=_CALLER)
    large = [
        f"{target.name} ({format_bytes(target.weight.nbytes)}: {target.why_left})"
        for target in targets
        if target.is_unsupported
        and (target.weight.numel() >= _LARGE_ELEMENTS or target.weight.nbytes >= _LARGE_SHARE * model_bytes)
    ]
    if large:
        more = f", and {len(large) - 5} more that the report lists" if len(large) > 5 else ""
        warnings.warn(f"large weights were left in float: {', '.join(large[:5])}{more}", stacklevel=_CALLER)


def _install(target: Target, converted: Converted) -> None:
    set_weight(target.owners, converted.weight)
    if converted.input_scale is not None:
        for owner in target.owners:
            set_extras(owner.module, Extras(input_scale=converted.input_scale.clone()))


def _without_autocast(device: torch.device) -> torch.autocast:
    return torch.autocast(device.type if torch.amp.is_autocast_available(device.type) else "cpu", enabled=False)


def quantize_weight(target: Target, weight: Tensor, scheme: Scheme, method: Method = "auto") -> QTensor:
    """Convert one weight with no knowledge of its inputs."""
    with _without_autocast(weight.device):
        return convert_weight(target, checked(target, weight), scheme, method).weight


@torch.inference_mode(False)
def convert_model(model: nn.Module, recipe: Recipe, read: Read | None = None) -> Report:
    """`quantize_model`. With `read`, the weights to convert may be on the meta device: it fetches their values."""
    targets = find_targets(model, recipe.skip, recipe.embeddings)
    bytes_before = parameter_bytes(model)
    _warn_of_misses(targets, recipe, bytes_before)
    conversion = Conversion(model, targets, recipe, read)
    snapshot = Snapshot(model)
    try:
        with torch.no_grad(), _without_autocast(device_of(model)):
            converted = conversion.run()
        entries = tuple(_entry(target, converted.get(target.name)) for target in targets)
        for target in conversion.chosen:
            _install(target, converted[target.name])
        _attach(model)
        release_memory(model)
        report = Report(entries, bytes_before, parameter_bytes(model), tuple(dict.fromkeys(conversion.notes)))
    except BaseException:
        snapshot.restore()
        raise
    del snapshot  # It held on to the float weights, whose memory can only now go back.
    release_memory(model)
    return report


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
        model: Any module. Its layers stay instances of their classes, and get a QTensor as their weight.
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
