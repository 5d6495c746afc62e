"""Have a language model write text, to calibrate or measure it on."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from tqdm.auto import tqdm

from qruntime._conversion.samples import Call, calibration_samples, random_tokens
from qruntime._conversion.stages import FloatModel, device_of, restored_afterwards
from qruntime._conversion.weights import quantize_weight
from qruntime._model.hf_libraries import context_length, is_causal_language_model, library_of
from qruntime._model.install import set_weight
from qruntime._model.recipe import SELF_CALIBRATION
from qruntime._model.schemes import parse_scheme
from qruntime._optimize.optimizing import optimize_model

# A step costs little more for this many sequences than for one. More would only grow the cache.
_BATCH = 32
_SEQUENCES, _LENGTH = 32, 256
_ANSWER_LENGTH = 128
_ANSWERS = {"decoder_input_ids", "decoder_inputs_embeds", "labels"}
# The text is written in this scheme, which is close to the float model, twice as fast on a CPU, and smaller.
_WRITER = parse_scheme("int8", "int8-g64")


def check_can_write(model: nn.Module) -> None:
    if not is_causal_language_model(model):
        raise ValueError(
            f'calibration="self" is for causal language models, which write their own text; a {type(model).__name__} '
            "needs some of its real inputs"
        )


class _Sampler:
    """Leaves one token possible, drawn at temperature 1. It has its own generator, and draws one number a token."""

    def __init__(self, generator: torch.Generator, progress: Any) -> None:
        self.generator, self.progress = generator, progress

    def __call__(self, ids: Tensor, scores: Tensor) -> Tensor:
        totals = scores.float().softmax(-1).cumsum_(-1)
        if not totals[:, -1].isfinite().all():
            raise ValueError("the model cannot write its own text, as its logits hold NaN or Inf")
        draws = torch.rand(len(ids), 1, generator=self.generator, dtype=torch.float32, device="cpu").to(scores.device)
        drawn = torch.searchsorted(totals, draws * totals[:, -1:], right=True).clamp_(max=scores.shape[1] - 1)
        self.progress.update(len(ids))
        return torch.full_like(scores, -torch.inf).scatter_(1, drawn, 0)


@torch.no_grad()
def write(model: nn.Module, count: int, length: int, seed: int) -> list[Tensor]:
    """Sequences `[1, length]` that begin at random tokens. The model is left as it was."""
    with restored_afterwards(model):
        return _write(model, count, length, seed)


def _write(writer: Any, count: int, length: int, seed: int) -> list[Tensor]:
    length, generator = min(length, context_length(writer) or length), torch.Generator().manual_seed(seed)
    ends = writer.generation_config.eos_token_id
    # The model's own sampling settings suit short answers: they would penalize repeats and end the text early.
    writer.generation_config = type(writer.generation_config)(
        max_length=length, suppress_tokens=[ends] if isinstance(ends, int) else ends, use_cache=True, do_sample=False
    )
    optimize_model(writer.eval(), None, False)
    starts = random_tokens(writer, count, 2, generator)
    starts[::2, 0] = starts[::2, 1]  # Every other one lacks the token that opens a text, as a window of a file does.
    with tqdm(None, "writing", count * (length - 2), unit="token", delay=2, leave=False, disable=None) as progress:
        options = {"logits_processor": [_Sampler(generator, progress)]}
        batches = [
            writer.generate(input_ids=ids, attention_mask=torch.ones_like(ids), **options)
            for ids in starts.to(device_of(writer)).split(_BATCH)
        ]
    return list(torch.cat(batches).split(1))


def _lacks_answer(model: Any, sample: Call) -> bool:
    is_seq2seq = library_of(model) == "transformers" and model.config.is_encoder_decoder and model.can_generate()
    return is_seq2seq and len(sample.args) < 2 and not _ANSWERS & sample.kwargs.keys()


@torch.no_grad()
def with_answers(model: Any, samples: list[Call]) -> list[Call]:
    """Give each input of an encoder that has none for the decoder what the model makes of it, such as a transcript."""

    def answered(sample: Call) -> Call:
        inputs = dict(zip([model.main_input_name], sample.args, strict=False), **sample.kwargs)
        given = Call((), inputs).map(lambda tensor: tensor.to(device_of(model))).kwargs
        length = min(_ANSWER_LENGTH, (context_length(model) or _LENGTH) // 2)
        options = {"max_new_tokens": length, "do_sample": False, "num_beams": 1, "use_cache": True}
        try:
            ids = model.generate(**given, **options, return_dict_in_generate=True)["sequences"]
        except (RuntimeError, TypeError, ValueError) as error:
            raise ValueError(f"the model cannot generate decoder_input_ids for an input ({sample}): {error}") from error
        return Call((), inputs | {"decoder_input_ids": ids})

    return [answered(sample) if _lacks_answer(model, sample) else sample for sample in samples]


@contextlib.contextmanager
def _with_all_weights(model: FloatModel) -> Iterator[nn.Module]:
    """The model with int8 weights for a while, since generating runs every stage at each step."""
    with restored_afterwards(model.module):
        for target in model.targets:
            if target.weight.is_meta or target.weight.is_cpu:
                set_weight(target.owners, quantize_weight(target, model.read(target), target.scheme(_WRITER), "round"))
        yield model.module


def samples_for(model: FloatModel, calibration: Iterable[Any]) -> list[Call]:
    """The calibration, with whatever the model has to write for it."""
    if isinstance(calibration, str) and calibration == SELF_CALIBRATION:
        check_can_write(model.module)
        with _with_all_weights(model) as writer:
            return calibration_samples(writer, write(writer, _SEQUENCES, _LENGTH, seed=0))
    samples = calibration_samples(model.module, calibration)
    if not any(_lacks_answer(model.module, sample) for sample in samples):
        return samples
    with _with_all_weights(model) as writer:
        return with_answers(writer, samples)
