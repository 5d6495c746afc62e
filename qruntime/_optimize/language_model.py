"""A language model's program, which takes any number of sequences a step further."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from qruntime._lowering.family import Decoder
from qruntime._lowering.graph import HostInput
from qruntime._lowering.weights import Unsupported
from qruntime._optimize.id_history import recent_ids, save_ids
from qruntime._optimize.lowered import Lowered, Variant, building, new_graph
from qruntime._program import KEPT, PAGE, Batch, KVCache, MoeOp, Past, Program, Span, State, Store

AHEAD = ("ahead_full", "ahead_sliding")
"""Optional inputs: how many later tokens each token sees, in each type of layer."""
# A prefill is chunked to about this many rows, which bounds the scratch memory. Experts each get only a share.
_ROWS, _ROWS_WITH_EXPERTS = 576, 1152
_NEEDS_IDS = "it needs input_ids, and the call has only inputs_embeds"


class _CallInputs(dict[str, Tensor]):
    """Computes each host input when it is first asked for."""

    def __init__(self, given: Mapping[str, Tensor], host_inputs: Mapping[str, HostInput]) -> None:
        super().__init__(given)
        self.host_inputs = host_inputs

    def __missing__(self, name: str) -> Tensor:
        if name not in self.host_inputs:
            raise Unsupported(_NEEDS_IDS)
        return self.setdefault(name, self.host_inputs[name](self))


class LanguageModel(Lowered):
    """Its result is the logits, or for a base model the last hidden state.

    Its hidden states are each layer's input, the last layer's output, and that output after the final norm.
    """

    def __init__(self, model: Any, family: Decoder) -> None:
        self.has_head = type(model).__name__ not in family.classes
        base = model.base_model if self.has_head else model
        self.config = config = base.config
        is_two_sided = getattr(config, "is_causal", None) is False or getattr(
            config, "use_bidirectional_attention", 0
        ) in (True, "all")
        if is_two_sided or getattr(config, "add_cross_attention", False):
            raise Unsupported("its attention is not plain causal attention")
        if self.has_head and family.classes.get(type(base).__name__) != type(model).__name__:
            raise Unsupported(f"its base model is a {type(base).__name__}")
        table = base.get_input_embeddings().weight
        graph = new_graph(model, table)
        with building():
            last = family.build(graph, base)
            super().__init__(graph, family.head(graph, model, last) if self.has_head else last, AHEAD)
        depth = getattr(config, "decoder_layers", config.num_hidden_layers)
        if len(graph.layers) != depth or not self.program.states:
            raise Unsupported(f"it has {len(graph.layers)} layers, and its config says {depth}")
        self.hidden_states = [*self.hidden_states, last.value]
        self.family, self.padding_leaks, self.id_histories = family, graph.padding_leaks, graph.id_histories
        self.vocabulary = table.shape[0]
        self.axes = self.program.inputs["positions"].width if "positions" in self.program.inputs else 1
        self.chunk_rows = _ROWS_WITH_EXPERTS if any(isinstance(n.op, MoeOp) for n in self.program.nodes) else _ROWS
        self.chunk_rows *= self.executor.prefill_factor
        self.state_dtypes = self.dtypes_for(self.executor.cache_dtype(self.program, self.dtype))

    def dtypes_for(self, cache_dtype: torch.dtype) -> dict[State, torch.dtype]:
        return {state: cache_dtype if isinstance(state, KVCache) else torch.float32 for state in self.program.states}

    def new_store(self) -> Store:
        return self.executor.new_store(self.state_dtypes, self.device)

    def can_use(self, store: Store) -> bool:
        """Whether a store that an earlier program of the model made serves this one too."""
        is_same = list(store.dtypes.items()) == list(self.state_dtypes.items())
        return is_same and (store.device, store.allocate) == (self.device, self.executor.allocate)

    def run(
        self, store: Store, spans: Sequence[Span], inputs: Mapping[str, Tensor], hidden_states: tuple[int, ...] = ()
    ) -> tuple[dict[str, Tensor], list[Past]]:
        """The outputs, and each sequence's new past. If it fails or is interrupted, nothing has changed.

        Each input has a row for each new token: int64 `positions` on `axes` axes, and `input_ids` or arguments that
        replace values. The result has the kept rows, and hidden states have all.
        """
        given = tuple([name for name in inputs if name in self.arguments or name in self.optional])
        program, run = self.bound(Variant(given, hidden_states, keeps_rows=True))
        if "input_ids" not in inputs and "input_ids" in program.inputs:
            raise Unsupported(_NEEDS_IDS)
        inputs = self._with_host_inputs(program, store, spans, inputs) if self.host_inputs else inputs
        total = len(inputs["positions"])

        def step(inputs: Mapping[str, Tensor], batch: Batch) -> dict[str, Tensor]:
            for name, (state, _) in self.id_histories.items():
                save_ids(store, state, batch, inputs[name])
            return run(inputs, batch)

        with store.lock:
            if 0 < total <= self.chunk_rows:
                batch, pasts = store.plan(spans)
                return step(inputs, batch), pasts
            pages = [-(-span.tokens // PAGE) + 1 for span in spans]
            store.reserve(lambda window: 0 if window else sum(pages))
            rows = {KEPT: sum(span.kept for span in spans)}
            outputs = {
                name: torch.empty(rows.get(value.rows, total), value.width, dtype=self.dtype, device=self.device)
                for name, value in program.outputs.items()
            }
            pasts, start, filled = [span.past for span in spans], 0, dict.fromkeys(outputs, 0)
            for chunk in self._chunks(spans, total, [inputs[name] for name in AHEAD if name in inputs]):
                batch, results = store.plan([span._replace(past=pasts[i]) for i, span in chunk.items()])
                end = start + sum(span.tokens for span in chunk.values())
                for name, y in step({name: x[start:end] for name, x in inputs.items()}, batch).items():
                    outputs[name][filled[name] : filled[name] + len(y)] = y
                    filled[name] += len(y)
                for index, past in zip(chunk, results, strict=True):
                    pasts[index] = past
                start = end
            return outputs, pasts

    def _with_host_inputs(
        self, program: Program, store: Store, spans: Sequence[Span], inputs: Mapping[str, Tensor]
    ) -> dict[str, Tensor]:
        known = _CallInputs(inputs, self.host_inputs)
        for name, (state, argument) in self.id_histories.items():
            known[name] = recent_ids(store, state, spans, known[argument if argument in known else "input_ids"])
        needed = (name for name in self.host_inputs if name in program.inputs)
        computed = {name: known[name].to(program.inputs[name].dtype) for name in needed}
        return {**inputs, **computed, **{name: known[name] for name in self.id_histories}}

    def _chunks(self, spans: Sequence[Span], total: int, aheads: list[Tensor]) -> Iterator[dict[int, Span]]:
        """Pieces of the spans by their index, in the order of their rows. No chunk ends inside an image."""
        size, start, reaches = (
            -(-total // max(-(-total // self.chunk_rows), 1)),
            0,
            [each.flatten().tolist() for each in aheads],
        )
        while start < total:
            end, first, chunk = min(start + size, total), 0, {}
            while extra := max((each[end - 1] for each in reaches if end < total), default=0):
                end = min(end + extra, total)
            for index, span in enumerate(spans):
                last = first + span.tokens
                if (tokens := min(last, end) - max(first, start)) > 0:
                    later = max(last - end, 0)
                    kept, rollback = min(max(span.kept - later, 0), tokens), max(span.rollback - later, 0)
                    chunk[index] = span._replace(tokens=tokens, kept=kept, rollback=rollback)
                first = last
            yield chunk
            start = end
