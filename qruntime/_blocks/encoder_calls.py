"""A call of an encoder's `forward`: its own code runs on a twin, in which one layer stands for all the blocks."""

import copy
import threading
from typing import Any

import torch
from torch import Tensor, nn

from qruntime._blocks.encoders import Encoder, read_encoder
from qruntime._blocks.options import asks_for_more, recorded_by_default
from qruntime._blocks.reading import Reader, check_sizes
from qruntime._dispatch.blocks import RunStep, Step
from qruntime._dispatch.tiles import Tiles
from qruntime._torch_internals import submodules

_ROWS = 1152  # Whole sequences go in pieces of about this many rows, which bounds the scratch memory.
_KNOWN = {
    *("input_ids", "inputs_embeds", "token_type_ids", "position_ids", "attention_mask", "return_dict", "use_cache"),
    *("pixel_values", "bool_masked_pos", "interpolate_pos_encoding", "input_features"),
}


class _UnusualCall(Exception):
    pass


class _Runner(threading.local):
    run: RunStep


class _AllBlocks(nn.Module):
    def __init__(self, model: "EncoderModel") -> None:
        super().__init__()
        self.attention, self.runner = model.transformer.blocks[0][0], _Runner()
        self.count = len(model.layers)
        self.has_position_bias = hasattr(model.owner, "compute_position_bias")

    def forward(self, x: Tensor, mask: Any = None, position_bias: Any = None, **options: Any) -> Any:
        a, (batch, tokens, width) = self.attention, x.shape
        if type(x) is not Tensor or x.requires_grad or x.numel() == 0 or width != a.output.outputs:
            raise _UnusualCall
        mask = _key_mask(options.get("attention_mask", mask), a.causal, batch, tokens)
        bias = position_bias[0].float().contiguous() if self.has_position_bias else None
        if bias is not None and bias.shape != (a.heads, tokens, tokens):
            raise _UnusualCall
        pieces, rows = min(-(-batch * tokens // _ROWS), batch), x.float().contiguous()
        # Each block's keys and values are used at once, so they all share one stretch of memory.
        caches = [Tiles.empty(-(-batch // pieces), a.kv_heads, a.head_size, range(tokens), torch.float32, x.device)]
        results = []
        for index in range(pieces):
            begin, end = batch * index // pieces, batch * (index + 1) // pieces
            own_rows, own_mask = (t if t is None or pieces == 1 else t[begin:end] for t in (rows, mask))
            step = Step(end - begin, tokens, 0, tokens, caches * self.count, own_rows, mask=own_mask, bias=bias)
            results.append(self.runner.run(step))
        y = (results[0] if pieces == 1 else torch.cat(results)).to(x.dtype)
        return (y,) if self.has_position_bias else y


def _key_mask(mask: Any, causal: bool, batch: int, tokens: int) -> Tensor | None:
    """From the mask that transformers has made for each pair of tokens, if it only hides padding."""
    if mask is None:
        return None
    if type(mask) is not Tensor or mask.shape != (batch, 1, tokens, tokens):
        raise _UnusualCall
    is_bool = mask.dtype == torch.bool
    keys = mask[:, 0, -1] if is_bool else mask[:, 0, -1] == 0
    seen = keys[:, None, None].expand_as(mask)
    seen = seen.tril() if causal else seen
    implied = seen if is_bool else torch.zeros_like(mask).masked_fill_(~seen, torch.finfo(mask.dtype).min)
    if not (torch.equal(mask, implied) and seen[:, 0, 0].any(1).all()):
        raise _UnusualCall
    return keys.contiguous()


def _with_layer(module: nn.Module, path: list[str], layer: nn.Module) -> nn.Module:
    """A shallow copy, in which `layer` is at `path`."""
    if not path:
        return layer
    twin, inner = copy.copy(module), submodules(module)
    (name,) = (name for name, value in vars(module).items() if value is inner)
    vars(twin)[name] = inner | {path[0]: _with_layer(inner[path[0]], path[1:], layer)}
    return twin


class EncoderModel:
    def __init__(self, reader: Reader, family: Encoder) -> None:
        model: Any = reader.model
        self.family, self.config, self.transformer = family, model.config, check_sizes(read_encoder(reader, family))
        self.read_anew: list[Any] = []
        self.layers = model.get_submodule(family.blocks)
        self.owner = reader.own(model.get_submodule(family.blocks.rpartition(".")[0]))
        if len({(first.heads, first.head_size) for first, _ in self.transformer.blocks}) > 1:
            raise reader.refuse(self.layers, "have different heads")
        self.recorded, self.blocks = recorded_by_default(model.config), _AllBlocks(self)
        self.twin: Any = _with_layer(model, family.blocks.split("."), nn.ModuleList([self.blocks]))

    def probe_inputs(self) -> dict[str, Any]:
        config, like = self.config, next(self.twin.parameters())
        if self.family.inputs == "text":
            ids = torch.arange(1, 9, device=like.device).unsqueeze(0) * 7919 % config.vocab_size
            return {"input_ids": ids[:, : config.max_position_embeddings - 2]}
        if self.family.inputs == "image":
            sides = [config.image_size] * 2 if isinstance(config.image_size, int) else config.image_size
            name, shape = "pixel_values", (1, config.num_channels, *sides)
        else:
            name, shape = "input_features", (1, config.num_mel_bins, 2 * config.max_source_positions)
        return {name: torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(like.device, like.dtype)}

    def call(self, run: RunStep, options: dict[str, Any]) -> Any:
        if asks_for_more(options, _KNOWN, self.recorded):
            return None
        self.blocks.runner.run = run
        try:
            return type(self.twin).forward(self.twin, **options)
        except _UnusualCall:
            return None
