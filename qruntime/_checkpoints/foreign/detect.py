"""Tell which library wrote a checkpoint."""

import math
import re
import warnings
from collections.abc import Callable

import torch

from qruntime._checkpoints.files.entries import Entry, Reader
from qruntime._checkpoints.files.source import Source
from qruntime._checkpoints.foreign import (
    auto_round,
    awq,
    bitsandbytes,
    block_fp8,
    comfyui,
    compressed_tensors,
    gpt_oss,
    gptq,
    lightx2v,
    mlx,
    modelopt,
    modelslim,
    quanto,
    sdnq,
    torchao,
)
from qruntime._checkpoints.foreign.catalog import FLOAT8, FLOATS
from qruntime._checkpoints.foreign.settings import Settings
from qruntime._dispatch.registry import installed_plugins
from qruntime._errors import CheckpointError

Read = Callable[[Source, Settings], list[Entry]]

_BY_METHOD: dict[str, Read] = {
    "auto-round": auto_round.read,
    "awq": awq.read,
    "bitsandbytes": bitsandbytes.read,
    "compressed-tensors": compressed_tensors.read,
    "fp8": block_fp8.read,
    "gptq": gptq.read,
    "mlx": mlx.read,
    "modelopt": modelopt.read,
    "mxfp4": gpt_oss.read,
    "quanto": quanto.read,
    "sdnq": sdnq.read,
    "torchao": torchao.read,
}
_OTHER_SPELLINGS = re.compile(r"^quantizationmethod\.|^intel/|(?<=^modelopt)-.*")
# Older configs name no method, but have one of these keys.
_METHOD_BY_KEY = {
    "quant_algo": "modelopt",
    "config_groups": "compressed-tensors",
    "load_in_4bit": "bitsandbytes",
    "load_in_8bit": "bitsandbytes",
    "w_bit": "awq",
    "zero_point": "awq",
    "weights_dtype": "sdnq",
    "desc_act": "gptq",
    "sym": "gptq",
    "producer": "modelopt",
}
_SIDE_FILES = ("quantization_config.json", "quantize_config.json", "quant_config.json")


def _settings(source: Source) -> Settings | None:
    """The quantization config from config.json, completed by one that is kept in a file of its own."""
    config = Settings(source.config, str(source.folder / "config.json"))
    holders = filter(None, (config, config.section("text_config")))
    inside = [holder.section(key) for holder in holders for key in ("quantization_config", "compression_config")]
    beside = [Settings(values, str(source.folder / name)) for name in _SIDE_FILES if (values := source.json(name))]
    main = next((settings for settings in (*inside, *beside) if settings and settings.values), None)
    for other in beside:
        if main and other.text("quant_method") in ("", main.text("quant_method")):
            main.values = other.values | main.values
    return main


def _by_method(settings: Settings) -> Read:
    usual = next((method for key, method in _METHOD_BY_KEY.items() if key in settings.values), "")
    usual = usual or ("gptq" if settings.origin.endswith("quantize_config.json") else "")
    method = _OTHER_SPELLINGS.sub("", settings.text("quant_method", usual).replace("_", "-"))
    if not method:
        raise settings.error("quant_method is missing, so the format is unknown")
    if method not in _BY_METHOD:
        given = settings.get("quant_method")
        raise settings.error(f"quant_method {given!r} is not supported, only {', '.join(_BY_METHOD)}")
    return _BY_METHOD[method]


def _by_tensors(source: Source, leaves: set[str]) -> Read | None:
    """Formats that have no config, or need none."""
    if any(name.endswith("weight._scale") for name in source.tensors):
        return quanto.read
    if "SCB" in leaves or any(name.endswith(bitsandbytes.STATES) for name in source.tensors):
        return bitsandbytes.read
    if "gate_up_proj_blocks" in leaves:
        return gpt_oss.read
    if any(leaf.endswith(torchao.CODES) for leaf in leaves):
        return torchao.read
    if needy := leaves & {"qweight", "weight_packed", "weight_scale_inv", "svd_up", "biases"}:
        raise source.error(f"it has tensors named {min(needy)}, but no quantization_config to say how to read them")
    scales = [tensor for name, tensor in source.tensors.items() if name.rpartition(".")[2] == "weight_scale"]
    if "input_scale" not in leaves and any(math.prod(scale.shape) > 1 for scale in scales):
        return lightx2v.read
    return comfyui.read if scales or any(tensor.dtype in FLOAT8 for tensor in source.tensors.values()) else None


def _plugin_reader(source: Source) -> Reader | None:
    for name, hooks in installed_plugins():
        try:
            reader: Reader | None = hooks.qruntime_reader(source=source)
        except CheckpointError:
            raise
        except Exception as error:  # A broken plugin must break nothing else.
            warnings.warn(f"the plugin {name} failed to look at {source.path}: {error!r}", stacklevel=2)
            continue
        if reader is not None:
            return reader
    return None


def find_reader(source: Source) -> Reader | None:
    """The reader of another library's checkpoint; None if it is in float. Plugins are asked first."""
    if reader := _plugin_reader(source):
        return reader
    # A float model is free to give its own parameters any name.
    has_codes = any(tensor.dtype not in (*FLOATS, torch.int64, torch.bool) for tensor in source.tensors.values())
    leaves = {name.rpartition(".")[2] for name in source.tensors} if has_codes else set()
    is_from_mlx = source.metadata.get("format") == "mlx"
    settings: Settings | None = None
    read: Read | None = None
    if comfyui.HEADER in source.metadata or leaves & {"comfy_quant", "scaled_fp8", "scale_weight"}:
        read = comfyui.read
    elif has_codes and modelslim.descriptions(source):
        read = modelslim.read
    elif mlx.is_config(values := source.config.get("quantization")) and (has_codes or is_from_mlx):
        read, settings = mlx.read, Settings(values, f"{source.folder / 'config.json'}: quantization")
    elif "weight_scale_2" in leaves and (settings := modelopt.side_file(source)):
        read = modelopt.read  # config.json may still describe the fp8 model that it was made from.
    elif settings := _settings(source):
        is_unnamed = is_from_mlx and not settings.text("quant_method")
        read = mlx.read if is_unnamed else _by_method(settings)
    elif settings := modelopt.side_file(source):
        read = modelopt.read
    elif is_from_mlx and not has_codes:
        read = mlx.read
    elif has_codes:
        read = _by_tensors(source, leaves)
    return None if read is None else lambda source: read(source, settings or Settings({}, str(source.path)))
