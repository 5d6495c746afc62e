"""A call of a model whose blocks are a program. Its own `forward` runs on a replica that has stand-ins for them."""

import threading
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from qruntime._lowering.family import BlockCall, Blocks
from qruntime._lowering.graph import Expr
from qruntime._lowering.weights import Unsupported
from qruntime._model.hf_libraries import library_of, lora_scale_of
from qruntime._optimize.lowered import Arguments, Lowered, building, hidden_name, new_graph
from qruntime._optimize.masks import encoder_key_mask
from qruntime._optimize.replacement import shallow_replica
from qruntime._optimize.whole_sequences import require_encoder, run_whole_sequences
from qruntime._program import AttentionOp, Program, RunProgram, Value
from qruntime._program.passes import extract
from qruntime._torch_internals import submodules

# The model's own code deals with these.
_HANDLED = {
    *("input_ids", "inputs_embeds", "position_ids", "attention_mask", "use_cache", "input_features"),
    *("pixel_values", "bool_masked_pos", "interpolate_pos_encoding", "hidden_states", "grid_thw"),
}
_MOST_PROGRAMS = 256


class BlocksProgram(Lowered):
    """All the blocks in a row. Any run of them can be bound."""

    def __init__(self, module: Any, family: Blocks, lora_scale: float = 1.0) -> None:
        self.family, self.lora_scale = family, lora_scale
        with building():
            stacks = [(module.get_submodule(path), build) for path, build in family.stacks.items()]
            blocks = [(layer, build) for layers, build in stacks for layer in layers]
            if not blocks:
                raise Unsupported("it has no layers")
            linear = next(layer for layer in blocks[0][0].modules() if isinstance(layer, nn.Linear))
            graph, width = new_graph(module, linear.weight), family.width(module.config)
            graph.weights.lora_scale, graph.layers = lora_scale, [layer for layer, _ in blocks]
            streams = [tuple(graph.input(rows, width, rows=rows) for rows in family.streams)]
            for graph.layer, (layer, build) in enumerate(blocks):
                result = build(graph, graph.at(layer), *streams[-1])
                streams.append((result,) if isinstance(result, Expr) else result)
            super().__init__(graph, streams[-1][-1], ("key_mask", "modulation_index"))
        self.streams = [dict(zip(family.streams, (x.value for x in each), strict=True)) for each in streams]
        """What goes into each block, and what leaves the last."""
        self.causal = any(isinstance(node.op, AttentionOp) and node.op.causal for node in self.program.nodes)
        self._runs: dict[Any, tuple[Program, RunProgram]] = {}

    def run(self, blocks: range, call: BlockCall, hidden_states: dict[int, Any]) -> Any:
        """Gives what the last of these blocks would, and fills in the hidden states that lie among them."""
        streams, last = dict(zip(self.family.streams, call.streams, strict=True)), call.streams[-1]
        given = {name: x for name, x in (streams | call.inputs).items() if x is not None}
        if any(type(x) is not Tensor or (x.requires_grad and torch.is_grad_enabled()) for x in given.values()):
            raise Unsupported("its inputs need gradients, or are no plain tensors")
        if call.mask is not None and (keys := encoder_key_mask(call.mask, self.causal, *last.shape[:2])) is not None:
            given["key_mask"] = keys.unsqueeze(2)
        wanted = tuple([index for index in hidden_states if blocks.start <= index <= blocks.stop])
        program, run = self._bound_run(blocks, wanted, tuple([name for name in self.optional if name not in given]))
        outputs = run_whole_sequences(program, run, *_as_rows(program, given, call.counts, len(last)))
        for index in wanted:
            hidden_states[index] = outputs[hidden_name(index)].view_as(last).to(last.dtype)
        results = tuple([outputs[name].view_as(x).to(x.dtype) for name, x in streams.items()])
        return results if len(results) > 1 else results[0]

    def _bound_run(
        self, blocks: range, wanted: tuple[int, ...], omitted: tuple[str, ...]
    ) -> tuple[Program, RunProgram]:
        if (found := self._runs.get(key := (blocks, wanted, omitted))) is None:
            last = self.family.streams[-1]
            outputs: dict[str, Value] = self.streams[blocks.stop] | {
                hidden_name(i): self.streams[i][last] for i in wanted
            }
            program = extract(self.program, outputs, self.streams[blocks.start], omitted)
            if len(self._runs) >= _MOST_PROGRAMS:
                self._runs.clear()
            found = self._runs[key] = program, self.executor.bind(program)
        return found


def _as_rows(
    program: Program, given: dict[str, Tensor], counts: Mapping[str, tuple[int, ...]] | None, batch: int
) -> tuple[dict[str, Tensor], Mapping[str, tuple[int, ...]]]:
    """The program's inputs, and how many rows of each kind every sequence has."""
    inputs, found = {}, dict(counts or {})
    for name, value in program.inputs.items():
        x = given.get(name)
        if x is None or not x.numel() or (x.device, x.shape[-1]) != (program.device, value.width):
            raise Unsupported(f"its blocks get no {name}, or not on their device and with their width")
        if counts is None:
            is_batch = x.dim() == 3 and len(x) in (1, batch)
            if not is_batch or found.setdefault(value.rows, (x.shape[1],) * batch) != (x.shape[1],) * batch:
                raise Unsupported(f"its blocks get {name} of a shape that does not fit their other inputs")
            x = x.expand(batch, -1, -1).flatten(0, 1)
        elif x.shape != (sum(counts[value.rows]), value.width):
            raise Unsupported(f"its blocks get {name} of a shape that does not fit their other inputs")
        inputs[name] = x.detach().to(value.dtype)
    return inputs, found


class _Call(threading.local):
    """What the stand-ins need to know about this thread's call."""

    model: BlocksProgram
    hidden_states: dict[int, Any]


class _StandIn(nn.Module):
    def __init__(self, call: _Call, blocks: range) -> None:
        super().__init__()
        self.call, self.blocks = call, blocks

    def forward(self, *arguments: Any, **options: Any) -> Any:
        model = self.call.model
        return model.run(self.blocks, model.family.read(*arguments, **options), self.call.hidden_states)


def _with_layer(module: nn.Module, path: list[str], layer: nn.Module) -> nn.Module:
    """A shallow copy, in which `layer` is at `path`."""
    if not path:
        return layer
    replica, inner = shallow_replica(module, depth=0), submodules(module)
    (name,) = (name for name, value in vars(module).items() if value is inner)
    vars(replica)[name] = inner | {path[0]: _with_layer(inner[path[0]], path[1:], layer)}
    return replica


class BlockCalls:
    def __init__(self, module: Any, family: Blocks) -> None:
        require_encoder(module.config)
        self.family, self.call, self.plain = family, _Call(), shallow_replica(module, depth=0)
        self.model = self.scaled = BlocksProgram(module, family)
        is_transformers = library_of(module) == "transformers"
        self.arguments = Arguments(module, _HANDLED, len(self.model.streams)) if is_transformers else None
        self.together, self.apart = self._replica(module, is_apart=False), self._replica(module, is_apart=True)

    def _replica(self, module: nn.Module, is_apart: bool) -> Any:
        """With a stand-in for each block, or one for each stack of them."""
        replica, end = module, 0
        for path in self.family.stacks:
            start, end = end, end + len(module.get_submodule(path))  # type: ignore[arg-type]
            runs = [range(i, i + 1) for i in range(start, end)] if is_apart else [range(start, end)]
            stand_ins = nn.ModuleList([_StandIn(self.call, blocks) for blocks in runs if blocks])
            replica = _with_layer(replica, path.split("."), stand_ins)
        return replica

    def __call__(self, options: dict[str, Any]) -> Any:
        if (arguments := self.arguments) is None:
            return self._own_forward(options, {})
        arguments.check(options)
        found: dict[int, Any] = dict.fromkeys(arguments.hidden_states(options))
        output = self._own_forward(options | {"return_dict": True, "output_hidden_states": False}, found)
        if found:
            output.hidden_states = arguments.listed(found, output.last_hidden_state, options)
        return arguments.returned(output, options)

    def _own_forward(self, options: dict[str, Any], hidden_states: dict[int, Any]) -> Any:
        scale, model = lora_scale_of(options), self.scaled
        if scale != model.lora_scale:
            self.scaled = model = self.model if scale == 1 else BlocksProgram(self.plain, self.family, scale)
        replica = self.apart if self.family.looks_between(options) else self.together
        self.call.model, self.call.hidden_states = model, hidden_states
        try:
            return type(replica).forward(replica, **options)
        finally:
            del self.call.model, self.call.hidden_states
