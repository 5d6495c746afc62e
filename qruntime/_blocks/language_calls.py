"""A call of a language model's `forward`, as steps of the op."""

import sys
import typing
from typing import Any

import torch
from torch import Tensor
from transformers.utils import ModelOutput

from qruntime._blocks.cache import CacheFormat
from qruntime._blocks.decoders import Family, read_decoder
from qruntime._blocks.options import asks_for_more, cache_name, recorded_by_default
from qruntime._blocks.reading import Reader, check_sizes
from qruntime._dispatch.blocks import RunStep, Step

# Long prompts go in pieces of about this many rows, which bounds the scratch memory. Experts each get only a share.
_ROWS, _ROWS_WITH_EXPERTS = 576, 1152
_PROBE_TOKENS = 8
_CACHE_NAMES = ("cache", "past_key_values")
_KNOWN = {"input_ids", "inputs_embeds", "attention_mask", "position_ids", "use_cache", "return_dict", *_CACHE_NAMES}


def output_class(model: Any) -> Any:
    """What a transformers model's forward returns."""
    hint = typing.get_type_hints(type(model).forward, vars(sys.modules[type(model).__module__]))["return"]
    return next(c for c in typing.get_args(hint) or (hint,) if isinstance(c, type) and issubclass(c, ModelOutput))


def as_ids(tensor: Any, device: torch.device) -> Tensor | None:
    """As the op takes ids and positions; None if the model's own forward should deal with this argument."""
    if type(tensor) is not Tensor or tensor.dim() != 2 or tensor.device != device:
        return None
    if tensor.dtype is not torch.int64:
        return tensor.long().contiguous() if tensor.dtype is torch.int32 else None
    return tensor.contiguous()


class LanguageModel:
    """A base model, or one with its language head, as it was when it was read."""

    def __init__(self, reader: Reader, family: Family, base_path: str, cache_dtype: torch.dtype | None) -> None:
        model: Any = reader.model
        base: Any = model.get_submodule(base_path)
        self.decoder = decoder = read_decoder(reader, family, base, model if base_path else None)
        self.transformer, self.layers = check_sizes(decoder.transformer), decoder.layers
        self.read_anew = [decoder.rotary] if decoder.rotary else []
        self.dtype, self.device = decoder.embedding.weight.dtype, decoder.embedding.weight.device
        cache_dtype = cache_dtype or (torch.bfloat16 if self.dtype == torch.bfloat16 else torch.float16)
        attentions = [attention for attention, _ in self.transformer.blocks]
        self.cache_format = CacheFormat(attentions, cache_dtype, self.dtype, self.device)
        self.rows = _ROWS_WITH_EXPERTS if any(second.router for _, second in self.transformer.blocks) else _ROWS
        self.most_pairs = min(attention.head_size for attention in attentions) // 2

        self.config, self.family = base.config, family
        self.use_cache, self.return_dict = base.config.use_cache, model.config.return_dict
        self.known = {*_KNOWN, *family.unused_if_zero, *(["logits_to_keep"] if base_path else [])}
        self.recorded = recorded_by_default(base.config)
        self.output_class = output_class(model)
        self.output_name = "logits" if base_path else "last_hidden_state"
        self.cache_name = cache_name(model)

    def probe_inputs(self) -> dict[str, Any]:
        """A few tokens at positions that lie apart, so that the slow rotary frequencies count too."""
        ids = torch.arange(1, _PROBE_TOKENS + 1, device=self.device).unsqueeze(0)
        context = getattr(self.config, "max_position_embeddings", _PROBE_TOKENS)
        return {
            "input_ids": ids * 7919 % self.decoder.embedding.weight.shape[0],
            "position_ids": (ids - 1) * 7 % context,
            "attention_mask": torch.ones_like(ids),
            "use_cache": True,
        }

    def call(self, run: RunStep, options: dict[str, Any]) -> Any:
        if asks_for_more(options, self.known, self.recorded):
            return None
        if any(options.get(name) is not None and options[name].any() for name in self.family.unused_if_zero):
            return None
        given = [cache for cache in map(options.get, _CACHE_NAMES) if cache is not None]
        use_cache = self.use_cache if options.get("use_cache") is None else options["use_cache"]
        step, mask = self._new_step(options), options.get("attention_mask")
        if step is None or len(given) > bool(use_cache):  # Families differ in what they do with an unwanted cache.
            return None
        if mask is None and not use_cache and step.positions is not None and (step.positions.diff() != 1).any():
            return None  # transformers takes that for several sequences in one row.

        cache = given[0] if given else self.cache_format.new_cache()
        layers = self.cache_format.tile(cache, step.batch)
        if layers is None:
            return None
        step.past = layers[0].cumulative_length
        if mask is not None:
            if type(mask) is not Tensor or (mask.device, *mask.shape) != (
                self.device,
                step.batch,
                step.past + step.tokens,
            ):
                return None
            step.mask = mask.bool().contiguous()
        if not self._add_inputs(step, as_ids(options.get("input_ids"), self.device), options.get("inputs_embeds")):
            return None

        y = self._run_in_pieces(run, step, layers)
        y = y if y.dtype is self.dtype else y.to(self.dtype)
        output = self.output_class(**{self.output_name: y, self.cache_name: cache if use_cache else None})
        return_dict = self.return_dict if options.get("return_dict") is None else options["return_dict"]
        return output if return_dict else output.to_tuple()

    def _new_step(self, options: dict[str, Any]) -> Step | None:
        """With its sizes and positions, if the arguments are the usual ones."""
        ids, x, kept = options.get("input_ids"), options.get("inputs_embeds"), options.get("logits_to_keep", 0)
        if x is None:
            given = as_ids(ids, self.device)
        else:
            is_plain = ids is None and type(x) is Tensor and not (x.requires_grad and torch.is_grad_enabled())
            fits = is_plain and (x.dtype, x.device, *x.shape[2:]) == (self.dtype, self.device, self.transformer.width)
            given = x if fits else None
        if given is None or given.numel() == 0 or type(kept) is not int or kept < 0:
            return None
        (batch, tokens), positions = given.shape[:2], options.get("position_ids")
        if positions is not None:
            positions = as_ids(positions, self.device)
            if positions is None or positions.shape not in ((batch, tokens), (1, tokens)):
                return None
            if len(positions) != batch:
                positions = positions.expand(batch, tokens).contiguous()
        return Step(batch, tokens, 0, min(kept, tokens) or tokens, (), positions=positions)

    def _add_inputs(self, step: Step, ids: Tensor | None, x: Tensor | None) -> bool:
        decoder = self.decoder
        if x is None and not decoder.reads_ids:
            ids, x = None, decoder.embedding(ids)
        if x is not None:
            step.x = (x.detach().float() * decoder.input_scale).contiguous()
        step.ids = [ids] if decoder.reads_ids else []
        if decoder.rotary is None:
            step.ids = [*step.ids, self._positions(step)]
            return True
        step.rotaries = [self._frequencies(step, kind) for kind in decoder.rotary_kinds]
        return all(frequencies.numel() <= self.most_pairs for frequencies, _ in step.rotaries)

    def _positions(self, step: Step) -> Tensor:
        if step.positions is not None:
            return step.positions
        return torch.arange(step.past, step.past + step.tokens, device=self.device).repeat(step.batch, 1)

    def _frequencies(self, step: Step, kind: str | None) -> tuple[Tensor, float]:
        rotary, prefix = self.decoder.rotary, f"{kind}_" if kind else ""
        rope_type = rotary.rope_type[kind] if kind else rotary.rope_type
        if "dynamic" in rope_type or rope_type == "longrope":  # The layer adapts its frequencies to the last position.
            last = self._positions(step).max().view(1, 1)
            rotary(last.float(), last, *([kind] if kind else []))
        frequencies = getattr(rotary, f"{prefix}inv_freq").to(self.device, torch.float32).contiguous()
        return frequencies, getattr(rotary, f"{prefix}attention_scaling")

    def _run_in_pieces(self, run: RunStep, step: Step, layers: list[Any]) -> Tensor:
        """If it fails or is interrupted, the cache is as it was."""
        pieces = min(-(-step.batch * step.tokens // self.rows), step.tokens)
        if pieces == 1:
            return _run(run, step, layers)
        for layer in layers:
            if not layer.window:
                layer.reserve(step.past + step.tokens)
        before = [dict(vars(layer)) for layer in layers]
        head = self.transformer.head
        width = head.outputs if head else self.transformer.width
        out = torch.empty(step.batch, step.kept, width, dtype=self.dtype, device=self.device)
        try:
            for index in range(pieces):
                begin, end = step.tokens * index // pieces, step.tokens * (index + 1) // pieces
                filled = max(end - (step.tokens - step.kept), 0)
                y = _run(run, _piece(step, begin, end, min(filled, end - begin)), layers)
                out[:, filled - y.shape[1] : filled] = y
        except BaseException:
            for layer, state in zip(layers, before, strict=True):
                vars(layer).update(state)
            raise
        return out


def _run(run: RunStep, step: Step, layers: list[Any]) -> Tensor:
    end = step.past + step.tokens
    for layer in layers:
        if end > layer.tiles.end:
            layer.reserve(end)
    step.caches = [layer.tiles for layer in layers]
    y = run(step)
    for layer in layers:
        layer.cumulative_length = end
    return y


def _piece(step: Step, begin: int, end: int, kept: int) -> Step:
    def cut(tensor: Tensor | None, first: int = begin, last: int = end) -> Tensor | None:
        return None if tensor is None else tensor[:, first:last].contiguous()

    inputs = cut(step.x), [cut(ids) for ids in step.ids], cut(step.positions)
    return Step(
        step.batch, end - begin, step.past + begin, kept, (), *inputs, step.rotaries, cut(step.mask, 0, step.past + end)
    )
