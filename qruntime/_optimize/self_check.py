"""Compare a program with the model's own forward, layer by layer: a prompt, then a step from its cache.

Quantized inputs and routing turn the least difference into a large one after a few layers. So each layer gets the
model's own input, and may differ by a few times what the model itself does when that input is disturbed by a rounding.
The batch has two sequences: the probe, and a disturbed copy of it.
"""

import contextlib
import copy
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from qruntime._lowering.cross_attention import ENCODER_STATES
from qruntime._lowering.weights import Unsupported
from qruntime._optimize.block_calls import BlockCalls
from qruntime._optimize.cross_decoder_calls import CrossDecoderCalls
from qruntime._optimize.encoder_calls import EncoderCalls
from qruntime._optimize.language_calls import LanguageCalls
from qruntime._optimize.lowered import forced_name
from qruntime._optimize.plain_layers import tensors_of
from qruntime._optimize.replacement import shallow_replica
from qruntime._program import KVCache

_LEAST_ROUNDING, _MARGIN = 2.0**-11, 4
_PROMPT, _STEP = 8, 4
_MOST_TOKENS = 16  # An image or a sound has many tokens, and its first few test as much as all would.
_MOST_CACHED_VALUES = 1 << 26  # A longer window is only compared with that of the model's own cache.
_MOST_KEY_ERROR = 0.04


def check_encoder(module: Any, calls: EncoderCalls) -> bool:
    """Raises Unsupported if they differ. Returns whether the model shows its last hidden state after its last norm."""
    config = module.config
    count = min(_MOST_TOKENS, getattr(config, "max_position_embeddings", _MOST_TOKENS) - 2)
    ids = _ids(0, count, module.get_input_embeddings().weight.shape[0], calls.model.device)
    inputs = {"input_ids": ids, "attention_mask": (ids != ids[:, -1:]).long(), "use_cache": False}
    own, _ = _compare(shallow_replica(module).eval(), calls, inputs | {"output_hidden_states": True}, inputs)
    return own.hidden_states[-1] is own.last_hidden_state


def check_blocks(module: nn.Module, calls: BlockCalls) -> bool:
    """The same for a model whose blocks are a program, each of which gets just what the model gives it."""
    model, family, replica = calls.model, calls.family, shallow_replica(module).eval()

    def before(_: nn.Module, arguments: tuple[Any, ...], options: dict[str, Any]) -> tuple[Any, Any]:
        streams, new = family.read(*arguments, **options).streams, {}
        for x in streams:
            pair = _with_disturbed(x.reshape(2, -1, x.shape[-1])[0, : _MOST_TOKENS if len(streams) == 1 else None])
            new[id(x)] = pair if x.dim() == 3 else pair.flatten(0, 1)
        return tuple(new.get(id(x), x) for x in arguments), {name: new.get(id(x), x) for name, x in options.items()}

    def after(index: int, _: nn.Module, arguments: tuple[Any, ...], options: dict[str, Any], own: Any) -> None:
        ours = model.run(range(index, index + 1), family.read(*arguments, **options), {})
        for pair in zip(*(each if isinstance(each, tuple) else (each,) for each in (ours, own)), strict=True):
            _require_close(model.layer_names[index], *(x.reshape(2, -1, x.shape[-1]) for x in pair))

    for index, layer in enumerate(map(replica.get_submodule, model.layer_names)):
        layer.register_forward_pre_hook(before, with_kwargs=True)
        layer.register_forward_hook(functools.partial(after, index), with_kwargs=True)
    inputs = family.probe(replica, lambda *shape: _noise(shape, model.device).to(model.dtype).expand(2, *shape))
    if calls.arguments is None:
        type(replica).forward(replica, **inputs)
        return False
    own = type(replica).forward(replica, **inputs, output_hidden_states=True, return_dict=True)
    return own.hidden_states[-1] is own.last_hidden_state


def check_language_model(module: nn.Module, calls: LanguageCalls) -> set[KVCache]:
    """Raises Unsupported if they differ. Returns the KV caches whose keys int8 would round too coarsely."""
    model, name, replica = calls.model, calls.cache_name, shallow_replica(module).eval()
    context = getattr(model.config, "max_position_embeddings", None) or _PROMPT

    def inputs(start: int, count: int) -> dict[str, Any]:
        """The positions lie apart, so that the slow rotary frequencies count too, and differ on each axis."""
        steps = torch.arange(7, 7 + model.axes + (model.axes > 1), device=model.device).view(-1, 1, 1)
        positions = (torch.arange(start, start + count, device=model.device) * steps % context).expand(-1, 2, -1)
        ids = _ids(start, count, model.vocabulary, model.device)
        return {"input_ids": ids, "position_ids": positions.squeeze(0), "use_cache": True}

    usual = model.state_dtypes
    model.state_dtypes = model.dtypes_for(torch.float32)  # This checks the program, and not how a cache rounds.
    try:
        own_cache, our_cache = (output[name] for output in _compare(replica, calls, *[inputs(0, _PROMPT)] * 2))
        caches = [state for state in model.program.states if isinstance(state, KVCache)]
        keys = {state: tensors_of(state, own_cache.layers[state.layer], 2, model.device)[0] for state in caches}
        coarse = {state for state in caches if _int8_error(keys[state]) > _MOST_KEY_ERROR}
        for cache in (own_cache, our_cache):
            _lengthen(cache, caches)
        # The program also continues from the model's own cache, which must hold its states as the builder said.
        step = inputs(_PROMPT, _STEP)
        _compare(replica, calls, *(step | {name: cache} for cache in (own_cache, our_cache, copy.deepcopy(own_cache))))
    finally:
        model.state_dtypes = usual
    return coarse


def check_cross_decoder(module: nn.Module, calls: CrossDecoderCalls) -> list[set[KVCache]]:
    """The same for a decoder with cross-attention. Returns such KV caches of its own, and then of its context."""
    models, name, replica = (calls.model, calls.context_model), calls.cache_name, shallow_replica(module).eval()
    model, usual = calls.model, [each.state_dtypes for each in models]
    states = _noise((_MOST_TOKENS, calls.width), model.device).to(model.dtype).expand(2, -1, -1)

    def inputs(start: int, count: int) -> dict[str, Any]:
        ids = _ids(start, count, model.vocabulary, model.device)
        return {"input_ids": ids, ENCODER_STATES: states, "use_cache": True}

    for each in models:
        each.state_dtypes = each.dtypes_for(torch.float32)
    try:
        own_cache, our_cache = (output[name] for output in _compare(replica, calls, *[inputs(0, _PROMPT)] * 2))
        step = inputs(_PROMPT, _STEP)
        _compare(replica, calls, *(step | {name: cache} for cache in (own_cache, our_cache, copy.deepcopy(own_cache))))
    finally:
        for each, dtypes in zip(models, usual, strict=True):
            each.state_dtypes = dtypes
    caches = [state for state in model.program.states if isinstance(state, KVCache)]
    return [
        {state for state in caches if _int8_error(half.layers[state.layer].keys) > _MOST_KEY_ERROR}
        for half in (own_cache.self_attention_cache, own_cache.cross_attention_cache)
    ]


def _ids(start: int, count: int, vocabulary: int, device: torch.device) -> Tensor:
    return (torch.arange(start + 1, start + count + 1, device=device) * 7919 % vocabulary).expand(2, -1)


def _noise(shape: Sequence[int], device: torch.device) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(0), device="cpu").to(device)


def _int8_error(keys: Tensor) -> float:
    """Beside how much a typical channel differs between tokens. Attention ignores what all keys have in common, such
    as a large bias, but that sets the step of int8."""
    heads = keys[0].float()
    error = heads.abs().amax(2).mean(1) / 127 / 12**0.5
    return float((error / heads.std(1).median(1).values).nan_to_num(0.0).square().mean().sqrt())


def _lengthen(cache: Any, states: list[KVCache]) -> None:
    """Puts a window's worth of positions in front, with loud values on both sides of where the step's window ends."""
    from transformers.cache_utils import DynamicLayer

    window = min((state.window for state in states if state.window), default=0)
    size = 2 * window * sum(state.heads * (state.key_dim + state.value_dim) for state in states)
    if (
        not window > _PROMPT + _STEP
        or size > _MOST_CACHED_VALUES
        or len(states) < len(cache.layers) - sum(cache.is_dummy)
    ):
        return
    loudness = torch.ones(window, 1)
    loudness[: _PROMPT + 1], loudness[_PROMPT + _STEP] = -window / _PROMPT, window
    for state in states:
        old, cache.layers[state.layer] = cache.layers[state.layer], DynamicLayer()
        if old.keys.shape[2] == _PROMPT:
            keys, values = old.keys[:, :, :1].expand(-1, -1, window, -1), old.values[:, :, :1] * loudness.to(old.values)
            cache.layers[state.layer].update(torch.cat([keys, old.keys], 2), torch.cat([values, old.values], 2))


def _compare(replica: nn.Module, calls: Any, own_inputs: dict[str, Any], *our_inputs: dict[str, Any]) -> list[Any]:
    """Gives the model's own output, and then the program's for each of its calls."""
    with _between_layers([replica.get_submodule(name) for name in calls.model.layer_names]) as (computed, passed_on):
        own = type(replica).forward(replica, **own_inputs, return_dict=True)
    options: dict[str, Any] = {forced_name(index): state for index, state in enumerate(passed_on)}
    options |= dict(return_dict=True, output_hidden_states=True, tie_last_hidden_states=False)
    outputs = [calls(inputs | options) for inputs in our_inputs]
    # With no norm after it, the last layer's output is a result too, and differs by as much as that layer's does.
    results = {key: value for key, value in own.items() if isinstance(value, Tensor)}
    results |= {key: computed[-1] for key, value in results.items() if torch.equal(value, passed_on[-1])}
    for ours in outputs:
        if type(ours) is not type(own) or ours.keys() - {"hidden_states"} != own.keys() - {"hidden_states"}:
            raise Unsupported("its forward has results that this version of qruntime does not know")
        stages = list(zip(["the embeddings", *calls.model.layer_names], ours.hidden_states, computed, strict=True))
        stages += [(key, ours[key], value) for key, value in results.items()]
        for stage in stages:
            _require_close(*stage)
    return [own, *outputs]


def _require_close(name: str, found: Tensor, expected: Tensor) -> None:
    if found.shape != expected.shape:
        raise Unsupported(f"the fast path differs from its own forward, in the shape of {name}")
    size, noise = _lengths(expected[0]).median(), _lengths(expected[1] - expected[0]).median()
    # A misread layer shows in every token, and one that went to another expert in only a few.
    distances = _lengths(found[0] - expected[0]).sort().values
    distance = distances[(len(distances) - 1) // 3]
    # A model in fp16 may overflow where the program does not.
    if not distance <= _MARGIN * max(noise, _rounding(expected) * size) and expected.isfinite().all():
        raise Unsupported(f"the fast path differs from its own forward, by {distance / size:.1%} in {name}")


def _lengths(vectors: Tensor) -> Tensor:
    return vectors.float().norm(dim=-1).flatten()


def _rounding(tensor: Tensor) -> float:
    return max(torch.finfo(tensor.dtype).eps, _LEAST_ROUNDING)


def _with_disturbed(probe: Tensor) -> Tensor:
    disturbed = probe * (1 + _rounding(probe) * _noise(probe.shape, probe.device))
    return torch.stack([probe, disturbed.to(probe.dtype)])


@contextlib.contextmanager
def _between_layers(layers: Sequence[nn.Module]) -> Iterator[tuple[list[Tensor], list[Tensor]]]:
    """Records what goes into each layer and what leaves the last, and what is passed on in its place."""
    computed: list[Tensor] = []
    passed_on: list[Tensor] = []

    def exchange(state: Tensor) -> Tensor:
        computed.append(state.clone())
        passed_on.append(_with_disturbed(computed[-1][0]))
        return passed_on[-1].clone()

    def before(_: nn.Module, arguments: tuple[Any, ...], options: dict[str, Any]) -> tuple[Any, Any]:
        if arguments:
            return (exchange(arguments[0]), *arguments[1:]), options
        return arguments, options | {"hidden_states": exchange(options["hidden_states"])}

    def after(_: nn.Module, arguments: Any, result: Any) -> Any:
        return (exchange(result[0]), *result[1:]) if isinstance(result, tuple) else exchange(result)

    with contextlib.ExitStack() as hooks:
        for layer in layers:
            hooks.enter_context(layer.register_forward_pre_hook(before, with_kwargs=True))
        hooks.enter_context(layers[-1].register_forward_hook(after))
        yield computed, passed_on
