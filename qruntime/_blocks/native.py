"""The native path: a transformer's `forward` as steps of the blocks op."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Protocol

import torch
from torch import nn

from qruntime._blocks.decoders import FAMILIES
from qruntime._blocks.encoders import ENCODERS
from qruntime._blocks.probe import check_against_own_forward
from qruntime._blocks.reading import Reader, Unreadable
from qruntime._blocks.replacement import Faster, Replacement, check_unaltered, is_replaced_by_others
from qruntime._dispatch.blocks import BlocksKernel, RunStep, Transformer
from qruntime._dispatch.selection import backend_for
from qruntime._model.hosts import has_plain_attention

_KNOWN_PACKAGES = ("torch.nn.modules.", "transformers.", "qruntime.")


class Reading(Protocol):
    """A model as it was when it was read."""

    transformer: Transformer
    layers: Sequence[nn.Module]
    read_anew: list[Any]

    def probe_inputs(self) -> dict[str, Any]: ...

    def call(self, run: RunStep, options: dict[str, Any]) -> Any:
        """The forward's result, or None if only the model's own forward can give it."""


def way_to_read(module: nn.Module) -> Callable[[Reader, torch.dtype | None], Reading] | None:
    """None unless the module's class is exactly one of a known family's."""
    if not type(module).__module__.startswith("transformers.models."):
        return None
    from qruntime._blocks.encoder_calls import EncoderModel  # Deferred: these import transformers.
    from qruntime._blocks.language_calls import LanguageModel

    name = type(module).__name__
    if name in ENCODERS:
        return lambda reader, _: EncoderModel(reader, ENCODERS[name])
    for base_name, family in FAMILIES.items():
        if name == base_name or name in family.heads:
            return lambda reader, cache_dtype: LanguageModel(reader, family, family.heads.get(name, ""), cache_dtype)
    return None


class NativeForward(Replacement):
    def __init__(self, module: nn.Module, cache_dtype: torch.dtype | None) -> None:
        super().__init__(module)
        self.cache_dtype = cache_dtype

    def prepare(self) -> tuple[Faster, Iterable[nn.Module]]:
        reading, kernel = self._read()
        return functools.partial(reading.call, kernel.bind(reading.transformer)), reading.read_anew

    def _read(self) -> tuple[Reading, BlocksKernel]:
        read, backend = way_to_read(self.module), backend_for(next(self.module.parameters()).device)
        if backend is None or backend.blocks is None or backend.device_type is None or read is None:
            raise Unreadable(f"the {backend.name if backend else 'reference'} backend has no native path")
        reader = Reader(self.module, backend)
        check_unaltered(self.module)
        for module in self.module.modules():
            if not type(module).__module__.startswith(_KNOWN_PACKAGES):
                reader.own(module)
            if not has_plain_attention(module):
                raise reader.refuse(module, "has an attention implementation other than sdpa or eager")
        try:
            reading = read(reader, self.cache_dtype)
        except (AttributeError, IndexError, KeyError, StopIteration, TypeError, ValueError) as error:
            raise Unreadable(f"its layers are not laid out as expected ({type(error).__name__}: {error})") from error
        if reason := backend.blocks.why_not(reading.transformer):
            raise Unreadable(reason)
        return reading, backend.blocks

    def check(self) -> None:
        """Raise Unreadable unless the op gives what the model's own forward does."""
        if is_replaced_by_others(self.module):
            raise Unreadable("its forward has been replaced")
        modes = [(module, module.training) for module in self.module.modules()]
        try:
            self.module.eval()
            with torch.no_grad(), torch.autocast("cpu", enabled=False):
                check_against_own_forward(self.__wrapped__, *self._read())
        except Unreadable:
            raise
        except Exception as error:  # Whatever a new release of transformers does, it may cost only speed.
            raise Unreadable(f"a trial on a few tokens failed ({type(error).__name__}: {error})") from error
        finally:
            for module, mode in modes:
                module.training = mode
