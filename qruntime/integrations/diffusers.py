"""`QRuntimeConfig` for diffusers. Importing this also lets `from_pretrained` open our checkpoints."""

import enum
import functools
from typing import Any

import torch
from diffusers import ModelMixin
from diffusers.quantizers.auto import AUTO_QUANTIZATION_CONFIG_MAPPING, AUTO_QUANTIZER_MAPPING
from diffusers.quantizers.base import DiffusersQuantizer
from diffusers.quantizers.quantization_config import QuantizationConfigMixin
from torch import Tensor

from qruntime import integrations
from qruntime._checkpoints import own_format
from qruntime._checkpoints.loader import Checkpoint
from qruntime._checkpoints.slots import Slot, find_slots
from qruntime._model.hf_libraries import fp32_module_names
from qruntime._model.install import restore_floats, set_weight
from qruntime.integrations import _group_offload, _methods  # noqa: F401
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


class _MethodName(enum.StrEnum):
    QRUNTIME = own_format.METHOD


class QRuntimeConfig(Options, QuantizationConfigMixin):
    """Pass as `from_pretrained(..., quantization_config=QRuntimeConfig("w8a8"))` to quantize while loading."""

    quant_method = _MethodName.QRUNTIME


class _Quantizer(DiffusersQuantizer):
    is_serializable = True
    is_trainable = True
    is_compileable = True
    supports_parallel_loading = False
    use_keep_in_fp32_modules = True
    _checkpoint: Checkpoint | None = None
    _supply: QuantizedOnArrival | StoredWeights | None = None
    _slots: dict[str, Slot] | None = None
    _being_saved: Any = None
    """The model, since diffusers shows us only its state dict."""

    def validate_environment(self, *arguments: Any, device_map: Any = None, **options: Any) -> None:
        refuse_disk(device_map)

    def maybe_update_loaded_keys(self, loaded_keys: list[str], checkpoint_files: list[str]) -> list[str]:
        if checkpoint_files and isinstance(checkpoint_files[0], str):
            warn_if_stale(checkpoint_files[0])
        self._checkpoint = open_native(checkpoint_files[0]) if self.pre_quantized else None
        parts = self._checkpoint.part_names if self._checkpoint else set()
        return [key for key in loaded_keys if key not in parts]

    def _process_model_before_weight_loading(self, model: Any, **options: Any) -> None:
        self._slots = find_slots(model)
        if self._checkpoint is not None:
            self._supply = StoredWeights(model, self._checkpoint)
        elif self.quantization_config.saved is None:  # `from_single_file` calls every checkpoint pre-quantized.
            self._supply = QuantizedOnArrival(model, self.quantization_config.recipe())

    def check_if_quantized_param(self, model: Any, value: Tensor, name: str, *arguments: Any, **options: Any) -> bool:
        return self._supply is not None and name in self._supply.formats

    def create_quantized_param(
        self, model: Any, value: Tensor, name: str, device: Any, *arguments: Any, dtype: Any = None, **options: Any
    ) -> None:
        assert self._supply is not None and self._slots is not None
        if dtype is not None and set(name.split(".")) & fp32_module_names(model):
            self._slots[name].tensor.data = self._slots[name].tensor.data.float()
        device = torch.empty(0, device=device).device
        set_weight(self._slots[name].owners.values(), self._supply.weight(name, value, device))

    def _process_model_after_weight_loading(self, model: Any, **options: Any) -> None:
        if isinstance(self._supply, QuantizedOnArrival):
            self._supply.warn_if_worse()
        finish_loading(model)
        self._checkpoint = self._supply = self._slots = None
        self.describe(model)

    def describe(self, model: Any) -> None:
        self.quantization_config = QRuntimeConfig.from_dict(own_format.quantization_config(model))
        model.register_to_config(quantization_config=self.quantization_config.to_dict())

    def dequantize(self, model: Any) -> Any:
        restore_floats(model)
        integrations._detach(model)
        return model

    def get_state_dict_and_metadata(
        self, state_dict: dict[str, Tensor], safe_serialization: bool = False
    ) -> tuple[dict[str, Tensor], dict[str, str]]:
        if not safe_serialization:
            raise ValueError("qruntime saves only safetensors; leave safe_serialization=True")
        return own_format.flat_state(own_format.bundles(self._being_saved)), own_format.header_metadata(
            self._being_saved
        )


def _attach(model: Any) -> None:
    model.hf_quantizer = _Quantizer(QRuntimeConfig())
    model.hf_quantizer.describe(model)


def _is_ours(model: Any, arguments: dict[str, Any]) -> bool:
    return isinstance(getattr(model, "hf_quantizer", None), _Quantizer)


def _show_model_when_saving() -> None:
    original = ModelMixin.save_pretrained

    @functools.wraps(original)
    def save_pretrained(self: Any, *arguments: Any, **options: Any) -> Any:
        if not _is_ours(self, options):
            return original(self, *arguments, **options)
        self.hf_quantizer.describe(self)  # Writes to its weights may have changed what it needs.
        self.hf_quantizer._being_saved = self
        try:
            return original(self, *arguments, **options)
        finally:
            self.hf_quantizer._being_saved = None

    ModelMixin.save_pretrained = save_pretrained


_show_model_when_saving()
_methods.save_all_or_nothing(ModelMixin, _is_ours)
_methods.report_real_bytes(ModelMixin)
AUTO_QUANTIZER_MAPPING[own_format.METHOD] = _Quantizer
AUTO_QUANTIZATION_CONFIG_MAPPING[own_format.METHOD] = QRuntimeConfig
