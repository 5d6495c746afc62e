"""`Family`: what llama.cpp calls the settings and the tensors of one class of model."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import gguf

from qruntime._checkpoints.gguf.generation import token_ids
from qruntime._checkpoints.gguf.places import PLUS_ONE, Place
from qruntime._checkpoints.gguf.settings import Config, File, Setting, Written
from qruntime._quant.packed import Shape

Places = Mapping[str, Place | str | None]
"""By the end of the name of a tensor, or of a layer. A layer's names in the file get `.weight` or `.bias`, and those of
a block's tensors get `blk.N.`. A string is a place's names, and None means that the file has no such tensor."""

# The gguf package has no name for these, or not in every architecture.
_USUAL: Places = {
    "lm_head": "output",
    "experts.gate_up_proj": "ffn_gate_exps.weight ffn_up_exps.weight",
    "experts.up_proj": "ffn_up_exps.weight",
    "experts.down_proj": "ffn_down_exps.weight",
    "e_score_correction_bias": "exp_probs_b.bias",
}
_BASE_MODEL = re.compile(r"^(model\.|transformer\.|bert\.)?(language_model\.)?")
_BLOCK = re.compile(r"(?:layers|layer|h)\.(\d+)\.")
_LANGUAGE = "model.language_model."


def other_modalities(names: Iterable[str]) -> set[str]:
    """Of a model's tensors, those of its vision and audio towers."""
    outside = {name: not name.startswith((_LANGUAGE, "lm_head.")) for name in names}
    return {name for name in outside if outside[name]} if any(_LANGUAGE in name for name in outside) else set()


@dataclass(frozen=True, eq=False)
class Family:
    architecture: str
    """llama.cpp's name for it."""
    model_class: str
    """What its files open as."""
    settings: Sequence[Setting]
    places: Places | Callable[[Config], Places] = field(default_factory=dict)
    """For the tensors that are rearranged, or that the gguf package has no name for."""
    biases: Sequence[str] = ()
    """The file's layers for which llama.cpp reads a bias."""
    offset_norms: str | None = None
    """A pattern for the norms that multiply by 1 + w in the model, and so have 1 added in the file."""
    needs_head: bool = False
    """Whether llama.cpp wants the head in the file even if it is tied."""
    overflows_fp16: bool = False
    is_written: bool = True
    other_classes: Sequence[str] = ()
    """They are written as this family too. Of one that sees or hears, only the language model is."""
    reads: Callable[[File], object] | None = None
    """Tells its files from others of the architecture."""
    writes: Callable[[Config], object] | None = None
    """Tells its models from others of the class."""
    named_like: str | None = None
    """Whose names to ask the gguf package for, if it does not know the architecture."""
    base_model: str = "model."
    """The prefix under which the package knows the names."""
    nest: Callable[[dict[str, Any]], dict[str, Any]] = dict
    """Makes the whole config from that of the language model."""

    def read_config(self, file: File) -> dict[str, Any]:
        """What config.json would say, but for the dtype."""
        config = SimpleNamespace()
        for setting in self.settings:
            setting.read(file, config)
        values = token_ids(file.metadata, config.vocab_size) | vars(config)
        return self.nest(values) | {"architectures": [self.model_class]}

    def write_config(self, model: Any, origin: Path | None) -> Written:
        """Raises ValueError for a model that llama.cpp would run as another."""
        out = Written(model, origin)
        try:
            for setting in self.settings:
                setting.write(model.config.get_text_config(), out)
        except ValueError as error:
            raise ValueError(f"llama.cpp's {self.architecture} {error}") from None
        return out

    def locate(self, config: Config, shapes: Mapping[str, Shape]) -> dict[str, Place | None]:
        """The place of each of these tensors, and of each bias that could be added. Those with none are left out."""
        own = {**_USUAL, **(self.places(config.get_text_config()) if callable(self.places) else self.places)}
        number = {name: each for each, name in gguf.MODEL_ARCH_NAMES.items()}[self.named_like or self.architecture]
        known, places = gguf.get_tensor_name_map(number, 1), dict[str, Place | None]()
        towers = other_modalities(shapes)
        for name in (name for name in shapes if name not in towers):
            path = _BASE_MODEL.sub("", name)
            layer = re.sub(r"\.(weight|bias)$", "", path)
            key, suffix = (key, "") if (key := _ending(path, own)) else (_ending(layer, own), path[len(layer) :])
            if (place := own[key] if key else "") is None:
                places[name] = None
                continue
            place = Place(place) if isinstance(place, str) else place
            block = _BLOCK.search(path)
            first = layer.replace(f".{block[1]}.", ".0.", 1) if block else layer
            usual = (known.get_name(self.base_model + first) or known.get_name(first) or "").removeprefix("blk.0.")
            if not (place := replace(place, names=place.names or usual)).names:
                continue
            prefix = f"blk.{block[1]}." if block and not place.is_outside_blocks else ""
            if self.offset_norms and place.change is None and re.search(self.offset_norms, layer):
                place = replace(place, change=PLUS_ONE)
            if suffix != ".bias":
                places[name] = _named(
                    replace(place, is_vector=place.is_vector or len(shapes[name]) == 1), prefix, suffix
                )
            if suffix == ".weight" and place.names in self.biases:
                bias = Place(place.names, rows=place.rows, is_vector=True)
                places[name.removesuffix("weight") + "bias"] = _named(bias, prefix, ".bias")
        return places


def _ending(path: str, places: Places) -> str:
    """The longest that has a place."""
    words = path.split(".")
    return next((key for start in range(len(words)) if (key := ".".join(words[start:])) in places), "")


def _named(place: Place, prefix: str, suffix: str) -> Place:
    names = " ".join(prefix + name + suffix for name in place.tensors)
    return replace(place, names=names, otherwise=place.otherwise and _named(place.otherwise, prefix, suffix))
