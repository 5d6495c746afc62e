"""The functions that take or give a whole model. They join the layers below, and attach the integrations.

`_conversion` is imported where it is used, since a process that only loads a quantized model needs none of it.
"""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

import torch
from torch import nn

from qruntime._checkpoints.building import restore_buffers
from qruntime._checkpoints.files.source import local_path
from qruntime._checkpoints.loader import Loader
from qruntime._checkpoints.opening import find_origin, open_checkpoint, open_model, open_tokenizer
from qruntime._checkpoints.origin import remember_origin
from qruntime._checkpoints.saving import check_recipe, choose_format, parse_size, refuse_disk_offload, save_model
from qruntime._checkpoints.tokenizers import load_processor
from qruntime._engine.generate_batch import attach_generate_batch
from qruntime._model.heap import trim_heap
from qruntime._model.hf_libraries import as_module
from qruntime._model.install import adapt_layers, release_memory, restore_floats
from qruntime._model.offload import choose_experts, keep_on_host
from qruntime._model.recipe import Method, Recipe
from qruntime._model.report import Report
from qruntime._model.snapshot import Snapshot
from qruntime._optimize.optimizing import Optimization, optimize_model
from qruntime._quant.format import Format
from qruntime._torch_internals import unwrapped
from qruntime.integrations import _attach, _detach

if TYPE_CHECKING:
    from diffusers import DiffusionPipeline

    Model: TypeAlias = nn.Module | DiffusionPipeline


def finish(model: nn.Module) -> None:
    """The last step for a model that has been given new weights."""
    adapt_layers(model)
    _attach(model)
    release_memory(model)


def quantize_model(
    model: "Model",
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
    rotate: bool = False,
) -> Report:
    """Quantize a model's linear layers, convolutions and experts in place.

    The new weights are swapped in at the end, so a failure or Ctrl-C leaves the model as it was.

    Args:
        model: Any module, or a diffusers pipeline. Its layers stay instances of their classes, and get a QTensor as
            their weight.
        scheme: "auto", which chooses for the model and its device; a preset such as "w4a8"; a weight format such as
            "int4-g128"; or a LightX2V name.
        input_format: For the layers' inputs, in place of the scheme's own.
        skip: Globs of module names to leave in float, such as "lm_head" or "*.attn.*".
        calibration: Inputs of the model: each is a tensor, a tuple of arguments or a dict of keywords. With
            "self", a causal language model writes its own text.
        embeddings: Give the scheme to the embeddings that are not tied to the output head. Otherwise a language model's
            large ones get int8, and the rest stay float.
        method: "auto" is the most accurate that the model and the calibration allow. "search" only looks for each
            group's best range. "round" is plain rounding, as in `quantize`, and the quickest.
        overrides: Schemes for some layers, such as `{"*.down_proj": "w8a16"}`. The first glob that matches decides.
        bits_per_weight: A size budget, scales included. What the scheme leaves of it widens the most sensitive layers.
        static_inputs: Give each linear layer one fixed input scale, measured on the calibration inputs.
            The few layers that one scale would damage stay dynamic, and the report names them.
        rotate: Rotate the inputs of linear layers and experts in blocks before they are rounded, and their weights to
            match. That spreads outliers, and so removes most of the loss of 8-bit inputs.
    """
    from qruntime._conversion.driver import convert_model

    module = as_module(model, "quantize_model")
    if module is not model and calibration is not None:
        raise ValueError("calibration takes the inputs of one model: quantize the pipeline's components one at a time")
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
        rotate=rotate,
    )
    snapshot = Snapshot(module)
    try:
        report = convert_model(module, recipe)
        finish(module)
    except BaseException:
        snapshot.restore()
        raise
    del snapshot  # It held on to the float weights, whose memory can only now go back.
    trim_heap()
    return report


def dequantize_model(model: "Model") -> "Model":
    """Make a quantized model a plain float one again, in place, and return it.

    Each weight gets the values that it stood for, and tied ones stay tied. Inputs and outputs are no longer rounded.
    The weights can be trained, unless some of the model's other parameters are frozen.
    """
    module = as_module(model, "dequantize_model")
    restore_floats(module)
    _detach(module)
    return model


def optimize(model: "Model", *, cache_format: str | None = None, compile: bool = False) -> Optimization:
    """Speed up a model in place. It is called as before, and `report.path` says how it now runs.

    A call that the faster path cannot serve, or that follows a change to the model, still gives the right result.

    Args:
        model: Any module or diffusers pipeline, quantized or not.
        cache_format: "int8" halves the native path's cache of keys and values, which otherwise has 16 bits.
        compile: Where there is no native path, have `generate` use a static cache and one compiled step.
    """
    return optimize_model(as_module(model, "optimize"), cache_format, compile, attach_generate_batch)


def offload_experts(model: nn.Module, layers: Iterable[int | str] | int | str | None = None) -> nn.Module:
    """Keep experts in host memory and run them on the CPU, in place, and return the model.

    Only activations and routing cross, and a later `model.to(device)` moves all but these experts. So to run a model
    that is larger than the device, load it on the CPU, call this, and then move it.

    Args:
        model: A mixture of experts, quantized or not. Its routers and shared experts go with the rest.
        layers: Indices of its blocks, or globs of module names. None takes all. They add to earlier calls'.
    """
    for experts in choose_experts(unwrapped(model), layers):
        keep_on_host(experts)
    return model


class StoredModel:
    """A checkpoint's model, built but not yet loaded, so that a mistake can be refused before the long work."""

    def __init__(
        self,
        path: str | os.PathLike[str],
        dtype: torch.dtype | None = None,
        device: torch.device | str | None = None,
        gguf_file: str | None = None,
    ) -> None:
        self.device = torch.empty(0, device=device or "cpu").device
        self.loader = open_model(path, gguf_file, dtype, self.device)
        self.model: Any = self.loader.model
        self.source, self.is_quantized = self.loader.checkpoint.source, self.loader.checkpoint.is_quantized

    def tokenizer(self) -> Any:
        return open_tokenizer(self.source.origin)

    def processor(self) -> Any:
        return load_processor(self.source.folder, self.model.main_input_name == "pixel_values")

    def load(self) -> None:
        """Fill the model with the weights as they are stored, float or quantized."""
        self.loader.load(self.device)
        remember_origin(self.model, self.source.origin)
        finish(self.model)

    def load_converting(self, recipe: Recipe) -> Report:
        """Quantize a float checkpoint as it is read. The float model is never whole in memory."""
        from qruntime._conversion.streaming import Stream

        stream = Stream(self.loader, recipe)
        self.loader.load(self.device, leave=stream.targets)
        report = stream.convert(self.device)
        finish(self.model)
        return report

    def load_with_adapter(self, folder: Path, recipe: Recipe) -> Report:
        """Merge one of peft's adapters into the whole float model, and quantize the result."""
        from qruntime._conversion.adapters import merge_adapter
        from qruntime._conversion.driver import convert_model

        self.load()
        merge_adapter(dequantize_model(self.model), folder)
        report = convert_model(self.model, recipe)
        finish(self.model)
        return report


def load(
    path: str | os.PathLike[str],
    *,
    dtype: torch.dtype | None = None,
    device: torch.device | str | None = None,
    gguf_file: str | None = None,
) -> Any:
    """Open a transformers or diffusers model, in eval mode. Quantized weights stay packed throughout.

    Args:
        path: A folder or a hub id, in our format, another library's, or float; or a GGUF file.
        dtype: Of activations and float weights; by default as saved, and for a quantized GGUF file fp32.
        device: By default the CPU.
        gguf_file: The name of a GGUF file in that folder or repository.

    Raises:
        CheckpointError: A file is damaged, does not fit the config, or uses a variant that is not implemented.
    """
    stored = StoredModel(path, dtype, device, gguf_file)
    stored.load()
    return stored.model


def save(
    model: nn.Module,
    folder: str | os.PathLike[str],
    *,
    format: str | None = None,
    scheme: Format | str | None = None,
    max_shard_size: int | str | None = None,
    tokenizer: Any = None,
) -> None:
    """Write a model and its tokenizer as safetensors and JSON, or as a GGUF file, the same on every backend.

    An earlier save at that path is replaced, once the new one is complete. Other files stay.

    Args:
        model: Any module. A transformers or diffusers model is saved with its config, so `load` can rebuild it.
        folder: Created if need be. For GGUF, the file.
        format: "qruntime"; "compressed-tensors" for vLLM; or "gguf" for llama.cpp. By default it is "gguf" for a path
            that ends in .gguf, and otherwise "qruntime".
        scheme: Write a copy in this scheme, such as "auto", in a form that suits the format. Any adapters are merged
            into it, and the model stays as it is. By default the weights are written as they are.
        max_shard_size: In bytes, or such as "500MB". A larger weight gets a file to itself. By default it is 5GB, and
            a GGUF file is not split.
        tokenizer: A tokenizer or a processor, or the path of one. By default it is the one that was stored with the
            model, so give yours if you have changed it.

    Raises:
        FileExistsError: The save would replace float weights with quantized ones, or a file that no save wrote.
    """
    from qruntime._conversion.adapters import has_adapters, merged_copy, merged_copy_in_int8, refuse_unmerged
    from qruntime._conversion.driver import convert_model

    model, path = unwrapped(model), local_path(folder)
    format, limit = choose_format(path, format), None if max_shard_size is None else parse_size(max_shard_size)
    refuse_disk_offload(model)
    if scheme is not None:
        recipe, model = Recipe(scheme, output_format=format), merged_copy(model)
        check_recipe(dequantize_model(model), recipe)
        convert_model(model, recipe)
        finish(model)
    elif format == "gguf" and has_adapters(model):
        model = merged_copy_in_int8(model)
    elif format == "compressed-tensors":
        refuse_unmerged(model)
    save_model(model, path, format, limit, tokenizer)


def load_tokenizer(path: str | os.PathLike[str], *, gguf_file: str | None = None) -> Any:
    """Open the transformers tokenizer of any checkpoint that `load` opens. No code from the checkpoint runs.

    Args:
        path: A folder, a hub id or a GGUF file. That of a GGUF file gives the tokens that llama.cpp gives.
        gguf_file: The name of a GGUF file in that folder or repository.

    Raises:
        CheckpointError: There is no tokenizer, or it is damaged.
    """
    return open_tokenizer(find_origin(path, gguf_file))


def load_into(model: nn.Module, path: str | os.PathLike[str]) -> nn.Module:
    """Fill a model that you built, and return it. On any error it is left as it was.

    Each tensor keeps its dtype and device. Build the model on the meta device to spare the memory of its float
    weights; it then arrives on the CPU.

    Args:
        model: Any module with the checkpoint's layers, float or already quantized.
        path: A folder, a hub id, a safetensors file or a GGUF file.

    Raises:
        CheckpointError: A file is damaged, does not fit the model, or uses a variant that is not implemented.
    """
    inner = unwrapped(model)
    checkpoint = open_checkpoint(path, inner)
    Loader(inner, checkpoint).load()
    remember_origin(inner, checkpoint.source.origin)
    restore_buffers(inner)
    finish(inner)
    return model
