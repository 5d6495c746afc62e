"""The `forward` of a model whose family has a program."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn
from transformers import logging

from qruntime._families import family_of
from qruntime._lowering.family import CrossDecoder, Decoder, Encoder
from qruntime._lowering.weights import Unsupported
from qruntime._optimize.block_calls import BlockCalls
from qruntime._optimize.cross_decoder_calls import CrossDecoderCalls
from qruntime._optimize.encoder_calls import EncoderCalls
from qruntime._optimize.guards import Reliance, fingerprint
from qruntime._optimize.language_calls import LanguageCalls
from qruntime._optimize.language_model import LanguageModel
from qruntime._optimize.replacement import FastPath, Replacement
from qruntime._optimize.self_check import check_blocks, check_cross_decoder, check_encoder, check_language_model
from qruntime._program import KVCache


@contextlib.contextmanager
def _checking(device: torch.device) -> Iterator[None]:
    # transformers would advise on the speed of code that only this check runs.
    verbosity = logging.get_verbosity()
    logging.set_verbosity(max(verbosity, logging.ERROR))
    try:
        with torch.no_grad(), torch.autocast(device.type, enabled=False):
            yield
    except (Unsupported, MemoryError, Warning):
        raise
    except Exception as error:  # The model's own forward runs here too, and may not take the probe.
        raise Unsupported(f"a trial on a few tokens failed ({type(error).__name__}: {error})") from error
    finally:
        logging.set_verbosity(verbosity)


class ProgramForward(Replacement):
    def __init__(self, module: nn.Module, has_int8_cache: bool) -> None:
        super().__init__(module)
        self.has_int8_cache, family = has_int8_cache, family_of(module)
        self.warns = not isinstance(family, Decoder) or type(module).__name__ in family.classes
        self.passed: dict[int, Any] = {}
        """What the self-check found, for each state of the model that has passed it."""

    def prepare(self) -> tuple[FastPath, Reliance]:
        module = self.module
        family, key = family_of(module), fingerprint(module)
        if family is None:
            raise Unsupported(f"it has become a {type(module).__name__}")
        if not isinstance(family, Decoder):
            encoder: Any = EncoderCalls(module, family) if isinstance(family, Encoder) else BlockCalls(module, family)
            if key not in self.passed:
                with _checking(encoder.model.device):
                    self.passed[key] = (check_encoder if isinstance(family, Encoder) else check_blocks)(module, encoder)
            if encoder.arguments:
                encoder.arguments.ties_last_state = self.passed[key]
            return encoder, encoder.model.reliance
        if isinstance(family, CrossDecoder):
            cross = CrossDecoderCalls(module, family)
            self._check_decoder(key, [cross.model, cross.context_model], lambda: check_cross_decoder(module, cross))
            return cross, cross.model.reliance
        model = LanguageModel(module, family)
        calls = LanguageCalls(module, model)
        self._check_decoder(key, [model], lambda: [check_language_model(module, calls)])
        return calls, model.reliance

    def _check_decoder(self, key: int, models: list[LanguageModel], check: Callable[[], list[set[KVCache]]]) -> None:
        """`check` gives the KV caches of each model that int8 cannot hold, which depends on the weights' values."""
        if key not in self.passed or self.has_int8_cache:
            with _checking(models[0].device):
                self.passed[key] = check()
        for model, coarse in zip(models, self.passed[key], strict=True) if self.has_int8_cache else ():
            caches = (state for state in model.program.states if isinstance(state, KVCache))
            model.state_dtypes |= {state: torch.int8 for state in caches if state not in coarse}


def language_model_of(module: nn.Module) -> LanguageModel:
    """The program of an optimized model as it is now. Raises Unsupported if there is none."""
    forward = vars(module).get("forward")
    calls = forward.fast_path() if isinstance(forward, ProgramForward) else None
    if not isinstance(calls, LanguageCalls):
        raise Unsupported(f"{type(module).__name__} has not been optimized, or is no language model with a program")
    return calls.model
