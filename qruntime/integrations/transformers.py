"""`QRuntimeConfig` for transformers. Importing this also lets `from_pretrained` open our checkpoints."""

import re
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.core_model_loading import ConversionOps
from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from qruntime import integrations
from qruntime._checkpoints import own_format
from qruntime._checkpoints.mtp import mtp_bundles
from qruntime._checkpoints.origin import local_origin, remember_origin
from qruntime._model.hf_libraries import ignore_keys, save_under_own_names, saves_only_an_adapter, widen_fp32_layers
from qruntime._model.install import restore_floats
from qruntime.integrations import _methods
from qruntime.integrations._device_map import spell_out, take_over_experts
from qruntime.integrations._shared import (
    Options,
    QuantizedOnArrival,
    StoredWeights,
    finish_loading,
    open_native,
    refuse_disk,
    warn_if_stale,
)

__all__ = ["QRuntimeConfig"]


@register_quantization_config(own_format.METHOD)
class QRuntimeConfig(Options, QuantizationConfigMixin):
    """Pass as `from_pretrained(..., quantization_config=QRuntimeConfig("w4a8"))` to quantize while loading."""

    quant_method = own_format.METHOD


class _Supply(ConversionOps):
    def __init__(self, supply: QuantizedOnArrival | StoredWeights) -> None:
        self.supply = supply

    def convert(self, input_dict: dict[str, Any], **context: Any) -> dict[str, Tensor]:
        results = {}
        for name, value in input_dict.items():
            tensor = value[0] if isinstance(value, list) else value
            if name in self.supply.formats:
                tensor = nn.Parameter(self.supply.weight(name, tensor, tensor.device), requires_grad=False)
            results[name] = tensor
        return results


def _tie(model: Any) -> None:
    """transformers ties only after loading, but a tied head and embedding are one weight to us from the start."""
    for name, source in model.all_tied_weights_keys.items():
        module, _, attribute = name.rpartition(".")
        setattr(model.get_submodule(module), attribute, model.get_parameter_or_buffer(source))


@register_quantizer(own_format.METHOD)
class _Quantizer(HfQuantizer):
    is_trainable = True
    is_compileable = True
    pre_quantized: bool
    quantization_config: QRuntimeConfig
    _supply: QuantizedOnArrival | StoredWeights | None = None
    _has_one_device = True

    def is_serializable(self) -> bool:
        return True

    def update_device_map(self, device_map: Any) -> Any:
        # A copy, since `spell_out` must not alter the user's.
        return dict(device_map) if isinstance(device_map, dict) else device_map

    def validate_environment(self, *arguments: Any, device_map: Any = None, **options: Any) -> None:
        """Called before the model is built, and again once a device map such as "auto" has been worked out."""
        refuse_disk(device_map)
        self._has_one_device = not isinstance(device_map, dict) or len(set(device_map.values())) == 1
        if not self._has_one_device and isinstance(self._supply, QuantizedOnArrival):
            self._supply.stream = None

    def _process_model_before_weight_loading(self, model: Any, checkpoint_files: Any = None, **options: Any) -> None:
        _tie(model)
        spell_out(model, options.get("device_map"))
        widen_fp32_layers(model, model.config.dtype)  # transformers does so only for the tensors that it reads itself.
        if checkpoint_files:
            warn_if_stale(checkpoint_files[0])
            remember_origin(model, Path(checkpoint_files[0]).parent)
        if not self.pre_quantized:
            recipe = self.quantization_config.recipe()
            self._supply = QuantizedOnArrival(model, recipe)
            if recipe.method != "round" and self._has_one_device and checkpoint_files:
                self._supply.try_streaming(checkpoint_files[0])
            return
        if not checkpoint_files:
            raise ValueError("qruntime loads quantized weights from files, not from a state_dict")
        if (checkpoint := open_native(checkpoint_files[0])) is None:
            return
        with torch.device("cpu"):  # transformers calls this with the meta device as the default.
            self._supply = StoredWeights(model, checkpoint)
        if suffixes := {name.rpartition(".")[2] for name in checkpoint.part_names}:
            ignore_keys(model, rf"\.({'|'.join(map(re.escape, sorted(suffixes)))})$")
        self.pre_quantized = False  # Only then is the op below asked for each weight.

    def update_weight_conversions(self, weight_conversions: list[Any], model: Any) -> list[Any]:
        return [] if isinstance(self._supply, StoredWeights) else weight_conversions

    def param_needs_quantization(self, model: Any, param_name: str, **options: Any) -> bool:
        return self._supply is not None and param_name in self._supply.formats

    def param_element_size(self, model: Any, param_name: str, param: Tensor) -> float:
        if self._supply is None or param_name not in self._supply.formats:
            return param.element_size()
        return (self._supply.formats[param_name].bits + 0.5) / 8  # Half a bit for the scales.

    def get_quantize_ops(self) -> ConversionOps:
        assert self._supply is not None
        return _Supply(self._supply)

    def _process_model_after_weight_loading(self, model: Any, **options: Any) -> None:
        if isinstance(self._supply, QuantizedOnArrival) and self._supply.stream is not None:
            self._supply.stream.convert(self._supply.device)
        elif isinstance(self._supply, QuantizedOnArrival):
            self._supply.warn_if_worse()
        take_over_experts(model)
        finish_loading(model)
        for part in model.children():  # Such as `model.model`, which can be saved by itself.
            integrations._attach(part)
        self._supply, self.pre_quantized = None, True
        # A new one, since the caller may use theirs for another model.
        self.quantization_config = QRuntimeConfig.from_dict(own_format.quantization_config(model))
        model.config.quantization_config = self.quantization_config
        save_under_own_names(model)

    def dequantize(self, model: Any, dtype: torch.dtype | None = None) -> Any:
        restore_floats(model)
        integrations._detach(model)
        if dtype is not None:  # Not `model.to`, which would round the rotary tables too.
            for parameter in filter(Tensor.is_floating_point, model.parameters()):
                parameter.data = parameter.data.to(dtype)
            model.config.dtype = dtype
        return model

    def get_state_dict_and_metadata(self, model: Any) -> tuple[dict[str, Tensor] | None, dict[str, str]]:
        if saves_only_an_adapter(model):
            return None, {}
        state = own_format.flat_state(own_format.bundles(model) + mtp_bundles(model, local_origin(model)))
        model.config.quantization_config = QRuntimeConfig.from_dict(own_format.quantization_config(model))
        save_under_own_names(model)
        return state, own_format.header_metadata(model)


def _attach(model: Any) -> None:
    model.hf_quantizer = _Quantizer(QRuntimeConfig.from_dict(own_format.quantization_config(model)))


def _is_ours_to_write(model: Any, arguments: dict[str, Any]) -> bool:
    """Other ranks write nothing, and must not take the folder's lock. A distributed checkpoint is written by all."""
    is_ours = isinstance(getattr(model, "hf_quantizer", None), _Quantizer) and not arguments["distributed_checkpoint"]
    return is_ours and model.should_save_on_this_rank(arguments["is_main_process"])


_methods.save_all_or_nothing(PreTrainedModel, _is_ours_to_write)
_methods.report_real_bytes(PreTrainedModel)
