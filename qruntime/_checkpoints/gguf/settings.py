"""The rows of a family's table of settings. Each goes both ways, between a file's keys and a transformers config."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from qruntime._checkpoints.files.entries import Entry
from qruntime._checkpoints.gguf.container import REQUIRED, GgufTensor, Metadata
from qruntime._ops.activations import without_alias

Config = Any
"""When writing, a transformers config. When reading, a namespace with what the earlier rows have set."""

SLIDING, FULL, LINEAR = "sliding_attention", "full_attention", "linear_attention"


@dataclass
class File:
    """What is being read."""

    metadata: Metadata
    tensors: Mapping[str, GgufTensor]
    spare: set[str] = field(default_factory=set)
    """The tensors that are no weights of the model."""
    notes: list[str] = field(default_factory=list)
    """What `load` warns of."""

    @property
    def keys(self) -> Metadata:
        """Those under the architecture's name."""
        return self.metadata.under(self.metadata.text("general.architecture", ""))

    def has(self, ending: str) -> bool:
        return any(name.endswith(ending) for name in self.tensors)


@dataclass
class Written:
    """What is being written."""

    model: Any
    origin: Path | None
    """The folder or the GGUF file that the model came from."""
    keys: dict[str, Any] = field(default_factory=dict)
    """Those under the architecture's name."""
    other_keys: dict[str, Any] = field(default_factory=dict)
    tensors: dict[str, Tensor] = field(default_factory=dict)
    """Vectors that stand for settings."""
    notes: list[str] = field(default_factory=list)


class Setting:
    def read(self, file: File, config: Config) -> None:
        """Sets attributes of the config."""

    def write(self, config: Config, out: Written) -> None:
        """Raises ValueError if llama.cpp would run another model. The message follows "llama.cpp's ARCHITECTURE"."""

    def entries(self, file: File, model: Any) -> list[Entry]:
        """For the model's tensors that the file holds as keys, or not at all."""
        return []


def _value(value: Any, config: Config) -> Any:
    """Wherever a row takes a value, it also takes a function of the config."""
    return value(config) if callable(value) else value


@dataclass
class Count(Setting):
    """A key and an attribute that hold the same whole number."""

    key: str
    name: str
    default: Any = REQUIRED
    least: int = 1

    def read(self, file: File, config: Config) -> None:
        setattr(config, self.name, file.keys.count(self.key, _value(self.default, config), self.least))

    def write(self, config: Config, out: Written) -> None:
        if (value := getattr(config, self.name, None)) is None:
            return
        if value < self.least:
            raise ValueError(f"needs {self.name} to be {self.least} or more, and this model has {value}")
        out.keys[self.key] = int(value)


@dataclass
class Number(Setting):
    """If there is a default, 0 stands for it, as in llama.cpp."""

    key: str
    name: str
    default: Any = REQUIRED

    def read(self, file: File, config: Config) -> None:
        is_given = self.default is REQUIRED or file.keys.number(self.key, 0)
        setattr(config, self.name, file.keys.number(self.key) if is_given else _value(self.default, config))

    def write(self, config: Config, out: Written) -> None:
        out.keys[self.key] = float(getattr(config, self.name) or 0)


@dataclass
class Flag(Setting):
    key: str
    name: str

    def read(self, file: File, config: Config) -> None:
        setattr(config, self.name, file.keys.flag(self.key, False))

    def write(self, config: Config, out: Written) -> None:
        out.keys[self.key] = bool(getattr(config, self.name))


@dataclass
class Derived(Setting):
    """A key that says nothing new. A file in which it has another value is refused."""

    key: str
    value: Any
    is_written: bool = True

    def read(self, file: File, config: Config) -> None:
        value, keys = _value(self.value, config), file.keys
        found = keys.flag(self.key, value) if isinstance(value, bool) else keys.count(self.key, value, least=0)
        if found != value:
            raise keys.error(self.key, f"is {found}, and only {value} is supported")

    def write(self, config: Config, out: Written) -> None:
        if self.is_written:
            out.keys[self.key] = _value(self.value, config)


@dataclass
class Unused(Setting):
    """A key for a feature that llama.cpp's architecture has, and the model lacks."""

    key: str

    def read(self, file: File, config: Config) -> None:
        if file.keys.number(self.key, 0):
            raise file.keys.error(self.key, "is set, and such a model is not supported")


class Implied(Setting):
    """Attributes that a file's config gets, and that need not be so for writing."""

    def __init__(self, **values: Any) -> None:
        self.values = values

    def read(self, file: File, config: Config) -> None:
        for name, value in self.values.items():
            setattr(config, name, _value(value, config))


class Assumed(Implied):
    """Attributes for which a file has no key, with the values that llama.cpp takes for granted."""

    def write(self, config: Config, out: Written) -> None:
        for name, each in self.values.items():
            assumed = _value(each, config)
            value = getattr(config, name, assumed)
            if (value or assumed) and value != assumed and without_alias(str(value)) != without_alias(str(assumed)):
                raise ValueError(f"always has {name}={assumed!r}, and this model has {value!r}")


class Present(Setting):
    """An attribute that says whether the model has tensors with these endings."""

    def __init__(self, name: str, *endings: str) -> None:
        self.name, self.endings = name, endings

    def read(self, file: File, config: Config) -> None:
        setattr(config, self.name, all(map(file.has, self.endings)))


class Spare(Setting):
    """Tensors that a file may have, and the model has no use for."""

    def __init__(self, *names: str) -> None:
        self.names = names

    def read(self, file: File, config: Config) -> None:
        file.spare.update(self.names)


@dataclass
class Valid(Setting):
    """What a key must meet, or else the model could be built but not run."""

    key: str
    holds: Callable[[Config], object]
    rule: str

    def read(self, file: File, config: Config) -> None:
        if not self.holds(config):
            raise file.keys.error(self.key, f"is {file.keys.get(self.key)}, but {self.rule}")


@dataclass
class Needs(Setting):
    """What llama.cpp needs of a model, and transformers does not."""

    holds: Callable[[Config], object]
    what: str

    def write(self, config: Config, out: Written) -> None:
        if not self.holds(config):
            raise ValueError(f"needs {self.what}")


def head_size(config: Config) -> int:
    return int(getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads)


def per_layer(file: File, key: str, config: Config, default: Any = REQUIRED) -> list[int]:
    """A count for each layer, from one for all or from an array."""
    keys, layers = file.keys, config.num_hidden_layers
    if not isinstance(array := keys.get(key), np.ndarray):
        return [keys.count(key, default, least=0)] * layers
    if array.dtype.kind not in "iub" or not ((array >= 0) & (array.astype(float) < 2**31)).all():
        raise keys.error(key, "must hold whole numbers from 0 to 2**31")
    return list(map(int, keys.numbers(key, layers)))


def only_one(file: File, key: str, values: list[int], default: int) -> int:
    """The one value, other than 0, that these layers have."""
    if len(found := set(values) - {0}) > 1:
        raise file.keys.error(key, f"must be one number for layers of one kind, got {sorted(found)}")
    return found.pop() if found else default
