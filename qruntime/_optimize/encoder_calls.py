"""A call of a text encoder's `forward`, as one program from its ids to its outputs.

Padding is computed as the model computes it, since ColBERT and diffusion models read the outputs there.
"""

import functools
from typing import Any

import torch
from torch import Tensor

from qruntime._lowering.family import Encoder
from qruntime._lowering.weights import Unsupported
from qruntime._model.hosts import output_class_of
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

    def __call__(self, options: dict[str, Any]) -> Any:
        self.arguments.check(options)
        if options.get("use_cache"):
            raise Unsupported("the call asks for a cache")
        model, wanted = self.model, self.arguments.hidden_states(options)
        inputs, batch, tokens = self._inputs(options)
        given = tuple([name for name in inputs if name in model.arguments or name == "key_mask"])
        program, run = model.bound(Variant(given, wanted))
        try:
            for name, compute in model.host_inputs.items():
                inputs |= {name: compute(inputs).float()} if name in program.inputs else {}
            rows = run_whole_sequences(program, run, inputs, {TOKENS: (tokens,) * batch, SEQUENCES: (1,) * batch})
        except IndexError:  # An id or a position is outside its table. The model raises what its callers expect.
            return None

        def shown(name: str) -> Tensor:
            y = rows[name] if model.dtype is torch.float32 else rows[name].to(model.dtype)
            return y if program.outputs[name].rows == SEQUENCES else y.view(batch, tokens, -1)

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
