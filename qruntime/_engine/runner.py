"""A language model's program with a store of its own, as the engine steps it."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from qruntime._lowering.adaptive_rope import ROPE_LENGTHS
from qruntime._optimize.language_model import LanguageModel
from qruntime._optimize.lowered import RESULT, hidden_name
from qruntime._program import PAGE, Past, Span


class StepOutput(NamedTuple):
    logits: Tensor
    """fp32, for the kept rows."""
    pasts: list[Past]
    hidden: Tensor | None
    """After the final norm, for all rows."""


def _adaptive_rope(config: Any) -> tuple[str, int] | None:
    """The type of a RoPE whose frequencies depend on the sequence's length, and the length past which they do."""
    rope = getattr(config, "rope_parameters", None) or {}
    for each in [value for value in rope.values() if isinstance(value, dict)] or [rope]:
        if each.get("rope_type") == "longrope":
            return "longrope", each["original_max_position_embeddings"]
        if "dynamic" in each.get("rope_type", ""):
            return "dynamic", config.max_position_embeddings
    return None


class ModelRunner:
    def __init__(self, model: LanguageModel) -> None:
        self.model, self.store = model, model.new_store()
        self._rope = _adaptive_rope(model.config)
        self._page_bytes, self._slot_bytes = self.store.bytes_for(lambda _: 1), self.store.bytes_for(lambda _: 0, 1)
        self.forgets = self.store.is_recurrent or any(self.store.windows)
        """Whether a past can go back only to lengths at which it was saved."""

    def rope_length(self, prompt: int, length: int) -> int:
        """The length that all of a sequence's RoPE frequencies are chosen for at least, or 0.

        As in `generate`, dynamic scaling follows the prompt and then each token, and longrope the whole sequence.
        Two sequences can share keys only if they agree in this.
        """
        if self._rope is None:
            return 0
        kind, limit = self._rope
        return prompt * (prompt > limit) if kind == "dynamic" else (limit + 1) * (length > limit)

    def bytes_for_step(self, start: int, end: int, rollback: int = 0) -> int:
        """At most what a step adds to the store. A page that is shared may have to be copied."""
        return (-(-end // PAGE) - start // PAGE) * self._page_bytes + (1 + rollback) * self._slot_bytes

    def bytes_for_sequence(self, length: int) -> int:
        """At most what a sequence holds during a step, with no drafts and no snapshots."""
        rows = self.model.chunk_rows
        return self.store.bytes_for(lambda window: min(length, window + rows if window else length) // PAGE + 3, 2)

    def run(
        self,
        spans: Sequence[Span],
        inputs: list[int] | Tensor,
        rope_lengths: Sequence[int],
        with_hidden: bool = False,
    ) -> StepOutput:
        """`inputs` are the new tokens of all spans, end to end, or their embeddings."""
        model = self.model
        places = [at for span in spans for at in range(span.past.length, span.past.length + span.tokens)]
        positions = self._column(places)
        named = {"input_ids": self._column(inputs)} if isinstance(inputs, list) else {"inputs_embeds": inputs}
        named["positions"] = positions if model.axes == 1 else positions.repeat(1, model.axes)
        if self._rope is not None:
            kind, limit = self._rope
            least = [length for span, length in zip(spans, rope_lengths, strict=True) for _ in range(span.tokens)]
            own = [at + 1 if kind == "dynamic" and at >= limit else 0 for at in places]
            named[ROPE_LENGTHS] = self._column(list(map(max, least, own)))
        last = (len(model.hidden_states) - 1,) if with_hidden else ()
        outputs, pasts = model.run(self.store, spans, named, last)
        logits = outputs[RESULT]
        if model.dtype is not torch.float32:  # `generate` sees them rounded, and breaks its ties accordingly.
            logits = logits.to(model.dtype).float()
        return StepOutput(logits, pasts, outputs[hidden_name(last[0])] if last else None)

    def _column(self, values: list[int]) -> Tensor:
        column = torch.from_numpy(np.array(values, np.int64).reshape(-1, 1))
        return column if self.model.device.type == "cpu" else column.to(self.model.device)
