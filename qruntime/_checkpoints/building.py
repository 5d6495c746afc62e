"""Build the transformers or diffusers model that a checkpoint describes, without its weights."""

import collections
import contextlib
import copy
import functools
import importlib
import inspect
import itertools
import math
import os
import re
import shlex
import threading
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import nn

from qruntime._checkpoints import own_format
from qruntime._checkpoints.files import limits
from qruntime._checkpoints.files.entries import ExtrasEntry, PlainEntry
from qruntime._checkpoints.files.source import Source
from qruntime._checkpoints.foreign import mlx
from qruntime._checkpoints.loader import Checkpoint, Loader
from qruntime._checkpoints.slots import derived_buffers
from qruntime._errors import CheckpointError
from qruntime._model.hf_libraries import (
    MODEL_CLASSES,
    Library,
    config_from_json,
    library_of,
    new_model,
    widen_fp32_layers,
)
from qruntime._tensor.qtensor import SHOWN_DTYPES

# The last of these can name code on the hub, which would then be run.
_DROPPED_KEYS = re.compile(r"(quantization|compression)_config|auto_map|_?(attn|experts)_implementation.*")
# Published under a name of their own, though they are another family in all but their sizes.
_MODEL_TYPES = {"kimi_k2": "deepseek_v3"}
# Both libraries build a model under torch's default dtype, which all threads share, so builds take turns.
_BUILD_LOCK = threading.RLock()
_this_thread = threading.local()


def _import(library: Library, source: Source) -> Any:
    try:
        return importlib.import_module(library)
    except ImportError as error:
        raise ImportError(f"{source.path} holds a {library} model, so loading it needs {library}: {error}") from error


def _cleaned(config: dict[str, Any]) -> dict[str, Any]:
    return {
        key: _cleaned(value) if isinstance(value, dict) else copy.deepcopy(value)
        for key, value in config.items()
        if not (_DROPPED_KEYS.fullmatch(key) or (key == "quantization" and mlx.is_config(value)))
    }


def _model_class(library: Library, name: object, source: Source) -> Any:
    package = _import(library, source)
    found = getattr(package, str(name), None)
    if not (isinstance(found, type) and issubclass(found, getattr(package, MODEL_CLASSES[library]))):
        raise source.error(
            f"{library} has no model named {name}, and code from a checkpoint is never run; "
            "build the model yourself and use load_into",
            "config.json",
        )
    return found


@functools.cache
def _watch_parameters() -> None:
    """The hook stays for good: taking it off would break the loop of any thread that is running torch's hooks."""

    def hook(module: nn.Module, name: str, parameter: nn.Parameter) -> nn.Parameter | None:
        replace = getattr(_this_thread, "replace_parameter", None)
        return None if replace is None or parameter is None else replace(parameter)

    nn.modules.module.register_module_parameter_registration_hook(hook)  # type: ignore[arg-type]


@contextlib.contextmanager
def _without_weights(buffers_on: str, source: Source | None = None) -> Iterator[None]:
    """Modules that this thread builds get parameters without memory, and no more of them than `source` could fill."""
    counter = itertools.count(1)

    def to_meta(parameter: nn.Parameter) -> nn.Parameter:
        if source is not None:
            limits.check_parameter_count(source, next(counter))
        return parameter if parameter.is_meta else nn.Parameter(parameter.to("meta"), parameter.requires_grad)

    with _BUILD_LOCK, torch.device(buffers_on), torch.random.fork_rng(devices=[]):
        _watch_parameters()
        _this_thread.replace_parameter = to_meta
        try:
            yield
        finally:
            _this_thread.replace_parameter = None


def _construct(cls: Any, config: Any, dtype: torch.dtype) -> nn.Module:
    """A model of either library in `dtype`, except for the layers that it wants in fp32."""
    model: nn.Module = new_model(cls, config, dtype)
    widen_fp32_layers(model, dtype)
    return model.eval()


def drop_unstored_pooler(model: Any, stored: Iterable[str]) -> None:
    """An encoder such as BERT may have been built without its pooler, and its config does not say so."""
    is_optional = "add_pooling_layer" in inspect.signature(type(model).__init__).parameters
    if is_optional and hasattr(model, "pooler") and not any("pooler." in name for name in stored):
        model.pooler = None


def _transformers_builder(source: Source, values: dict[str, Any], dtype: torch.dtype) -> Callable[[], nn.Module]:
    transformers = _import("transformers", source)
    if values["model_type"] not in transformers.CONFIG_MAPPING:
        values = values | {"model_type": _MODEL_TYPES.get(values["model_type"], values["model_type"])}
    if values["model_type"] not in transformers.CONFIG_MAPPING:
        raise source.error(
            f"transformers has no model type {values['model_type']!r}, and code from a checkpoint is never run; "
            "build the model yourself and use load_into",
            "config.json",
        )
    config_class = transformers.CONFIG_MAPPING[values["model_type"]]
    config = config_from_json(config_class, values)
    config.name_or_path = str(source.folder.absolute())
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
        model: Any = _construct(cls, config, dtype)
        drop_unstored_pooler(model, source.tensors)
        if generation is not None and model.can_generate():
            model.generation_config = transformers.GenerationConfig.from_dict(dict(generation))
        return model

    return build


def _builder(source: Source, dtype: torch.dtype) -> Callable[[], nn.Module]:
    """A function that constructs the model which config.json describes."""
    limits.check_counts(source)
    values = _cleaned(source.config)
    if "_class_name" in values:
        cls = _model_class("diffusers", values["_class_name"], source)
        return lambda: _construct(cls, values, dtype)
    if "model_type" in values:
        return _transformers_builder(source, values, dtype)
    if source.json("adapter_config.json") is not None:
        merging = shlex.join(["qruntime", "quantize", str(source.folder), "-o", "FOLDER"])
        raise CheckpointError(f"{source.folder} holds only an adapter. To merge it into its model, run: {merging}")
    cause = "does not name a transformers or diffusers model" if source.config else "is missing"
    raise source.error(f"this file {cause}; build the model yourself and use load_into", "config.json")


def _saved_dtype(checkpoint: Checkpoint) -> torch.dtype:
    """What the config says, or else the dtype of most of the values."""
    config = checkpoint.source.config
    if named := own_format.FLOAT_DTYPES_BY_NAME.get(str(config.get("dtype") or config.get("torch_dtype")).lower()):
        return named
    sizes: collections.Counter[torch.dtype] = collections.Counter()
    for entry in checkpoint.entries:
        if not isinstance(entry, ExtrasEntry) and entry.dtype is not None and entry.dtype in SHOWN_DTYPES:
            described = entry if isinstance(entry, PlainEntry) else entry.described
            sizes[entry.dtype] += math.prod(described.shape) if described else 0
    return sizes.most_common(1)[0][0] if sizes else torch.float32


@contextlib.contextmanager
def _blaming_the_config(source: Source) -> Iterator[None]:
    try:
        yield
    except (CheckpointError, ImportError):
        raise
    except Exception as error:  # Whatever a model's constructor makes of bad values.
        cause = " ".join(str(error).split())
        raise source.error(f"no model can be built from it: {type(error).__name__}: {cause}", "config.json") from error


def _check_sizes(build: Callable[[], nn.Module], checkpoint: Checkpoint) -> None:
    """Hold the config's sizes against the files, by a trial that takes no memory at all."""
    try:
        with _without_weights("meta", checkpoint.source):
            trial = build()
    except (RuntimeError, TypeError) as error:
        if "overflow" in str(error).lower():  # A size too large to count, which the real build must not try to fill.
            raise
        return  # The constructor reads a tensor's values. Any other cause shows again in the real build.
    Loader(trial, checkpoint)
    sizes = {name: owner.tensor.nbytes for name, owner in derived_buffers(trial).items()}
    limits.check_tables(checkpoint.source, sizes)


@torch.inference_mode(False)
def build_model(path: str | os.PathLike[str], dtype: torch.dtype | None, device: torch.device) -> Loader:
    """The loader of a new model, whose parameters are still on the meta device."""
    checkpoint = Checkpoint.of(source := Source(path))
    with _blaming_the_config(source), _BUILD_LOCK:  # The libraries' lazy imports are not safe in threads either.
        build = _builder(source, dtype or _saved_dtype(checkpoint))
        _check_sizes(build, checkpoint)
    with _blaming_the_config(source), _without_weights("cpu", source):
        loader = Loader(model := build(), checkpoint)
    loader.keeps_dtypes = dtype is None and checkpoint.is_ours
    rounded = own_format.buffer_dtypes(source)
    for name, owner in derived_buffers(model).items():
        is_as_saved = name in rounded and dtype in (None, rounded[name])
        owner.put(owner.tensor.to(device, rounded[name] if is_as_saved else None))
    return loader


def restore_buffers(model: Any) -> None:
    """A model that was built on the meta device lacks the tables that no checkpoint holds."""
    empty = {name: o for name, o in derived_buffers(model).items() if o.tensor.is_meta}
    if empty and library_of(model):
        with _without_weights("cpu"):
            rebuilt = derived_buffers(_construct(type(model), model.config, model.dtype))
        for name in empty.keys() & rebuilt.keys():
            owner = empty.pop(name)
            owner.put(rebuilt[name].tensor.to(owner.tensor.dtype))
    if empty:
        warnings.warn(f"these buffers are in no checkpoint, and stay on the meta device: {list(empty)}", stacklevel=3)
