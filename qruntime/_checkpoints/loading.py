"""`load` and `load_into`."""

import collections
import contextlib
import math
import os
import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from qruntime._checkpoints import native
from qruntime._checkpoints.entries import ExtrasEntry, PlainEntry
from qruntime._checkpoints.libraries import builder, construct, library_of, parameters_on_meta
from qruntime._checkpoints.plan import Checkpoint, Plan
from qruntime._checkpoints.slots import derived_buffers, unwrapped
from qruntime._checkpoints.source import Source
from qruntime._errors import CheckpointError
from qruntime._model.convert import convert_model
from qruntime._model.install import release_memory
from qruntime._model.recipe import Recipe
from qruntime._model.report import Report
from qruntime._model.targets import find_targets
from qruntime._tensor.qtensor import SHOWN_DTYPES
from qruntime.integrations import _attach


def _saved_dtype(checkpoint: Checkpoint) -> torch.dtype:
    """What the config says, or else the dtype of most of the values."""
    config = checkpoint.source.config
    if named := native.FLOAT_DTYPES_BY_NAME.get(str(config.get("dtype") or config.get("torch_dtype")).lower()):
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


@torch.inference_mode(False)
def open_model(path: str | os.PathLike[str], dtype: torch.dtype | None, device: torch.device) -> Plan:
    """The plan for a new model, whose parameters are still on the meta device."""
    if dtype is not None and dtype not in SHOWN_DTYPES:
        raise TypeError(f"dtype must be a float dtype of 16 bits or more, got {dtype!r}")
    checkpoint = Checkpoint.of(source := Source(path))
    with _blaming_the_config(source):
        build = builder(source, dtype or _saved_dtype(checkpoint))
    # A trial with no memory at all checks the config's sizes against the files. Some constructors need real values.
    trial = None
    with contextlib.suppress(Exception), torch.device("meta"):
        trial = build()
    if trial is not None:
        Plan(trial, checkpoint)
    with _blaming_the_config(source), parameters_on_meta(), torch.random.fork_rng(devices=[]):
        plan = Plan(model := build(), checkpoint)
    plan.keeps_dtypes = dtype is None and checkpoint.is_native
    rounded = native.buffer_dtypes(source)
    for name, owner in derived_buffers(model).items():
        buffer = getattr(owner.module, owner.attribute)
        is_as_saved = name in rounded and dtype in (None, rounded[name])
        setattr(owner.module, owner.attribute, buffer.to(device, rounded[name] if is_as_saved else None))
    return plan


@torch.inference_mode(False)
def load_quantizing(plan: Plan, recipe: Recipe, device: torch.device) -> Report:
    """Quantize a float checkpoint, holding only the few float weights that are being worked on."""
    targets = [t for t in find_targets(plan.model, recipe.skip, recipe.embeddings) if t.why_left is None]
    # Tied weights that are stored twice may differ, which only loading them shows.
    plan.load(device, leave={t.name for t in targets if sum(owner.name in plan.entries for owner in t.owners) == 1})
    lazy = {target.name for target in targets if target.weight.is_meta}
    return convert_model(plan.model, recipe, lambda t: plan.read(t.name, device).tensor if t.name in lazy else t.weight)


def finish(model: nn.Module) -> None:
    _attach(model)
    release_memory(model)


def load(
    path: str | os.PathLike[str], *, dtype: torch.dtype | None = None, device: torch.device | str | None = None
) -> Any:
    """Open a transformers or diffusers model, in eval mode. Quantized weights stay packed throughout.

    Args:
        path: A folder or a hub id, in our format, another library's, or float.
        dtype: Of activations and float weights; by default as saved.
        device: By default the CPU.

    Raises:
        CheckpointError: A file is damaged, does not fit the config, or uses a variant that is not implemented.
    """
    device = torch.empty(0, device=device or "cpu").device
    plan = open_model(path, dtype, device)
    plan.load(device)
    finish(plan.model)
    return plan.model


def restore_buffers(model: Any) -> None:
    """A model that was built on the meta device lacks the tables that no checkpoint holds."""
    empty = {name: o for name, o in derived_buffers(model).items() if getattr(o.module, o.attribute).is_meta}
    if empty and library_of(model):
        with parameters_on_meta(), torch.random.fork_rng(devices=[]):
            twin = derived_buffers(construct(type(model), model.config, model.dtype))
        for name in empty.keys() & twin.keys():
            owner = empty.pop(name)
            dtype = getattr(owner.module, owner.attribute).dtype
            setattr(owner.module, owner.attribute, getattr(twin[name].module, owner.attribute).to(dtype))
    if empty:
        warnings.warn(f"these buffers are in no checkpoint, and stay on the meta device: {list(empty)}", stacklevel=3)


def load_into(model: nn.Module, path: str | os.PathLike[str]) -> nn.Module:
    """Fill a model that you built, and return it. On any error it is left as it was.

    Each tensor keeps its dtype and device. Build the model on the meta device to spare the memory of its float
    weights; it then arrives on the CPU.

    Args:
        model: Any module with the checkpoint's layers, float or already quantized.
        path: A folder, a hub id or a safetensors file.

    Raises:
        CheckpointError: A file is damaged, does not fit the model, or uses a variant that is not implemented.
    """
    inner = unwrapped(model)
    Plan(inner, Checkpoint.of(Source(path))).load()
    restore_buffers(inner)
    finish(inner)
    return model
