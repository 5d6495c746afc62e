"""Two methods of both libraries' models that give a quantizer no say: `save_pretrained` and `get_memory_footprint`.

They are wrapped on the base class, and act as before for any model that is not ours. A method on the instance would
make a reference cycle, which keeps a deleted model's memory until the garbage collector runs.
"""

import functools
import inspect
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

from qruntime._checkpoints.files.atomic import staged
from qruntime._checkpoints.origin import local_origin
from qruntime._checkpoints.replacing import OldWeights
from qruntime._checkpoints.saving import has_quantized_weights, refuse_disk_offload
from qruntime._model.hf_libraries import saves_only_an_adapter
from qruntime._tensor.qtensor import QTensor


def report_real_bytes(model_class: Any) -> None:
    original = model_class.get_memory_footprint

    @functools.wraps(original)
    def get_memory_footprint(self: Any, *arguments: Any, **options: Any) -> int:
        packed = (weight for weight in self.parameters() if isinstance(weight, QTensor))
        spared = sum(weight.numel() * weight.element_size() - weight.nbytes for weight in packed)
        return int(original(self, *arguments, **options) - spared)

    model_class.get_memory_footprint = get_memory_footprint


def _add_missing(old: Path, new: Path) -> None:
    """Copy into `new` what only `old` has, so that it survives the swap. No link is followed."""
    for entry in old.iterdir() if old.is_dir() and not old.is_symlink() else ():
        if entry.is_dir() and not entry.is_symlink():
            (new / entry.name).mkdir(exist_ok=True)
            _add_missing(entry, new / entry.name)
        elif not (new / entry.name).exists():
            shutil.copy2(entry, new / entry.name, follow_symlinks=False)


def save_all_or_nothing(model_class: Any, applies: Callable[[Any, dict[str, Any]], bool]) -> None:
    """Where `applies(model, arguments)`, the library writes to an empty folder, whose files are then swapped in."""
    original = model_class.save_pretrained
    signature = inspect.signature(original)

    @functools.wraps(original)  # A pipeline reads the signature, to learn which options to pass.
    def save_pretrained(self: Any, *arguments: Any, **options: Any) -> Any:
        call = signature.bind(self, *arguments, **options)
        call.apply_defaults()
        if not applies(self, call.arguments):
            return original(self, *arguments, **options)
        folder, obsolete = Path(call.arguments["save_directory"]), set[str]()
        if call.arguments["push_to_hub"]:
            call.arguments["kwargs"].setdefault("repo_id", folder.name)
        with staged(folder, obsolete.__contains__) as new:
            old, origin = OldWeights(folder, call.arguments["variant"]), local_origin(self)
            is_source = origin is not None and origin.samefile(folder)
            if not saves_only_an_adapter(self):
                refuse_disk_offload(self)
                obsolete.update(old.replaced("qruntime", has_quantized_weights(self), is_source))
            call.arguments["save_directory"] = str(new)
            result = original(*call.args, **call.kwargs)
            for package in filter(Path.is_dir, list(new.iterdir())):  # Of a model with code of its own.
                _add_missing(folder / package.name, package)
                obsolete.add(package.name)
        return result

    model_class.save_pretrained = save_pretrained
