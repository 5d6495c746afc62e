"""Tell the caller what a conversion leaves out, and what it did to each weight."""

import warnings

from torch import nn

from qruntime._conversion.weights import Converted
from qruntime._model.recipe import Recipe
from qruntime._model.report import HEAD_REASON, TABLE_REASON, Distance, WeightReport, format_bytes, listed
from qruntime._model.targets import ALREADY_QUANTIZED, Target

# A weight that cannot be converted earns a warning from this many elements, or this share of the model's bytes.
_LARGE_ELEMENTS = 1 << 20
_LARGE_SHARE = 0.05
_METHODS_BY_RANK = ("gptq", "weighted search", "search", "round")
_CALLER = 5  # The stack level of quantize_model's caller, seen from warn_of_misses.


def weight_report(target: Target, converted: Converted | None) -> WeightReport:
    weight, shape = target.weight, tuple(target.weight.shape)
    if converted is None:
        return WeightReport(target.name, shape, None, None, target.why_left or "", weight.nbytes, weight.nbytes)
    q, methods = converted.weight, converted.methods
    method = min(methods, key=_METHODS_BY_RANK.index)
    head = HEAD_REASON + (" stays at 8 bits" if q.format.bits == 8 else "")
    conv = "convolution" if q.input_format else "convolution; its inputs stay float"
    reasons = [{"head": head, "table": TABLE_REASON, "conv": conv}.get(target.role, target.role)]
    if len(target.owners) > 1:
        reasons.append("tied: " + " = ".join(dict.fromkeys(owner.name for owner in target.owners)))
    if fewer := len(methods) - methods.count(method):
        reasons.append(f"{fewer} of {len(methods)} saw too few tokens, and fell back to the search")
    if converted.input_scale is not None:
        reasons.append("static input scale")
    if converted.has_outliers:
        reasons.append(f"its inputs have outliers, and are {q.input_format or 'float'}")
    if converted.is_too_uneven:
        reasons.append("inputs left dynamic")
    if q._contents.transform.channel_scale is not None:
        reasons.append("channels scaled")
    if q._contents.transform.rotation:
        reasons.append(f"rotated in blocks of {q._contents.transform.rotation}")
    reason = "; ".join(reasons)
    return WeightReport(target.name, shape, q.format, q.input_format, reason, weight.nbytes, q.nbytes, method)


def warn_of_misses(targets: list[Target], recipe: Recipe, model_bytes: int) -> None:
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
        warnings.warn(f"large weights were left in float: {listed(large)}", stacklevel=_CALLER)


def already_quantized_note(model: nn.Module, targets: list[Target]) -> list[str]:
    """Also warns, if the conversion leaves more weights as they were quantized before than it converts."""
    done = [target for target in targets if target.why_left == ALREADY_QUANTIZED]
    quantizer = getattr(model, "hf_quantizer", None)
    if quantizer is not None and not type(quantizer).__module__.startswith("qruntime."):
        note = f"the model is already quantized by another library ({type(quantizer).__name__}); open it with qr.load"
    elif done:
        formats = listed(list(dict.fromkeys(str(target.weight.format) for target in done)), 3)  # type: ignore[attr-defined]
        note = (
            f"the model is already quantized: {len(done)} weights stay {formats}. For another scheme, start from the "
            "float model, or call dequantize_model first"
        )
    else:
        return []
    if not done or sum(t.weight.numel() for t in done) > sum(t.weight.numel() for t in targets if t.why_left is None):
        warnings.warn(note, stacklevel=_CALLER)
    return [note]


def warn_of_damage(distance: Distance, worst: list[str], recipe: Recipe) -> None:
    scheme, advice = recipe.scheme, []
    if scheme.weights.bits < 8 and recipe.method != "auto":
        advice.append('method="auto"')
    if scheme.weights.bits < 8 and recipe.calibration is None:
        advice.append('calibration= with real inputs, or "self" for a causal language model')
    if scheme.static_inputs:
        advice.append("dynamic input scales")
    if scheme.inputs and scheme.inputs.granularity != "group" and not recipe.rotate:
        advice.append("rotate=True")
    advice += ['overrides= that give those layers "w8a16", or skip= for them', "a scheme with more bits"]
    message = f"the quantized model may be damaged: it has {distance}. The worst layers are {listed(worst)}"
    warnings.warn(f"{message}. Try {'; or '.join(advice)}", stacklevel=_CALLER)


def warn_of_convolutions(chosen: list[Target], recipe: Recipe) -> None:
    """For a model that was not run on real inputs. A lone convolution is a patch embedding, which does no harm."""
    narrow = [t for t in chosen if t.role == "conv" and recipe.scheme_for(t).weights.bits <= 4]
    if len(narrow) > 1 or (narrow and 4 * narrow[0].weight.numel() > sum(t.weight.numel() for t in chosen)):
        warnings.warn(
            "4 bits or fewer can ruin a convolutional network, and this one's outputs could not be checked. Give "
            "quantize_model some real inputs as calibration=, which mends most of that and measures the rest; "
            'or use "w8a8"',
            stacklevel=_CALLER,
        )
