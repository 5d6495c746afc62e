"""Copy states between a store and the plain layers of transformers' cache."""

from typing import TYPE_CHECKING, Any, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from qruntime._lowering.weights import Unsupported
from qruntime._program import BlockKeys, ConvState, KVCache, MatrixState, Past, Store

if TYPE_CHECKING:
    from collections.abc import Sequence

HELD = (
    *("keys", "values", "conv_states", "recurrent_states", "recurrent_states_history", "conv_kernel_size"),
    *("has_previous_state", "is_conv_states_initialized", "is_recurrent_states_initialized"),
    *("cumulative_length_linear", "compressed_states", "compression_tails", "compression_history"),
)
"""The attributes of a plain layer that follow from what it holds."""
_INDEXER = "indexer"  # The name of its states in a compressed layer.
_SETTINGS = ("sliding_window", "number_of_states", "record_past", "recurrent_states_to_keep")


class Shown(Protocol):
    """The fields of a `View`."""

    @property
    def store(self) -> Store: ...
    @property
    def pasts(self) -> "Sequence[Past]": ...
    @property
    def columns(self) -> int: ...
    @property
    def mask(self) -> Tensor | None: ...
    @property
    def dtype(self) -> torch.dtype: ...
    @property
    def hidden(self) -> dict[int, tuple[Tensor, Tensor, int]]: ...


def settings_of(layer: Any) -> dict[str, Any]:
    return {name: vars(layer)[name] for name in _SETTINGS if name in vars(layer)}


def new_layer(kind: type, settings: dict[str, Any]) -> Any:
    layer = kind(**{"sliding_window": 1} | settings)
    if settings.get("record_past"):
        layer.activate_past_recording(recurrent_states_to_keep=settings.get("recurrent_states_to_keep", 0))
    return layer


def export_layer(view: Shown, index: int, layer: Any) -> None:
    """Fills a new plain layer. Padding gets zeros."""
    with view.store.lock, torch.inference_mode(False), torch.no_grad():
        for state in view.store.states if view.columns else ():
            if state.layer == index:
                {KVCache: _export_keys, BlockKeys: _export_blocks}.get(type(state), _export_recurrent)(
                    view, state, layer
                )


def _export_keys(view: Shown, state: Any, layer: Any) -> None:
    store, count = view.store, view.columns
    if getattr(layer, "record_past", False):
        count = min(
            [past.length - first for past in view.pasts if (first := store.first_held(past, state.window))] or [count]
        )
    elif layer.is_sliding:
        count = min(count, state.window - 1)
    shapes = [(len(view.pasts), state.heads, count, dim) for dim in (state.key_dim, state.value_dim)]
    both = [torch.zeros(shape, dtype=view.dtype, device=store.device) for shape in shapes]
    first = view.columns - count
    if state.layer in view.hidden:
        *given, start = view.hidden[state.layer]
        for whole, part in zip(both, given, strict=True):
            part = part[:, :, max(first - start, 0) :]
            whole[:, :, max(start - first, 0) :][:, :, : part.shape[2]] = part
    for row, past in enumerate(view.pasts):
        real = torch.arange(count, device=store.device) if view.mask is None else view.mask[row, first:].nonzero()[:, 0]
        if len(real):
            table = past.tables[store.windows.index(state.window)]
            held = store.memories[state].read(table, range(past.length - len(real), past.length))
            for whole, part in zip(both, held, strict=True):
                whole[row, :, real] = part.transpose(0, 1).to(view.dtype)
    if state.is_latent:
        both = [both[1], both[0][..., state.value_dim :].contiguous()]
    layer.lazy_initialization(*both)
    layer.keys, layer.values = both
    if layer.is_sliding:
        layer.cumulative_length = view.columns


def _export_blocks(view: Shown, state: Any, layer: Any) -> None:
    store, size = view.store, state.block_size
    keys = torch.zeros(len(view.pasts), -(-view.columns // size), state.dim, dtype=view.dtype, device=store.device)
    for row, past in enumerate(view.pasts):
        table, blocks = past.tables[store.windows.index(None)], past.length // size
        keys[row, :blocks] = store.memories[state].read(table, blocks)
    layer.compressed_states[_INDEXER] = keys


def _export_tail(view: Shown, size: int, history: list[Tensor], layer: Any) -> None:
    """From the last `size` rows at each of the last lengths, the latest first. A tail starts where its block does."""
    lengths = torch.tensor([past.length for past in view.pasts], device=view.store.device).unsqueeze(1)
    for back, rows in reversed(list(enumerate(history))):
        counts = [(past.length - back) % size for past in view.pasts]
        tail = torch.stack([F.pad(own, (0, 0, n - size, size - n)) for own, n in zip(rows, counts, strict=True)])
        layer.compression_tails[_INDEXER] = tail.to(view.dtype)
        if back:
            step = torch.cat([lengths - back, lengths - back + 1], 1)
            layer.compression_history[_INDEXER].append((size, step, tail.to(view.dtype).unsqueeze(1)))


def _export_recurrent(view: Shown, state: Any, layer: Any) -> None:
    """Where the layer records its past, it gets every earlier state that all sequences still have."""

    def read(back: int) -> Tensor:
        return torch.stack([view.store.memories[state].read(past.slot(past.length - back)) for past in view.pasts])

    earlier = 0
    while layer.record_past and all(view.store.can_truncate(past, past.length - earlier - 1) for past in view.pasts):
        earlier += 1
    if isinstance(state, ConvState) and state.holds == "block_tail":
        _export_tail(view, state.length, [read(back) for back in range(earlier + 1)], layer)
        return
    if isinstance(state, ConvState):
        rows = torch.cat([read(earlier), *(read(back)[:, -1:] for back in reversed(range(earlier)))], 1)
        rows = rows[..., 0].long() + state.blank_id if state.holds == "ids" else rows.mT.to(view.dtype)
        layer.update_conv_state(rows, state_idx=state.index, conv_kernel_size=state.length)
        layer.cumulative_length_linear.fill_(view.columns)
        return
    *history, last = (read(back).mT if state.shown_transposed else read(back) for back in range(earlier, -1, -1))
    layer.update_recurrent_state(last.contiguous())
    if layer.record_past:
        layer.recurrent_states_history[0] = history


def import_layers(
    store: Store, layers: dict[int, Any], batch: int, mask: Tensor | None
) -> tuple[list[Past], dict[int, tuple[Tensor, Tensor, int]]]:
    """Each sequence's past, and for `View.hidden` whatever the mask hides that is not zeros."""
    columns = int(next(iter(layers.values())).get_seq_length())
    mask = torch.ones(batch, columns, dtype=torch.bool, device=store.device) if mask is None else mask
    held = {state: tensors_of(state, layers[state.layer], batch, store.device) for state in store.states}
    firsts = {state: columns - held[state][0].shape[2] for state in store.states if isinstance(state, KVCache)}
    if any(not 0 <= first <= max(columns - (state.window or columns + 1) + 1, 0) for state, first in firsts.items()):
        raise Unsupported("its cache lacks positions that the next token sees")
    pasts = []
    for row, real in enumerate(mask):
        starts = {state: int(real[:first].sum()) for state, first in firsts.items()}
        length, lacking = int(real.sum()), [start + (s.window or 0) - 1 for s, start in starts.items() if start]
        pasts.append(past := store.blank(length, min(max(lacking, default=0), length)))
        for state, tensors in held.items() if length else ():
            if not isinstance(state, KVCache):
                _import_other(store, state, past, tensors[0][row])
                continue
            start, table = (
                max(starts[state], store.first_held(past, state.window)),
                past.tables[store.windows.index(state.window)],
            )
            both = (x[row][:, real[firsts[state] :]][:, start - starts[state] :].transpose(0, 1) for x in tensors)
            store.memories[state].write(table, start, *both)
    hides = [state for state, first in firsts.items() if held[state][1].movedim(1, 2)[~mask[:, first:]].any()]
    return pasts, {state.layer: (held[state][0], held[state][1], firsts[state]) for state in hides}


def _import_other(store: Store, state: Any, past: Past, held: Tensor) -> None:
    memory = store.memories[state]
    if isinstance(state, BlockKeys):
        if len(held) < past.length // state.block_size:
            raise Unsupported("its cache lacks blocks that the next token sees")
        memory.write(past.tables[store.windows.index(None)], 0, held[: past.length // state.block_size])
    else:
        is_tail = isinstance(state, ConvState) and state.holds == "block_tail"
        memory.write(past.slot(past.length), held.roll(-past.length, 0) if is_tail else held)


def _recurrent_state(state: ConvState | MatrixState, layer: Any) -> Any:
    """None if the layer has none."""
    if isinstance(state, MatrixState):
        x = layer.recurrent_states[0]
        return x.mT if x is not None and state.shown_transposed else x
    if state.holds == "block_tail":
        return layer.compression_tails.get(_INDEXER)
    if (x := layer.conv_states.get(state.index)) is None:
        return None
    x = x.unsqueeze(1) - state.blank_id if state.holds == "ids" else x
    return F.pad(x, (state.length - x.shape[-1], 0)).mT


def tensors_of(state: Any, layer: Any, batch: int, device: torch.device) -> list[Tensor]:
    """As the store takes them, with a leading axis for the batch. Keys and values keep their own axes."""
    wanted: list[tuple[int, ...]]
    if isinstance(state, KVCache):
        tensors = [layer.keys, layer.values]
        if state.is_latent:
            tensors = [torch.cat(tensors, 3), layer.keys]
        found, wanted = [x.shape[1::2] for x in tensors], [(state.heads, state.key_dim), (state.heads, state.value_dim)]
    elif isinstance(state, BlockKeys):
        tensors = [x := layer.compressed_states.get(_INDEXER)]
        found, wanted = [x is not None and x.shape[2:]], [(state.dim,)]
    else:
        tensors = [x := _recurrent_state(state, layer)]
        found, wanted = [x is not None and tensors[0].shape[1:]], [state.shape]
    if found != wanted:
        raise ValueError(f"the cache is another model's: layer {state.layer} holds {found}, and this needs {wanted}")
    if len(tensors[0]) != batch:
        raise ValueError(f"the cache holds {len(tensors[0])} sequences, and the call has {batch}")
    if any(x.device != device or (x.requires_grad and torch.is_grad_enabled()) for x in tensors):
        raise Unsupported("its cache needs gradients, or is on another device")
    return [x.detach() for x in tensors]
