"""Find the programs that the engine runs: a model's text decoder with its head, and its MTP head."""

import sys
import warnings
from typing import Any

import torch
from torch import nn

from qruntime._checkpoints.mtp import load_mtp_layer
from qruntime._engine.draft_models import MtpHead
from qruntime._engine.runner import ModelRunner
from qruntime._errors import CheckpointError
from qruntime._families import family_of
from qruntime._lowering.family import Decoder
from qruntime._lowering.weights import Unsupported
from qruntime._model.hf_libraries import context_length
from qruntime._model.install import adapt_layers
from qruntime._model.recipe import Recipe
from qruntime._optimize.language_model import LanguageModel
from qruntime._optimize.program_forward import language_model_of
from qruntime._optimize.replacement import shallow_replica
from qruntime._program import Span
from qruntime._tensor.qtensor import QTensor

_PROBE = [3, 4, 5, 6]
_MOST_PROBE_ERROR = 0.02  # The decoder is the same program in both, so they differ only by the head's roundings.


def decoder_of(model: nn.Module) -> Any:
    """The base model inside a language model, or inside a vision-language model, if its family has a program."""
    bases = [m for m in model.modules() if isinstance(f := family_of(m), Decoder) and type(m).__name__ in f.classes]
    if len(bases) != 1:
        raise Unsupported(f"{type(model).__name__} holds no single decoder of a family that has a program")
    return bases[0]


def _with_head(base: Any, head: nn.Module | None) -> LanguageModel:
    """The program of a causal language model that is put together from these two, and shares their memory."""
    family = family_of(base)
    assert isinstance(family, Decoder)
    if head is None or not (name := family.classes[type(base).__name__]):
        raise Unsupported(f"{type(base).__name__} has no language head that a program can run")
    model: Any = object.__new__(getattr(sys.modules[type(base).__module__], name))
    nn.Module.__init__(model)
    model.config, model.lm_head = base.config, head
    setattr(model, model.base_model_prefix, base)
    return LanguageModel(model, family)


@torch.no_grad()
def text_program(model: Any) -> LanguageModel:
    """From tokens to logits, for an optimized model. Raises Unsupported if there is none."""
    if family_of(model):
        return language_model_of(model)
    base = decoder_of(model)
    checked, program = language_model_of(base), _with_head(base, model.get_output_embeddings())
    program.state_dtypes = checked.state_dtypes
    runner = ModelRunner(program)
    ours = runner.run([Span(runner.store.empty, len(_PROBE), len(_PROBE))], _PROBE, [0]).logits
    own = model(input_ids=torch.tensor([_PROBE], device=program.device)).logits[0].float()
    if ours.shape != own.shape or not (ours - own).norm() <= _MOST_PROBE_ERROR * own.norm():
        raise Unsupported(f"{type(model).__name__} does more to a text than its decoder and its head do")
    return program


def _quantize_like(layer: nn.Module, example: nn.Module) -> None:
    """In the format of the example's largest weight. Plain rounding is quick, and errors here change no answer."""
    weights = [weight for weight in example.parameters() if isinstance(weight, QTensor)]
    if weights:
        from qruntime._conversion.driver import convert_model  # Deferred: few checkpoints have such a head.

        largest = max(weights, key=lambda weight: weight.numel())
        convert_model(layer, Recipe(largest.format, input_format=largest.input_format, method="round"))
    adapt_layers(layer)


def mtp_program(model: Any) -> tuple[Any, LanguageModel] | None:
    """The MTP layer of the model's checkpoint, and the program of its block, built as a model of that one layer."""
    base = decoder_of(model)
    try:
        if (layer := load_mtp_layer(model, base)) is None:
            return None
        _quantize_like(layer, base.layers[-1])
        replica = shallow_replica(base, depth=1)
        replica.config, replica.layers, replica.norm = layer.config, nn.ModuleList([layer.mtp_block]), layer.post_norm
        return layer, _with_head(replica, model.get_output_embeddings())
    except (CheckpointError, Unsupported) as error:
        warnings.warn(f"the checkpoint's MTP head drafts nothing: {error}", stacklevel=2)
        return None


def mtp_head(model: Any, found: tuple[Any, LanguageModel] | None) -> MtpHead | None:
    """With a store of its own, for one engine."""
    if found is None:
        return None
    return MtpHead(found[0], model.get_input_embeddings(), found[1], context_length(model) or sys.maxsize)
