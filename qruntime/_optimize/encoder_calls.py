"""A call of an encoder's `forward`: its own code runs on a twin, in which one layer stands for all the blocks."""

import threading
from typing import Any

import torch
from torch import Tensor, nn

from qruntime._lowering.family import Encoder
from qruntime._lowering.weights import Unsupported
from qruntime._optimize.lowered import (
    RESULT,
    Arguments,
    Lowered,
    Variant,
    building,
    forced_name,
    hidden_name,
    new_graph,
)
from qruntime._optimize.masks import encoder_key_mask
from qruntime._optimize.replacement import shallow_twin
from qruntime._program import TOKENS, AttentionOp, Batch
from qruntime._torch_internals import submodules

_ROWS = 1152  # Whole sequences go in chunks of about this many rows, which bounds the scratch memory.
_HANDLED = {
    *("input_ids", "inputs_embeds", "token_type_ids", "position_ids", "attention_mask", "use_cache"),
    *("pixel_values", "bool_masked_pos", "interpolate_pos_encoding", "input_features"),
}


def lower_encoder(model: Any, family: Encoder) -> Lowered:
    if getattr(model.config, "is_decoder", False) or getattr(model.config, "is_causal", None) is not None:
        raise Unsupported("it is configured as a decoder")
    graph = new_graph(model, next(model.parameters()))
    with building():
        layers, x = model.get_submodule(family.layers), graph.input("x", model.config.hidden_size)
        if not len(layers):
            raise Unsupported("it has no layers")
        return Lowered(graph, graph.stack(layers, x, lambda layer, x: family.block(graph, layer, x)), ("key_mask",))


class _Call(threading.local):
    """What this thread's call gives the blocks beside their input, and gets from them beside their output."""

    forced: dict[str, Tensor]
    wanted: tuple[int, ...]
    hidden_states: dict[int, Tensor]


class _AllBlocks(nn.Module):
    def __init__(self, model: Lowered) -> None:
        super().__init__()
        self.model, self.call, self.width = model, _Call(), model.program.inputs["x"].width
        self.causal = any(isinstance(node.op, AttentionOp) and node.op.causal for node in model.program.nodes)
        self.has_position_bias = "position_bias" in model.program.inputs

    def forward(self, x: Tensor, mask: Any = None, position_bias: Any = None, **options: Any) -> Any:
        inputs, wanted = self.call.forced, self.call.wanted
        x = x[:, : inputs[forced_name(0)].shape[1]] if inputs else x
        if type(x) is not Tensor or x.requires_grad or x.numel() == 0 or x.shape[2:] != (self.width,):
            raise Unsupported("its input is empty, or needs gradients")
        batch, tokens, _ = x.shape
        inputs = {name: each.float() for name, each in (*inputs.items(), ("x", x))}
        if (keys := encoder_key_mask(options.get("attention_mask", mask), self.causal, batch, tokens)) is not None:
            inputs["key_mask"] = keys
        _, run = self.model.bound(Variant(tuple(inputs), wanted))
        shared, counts = {}, {}
        if self.has_position_bias:  # [1, heads, queries, keys], and a function of their distance.
            bias = torch.cat([position_bias[0, :, 1:, 0].flip(1), position_bias[0, :, 0]], 1).T.float()
            shared, counts = {"position_bias": bias}, {"distances": (len(bias),)}
        chunks, results = min(-(-batch * tokens // _ROWS), batch), []
        for index in range(chunks):
            begin, end = batch * index // chunks, batch * (index + 1) // chunks
            rows = {
                name: (y if chunks == 1 else y[begin:end]).reshape((end - begin) * tokens, -1)
                for name, y in inputs.items()
            }
            results.append(run(rows | shared, Batch({TOKENS: (tokens,) * (end - begin)} | counts)))

        def joined(name: str) -> Tensor:
            return (results[0][name] if chunks == 1 else torch.cat([y[name] for y in results])).view_as(x).to(x.dtype)

        self.call.hidden_states.update({index: joined(hidden_name(index)) for index in wanted})
        return (joined(RESULT),) if self.has_position_bias else joined(RESULT)


def _with_layer(module: nn.Module, path: list[str], layer: nn.Module) -> nn.Module:
    """A shallow copy, in which `layer` is at `path`."""
    if not path:
        return layer
    twin, inner = shallow_twin(module, depth=0), submodules(module)
    (name,) = (name for name, value in vars(module).items() if value is inner)
    vars(twin)[name] = inner | {path[0]: _with_layer(inner[path[0]], path[1:], layer)}
    return twin


class EncoderCalls:
    def __init__(self, module: Any, family: Encoder) -> None:
        self.family, self.model = family, lower_encoder(module, family)
        self.arguments = Arguments(module, {*_HANDLED, *self.model.arguments}, len(self.model.hidden_states))
        self.blocks = _AllBlocks(self.model)
        self.twin: Any = _with_layer(module, family.layers.split("."), nn.ModuleList([self.blocks]))

    def __call__(self, options: dict[str, Any]) -> Any:
        self.arguments.check(options)
        call, wanted, found = self.blocks.call, self.arguments.hidden_states(options), dict[int, Tensor]()
        call.forced = {name: options[name] for name in self.model.arguments if name in options}
        call.wanted, call.hidden_states = wanted, found
        own = {name: value for name, value in options.items() if name not in call.forced}
        try:
            output = type(self.twin).forward(self.twin, **own | {"return_dict": True, "output_hidden_states": False})
        finally:
            del call.forced, call.hidden_states
        if wanted:
            if (last := self.arguments.states - 1) in found and self.arguments.ties(options):
                found[last] = output.last_hidden_state
            output.hidden_states = tuple(map(found.get, range(self.arguments.states)))
        return self.arguments.returned(output, options)
