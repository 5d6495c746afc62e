"""Merge peft's adapters into a fine-tuned model's weights, for the formats that have no place for them."""

import importlib.util
import sys
import warnings
from pathlib import Path
from typing import Any

import torch
from torch import nn

from qruntime._checkpoints.files.source import Source
from qruntime._checkpoints.files.text import read_json
from qruntime._conversion.weights import quantize_weight
from qruntime._errors import CheckpointError
from qruntime._model.install import set_weight
from qruntime._model.report import listed
from qruntime._model.schemes import parse_scheme
from qruntime._model.targets import find_targets
from qruntime._optimize.replacement import replicate
from qruntime._tensor.qtensor import QTensor, float_values

_CONFIG, _WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
# An adapter's update is about as small as a 4-bit code's step, and this is fine enough to keep it.
_FOR_MERGED_WEIGHTS = parse_scheme("int8-g32")


def _adapter_layers(model: nn.Module) -> dict[str, Any]:
    """peft's wrappers by name, but not those inside another."""
    if "peft" not in sys.modules:
        return {}
    from peft.tuners.tuners_utils import BaseTunerLayer
    from peft.utils.other import AuxiliaryTrainingWrapper

    found = {name: m for name, m in model.named_modules() if isinstance(m, BaseTunerLayer | AuxiliaryTrainingWrapper)}
    return {name: layer for name, layer in found.items() if not any(name.startswith(f"{each}.") for each in found)}


def _has_factors(weight: torch.Tensor) -> bool:
    """Merging an adapter into a quantized weight leaves it there as low-rank factors."""
    return isinstance(weight, QTensor) and weight._contents.transform.up is not None


def _base_model(model: Any) -> Any:
    if "peft" not in sys.modules or not isinstance(model, sys.modules["peft"].PeftModel):
        return model
    if model.active_peft_config.is_prompt_learning:
        raise ValueError("an adapter that learns a prompt cannot be merged into the model's weights")
    return model.get_base_model()


def has_adapters(model: nn.Module) -> bool:
    return bool(_adapter_layers(_base_model(model))) or any(map(_has_factors, model.parameters()))


def refuse_unmerged(model: nn.Module) -> None:
    """Widening only the adapted weights, as for GGUF, would leave vLLM's fused layers with two schemes."""
    if _adapter_layers(model) or _base_model(model) is not model:
        raise CheckpointError(
            "compressed-tensors cannot hold peft's adapters. To merge them and quantize the result, pass a scheme, "
            'such as scheme="auto"'
        )


def _unshare(layer: nn.Module) -> list[nn.Module]:
    """Give it float copies of its parameters, since a merge writes to them. Returns the parts that were quantized."""
    were_quantized = []
    for module in layer.modules():
        for name, weight in list(module.named_parameters(recurse=False)):
            is_quantized = isinstance(weight, QTensor)
            values = float_values(weight) if isinstance(weight, QTensor) else weight.detach().clone()
            setattr(module, name, nn.Parameter(values, requires_grad=False))
            were_quantized += [module] * is_quantized
    return were_quantized


@torch.no_grad()
def _merge(model: Any) -> list[nn.Module]:
    """Replace peft's layers with plain ones, and write to no tensor. Returns the layers that have become float."""
    were_quantized = []
    for name, layer in _adapter_layers(model).items():
        were_quantized += _unshare(layer)
        if hasattr(layer, "unload_and_optionally_merge_module"):
            plain = layer.unload_and_optionally_merge_module(merge=True, safe_merge=True, adapter_names=None)
        else:
            if not (layer.disable_adapters or set(layer.active_adapters) <= set(layer.merged_adapters)):
                layer.merge(safe_merge=True)
            plain = layer.get_base_layer()
        model.set_submodule(name, plain)
    for name in ("peft_config", "_hf_peft_config_loaded"):
        vars(model).pop(name, None)
    head = model.get_output_embeddings() if hasattr(type(model), "get_output_embeddings") else None
    if head is not None and head.weight is not model.get_input_embeddings().weight:
        model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = False
    return were_quantized


def merged_copy(model: nn.Module) -> nn.Module:
    """A copy without peft's layers, which shares the tensors that no adapter changes. Those that one does are float."""
    _merge(replica := replicate(_base_model(model)))
    return replica


def merged_copy_in_int8(model: nn.Module) -> nn.Module:
    """The same, but the adapted weights that were quantized get 8 bits. So do those with an adapter merged earlier."""
    replica: nn.Module = replicate(_base_model(model))
    were_quantized, widened = _merge(replica), []
    for target in find_targets(replica):
        weight = target.weight
        if _has_factors(weight) or (target.owners[0].module in were_quantized and target.role != "other"):
            values = float_values(weight) if isinstance(weight, QTensor) else weight
            set_weight(target.owners, quantize_weight(target, values, _FOR_MERGED_WEIGHTS, "round"))
            widened.append(target.name)
    if widened:
        warnings.warn(
            f"{listed(widened, 2)} are written with 8 bits, so that their adapters are not lost to rounding. For a "
            'smaller file, pass scheme="auto"',
            stacklevel=3,
        )
    return replica


def is_adapter_folder(path: Path) -> bool:
    return (path / _CONFIG).is_file() and not (path / "config.json").exists()


def base_of(folder: Path) -> str:
    """The path or hub id of the model that an adapter was trained on."""
    name = (read_json(folder / _CONFIG) or {}).get("base_model_name_or_path")
    if not (name and isinstance(name, str)):
        raise CheckpointError(f"{folder / _CONFIG} does not name its base model; give that with --base")
    return name


def check_adapter(folder: Path) -> None:
    """peft would unpickle an adapter_model.bin, and import the module that a config for Megatron names."""
    if importlib.util.find_spec("peft") is None:
        raise ImportError(f"{folder} holds an adapter, which needs peft: pip install peft")
    if not (folder / _WEIGHTS).is_file():
        raise CheckpointError(f"{folder} has no {_WEIGHTS}; adapters are read only from safetensors")
    if (read_json(folder / _CONFIG) or {}).get("megatron_config"):
        raise CheckpointError(f"{folder} holds an adapter for Megatron, which is not supported")


def _match_vocabulary(model: Any, adapter: Source) -> None:
    """If tokens were added for the fine-tuning, the adapter holds the whole new table."""
    table = model.get_input_embeddings()
    name = next(name for name, module in model.named_modules() if module is table)
    stored = (f"base_model.model.{name}.{leaf}" for leaf in ("weight", "base_layer.weight"))
    if rows := next((adapter[key].shape[0] for key in stored if key in adapter), None):
        model.resize_token_embeddings(rows, mean_resizing=False)


def merge_adapter(model: Any, folder: Path) -> None:
    """Merge the adapter in a folder into a float transformers model, in place."""
    import peft

    _match_vocabulary(model, Source(folder / _WEIGHTS))
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "Found missing adapter keys")  # Those layers would be left untrained.
        try:
            tuned = peft.PeftModel.from_pretrained(model, folder, torch_device="cpu")
        except (KeyError, RuntimeError, TypeError, UserWarning, ValueError) as error:
            cause = " ".join(str(error).split())[:300]
            raise CheckpointError(f"the adapter in {folder} does not fit {model.name_or_path}: {cause}") from error
    _merge(_base_model(tuned))
