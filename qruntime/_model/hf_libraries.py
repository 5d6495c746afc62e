"""transformers and diffusers. Neither is imported until one of its models is given.

Every private name of theirs that we use is here, but for the methods that our quantizer classes override.
"""

import copy
import inspect
import re
import sys
import typing
from collections.abc import Callable, Sequence
from typing import Any, Literal

import torch
from torch import Tensor, nn

Library = Literal["transformers", "diffusers"]
MODEL_CLASSES: dict[Library, str] = {"transformers": "PreTrainedModel", "diffusers": "ModelMixin"}
_MAIN_SHARE = 0.75
_CONTEXT_KEYS = ("max_position_embeddings", "max_seq_len", "max_target_positions")


def library_of(model: nn.Module) -> Library | None:
    """Imports nothing."""
    bases = {(cls.__module__.partition(".")[0], cls.__name__) for cls in type(model).__mro__}
    return next((library for library, base in MODEL_CLASSES.items() if (library, base) in bases), None)


def as_module(model: Any, function: str) -> nn.Module:
    """A module itself, or a diffusers pipeline's models under their names."""
    if isinstance(model, nn.Module):
        return model
    if not any(cls.__module__.startswith("diffusers.") and "components" in vars(cls) for cls in type(model).__mro__):
        raise TypeError(f"{function} takes a torch.nn.Module or a diffusers pipeline, got {type(model).__name__}")
    return nn.ModuleDict({name: part for name, part in model.components.items() if isinstance(part, nn.Module)})


def main_part(model: nn.Module) -> nn.Module:
    """The transformers model that holds most of a wrapper's parameters, as in sentence-transformers; or the model."""

    def size(module: nn.Module) -> int:
        return sum(parameter.numel() for parameter in module.parameters())

    if library_of(model) is not None:
        return model
    parts = (module for module in model.modules() if library_of(module) == "transformers")
    least = _MAIN_SHARE * size(model)
    return next((part for part in parts if size(part) >= least), model)


def is_causal_language_model(model: Any) -> bool:
    reads_tokens = library_of(model) == "transformers" and model.main_input_name == "input_ids"
    return reads_tokens and model.can_generate() and not model.config.is_encoder_decoder


def _stretched_length(config: Any, length: int) -> int:
    """Model cards have users add YaRN or dynamic scaling to a config, and leave its length as it was."""
    rope = getattr(config, "rope_parameters", None) or {}
    by_layer_type = [value for value in rope.values() if isinstance(value, dict)]
    for each in by_layer_type or [rope]:
        if each.get("rope_type") in ("yarn", "dynamic") and each.get("factor"):
            return max(length, int((each.get("original_max_position_embeddings") or length) * each["factor"]))
    return length


def cache_name(model: Any) -> str:
    """What this version of transformers calls the cache, among a forward's arguments and among its results."""
    return "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"


def output_class_of(model: Any) -> Any:
    """The class of what a transformers model's forward returns: from its code, or else from its annotation.

    Some annotations are wrong, such as Qwen4's.
    """
    from transformers.utils import ModelOutput

    forward, names = inspect.unwrap(type(model).forward), vars(sys.modules[type(model).__module__])
    hint = typing.get_type_hints(forward, names).get("return")
    named = (*map(names.get, forward.__code__.co_names), *(typing.get_args(hint) or (hint,)))
    return next(each for each in named if isinstance(each, type) and issubclass(each, ModelOutput))


def lora_scale_of(options: dict[str, Any]) -> float:
    """Among the arguments of a diffusers model's forward."""
    given = options.get("joint_attention_kwargs") or options.get("attention_kwargs") or {}
    return float(given.get("scale", 1.0))


def t5_buckets(attention: Any) -> Callable[[Tensor], Tensor]:
    """From how far keys are after their queries to the rows of a T5 layer's table of biases."""
    bucket_of: Callable[..., Tensor] = attention._relative_position_bucket
    if inspect.ismethod(bucket_of):  # UMT5's reads the layer's settings itself.
        return bucket_of
    sizes = attention.relative_attention_num_buckets, attention.relative_attention_max_distance
    return lambda distances: bucket_of(distances, not attention.is_decoder, *sizes)


def context_length(model: Any) -> int | None:
    """The most tokens that a transformers model takes, if its config says."""
    config = model.config.get_text_config()
    length = next(filter(None, (getattr(config, key, None) for key in _CONTEXT_KEYS)), 0)
    length = _stretched_length(config, length)
    table = getattr(getattr(model.base_model, "embeddings", None), "position_embeddings", None)
    if (padding := getattr(table, "padding_idx", None)) is not None:  # RoBERTa's positions start after this one.
        length -= padding + 1
    return length if length > 0 else None


def generation_defaults(config: Any) -> dict[str, Any]:
    """What `generate` takes for the settings that a generation config leaves open."""
    return dict(config._get_default_generation_params())


def logits_processors(model: Any, config: Any, prompt: Tensor, further: Sequence[Any]) -> list[Any]:
    """Those that `generate` would apply after a prompt `[1, length]` on the CPU. It writes to the config."""
    ends = config.eos_token_id
    config._eos_token_tensor = None if ends is None else torch.tensor(ends, device="cpu").view(-1)
    return list(model._get_logits_processor(config, prompt.shape[1], prompt, None, list(further), device="cpu"))


def config_from_json(config_class: Any, values: dict[str, Any]) -> Any:
    return config_class.from_dict(config_class._decode_special_floats(values))


def new_model(cls: Any, config: Any, dtype: torch.dtype) -> Any:
    """Changes torch's default dtype while it runs."""
    if hasattr(cls, "_from_config"):
        return cls._from_config(copy.deepcopy(config), dtype=dtype)
    previous = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        return cls.from_config(config)
    finally:
        torch.set_default_dtype(previous)


def widen_fp32_layers(model: Any, dtype: torch.dtype) -> None:
    """Of a model that was just built in `dtype`, make fp32 the tensors that its class wants so."""
    if library_of(model) == "transformers":
        patterns = [pattern.replace("*", ".*") for pattern in model._get_dtype_plan(dtype)]
    else:
        patterns = [rf"(^|\.){re.escape(word)}(\.|$)" for word in fp32_module_names(model)]
    for name, tensor in model.state_dict(keep_vars=True).items():
        if tensor.is_floating_point() and any(re.search(pattern, name) for pattern in patterns):
            tensor.data = tensor.data.float()


def fp32_module_names(diffusers_model: Any) -> set[str]:
    return set(diffusers_model._keep_in_fp32_modules or ())


def rename_old_keys(diffusers_model: Any, by_name: dict[str, Any]) -> None:
    """In place: the attention blocks of old checkpoints."""
    diffusers_model._fix_state_dict_keys_on_load(by_name)


def ignored_keys(model: Any) -> set[str]:
    """Patterns for the tensors of a checkpoint that the model is known not to need."""
    return set(getattr(model, "_keys_to_ignore_on_load_unexpected", None) or ())


def ignore_keys(model: Any, pattern: str) -> None:
    model._keys_to_ignore_on_load_unexpected = {*ignored_keys(model), pattern}


def save_under_own_names(model: Any) -> None:
    """transformers would otherwise undo its renamings when it saves. Those also hold on to our loading op."""
    model._weight_conversions = []


def forget_quantizer(model: Any) -> None:
    """Make the library take the model for the float one that it now is."""
    for name in ("hf_quantizer", "quantization_method", "_weight_conversions"):
        vars(model).pop(name, None)
    model.is_quantized = False
    if library_of(model) == "transformers":
        vars(model.config).pop("quantization_config", None)
    else:
        kept = {key: value for key, value in model.config.items() if key != "quantization_config"}
        model._internal_dict = type(model.config)(kept)


def saves_only_an_adapter(model: Any) -> bool:
    return getattr(model, "_hf_peft_config_loaded", False)


def has_offloading_hook(module: nn.Module) -> bool:
    return hasattr(module, "_hf_hook")


def own_forward_name(module: nn.Module) -> str:
    """The attribute that holds the module's own forward, which accelerate's hooks move aside."""
    return "_old_forward" if has_offloading_hook(module) and "_old_forward" in vars(module) else "forward"


def has_plain_attention(module: nn.Module) -> bool:
    return getattr(vars(module).get("config"), "_attn_implementation", None) in (None, "sdpa", "eager")


def has_processor(attention: Any, name: str) -> bool:
    """Whether a diffusers attention layer runs the library's own processor of that name, on one device."""
    kind, module = type(attention.processor), sys.modules[type(attention.processor).__module__]
    is_own = kind.__module__.startswith("diffusers.") and kind.__call__.__code__.co_filename == module.__file__
    return is_own and kind.__name__ == name and attention.processor._parallel_config is None


def is_recording_hook(hook: Any) -> bool:
    """transformers leaves these on a model once it was asked for hidden states. They act only in calls that ask."""
    return getattr(hook, "__module__", None) == "transformers.utils.output_capturing"


def set_experts_implementation(experts: Any, name: str) -> None:
    experts.config._experts_implementation_internal = name


def has_usual_gate(experts: Any) -> bool:
    """Whether it is `activation(gate) * up`."""
    from transformers.integrations.moe import _default_apply_gate

    return experts.has_gate and getattr(experts._apply_gate, "__func__", None) is _default_apply_gate


def expert_activation(experts: Any, rows: Tensor) -> Tensor:
    return experts._apply_gate(rows) if experts.has_gate else experts.act_fn(rows)


def post_expert_norm(experts: Any, rows: Tensor, expert_of_each: Tensor) -> Tensor:
    return experts._apply_post_expert_norm(rows, expert_of_each)
