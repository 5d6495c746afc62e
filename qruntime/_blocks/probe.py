"""Compare the op with a model's own forward on a few tokens, stage by stage.

Quantized inputs and routing turn the least difference into a large one after a few blocks. So each stage gets the
model's own input, and may differ by a few times what the model itself does when that input is disturbed by a rounding.
"""

import contextlib
import dataclasses
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from qruntime._blocks.reading import Unreadable
from qruntime._dispatch.blocks import BlocksKernel, Step, Transformer
from qruntime._dispatch.tiles import Tiles

_LEAST_ROUNDING = 2.0**-11
_MARGIN = 4
_MOST_TOKENS = 16  # A picture or a sound has many, and any few of them will do.


def check_against_own_forward(own_forward: Callable[..., Any], reading: Any, kernel: BlocksKernel) -> None:
    """Raises Unreadable if they differ."""
    inputs = {**reading.probe_inputs(), "return_dict": True}
    with _between_blocks(reading.layers) as states:
        output = own_forward(**inputs)
    with _between_blocks(reading.layers, _disturbed(states)) as other_states:
        other_output = own_forward(**inputs)

    found: list[Tensor] = []
    result = reading.call(lambda step: _run_stages(kernel, reading.transformer, step, states, found), inputs)
    if result is None or type(result) is not type(output) or result.keys() != output.keys():
        raise Unreadable("its forward has arguments or results that this version of qruntime does not know")
    names = ["the embeddings", *(f"block {index}" for index in range(len(reading.layers)))]
    stages = list(zip(names, found, states, other_states, strict=True))
    stages += [(key, result[key], own, other_output[key]) for key, own in output.items() if isinstance(own, Tensor)]
    for name, ours, own, other in stages:
        size = _typical(own)
        distance = _typical(ours - own) if ours.shape == own.shape else torch.inf
        if not distance <= _MARGIN * max(_typical(other - own), _rounding(own) * size):
            raise Unreadable(f"the native path differs from its own forward, by {distance / size:.1%} in {name}")


def _typical(vectors: Tensor) -> Tensor:
    """The median length, which a token that went to another expert does not move."""
    return vectors.float().norm(dim=-1).flatten().quantile(0.5, interpolation="higher")


def _rounding(tensor: Tensor) -> float:
    return max(torch.finfo(tensor.dtype).eps, _LEAST_ROUNDING)


def _disturbed(states: Sequence[Tensor]) -> list[Tensor]:
    generator = torch.Generator().manual_seed(0)
    noises = (torch.randn(state.shape, generator=generator).to(state.device) for state in states)
    return [(s * (1 + _rounding(s) * noise)).to(s.dtype) for s, noise in zip(states, noises, strict=True)]


@contextlib.contextmanager
def _between_blocks(layers: Sequence[nn.Module], replacements: Sequence[Tensor] = ()) -> Iterator[list[Tensor]]:
    """Record what goes into each block and what leaves the last, and pass on `replacements` in their place."""
    states: list[Tensor] = []
    thread = threading.get_ident()

    def exchange(state: Tensor) -> Tensor:
        if threading.get_ident() != thread:
            return state
        states.append(state[:, :_MOST_TOKENS].clone())
        return (replacements or states)[len(states) - 1].clone()

    def before(_: nn.Module, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
        return exchange(arguments[0]), *arguments[1:]

    def after(_: nn.Module, arguments: Any, result: Any) -> Any:
        return (exchange(result[0]), *result[1:]) if isinstance(result, tuple) else exchange(result)

    with contextlib.ExitStack() as hooks:
        for layer in layers:
            hooks.enter_context(layer.register_forward_pre_hook(before))
        hooks.enter_context(layers[-1].register_forward_hook(after))
        yield states


def _run_stages(
    kernel: BlocksKernel, model: Transformer, step: Step, states: list[Tensor], found: list[Tensor]
) -> Tensor:
    """Add the results of the embeddings and of each block to `found`, and return that of the head."""
    inputs = [state.float().contiguous() for state in states]
    if step.x is not None and step.tokens > _MOST_TOKENS:
        step = dataclasses.replace(
            step, tokens=_MOST_TOKENS, kept=_MOST_TOKENS, x=step.x[:, :_MOST_TOKENS].contiguous()
        )
    first = Transformer(model.width, (), model.embeddings, model.first_norm)
    found.append(kernel.bind(first)(dataclasses.replace(step, caches=())))
    for block, x in zip(model.blocks, inputs, strict=False):
        # In fp32, since this asks whether the model was read rightly, and not how a cache rounds.
        tiles = Tiles.empty(step.batch, block[0].kv_heads, block[0].head_size, range(step.tokens), x.dtype, x.device)
        found.append(
            kernel.bind(Transformer(model.width, [block]))(dataclasses.replace(step, caches=[tiles], x=x, ids=()))
        )
    last = dataclasses.replace(model, blocks=(), embeddings=(), first_norm=None)
    return kernel.bind(last)(dataclasses.replace(step, caches=(), x=inputs[-1], ids=()))
