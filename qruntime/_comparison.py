"""Run a model beside a converted copy, to see what the conversion cost and where."""

import dataclasses
import time
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from tqdm.auto import tqdm

from qruntime._accuracy.quality import quality
from qruntime._conversion.damage import Output, distance_between, output_of
from qruntime._conversion.samples import Call
from qruntime._conversion.sensitivity import losses_of
from qruntime._conversion.stages import FloatModel
from qruntime._engine.stopwatch import time_generate
from qruntime._model.targets import find_targets
from qruntime._tensor.qtensor import QTensor

_PROMPT_TOKENS = 256
_NEW_TOKENS = 16


def _progress(samples: list[Any]) -> Any:
    return tqdm(samples, "evaluating", unit="input", delay=2, leave=False, disable=None)


class TextTrial:
    """For a causal language model, on windows of tokens `[1, length]`."""

    def __init__(self, model: Any, windows: list[Tensor]) -> None:
        self.windows = [window.to(model.device) for window in windows]
        self.first = Call((), {"input_ids": self.windows[0]})
        self.reference = list(self._predictions(model))

    @torch.no_grad()
    def _predictions(self, model: Any) -> Iterator[Tensor]:
        for window in _progress(self.windows):
            yield model(input_ids=window, use_cache=False).logits[0].float().log_softmax(-1).cpu()

    def accuracy(self, model: Any | None) -> dict[str, Any]:
        """None stands for the float model."""
        predicted = self.reference if model is None else self._predictions(model)
        return dataclasses.asdict(quality(self.windows, predicted, self.reference))

    def speed(self, model: Any) -> dict[str, Any]:
        window = self.windows[0]
        prompt = window[:, : max(min(_PROMPT_TOKENS, window.shape[1] - _NEW_TOKENS), 1)]
        runs = [time_generate(model, prompt, _NEW_TOKENS, min_new_tokens=_NEW_TOKENS, pad_token_id=0) for _ in range(2)]
        return {
            "prompt_tokens_per_second": max(run.prompt_tokens_per_second for run in runs),
            "tokens_per_second": max(run.tokens_per_second or 0 for run in runs),
        }


class OutputTrial:
    """For any other model, on its main output. Only logits have a KL divergence and a top class."""

    def __init__(self, model: Any, samples: list[Call]) -> None:
        self.samples, self.first = samples, samples[0]
        self.reference = self._outputs(model)

    @torch.no_grad()
    def _outputs(self, model: Any) -> list[Output]:
        return [output_of(model, sample) for sample in _progress(self.samples)]

    def accuracy(self, model: Any | None) -> dict[str, Any]:
        """None stands for the float model."""
        found = self.reference if model is None else self._outputs(model)
        distance, top1 = distance_between(found, self.reference, ""), None
        if distance.kl is not None:
            pairs = zip(found, self.reference, strict=True)
            agreed = torch.cat([(a.values.argmax(-1) == b.values.argmax(-1)).flatten() for a, b in pairs])
            top1 = agreed.double().mean().item()
        return {"error": distance.error, "kl": distance.kl, "top1": top1}

    @torch.no_grad()
    def speed(self, model: Any) -> dict[str, Any]:
        seconds = []
        for _ in range(3):
            start = time.perf_counter()
            output_of(model, self.first)  # It waits for the device, as it fetches the result.
            seconds.append(time.perf_counter() - start)
        return {"inputs_per_second": 1 / min(seconds)}


def worst_layers(model: Any, converted: Any, sample: Call, count: int) -> list[dict[str, Any]]:
    """Each weight's estimated share of the loss that the weights cause. A tied embedding is left out."""
    weights = {name: q for name, q in converted.named_parameters() if isinstance(q, QTensor)}
    targets = [target for target in find_targets(model) if target.why_left is None]
    if not (count and weights):
        return []
    losses = losses_of(FloatModel(model, targets, lambda target: target.weight), [sample], weights)
    total = sum(losses.values())
    names = sorted((name for name in losses if losses[name] > 0), key=losses.__getitem__, reverse=True)
    return [{"name": name, "share": losses[name] / total} for name in names[:count]]
