"""A call of the decoder of an encoder-decoder model.

The keys and values of the encoder's output are computed once, into a store of their own. Beams, and any other
neighbours in a batch with the same output, share them, so reordering a cache copies nothing.
"""

import inspect
import itertools
from typing import Any

import torch
from torch import Tensor
from transformers import cache_utils

from qruntime._lowering.cross_attention import ENCODER_STATES
from qruntime._lowering.family import CrossDecoder, Decoder
from qruntime._lowering.weights import Unsupported
from qruntime._optimize.cache import CacheAdapter, View, show
from qruntime._optimize.language_calls import LanguageCalls
from qruntime._optimize.language_model import LanguageModel
from qruntime._optimize.masks import encoder_key_mask
from qruntime._program import Context, Span


class CrossDecoderCalls:
    def __init__(self, module: Any, family: CrossDecoder) -> None:
        self.model, self.context_model = (
            LanguageModel(module, family),
            LanguageModel(module, Decoder(family.classes, family.context)),
        )
        self.decoder, self.context_caches = LanguageCalls(module, self.model), CacheAdapter(self.context_model)
        self.cache_name, self.width = self.decoder.cache_name, self.context_model.program.inputs[ENCODER_STATES].width
        self.takes_mask = "encoder_attention_mask" in inspect.signature(type(module).forward).parameters

    def __call__(self, options: dict[str, Any]) -> Any:
        options, decoder = dict(options), self.decoder
        states = options.pop(ENCODER_STATES, None)
        mask = options.pop("encoder_attention_mask", None) if self.takes_mask else None
        given, cache = options.pop("cache", None), options.pop("past_key_values", None)
        cache, use_cache = cache if given is None else given, options.get("use_cache")
        decoder.arguments.check(options)
        if type(cache) is cache_utils.DynamicCache and not cache.get_seq_length():
            return None  # Whisper's own forward swaps it for an EncoderDecoderCache, which the next call brings.
        if decoder.use_cache if use_cache is None else use_cache:
            cache = self._new_cache() if cache is None else cache
            if type(cache) is not cache_utils.EncoderDecoderCache:
                raise Unsupported(f"its cache is a {type(cache).__name__}, and not an EncoderDecoderCache")
        elif cache is not None:
            raise Unsupported("the call has a cache, and use_cache is off")
        _require_left_padding(options.get("attention_mask"))

        view = self._context(cache, states, mask)
        contexts = [Context(view.store, past.tables[0], past.length) for past in view.pasts]
        own_cache = None if cache is None else cache.self_attention_cache
        output = decoder(options | {self.cache_name: own_cache, "return_dict": True}, contexts)
        if cache is not None:
            output[self.cache_name] = cache
        return decoder.arguments.returned(output, options)

    def _new_cache(self) -> Any:
        return cache_utils.EncoderDecoderCache(self.decoder.caches.new_cache(), self.context_caches.new_cache())

    def _context(self, cache: Any, states: Any, mask: Any) -> View:
        """The keys and values that cross-attention sees. A cache that lacks them gets them."""
        model, caches = self.context_model, self.context_caches
        if type(states) is not Tensor or (states.requires_grad and torch.is_grad_enabled()):
            raise Unsupported(f"its {ENCODER_STATES} need gradients, or are no plain tensor")
        if states.dim() != 3 or (states.shape[2], states.device) != (self.width, model.device) or not states.numel():
            raise Unsupported(f"its {ENCODER_STATES} are not a batch with the model's width and device")
        batch, columns = states.shape[:2]
        if mask is not None:
            if type(mask) is not Tensor or (mask.device, *mask.shape) != (model.device, batch, columns):
                raise Unsupported("its encoder's attention mask is more than padding")
            mask = encoder_key_mask(mask, False, batch, columns)
        if cache is None:
            return self._computed(states, mask)

        layers = caches.layers_of(cache.cross_attention_cache)
        view = caches.current_view(layers)
        held = view.columns if view else int(layers[0].get_seq_length())
        if {bool(cache.is_updated.get(index)) for index in caches.states} != {held > 0} or held not in (0, columns):
            raise Unsupported("its cache holds the keys of another encoder's output, or only some of them")
        if not (view and view.serves(batch, mask)):
            view = caches.imported(layers, batch, mask if held else None)
        if not held:
            show(layers, view := self._computed(states, mask))
            cache.is_updated.update(dict.fromkeys(caches.states, True))
        return view

    def _computed(self, states: Tensor, mask: Tensor | None) -> View:
        model, store = self.context_model, self.context_model.new_store()
        rows = (
            list(states.detach()) if mask is None else [x[real] for x, real in zip(states.detach(), mask, strict=True)]
        )
        is_new = [True, *(not torch.equal(x, y) for x, y in itertools.pairwise(rows))]
        distinct = list(itertools.compress(rows, is_new))
        joined = torch.cat(distinct).float()
        spans = [Span(store.empty, len(x), kept=0) for x in distinct]
        _, pasts = model.run(store, spans, {ENCODER_STATES: joined, "positions": joined.new_empty(len(joined), 0)})
        shared = [pasts[count - 1] for count in itertools.accumulate(is_new, initial=0) if count]
        return View(store, shared, states.shape[1], mask, model.dtype)


def _require_left_padding(mask: Any) -> None:
    """Later padding would count towards T5's distances, and the model around the decoder may take a loss on it."""
    if isinstance(mask, Tensor) and mask.dim() == 2 and ((mask[:, 1:] == 0) & (mask[:, :-1] != 0)).any():
        raise Unsupported("its decoder's input has padding after a token")
