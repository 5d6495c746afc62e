"""A call of a text encoder's `forward`, as one program from its ids to its outputs.

The padding at the end of a sequence is not computed, and gives zeros. Any other token that the mask hides is computed,
since ColBERT reads the outputs of the mask tokens that it fills a query with.
"""

import functools
from typing import Any

import torch
from torch import Tensor

from qruntime._lowering.family import Encoder
from qruntime._lowering.weights import Unsupported
from qruntime._model.hf_libraries import output_class_of
from qruntime._optimize.lowered import RESULT, Arguments, Lowered, Variant, building, hidden_name, new_graph
from qruntime._optimize.masks import encoder_key_mask
from qruntime._optimize.whole_sequences import require_encoder, run_whole_sequences
from qruntime._program import SEQUENCES, TOKENS, AttentionOp

_HANDLED = ("input_ids", "attention_mask", "position_ids", "use_cache")


@functools.lru_cache(16)
def _counting(batch: int, tokens: int, start: int, step: int, device: torch.device) -> Tensor:
    """`[batch * tokens, 1]`. Making it anew would take a fiftieth of a small call."""
    with torch.inference_mode(False):
        return (start + step * torch.arange(tokens, device=device)).repeat(batch).unsqueeze(1)


def _without_padding(
    inputs: dict[str, Tensor], batch: int, padding_id: int
) -> tuple[dict[str, Tensor], tuple[int, ...], Tensor]:
    """The inputs of the other rows, how many of those each sequence has, and where they were."""
    is_needed = (inputs["key_mask"] | (inputs["input_ids"] != padding_id)).view(batch, -1)
    is_kept = is_needed.flip(1).cumsum(1).flip(1) > 0
    places = is_kept.flatten().nonzero()[:, 0]
    inputs = {name: x.index_select(0, places) for name, x in inputs.items()}
    if inputs["key_mask"].all():
        del inputs["key_mask"]
    return inputs, tuple(is_kept.sum(1).tolist()), places


class EncoderCalls:
    def __init__(self, module: Any, family: Encoder) -> None:
        require_encoder(module.config)
        graph = new_graph(module, module.get_input_embeddings().weight)
        with building():
            outputs, self.padding_id = family.build(graph, module), family.padding_id(module)
        if not len(graph.layers):
            raise Unsupported("it has no layers")
        self.model = model = Lowered(graph, outputs.pop("last_hidden_state"), ("key_mask",), **outputs)
        self.names = {RESULT: "last_hidden_state"} | {name: name for name in outputs}
        self.has_token_types = "token_type_ids" in model.program.inputs
        self.has_windows = any(isinstance(node.op, AttentionOp) and node.op.window for node in model.program.nodes)
        handled = {*_HANDLED, *model.arguments, *(["token_type_ids"] if self.has_token_types else [])}
        self.arguments = Arguments(module, handled, len(model.hidden_states))
        self.output_class = output_class_of(module)
        # A config from elsewhere means a model that we do not know. Kandinsky's reads the outputs at padding.
        is_known = type(module.config).__module__.startswith("transformers.") and not family.computes_padding(module)
        self.skipped_id = getattr(module.config, "pad_token_id", None) if is_known else None

    def __call__(self, options: dict[str, Any]) -> Any:
        self.arguments.check(options)
        if options.get("use_cache"):
            raise Unsupported("the call asks for a cache")
        model, wanted = self.model, self.arguments.hidden_states(options)
        inputs, batch, tokens = self._inputs(options)
        lengths, places = (tokens,) * batch, None
        if "key_mask" in inputs and "input_ids" in inputs and self.skipped_id is not None:
            inputs, lengths, places = _without_padding(inputs, batch, self.skipped_id)
        given = tuple([name for name in inputs if name in model.arguments or name == "key_mask"])
        program, run = model.bound(Variant(given, wanted))
        try:
            for name, compute in model.host_inputs.items():
                inputs |= {name: compute(inputs).float()} if name in program.inputs else {}
            rows = run_whole_sequences(program, run, inputs, {TOKENS: lengths, SEQUENCES: (1,) * batch})
        except IndexError:  # An id or a position is outside its table. The model raises what its callers expect.
            return None

        def shown(name: str) -> Tensor:
            y = rows[name] if model.dtype is torch.float32 else rows[name].to(model.dtype)
            if program.outputs[name].rows == SEQUENCES:
                return y
            y = y if places is None else y.new_zeros(batch * tokens, y.shape[1]).index_copy_(0, places, y)
            return y.view(batch, tokens, -1)

        results: dict[str, Any] = {field: shown(name) for name, field in self.names.items()}
        if wanted:
            found = {index: shown(hidden_name(index)) for index in wanted}
            results["hidden_states"] = self.arguments.listed(found, results["last_hidden_state"], options)
        return self.arguments.returned(self.output_class(**results), options)

    def _inputs(self, options: dict[str, Any]) -> tuple[dict[str, Tensor], int, int]:
        """With a row for each token; and the size of the batch, and its length."""
        model, ids = self.model, options.get("input_ids")
        first = options.get("inputs_embeds") if ids is None else ids
        if type(first) is not Tensor or (ids is not None and options.get("inputs_embeds") is not None):
            raise Unsupported("the call needs either input_ids or inputs_embeds")
        if first.dim() != (3 if ids is None else 2) or not first.numel():
            raise Unsupported("its input is empty, or no batch of sequences")
        batch, tokens = first.shape[:2]
        inputs = {
            n: self._floats(n, x, batch, tokens) for n, x in options.items() if n in model.arguments and x is not None
        }
        if ids is not None:
            inputs["input_ids"] = self._integers("input_ids", ids, batch, tokens)
        if self.has_token_types:
            types, zeros = options.get("token_type_ids"), _counting(batch, tokens, 0, 0, model.device)
            inputs["token_type_ids"] = (
                zeros if types is None else self._integers("token_type_ids", types, batch, tokens)
            )
        inputs["positions"] = self._positions(options, batch, tokens)
        if (mask := options.get("attention_mask")) is not None:
            if self.has_windows and getattr(mask, "ndim", 0) != 2:
                raise Unsupported("its attention mask takes the place of its windows")
            if (keys := encoder_key_mask(mask, False, batch, tokens)) is not None:
                inputs["key_mask"] = keys.to(model.device).reshape(-1, 1)
        return inputs, batch, tokens

    def _positions(self, options: dict[str, Any], batch: int, tokens: int) -> Tensor:
        ids, padding_id = options.get("input_ids"), self.padding_id
        if (given := options.get("position_ids")) is not None:
            positions = self._integers("position_ids", given, batch, tokens)
            if options.get("attention_mask") is None and (given.diff() != 1).any():
                raise Unsupported("its position_ids pack several sequences into one row")
            return positions
        if padding_id is None or ids is None:
            return _counting(batch, tokens, 0 if padding_id is None else padding_id + 1, 1, self.model.device)
        is_real: Tensor = ids != padding_id
        return (is_real.cumsum(1) * is_real + padding_id).reshape(-1, 1)

    def _integers(self, name: str, x: Any, batch: int, tokens: int) -> Tensor:
        is_usual = type(x) is Tensor and x.shape in ((batch, tokens), (1, tokens)) and x.device == self.model.device
        if not is_usual or x.dtype not in (torch.int64, torch.int32):
            raise Unsupported(f"its {name} are not a batch of integers on the model's device")
        rows: Tensor = (x if x.shape[0] == batch else x.expand(batch, -1)).reshape(-1, 1)
        return rows if rows.dtype is torch.int64 else rows.long()

    def _floats(self, name: str, x: Any, batch: int, tokens: int) -> Tensor:
        model = self.model
        if type(x) is not Tensor or (x.requires_grad and torch.is_grad_enabled()):
            raise Unsupported(f"its {name} need gradients, or are no plain tensor")
        if (x.device, *x.shape) != (model.device, batch, tokens, model.arguments[name].width) or (
            name == "inputs_embeds" and x.dtype != model.dtype
        ):
            raise Unsupported(f"its {name} do not have the model's width, dtype and device")
        return x.detach().float().flatten(0, 1)
