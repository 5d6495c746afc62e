"""What the transformers and diffusers hooks have in common.

Loading any quantized model imports this, so what only a conversion needs is imported where it is used.
"""

import contextlib
import warnings
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from qruntime._checkpoints import own_format
from qruntime._checkpoints.added_biases import make_room
from qruntime._checkpoints.files.entries import read_plain
from qruntime._checkpoints.files.source import NUMBERED_SHARD, Source, rival_index, warn_of_rival
from qruntime._checkpoints.loader import Checkpoint, Loader, install_extras
from qruntime._errors import CheckpointError
from qruntime._model.experts import adopt_experts, is_transformers_experts
from qruntime._model.install import adapt_layers, release_memory
from qruntime._model.recipe import Recipe
from qruntime._quant.format import Format
from qruntime._tensor.qtensor import QTensor

if TYPE_CHECKING:
    from qruntime._conversion.streaming import Stream


class Options:
    """The body of each library's `QRuntimeConfig`."""

    quant_method: Any

    def __init__(
        self,
        scheme: Format | str = "w4a16",
        *,
        input_format: Format | str | None = None,
        skip: Iterable[str] | str = (),
        embeddings: bool = False,
        method: str = "auto",
        overrides: Mapping[str, Format | str] | None = None,
        rotate: bool = False,
    ) -> None:
        """The arguments are those of `qruntime.quantize_model`."""
        self.scheme = str(scheme)
        self.input_format = None if input_format is None else str(input_format)
        self.skip = [skip] if isinstance(skip, str) else list(skip)
        self.embeddings = embeddings
        self.method = method
        self.rotate = rotate
        self.overrides = {pattern: str(each) for pattern, each in (overrides or {}).items()}
        self.saved: dict[str, Any] | None = None
        self.recipe()  # A mistake is reported now, and not after a download.

    def recipe(self) -> Recipe:
        options: dict[str, Any] = self._arguments()
        return Recipe(**options)

    def _arguments(self) -> dict[str, Any]:
        names = ("scheme", "input_format", "skip", "embeddings", "method", "overrides", "rotate")
        return {name: getattr(self, name) for name in names}

    def to_dict(self) -> dict[str, Any]:
        """Once there are quantized weights, what they are; until then, what was asked for."""
        return dict(self.saved or {"quant_method": own_format.METHOD, **self._arguments()})

    def to_diff_dict(self) -> dict[str, Any]:
        return self.to_dict()

    @classmethod
    def from_dict(cls, config_dict: Mapping[str, Any], return_unused_kwargs: bool = False, **unused: Any) -> Any:
        if "format_version" in config_dict:
            own_format.check_version(config_dict["format_version"], "config.json")
            config = cls()
            config.saved = dict(config_dict)
        else:
            config = cls(**{key: value for key, value in config_dict.items() if key != "quant_method"})
        return (config, unused) if return_unused_kwargs else config


class QuantizedOnArrival:
    """Supplies quantized weights from float ones: each as it arrives, or with a `stream`, all of them at the end."""

    def __init__(self, model: nn.Module, recipe: Recipe) -> None:
        self.model, self.device, self._asked = model, torch.device("cpu"), recipe
        self.recipe = recipe = recipe.for_model(model, self.device)
        self.stream: Stream | None = None
        targets = recipe.targets_in(model)
        self.targets = {owner.name: t for t in targets if t.why_left is None for owner in t.owners}
        self.formats = {name: recipe.scheme_for(target).weights for name, target in self.targets.items()}

    def try_streaming(self, first_file: str) -> None:
        """Possible if the files hold each weight once, under names that we can follow."""
        from qruntime._conversion.streaming import Stream

        with contextlib.suppress(CheckpointError), torch.device("cpu"):
            source = Source(first_file)
            loader = Loader(
                self.model, Checkpoint(source, read_plain(source), own_format.is_ours(source)), strict=False
            )
            if (stream := Stream(loader, self._asked)).has_every_weight:
                self.stream = stream

    def warn_if_worse(self) -> None:
        """Without a stream the model is never run, neither to guide the search nor to check the result."""
        from qruntime._accuracy.fit import is_searchable
        from qruntime._conversion.batch_norms import has_batch_norms
        from qruntime._conversion.reporting import warn_of_convolutions
        from qruntime._conversion.samples import can_probe

        warn_of_convolutions(list({target.name: target for target in self.targets.values()}.values()), self.recipe)
        is_guided = can_probe(self.model) and any(map(is_searchable, self.formats.values()))
        if self.recipe.method != "round" and (is_guided or has_batch_norms(self.model)):
            warnings.warn(
                "this model was quantized less accurately than quantize_model or `qruntime quantize` would: it is "
                "spread over devices, has a new head or is not in safetensors, so it could not be run while loading",
                stacklevel=2,
            )

    def weight(self, name: str, arrived: Tensor, device: torch.device) -> Tensor:
        from qruntime._conversion.weights import quantize_weight

        target = self.targets[name]
        if self.stream is not None:
            self.device = device
            # Holds one number. On the meta device, it would make transformers take the whole model for being there.
            return arrived.new_zeros(()).expand(arrived.shape)
        if arrived.shape != target.weight.shape:
            raise ValueError(f"{name} has the shape {tuple(arrived.shape)}, not {tuple(target.weight.shape)}")
        if device != self.device:
            self.device, self.recipe = device, self._asked.for_model(self.model, device)
        return quantize_weight(target, arrived.to(device), self.recipe.scheme_for(target), self.recipe.method)


class StoredWeights:
    """Supplies quantized weights from our files. The library reads their records, which only mark their turn."""

    def __init__(self, model: nn.Module, checkpoint: Checkpoint) -> None:
        # Like the library itself, allow a head to be added or left off.
        self.loader = Loader(model, checkpoint, strict=False)
        make_room(self.loader.slots)
        self.formats = {name: format for name, (format, _) in self.loader.formats().items()}

    def weight(self, name: str, arrived: Tensor, device: torch.device) -> Tensor:
        loaded = self.loader.read(name, device)
        install_extras(self.loader.slots[name].owners, loaded)
        return loaded.tensor


def open_native(first_file: str) -> Checkpoint | None:
    """None for a float model that only took its config from a quantized one."""
    source = Source(first_file)
    return Checkpoint.of(source) if own_format.is_ours(source) else None


def warn_if_stale(first_file: str) -> None:
    """The library has chosen this file, without a look at what lies beside it."""
    file = Path(first_file)
    if (index := rival_index(file)) is not None:
        warn_of_rival(file, index)
    elif shard := NUMBERED_SHARD.fullmatch(file.name):
        whole = file.with_name(f"{shard[1]}.safetensors")
        if (index := rival_index(whole)) is not None:
            warn_of_rival(index, whole)


def refuse_disk(device_map: Any) -> None:
    if isinstance(device_map, Mapping) and "disk" in device_map.values():
        raise ValueError("qruntime cannot offload quantized weights to the disk; change device_map or max_memory")


def finish_loading(model: Any) -> None:
    for module in model.modules():
        if is_transformers_experts(module) and any(isinstance(w, QTensor) for w in module.parameters(recurse=False)):
            adopt_experts(module)
    adapt_layers(model)
    # Both libraries refuse to change the dtype of a model that is marked so, and a QTensor can.
    model.is_quantized = False
    release_memory(model)
