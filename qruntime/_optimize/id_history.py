"""The last few token ids of each sequence, for embeddings of n-grams. They are a recurrent state like any other."""

from collections.abc import Sequence

import torch
from torch import Tensor

from qruntime._program import Batch, ConvState, Span, Store


def recent_ids(store: Store, state: ConvState, spans: Sequence[Span], ids: Tensor) -> Tensor:
    """`[tokens, state.length + 1]`: the ids before each new token, and then its own."""
    windows = [ids.new_empty(0, state.length + 1)]
    with store.lock:
        for (past, *_), new in zip(spans, ids.flatten().split([span.tokens for span in spans]), strict=True):
            held = store.memories[state].read(past.slot(past.length)) if past.length else ids.new_zeros(state.length)
            if len(new):
                windows.append(torch.cat([held.flatten().long() + state.blank_id, new]).unfold(0, state.length + 1, 1))
    return torch.cat(windows)


def save_ids(store: Store, state: ConvState, batch: Batch, recent: Tensor) -> None:
    """fp32 holds every id of a vocabulary exactly."""
    for row, slot in enumerate(batch.targets):
        if slot:
            store.memories[state].write(slot, recent[row, 1:, None] - state.blank_id)
