"""transformers' own `DynamicCache`, whose layers show a store for as long as only the program uses them.

Whatever asks a layer for its tensors, as the model's own forward and pickling do, turns it back into the plain layer.
"""

import collections
import copy
import functools
import itertools
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor
from transformers import cache_utils

from qruntime._lowering.weights import Unsupported
from qruntime._optimize.language_model import LanguageModel
from qruntime._optimize.plain_layers import HELD, export_layer, import_layers, new_layer, settings_of, tensors_of
from qruntime._program import KVCache, MatrixState, Past, State, Store

# Convolutions' states are small, and transformers lets a recording cache of them be cropped by any length.
_CONV_ROLLBACK = 64


@dataclass(frozen=True, eq=False)
class View:
    """A rectangle of tokens, of which the store holds those that are not padding. All layers share one."""

    store: Store
    pasts: Sequence[Past]
    columns: int
    mask: Tensor | None
    """bool `[batch, columns]`, or None if there is no padding."""
    dtype: torch.dtype
    hidden: dict[int, tuple[Tensor, Tensor, int]] = field(default_factory=dict)
    """By layer: the keys and values that came with a mask that hid some of them, and their first column."""
    _derived: Any = field(default_factory=weakref.WeakValueDictionary, init=False)

    def derived(self, change: Callable[..., "View"], argument: Any) -> "View":
        """A cache passes each change to every layer, and they must all arrive at the same view."""
        view: View = self._derived.get((change, argument)) or change(self, argument)
        self._derived[change, argument] = view
        return view

    def serves(self, batch: int, mask: Tensor | None) -> bool:
        """Whether a call takes for padding just what this has left out."""
        if len(self.pasts) != batch or mask is None:
            return len(self.pasts) == batch and (self.mask is None or bool(self.mask.all()))
        earlier = mask[:, : self.columns]
        return bool(earlier.all()) if self.mask is None else torch.equal(earlier, self.mask)

    def cropped(self, columns: int) -> "View":
        mask = None if self.mask is None else self.mask[:, :columns]
        lengths = [columns] * len(self.pasts) if mask is None else mask.sum(1).tolist()
        if not all(map(self.store.can_truncate, self.pasts, lengths)):
            raise RuntimeError(
                f"cannot crop the cache to {columns} tokens: it has let go of the state that they need. "
                "Call its activate_past_recording() first, with enough recurrent_states_to_keep"
            )
        hidden = {i: (*(x[:, :, : max(columns - at, 0)] for x in kv), at) for i, (*kv, at) in self.hidden.items()}
        pasts = list(map(self.store.truncated, self.pasts, lengths))
        return replace(self, pasts=pasts, columns=columns, mask=mask, hidden=hidden)  # type: ignore[arg-type]

    def selected(self, rows: tuple[int, ...]) -> "View":
        index = list(rows)
        hidden = {layer: (keys[index], values[index], at) for layer, (keys, values, at) in self.hidden.items()}
        mask = None if self.mask is None else self.mask[index]
        return replace(self, pasts=[self.pasts[row] for row in rows], mask=mask, hidden=hidden)


def _plain_attribute(name: str) -> property:
    return property(lambda layer: getattr(layer.plain(), name), lambda layer, new: setattr(layer.plain(), name, new))


class PagedLayer:
    """What a subclass of each plain layer gets. With a second base, a layer could not change its class."""

    _layer_type = None  # Otherwise transformers would register the class as the one for its kind of layer.
    view: View
    index: int
    plain_class: type

    def plain(self) -> Any:
        layer = new_layer(self.plain_class, settings_of(self))
        export_layer(self.view, self.index, layer)
        self.__dict__, self.__class__ = vars(layer), self.plain_class
        return self

    @property
    def cumulative_length(self) -> int:
        return self.view.columns

    @cumulative_length.setter
    def cumulative_length(self, length: int) -> None:
        self.plain().cumulative_length = length

    def get_seq_length(self) -> int:
        return self.view.columns

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.plain().__reduce_ex__(protocol)

    def __copy__(self) -> Any:
        replica = object.__new__(type(self))
        vars(replica).update(vars(self))
        return replica

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return copy.copy(self)  # A view never changes.

    def activate_past_recording(self, recurrent_states_to_keep: int = 0, **options: Any) -> None:
        if "record_past" in vars(self):
            vars(self).update(record_past=True, recurrent_states_to_keep=recurrent_states_to_keep)

    def crop(self, tokens_to_remove: int) -> None:
        if tokens_to_remove > 0:
            self.plain().crop(tokens_to_remove)
        else:
            self.view = self.view.derived(View.cropped, max(self.view.columns + int(tokens_to_remove), 0))

    def batch_select_indices(self, indices: Any) -> None:
        rows = torch.as_tensor(indices)
        rows = rows.nonzero()[:, 0] if rows.dtype is torch.bool else rows
        self.view = self.view.derived(View.selected, tuple(rows.tolist()))

    reorder_cache = batch_select_indices

    def batch_repeat_interleave(self, repeats: int) -> None:
        self.batch_select_indices([row for row in range(len(self.view.pasts)) for _ in range(repeats)])


def _plain_method(name: str) -> Any:
    return lambda layer, *arguments, **options: getattr(layer.plain(), name)(*arguments, **options)


@functools.cache
def _paged_class(plain: Any) -> type:
    members: dict[str, Any] = {name: _plain_attribute(name) for name in HELD if name in vars(new_layer(plain, {}))}
    members |= {name: _plain_method(name) for name in dir(plain) if name.startswith(("update", "reset", "increase"))}
    members |= {name: member for name, member in vars(PagedLayer).items() if name not in ("__dict__", "__weakref__")}
    return type(f"Paged{plain.__name__}", (plain,), members | {"plain_class": plain})


class CacheAdapter:
    """Between one model's program and the caches that its forward is given."""

    def __init__(self, model: LanguageModel) -> None:
        self.model, own = model, cache_utils.DynamicCache(config=model.config).layers
        self.blanks = [(type(layer), settings_of(layer)) for layer in own]
        self.states: dict[int, list[State]] = {}
        for state in model.program.states:
            self.states.setdefault(state.layer, []).append(state)
        if max(self.states) >= len(own) or not all(self._fits(own[index], index, True) for index in self.states):
            raise Unsupported("its cache has other layers or windows than its program")
        recurrent = {type(state) for state in model.program.states} - {KVCache}
        self.least_rollback = _CONV_ROLLBACK if recurrent and MatrixState not in recurrent else 0
        self.is_recurrent = bool(recurrent)
        self.windowed = [i for i, own in self.states.items() if any(getattr(state, "window", 0) for state in own)]
        # A layer with a matrix state also knows how many earlier states to keep.
        others = [state for state in model.program.states if not isinstance(state, KVCache)]
        first = [state for state in others if isinstance(state, MatrixState)] or others
        self.recorders = [state.layer for state in first[:1]] + self.windowed[:1]

    def _fits(self, layer: Any, index: int, exactly: bool = False) -> bool:
        kind = getattr(layer, "plain_class", type(layer))
        windows = {state.window for state in self.states[index] if isinstance(state, KVCache)}
        if exactly:
            return windows <= {getattr(layer, "sliding_window", None)} and kind.__module__ == cache_utils.__name__
        is_unbounded = kind is cache_utils.DynamicLayer and len(self.states[index]) == len(windows)
        return is_unbounded or (kind is self.blanks[index][0] and self._fits(layer, index, True))

    def new_cache(self) -> Any:
        cache = cache_utils.DynamicCache()
        cache.layers += [new_layer(*blank) for blank in self.blanks]
        cache.layer_class_to_replicate = None
        return cache

    def layers_of(self, cache: Any) -> list[Any]:
        """Those that hold a state."""
        if type(cache) is not cache_utils.DynamicCache or cache.offloading:
            raise Unsupported(f"its cache is a {type(cache).__name__}, and not a DynamicCache that stays on the device")
        layers = cache.layers
        if not layers:
            layers += (
                self.new_cache().layers if self.is_recurrent else [cache_utils.DynamicLayer() for _ in self.blanks]
            )
        # `generate` gives T5's decoder a layer for each of its encoder's, which may have more.
        has_spare_layers = len(layers) > len(self.blanks) and not self.model.config.is_encoder_decoder
        if len(layers) <= max(self.states) or has_spare_layers:
            raise ValueError(
                f"the cache is another model's: it has {len(layers)} layers, and this has {len(self.blanks)}"
            )
        return [layers[index] for index in self.states]

    def current_view(self, layers: list[Any]) -> View | None:
        """The view that they all show, if it is of a store for this program."""
        view = vars(layers[0]).get("view")
        if view is None or [vars(layer).get("view") for layer in layers].count(view) != len(layers):
            return None
        store = view.store
        return view if store.dtypes is self.model.state_dtypes or self.model.can_use(store) else None

    def imported(self, layers: list[Any], batch: int, mask: Tensor | None) -> View:
        """Copies what the layers hold, without the columns that the mask hides, and has them show that."""
        if not all(map(self._fits, layers, self.states)):
            for state in self.model.program.states:
                layer = layers[list(self.states).index(state.layer)]
                if (
                    isinstance(state, KVCache)
                    and isinstance(layer, cache_utils.DynamicLayer)
                    and layer.get_seq_length()
                ):
                    tensors_of(state, layer, batch, self.model.device)  # It says so if the cache is another model's.
            raise Unsupported("its cache has other kinds of layers than its config asks for")
        plain = {i: x.plain() if "view" in vars(x) else x for i, x in zip(self.states, layers, strict=True)}
        store, columns = self.model.new_store(), int(layers[0].get_seq_length())
        if any(layer.get_seq_length() != columns for layer in layers):
            raise ValueError("the cache's layers have different lengths: it is another model's, or a call failed")
        pasts, hidden = import_layers(store, plain, batch, mask) if columns else ([store.empty] * batch, {})
        view = View(store, pasts, columns, mask, self.model.dtype, hidden)
        for index, layer in plain.items():
            kept = {name: value for name, value in vars(layer).items() if name not in HELD}
            kept |= dict(view=view, index=index, is_initialized=True, device=self.model.device, dtype=self.model.dtype)
            layer.__dict__, layer.__class__ = kept, _paged_class(layer.__class__)
        return view

    def history_wanted(self, cache: Any) -> tuple[int, bool]:
        """A span's `rollback` and `keeps_all`."""
        recording = [cache.layers[index] for index in self.recorders if getattr(cache.layers[index], "record_past", 0)]
        if recording:
            return max(getattr(recording[0], "recurrent_states_to_keep", 0), self.least_rollback), True
        return 0, bool(self.windowed) and not self.is_recurrent and not cache.layers[self.windowed[0]].is_sliding


def show(layers: list[Any], view: View) -> None:
    # No bytecode runs between the layers, so a Ctrl-C cannot leave them apart.
    collections.deque(map(setattr, layers, itertools.repeat("view"), itertools.repeat(view)), maxlen=0)
