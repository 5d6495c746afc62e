"""A call of a language model's `forward`, as a step of its program. Padding is not computed, and gives zeros."""

import inspect
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from qruntime._lowering.weights import Unsupported
from qruntime._model.hf_libraries import cache_name, output_class_of
from qruntime._optimize.cache import CacheAdapter, View, show
from qruntime._optimize.language_model import AHEAD, LanguageModel
from qruntime._optimize.lowered import RESULT, Arguments, hidden_name
from qruntime._optimize.masks import read_layer_masks
from qruntime._optimize.replacement import UnsupportedThroughout
from qruntime._program import Context, KVCache, Span

_IGNORED_LABEL = -100
_HANDLED = {"input_ids", "attention_mask", "position_ids", "use_cache", "cache", "past_key_values"}


class LanguageCalls:
    def __init__(self, module: Any, model: LanguageModel) -> None:
        self.model, self.caches = model, CacheAdapter(model)
        optional = {name: model.program.inputs[name] for name in model.optional if name not in AHEAD}
        self.token_arguments = model.arguments | optional
        # Gemma 4's base model takes it too, and drops rows if its last layers share a cache.
        takes_count = "logits_to_keep" in inspect.signature(type(module).forward).parameters
        self.drops_rows = takes_count and any(n.op.state and not n.op.writes_state for n in model.program.nodes)
        handled = {*_HANDLED, *self.token_arguments, *(["logits_to_keep"] if takes_count else [])}
        self.arguments = Arguments(module, handled, len(model.hidden_states) - 1)
        self.output_class, self.cache_name = output_class_of(module), cache_name(module)
        self.result_name = "logits" if model.has_head else "last_hidden_state"
        self.result_dtype = (model.has_head and model.family.logits_dtype) or model.dtype
        self.use_cache = model.config.use_cache
        windows = [state.window for state in model.program.states if isinstance(state, KVCache) and state.window]
        self.window = min(windows, default=None)

    def __call__(self, options: dict[str, Any], contexts: Sequence[Context] = ()) -> Any:
        """`contexts` has what each sequence's cross-attention sees, if the model has any."""
        if options.get("labels") is not None:
            _check_labels(options["labels"], options.get("attention_mask"))
        if rewrite := self.model.family.rewrite_call:
            options = rewrite(options)
        self.arguments.check(options)
        inputs, batch, tokens = self._token_inputs(options)
        wanted = self.arguments.hidden_states(options)
        kept, use_cache = self._kept(options.get("logits_to_keep", 0), bool(wanted)), options.get("use_cache")
        cache, use_cache = options.get("cache"), self.use_cache if use_cache is None else use_cache
        cache = options.get("past_key_values") if cache is None else cache
        if cache is not None and not use_cache:  # Families differ in what they do with it.
            raise Unsupported("the call has a cache, and use_cache is off")
        cache = self.caches.new_cache() if cache is None and use_cache else cache
        layers = self.caches.layers_of(cache) if use_cache else []
        view = self.caches.current_view(layers) if layers else None
        past = view.columns if view else int(layers[0].get_seq_length()) if layers else 0

        mask, aheads = self._mask(options.get("attention_mask"), view, batch, past, tokens)
        inputs |= aheads | {"positions": self._positions(options, batch, past, tokens, mask is None and not use_cache)}
        real = None if mask is None or mask[:, past:].all() else mask[:, past:]
        if mask is not None and 0 < kept < tokens and (mask.any(1) > mask[:, -1]).any():
            raise UnsupportedThroughout("it is padded on the right, and asks for the logits of that padding")
        if layers and not (view and view.serves(batch, mask)):
            view = self.caches.imported(layers, batch, None if mask is None else mask[:, :past])

        store, kept = view.store if view else self.model.new_store(), min(kept, tokens) or tokens
        pasts, history = (view.pasts, self.caches.history_wanted(cache)) if view else ([store.empty] * batch, ())
        if real is None:
            spans = [Span(each, tokens, kept, *history) for each in pasts]
            rows = {name: x.reshape(batch * tokens, -1) for name, x in inputs.items()}
        else:
            counts = zip(pasts, real.sum(1).tolist(), real[:, -kept:].sum(1).tolist(), strict=True)
            spans = [Span(*each, *history) for each in counts]
            rows = {name: x.reshape(batch, tokens, -1)[real] for name, x in inputs.items()}
        if contexts:
            if len(contexts) != batch:
                raise Unsupported("its encoder's output has another number of sequences than its input")
            spans = [span._replace(context=context) for span, context in zip(spans, contexts, strict=True)]
        sources = self._tied(wanted, options) if wanted else ()
        outputs, pasts = self.model.run(store, spans, rows, sources)
        if view:
            show(layers, View(store, pasts, past + tokens, mask, view.dtype, view.hidden))

        result = self._padded(outputs[RESULT], batch, kept, real)
        result = result if result.dtype is self.result_dtype else result.to(self.result_dtype)
        results: dict[str, Any] = {self.result_name: result, self.cache_name: cache}
        if wanted:
            found = {i: self._padded(outputs[hidden_name(j)], batch, tokens, real) for i, j in zip(wanted, sources)}  # noqa: B905
            results["hidden_states"] = tuple(map(found.get, range(self.arguments.states)))
        return self.arguments.returned(self.output_class(**results), options)

    def _kept(self, count: Any, wants_hidden_states: bool) -> int:
        """How many of the last tokens get a result, or 0 for all."""
        if not self.model.has_head and (not self.drops_rows or wants_hidden_states or type(count) is not int):
            return 0
        if type(count) is not int or count < 0:
            raise Unsupported("its logits_to_keep is not a count")
        return count

    def _tied(self, wanted: tuple[int, ...], options: dict[str, Any]) -> tuple[int, ...]:
        last = self.arguments.states - 1
        return tuple(index + (index == last and self.arguments.ties(options)) for index in wanted)

    def _token_inputs(self, options: dict[str, Any]) -> tuple[dict[str, Tensor], int, int]:
        """The ids and the arguments that replace values, `[batch, tokens, ...]`, with those two sizes."""
        model, ids, inputs = self.model, options.get("input_ids"), {}
        for name in options.keys() & self.token_arguments.keys():
            x, value = options[name], self.token_arguments[name]
            if x is not None and value.dtype is torch.int64:
                inputs[name] = self._integers(name, x, 2)
            elif x is not None:
                if type(x) is not Tensor or (x.requires_grad and torch.is_grad_enabled()):
                    raise Unsupported(f"its {name} need gradients, or are no plain tensor")
                if x.dim() < 3 or (x.dtype, x.device, x.shape[2:].numel()) != (model.dtype, model.device, value.width):
                    raise Unsupported(f"its {name} do not have the model's width, dtype and device")
                inputs[name] = x.detach().float()
        if (ids is None) != ("inputs_embeds" in inputs):
            raise Unsupported("the call needs either input_ids or inputs_embeds")
        inputs = dict(sorted(inputs.items()))
        if ids is not None:
            inputs["input_ids"] = self._integers("input_ids", ids, 2)
        (shape, *others) = {x.shape[:2] for x in inputs.values()}
        if others or 0 in shape:
            raise Unsupported("its inputs are empty, or differ in length")
        return inputs, shape[0], shape[1]

    def _integers(self, name: str, x: Any, *ranks: int) -> Tensor:
        is_usual = type(x) is Tensor and x.dim() in ranks and x.device == self.model.device
        if not is_usual or x.dtype not in (torch.int64, torch.int32):
            raise Unsupported(f"its {name} are not a batch of integers on the model's device")
        result: Tensor = x if x.dtype is torch.int64 else x.long()
        return result

    def _positions(self, options: dict[str, Any], batch: int, past: int, tokens: int, may_be_packed: bool) -> Tensor:
        """`[batch, tokens, axes]`"""
        given, axes = options.get("position_ids"), self.model.axes
        if given is None:
            if tokens == 1:  # One operator, as each takes 15 µs once a step has emptied the caches.
                return torch.full((batch, 1, axes), past, device=self.model.device)
            return torch.arange(past, past + tokens, device=self.model.device)[None, :, None].expand(batch, -1, axes)
        positions = self._integers("position_ids", given, 2, *([3] if axes > 1 else []))
        # With several axes, one more may come first: the positions of the text, which only the mask uses.
        has_axes = positions.dim() == 3
        if positions.shape[-2:] not in ((batch, tokens), (1, tokens)) or (
            has_axes and len(positions) not in (1, axes, axes + 1)
        ):
            raise Unsupported("its position_ids do not have the shape of its tokens")
        in_text = positions if not has_axes else positions[0] if len(positions) > axes else None
        if may_be_packed and in_text is not None and (in_text.diff() != 1).any():
            raise Unsupported("its position_ids pack several sequences into one row")
        return (positions[-axes:].movedim(0, 2) if has_axes else positions.unsqueeze(2)).expand(batch, -1, axes)

    def _mask(
        self, mask: Any, view: View | None, batch: int, past: int, tokens: int
    ) -> tuple[Tensor | None, dict[str, Tensor]]:
        """bool `[batch, past + tokens]`, or None if there is no padding; and the inputs for images."""
        aheads: dict[str, Tensor] = {}
        if isinstance(mask, dict):
            earlier = view.mask if view and len(view.pasts) == batch else None
            mask, aheads = read_layer_masks(mask, self.window, earlier, batch, past, tokens)
        if mask is None:
            return None, aheads
        if type(mask) is not Tensor or (mask.device, *mask.shape) != (self.model.device, batch, past + tokens):
            raise Unsupported("its attention mask is more than padding, or does not cover its cache and its tokens")
        if mask.all():
            return None, aheads
        if self.model.padding_leaks:
            raise Unsupported("it has padding, which its own forward lets into a convolution through a bias")
        mask = mask != 0
        # transformers counts padding towards a window, and lets it decay a recurrent state.
        counts_padding = self.caches.is_recurrent or (self.window and past + tokens > self.window)
        if counts_padding and ((mask[:, 1:] > mask[:, :-1]).sum(1) + mask[:, 0] > 1).any():
            raise Unsupported("it has padding between its tokens, and a sliding window or a recurrent state")
        return mask, aheads

    def _padded(self, rows: Tensor, batch: int, columns: int, real: Tensor | None) -> Tensor:
        rows = rows if rows.dtype is self.model.dtype else rows.to(self.model.dtype)
        if len(rows) == batch * columns or real is None:
            return rows.view(batch, columns, -1)
        whole = rows.new_zeros(batch, columns, rows.shape[1])
        whole[real[:, -columns:]] = rows
        return whole


def _check_labels(labels: Any, mask: Any) -> None:
    is_comparable = isinstance(mask, Tensor) and isinstance(labels, Tensor) and labels.shape == mask.shape
    if is_comparable and ((labels[:, 1:] != _IGNORED_LABEL) & (mask[:, :-1] == 0).to(labels.device)).any():
        raise UnsupportedThroughout("its loss includes labels that follow padding")
