"""For `compile=True`: `generate` runs on a replica of the model, with a static cache and a compiled one-token step."""

import functools
import inspect
import itertools
import types
import weakref
from collections.abc import Callable, Hashable
from typing import Any, TypeAlias

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.cache_utils import StaticCache, StaticLayer, StaticSlidingWindowLayer

from qruntime._dispatch.selection import backend_for
from qruntime._lowering.weights import Unsupported
from qruntime._model.hf_libraries import cache_name
from qruntime._model.layers import Linear
from qruntime._ops.registration import LIBRARY
from qruntime._optimize.guards import Reliance
from qruntime._optimize.replacement import FastPath, Replacement, replicate
from qruntime._optimize.unaltered import check_no_hooks, is_replaced_by_others
from qruntime._torch_internals import thread_has_cuda_graph_trees

_SHORTEST_CACHE, _LONGEST_GUESS = 256, 1024
# With these, `generate` feeds several tokens at a step, or hands out a cache that would later have to grow.
_NEEDS_OWN_CACHE = (
    *("cache", "past_key_values", "cache_implementation", "return_dict_in_generate"),
    *("assistant_model", "prompt_lookup_num_tokens", "assistant_early_exit", "custom_generate"),
)
_Homes: TypeAlias = dict[Hashable, dict[Hashable, Tensor]]
"""For each compiled step, the tensors of the cache that it runs on."""

# A graph calls linear layers by number: passing a weight through torch's dispatcher costs more than multiplying by it.
_layers: weakref.WeakValueDictionary[int, Linear] = weakref.WeakValueDictionary()
_numbers = itertools.count()

LIBRARY.define("numbered_layer(Tensor x, int number, int width) -> Tensor")
LIBRARY.impl("numbered_layer", lambda x, number, _: Linear.forward(_layers[number], x), "CompositeExplicitAutograd")
torch.library.register_fake(
    "qruntime::numbered_layer", lambda x, _, width: x.new_empty(*x.shape[:-1], width), lib=LIBRARY
)


def _call_layer(number: int, width: int, x: Tensor) -> Tensor:
    y: Tensor = torch.ops.qruntime.numbered_layer(x, number, width)
    return y


def _one_token_attention(module: Any, query: Tensor, key: Tensor, value: Tensor, mask: Any, **options: Any) -> Any:
    """transformers' compiled attention copies the cache for every query head. Treating the heads that share a key as
    rows of one query avoids that."""
    batch, heads, length, width = query.shape
    is_special = any(options.get(name) is not None for name in ("position_bias", "softcap"))
    if length > 1 or is_special or mask is None or mask.shape[1] > 1:
        return _SDPA(module, query, key, value, mask, **options)
    rows = query.reshape(batch, key.shape[1], -1, width)
    mask = mask.expand(-1, -1, rows.shape[2], -1)  # Before 26.1, torch-npu does not broadcast a mask's rows.
    result = F.scaled_dot_product_attention(rows, key, value, mask, scale=options.get("scaling"))
    return result.reshape(batch, 1, heads, -1), None


_SDPA = AttentionInterface()["sdpa"]
AttentionInterface.register("qruntime_sdpa", _one_token_attention)
AttentionMaskInterface.register("qruntime_sdpa", AttentionMaskInterface()["sdpa"])


def _step(model: Any, inputs: dict[str, Any]) -> Any:
    return type(model).forward(model, **inputs)


class _GrowingCache(StaticCache):
    """Its length is a power of two, since each is compiled once, and doubles when it is full."""

    def __init__(self, config: Any, prompt: int, most: int, homes: _Homes) -> None:
        self.capacity = max(1 << (min(most, prompt + _LONGEST_GUESS) - 1).bit_length(), _SHORTEST_CACHE)
        super().__init__(config, self.capacity)
        # A window that rolls counts in Python, so it would be compiled again at each step. The mask does its job.
        self.layers: list[Any] = [
            StaticLayer(self.capacity) if type(x) is StaticSlidingWindowLayer else x for x in self.layers
        ]
        self.tokens, self.most, self.homes = 0, most, homes

    def move_home(self, step: Hashable) -> None:
        """Into the tensors that this step has run on before. At any other address it would record one more graph."""
        homes = self.homes.setdefault(step, {})
        for index, layer in enumerate(self.layers):
            for owner, held in [("", vars(layer)), *((n, d) for n, d in vars(layer).items() if isinstance(d, dict))]:
                for name, tensor in held.items():
                    if isinstance(tensor, Tensor):
                        home = homes.setdefault((index, owner, name, tensor.shape), tensor)
                        held[name] = home if home is tensor else home.copy_(tensor)

    def advance(self, tokens: int) -> None:
        self.tokens += tokens
        if self.capacity <= self.tokens < self.most - 1:
            for layer in self.layers:
                if isinstance(layer, StaticLayer) and layer.max_cache_len == self.capacity:
                    layer.keys, layer.values = (F.pad(x, (0, 0, 0, self.capacity)) for x in (layer.keys, layer.values))
                    layer.max_cache_len *= 2
            self.capacity *= 2


class _CompiledReplica:
    """It never changes, so its graphs can do without the guards on its layers: a sixth of a small model's step."""

    def __init__(self, model: Any, compile_options: dict[str, Any]) -> None:
        self.source, self.model = weakref.proxy(model), replicate(model)
        if self.model.config._attn_implementation == "sdpa" and self.model.is_backend_compatible():
            self.model.set_attn_implementation("qruntime_sdpa")
        for layer in self.model.modules():
            if type(layer) is Linear and "forward" not in vars(layer):
                _layers[number := next(_numbers)] = layer
                vars(layer)["forward"] = functools.partial(_call_layer, number, layer.weight.shape[0])
        self.compile_options = compile_options
        self.steps: dict[tuple[Any, ...], Callable[..., Any]] = {}
        self.idle_homes: list[_Homes] = []
        """One for each call that has run at the same time as others."""
        self.cache_name = cache_name(model)
        self.model.forward = functools.partial(
            _CompiledReplica.forward, weakref.proxy(self)
        )  # A cycle would keep the weights.
        self.model.forward.__signature__ = inspect.signature(type(model).forward.__get__(model))

    def forward(self, *arguments: Any, **inputs: Any) -> Any:
        ids, cache = inputs.get("input_ids"), inputs.get(self.cache_name)
        if arguments or not isinstance(cache, _GrowingCache):  # Guidance makes such calls, with a cache of its own.
            return type(self.model).forward(self.model, *arguments, **inputs)
        is_step = ids is not None and ids.shape[1] == 1 and cache.is_initialized
        output = (self._compiled(inputs, ids, cache) if is_step else _step)(self.model, inputs)
        cache.advance(inputs["input_ids" if inputs.get("inputs_embeds") is None else "inputs_embeds"].shape[1])
        return output

    def _compiled(self, inputs: dict[str, Any], ids: Any, cache: _GrowingCache) -> Callable[..., Any]:
        extra: dict[str, Any] = {"guard_filter_fn": torch.compiler.skip_guard_on_all_nn_modules_unsafe}
        if self.compile_options.get("options", {}).get("triton.cudagraphs") and not thread_has_cuda_graph_trees():
            extra |= {"triton.cudagraphs": False}
        key = (len(ids), cache.capacity, torch.is_inference_mode_enabled(), *extra, *inputs)
        cache.move_home(key)
        if key not in self.steps:
            # Dynamo files graphs under their function's code, where those of another model must not be found.
            own_step = types.FunctionType(_step.__code__.replace(), globals())
            options = self.compile_options | {"options": self.compile_options.get("options", {}) | extra}
            self.steps[key] = torch.compile(own_step, fullgraph=True, dynamic=False, **options)
        return self.steps[key]

    def generate(self, options: dict[str, Any]) -> Any:
        self.model.generation_config = self.source.generation_config
        configs = [options.get("generation_config"), self.source.generation_config]

        def setting(name: str) -> Any:
            values = (options.get(name), *(getattr(config, name, None) for config in configs))
            return next((value for value in values if value is not None), None)

        prompt = next(
            (options[n] for n in ("inputs", "input_ids", "inputs_embeds") if options.get(n) is not None), None
        )
        if prompt is None or setting("use_cache") is False:
            return None
        if any(setting(name) is not None and setting(name) is not False for name in _NEEDS_OWN_CACHE):
            return None
        total = prompt.shape[1] + (setting("max_new_tokens") or setting("max_length") or _SHORTEST_CACHE // 2)
        try:
            homes = self.idle_homes.pop()
        except IndexError:
            homes = {}
        try:
            cache = _GrowingCache(self.model.config, prompt.shape[1], total, homes)
            return self.model.generate(**options | {self.cache_name: cache, "disable_compile": True})
        finally:
            self.idle_homes.append(homes)


class CompiledGenerate(Replacement):
    name = "generate"

    def _replica(self, **compile_options: Any) -> _CompiledReplica:
        check_no_hooks(self.module, with_own_hooks=True)
        if len({parameter.device for parameter in self.module.parameters()}) > 1:
            raise Unsupported("its weights are on several devices, and a captured step runs on one")
        backend = backend_for(next(self.module.parameters()).device)
        return _CompiledReplica(self.module, compile_options or dict(backend.compile_options if backend else {}))

    def prepare(self) -> tuple[FastPath, Reliance]:
        return self._replica().generate, Reliance()

    def check(self) -> None:
        """Raise Unsupported unless the step can be traced whole, and then gives the model's own logits."""
        model: Any = self.module
        if not (hasattr(model, "can_generate") and model.can_generate()) or model.config.is_encoder_decoder:
            raise Unsupported("only a causal language model has a step to compile; torch.compile takes any other")
        if is_replaced_by_others(model, "generate"):
            raise Unsupported("its generate has been replaced")
        scores: list[Tensor] = []

        def record(_: Tensor, logits: Tensor) -> Tensor:
            scores.append(logits.clone())
            return -torch.arange(logits.shape[1], device=logits.device).sub(5).abs().expand_as(logits).float()

        ids = torch.arange(3, 7, device=model.device).unsqueeze(0)
        options = dict(inputs=ids, attention_mask=torch.ones_like(ids), max_new_tokens=3, logits_processor=[record])
        options |= dict(do_sample=False, num_beams=1, eos_token_id=None, pad_token_id=0, use_cache=True)
        try:
            replica = self._replica(backend="eager")
            replica.model.eval()
            replica.generate(options)
            replicate(model).eval().generate(**options)
        except Unsupported:
            raise
        except Exception as error:
            raise Unsupported(f"its step does not compile whole ({str(error).strip().splitlines()[0]})") from error
        ours, own = torch.cat(scores).nan_to_num(neginf=0).chunk(2)
        # Quantized inputs and routing magnify roundings, so this can only tell that the static cache works at all.
        if len(scores) != 6 or not ((ours - own).norm(dim=1) / own.norm(dim=1)).median() < 0.2:
            raise Unsupported("with a static cache it differs from its own forward")
