"""Run a language model beside a converted copy, to see what the conversion cost and where."""

import copy
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from tqdm.auto import tqdm

from qruntime._conversion.samples import Call
from qruntime._conversion.sensitivity import sensitivities
from qruntime._model.targets import find_targets
from qruntime._tensor.qtensor import QTensor


def sharing_weights(model: Any) -> Any:
    """Converting replaces weights and never writes to them, so the copies need none of their own."""
    return copy.deepcopy(model, {id(parameter): parameter for parameter in model.parameters()})


@torch.no_grad()
def predictions(model: Any, windows: list[Tensor]) -> Iterator[Tensor]:
    """For each window of tokens `[1, length]`, fp32 log-probabilities `[length, vocabulary]` on the CPU."""
    for window in tqdm(windows, "evaluating", unit="window", delay=2, leave=False, disable=None):
        yield model(input_ids=window, use_cache=False).logits[0].float().log_softmax(-1).cpu()


def worst_layers(model: Any, converted: Any, window: Tensor, count: int) -> list[dict[str, Any]]:
    """Each weight's estimated share of the KL that the weights cause. A tied embedding is left out."""
    weights = {name: q for name, q in converted.named_parameters() if isinstance(q, QTensor)}
    targets = [target for target in find_targets(model) if target.why_left is None]
    if not (count and weights):
        return []
    losses = sensitivities(model, [Call((), {"input_ids": window})], targets, weights, lambda target: target.weight)
    total = sum(losses.values())
    names = sorted((name for name in losses if losses[name] > 0), key=losses.__getitem__, reverse=True)
    return [{"name": name, "share": losses[name] / total} for name in names[:count]]


@torch.no_grad()
def own_text(model: Any, tokenizer: Any, count: int, length: int) -> list[Tensor]:
    """Seeded samples from the model itself."""
    start = tokenizer("The", return_tensors="pt").input_ids.to(model.device).expand(count, -1)
    torch.manual_seed(0)
    new = max(length - start.shape[1], 1)
    options = {"do_sample": True, "top_k": 0, "top_p": 1.0, "temperature": 1.0, "pad_token_id": 0}
    ids = model.generate(
        start, attention_mask=torch.ones_like(start), min_new_tokens=new, max_new_tokens=new, **options
    )
    return list(ids.split(1))
