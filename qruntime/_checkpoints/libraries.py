"""Build transformers and diffusers models without their weights, and write their configs."""

import contextlib
import copy
import importlib
import json
import re
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Literal

import torch
from torch import nn

from qruntime._checkpoints.source import Source

Library = Literal["transformers", "diffusers"]

_BASES: dict[Library, str] = {"transformers": "PreTrainedModel", "diffusers": "ModelMixin"}
# The last of these can name code on the hub, which would then be run.
_DROPPED_KEYS = re.compile(r"(quantization|compression)_config|auto_map|_?(attn|experts)_implementation.*")
_COUNTS = re.compile(r".*(layers?|blocks|experts|layers_per_block)")
_PLAUSIBLE_COUNT = 1024


def library_of(model: nn.Module) -> Library | None:
    """Imports nothing."""
    bases = {(cls.__module__.partition(".")[0], cls.__name__) for cls in type(model).__mro__}
    return next((library for library, base in _BASES.items() if (library, base) in bases), None)


def _import(library: Library, source: Source) -> Any:
    try:
        return importlib.import_module(library)
    except ImportError as error:
        raise ImportError(f"{source.path} holds a {library} model, so loading it needs {library}: {error}") from error


def _cleaned(config: dict[str, Any], source: Source) -> dict[str, Any]:
    cleaned = {}
    for key, value in config.items():
        # Even without weights, a billion layers would fill the memory.
        if _COUNTS.fullmatch(key) and isinstance(value, int) and value > max(_PLAUSIBLE_COUNT, len(source.tensors)):
            raise source.error(f"{key} is {value}, but there are only {len(source.tensors)} tensors", "config.json")
        if not _DROPPED_KEYS.fullmatch(key):
            cleaned[key] = _cleaned(value, source) if isinstance(value, dict) else copy.deepcopy(value)
    return cleaned


def _model_class(library: Library, name: object, source: Source) -> Any:
    package = _import(library, source)
    found = getattr(package, str(name), None)
    if not (isinstance(found, type) and issubclass(found, getattr(package, _BASES[library]))):
        raise source.error(
            f"{library} has no model named {name}, and code from a checkpoint is never run; "
            "build the model yourself and use load_into",
            "config.json",
        )
    return found


@contextlib.contextmanager
def _default_dtype(dtype: torch.dtype) -> Iterator[None]:
    previous = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(previous)


@contextlib.contextmanager
def parameters_on_meta() -> Iterator[None]:
    """Modules that this thread builds get real buffers, but parameters without memory."""
    thread = threading.get_ident()

    def to_meta(module: nn.Module, name: str, parameter: nn.Parameter) -> nn.Parameter | None:
        if threading.get_ident() != thread or parameter is None or parameter.is_meta:
            return None
        return nn.Parameter(parameter.to("meta"), parameter.requires_grad)

    hook = nn.modules.module.register_module_parameter_registration_hook(to_meta)  # type: ignore[arg-type]
    with hook, torch.device("cpu"):
        yield


def construct(cls: Any, config: Any, dtype: torch.dtype) -> nn.Module:
    """A model of either library in `dtype`, except for the layers that it wants in fp32."""
    model: Any
    if hasattr(cls, "_from_config"):
        model = cls._from_config(copy.deepcopy(config), dtype=dtype)
        in_fp32 = [pattern.replace("*", ".*") for pattern in model._get_dtype_plan(dtype)]
    else:
        with _default_dtype(dtype):
            model = cls.from_config(config)
        in_fp32 = [rf"(^|\.){re.escape(word)}(\.|$)" for word in cls._keep_in_fp32_modules or ()]
    for name, tensor in model.state_dict(keep_vars=True).items():
        if tensor.is_floating_point() and any(re.search(pattern, name) for pattern in in_fp32):
            tensor.data = tensor.data.float()
    built: nn.Module = model.eval()
    return built


def _transformers_builder(source: Source, values: dict[str, Any], dtype: torch.dtype) -> Callable[[], nn.Module]:
    transformers = _import("transformers", source)
    if values["model_type"] not in transformers.CONFIG_MAPPING:
        raise source.error(
            f"transformers has no model type {values['model_type']!r}, and code from a checkpoint is never run; "
            "build the model yourself and use load_into",
            "config.json",
        )
    config_class = transformers.CONFIG_MAPPING[values["model_type"]]
    config = config_class.from_dict(config_class._decode_special_floats(values))
    config.name_or_path = str(source.folder)
    if config.architectures:
        cls = _model_class("transformers", config.architectures[0], source)
    else:
        cls = (
            transformers.MODEL_FOR_CAUSAL_LM_MAPPING.get(config_class, None) or transformers.MODEL_MAPPING[config_class]
        )
    if cls.config_class is not config_class and cls.config_class is type(config.get_text_config()):
        config = config.get_text_config()
    generation = source.json("generation_config.json")

    def build() -> nn.Module:
        model: Any = construct(cls, config, dtype)
        if generation is not None and model.can_generate():
            model.generation_config = transformers.GenerationConfig.from_dict(dict(generation))
        built: nn.Module = model
        return built

    return build


def builder(source: Source, dtype: torch.dtype) -> Callable[[], nn.Module]:
    """A function that constructs the model which config.json describes."""
    values = _cleaned(source.config, source)
    if "_class_name" in values:
        cls = _model_class("diffusers", values["_class_name"], source)
        return lambda: construct(cls, values, dtype)
    if "model_type" in values:
        return _transformers_builder(source, values, dtype)
    cause = "does not name a transformers or diffusers model" if source.config else "is missing"
    raise source.error(f"this file {cause}; build the model yourself and use load_into", "config.json")


def write_configs(model: Any, folder: Path, quantization: dict[str, Any] | None, base: dict[str, Any]) -> None:
    """config.json, and generation_config.json if there is one. A plain module's config only adds to `base`."""
    library = library_of(model)
    if library == "transformers":
        config = copy.deepcopy(model.config)
        config.architectures, config.dtype = [type(model).__name__], model.dtype
        for key in config.sub_configs:
            vars(getattr(config, key) or config).pop("quantization_config", None)
        base = json.loads(config.to_json_string())
        if model.can_generate():
            model.generation_config.to_json_file(folder / "generation_config.json", keys_to_pop=["compile_config"])
    elif library == "diffusers":
        base = json.loads(model.to_json_string())
    values = {key: value for key, value in base.items() if key not in ("quantization_config", "transformers_weights")}
    if quantization is not None:
        values["quantization_config"] = quantization
    (folder / "config.json").write_text(json.dumps(values, indent=2, sort_keys=True) + "\n", encoding="utf-8")
