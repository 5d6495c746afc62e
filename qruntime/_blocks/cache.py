"""transformers' own `DynamicCache`, with its layers held in tiles for as long as only the native path uses them."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import DynamicCache, DynamicLayer, DynamicSlidingWindowLayer

from qruntime._dispatch.blocks import Attention
from qruntime._dispatch.tiles import POSITIONS, Tiles

_SPARE_POSITIONS = 4 * POSITIONS


def _plain_attribute(name: str) -> property:
    return property(lambda layer: getattr(layer.untile(), name), lambda layer, new: setattr(layer.untile(), name, new))


class TiledLayer(DynamicLayer):
    """Whatever asks for `keys` or `values`, as the model's own forward does, turns this back into the plain layer."""

    _layer_type = None  # Otherwise transformers would register the class as the one for its kind of layer.
    tiles: Tiles
    cumulative_length: int
    oldest: int
    """The first position that is still held."""
    shown_dtype: torch.dtype
    window: int | None

    keys, values = _plain_attribute("keys"), _plain_attribute("values")

    def untile(self) -> Any:
        layer: Any = self
        keys, values = self.tiles.read(range(self._first_wanted(), self.cumulative_length))
        layer.__class__ = DynamicSlidingWindowLayer if self.window else DynamicLayer
        layer.keys, layer.values = keys.to(self.shown_dtype), values.to(self.shown_dtype)
        del self.tiles
        return layer

    def _first_seen(self, length: int) -> int:
        return max(length - self.window + 1, 0) if self.window else 0

    def _first_wanted(self) -> int:
        return self.oldest if getattr(self, "record_past", False) else self._first_seen(self.cumulative_length)

    def reserve(self, end: int) -> None:
        """Make room up to the position `end`, and let go of what has left the window."""
        if end > self.tiles.end:
            self.oldest = self._first_wanted()
            spare = max((end - self.oldest) // 4, _SPARE_POSITIONS)
            self.tiles = self.tiles.moved(range(self.oldest, self.cumulative_length), end + spare)

    def get_seq_length(self) -> int:
        return self.cumulative_length

    def update(self, *arguments: Any, **options: Any) -> Any:
        return self.untile().update(*arguments, **options)

    def reset(self) -> None:
        self.untile().reset()

    def crop(self, tokens_to_remove: int) -> None:
        length = max(self.cumulative_length + int(tokens_to_remove), 0)
        if tokens_to_remove > 0:
            self.untile().crop(tokens_to_remove)
        elif self._first_seen(length) < self.oldest:
            raise RuntimeError(
                f"cannot crop the cache to {length} tokens: its sliding window has let go of what they need. "
                "Call its activate_past_recording() first"
            )
        else:
            self.cumulative_length = length

    def batch_select_indices(self, indices: Tensor) -> None:
        tiles = self.tiles
        used = (self.cumulative_length - tiles.first) // POSITIONS + 1
        with torch.inference_mode(False):
            self.tiles = Tiles(tiles.memory[:, :, :used][indices].contiguous(), tiles.head_size, tiles.first)

    reorder_cache = batch_select_indices

    def batch_repeat_interleave(self, repeats: int) -> None:
        self.batch_select_indices(torch.arange(self.tiles.batch).repeat_interleave(repeats))


class TiledWindowLayer(TiledLayer, DynamicSlidingWindowLayer):
    pass


_TILED = {DynamicLayer: TiledLayer, DynamicSlidingWindowLayer: TiledWindowLayer}
_TILED_TYPES = frozenset(_TILED.values())


class CacheFormat:
    """What one model needs of a cache."""

    def __init__(
        self, layers: Sequence[Attention], dtype: torch.dtype, shown_dtype: torch.dtype, device: torch.device
    ) -> None:
        self.layers, self.dtype, self.shown_dtype, self.device = layers, dtype, shown_dtype, device

    def new_cache(self) -> Any:
        cache = DynamicCache()
        cache.layers += [DynamicSlidingWindowLayer(a.window) if a.window else DynamicLayer() for a in self.layers]
        return cache

    def tile(self, cache: Any, batch: int) -> list[Any] | None:
        """The cache's layers, now tiled and all of one length; or None for a kind of cache that cannot be."""
        if type(cache) is not DynamicCache or cache.offloading:
            return None
        layers: list[Any] = cache.layers
        if not layers:
            layers += [DynamicLayer() for _ in self.layers]
        if len(layers) != len(self.layers):
            raise ValueError(
                f"the cache is another model's: it has {len(layers)} layers, and this has {len(self.layers)}"
            )
        length = layers[0].get_seq_length()
        for layer, attention in zip(layers, self.layers, strict=True):
            is_ready = type(layer) in _TILED_TYPES and layer.tiles.memory.dtype is self.dtype
            if not is_ready and not self._tile_layer(layer, attention, batch):
                return None
            tiles = layer.tiles
            if (tiles.batch, tiles.kv_heads, tiles.head_size) != (batch, attention.kv_heads, attention.head_size):
                _check_shape((tiles.batch, tiles.kv_heads, tiles.head_size), attention, batch)
            if layer.cumulative_length != length:
                raise ValueError("the cache's layers have different lengths: it is another model's, or a call failed")
            if layer.window and layer.window != attention.window:
                return None
        return layers

    def _tile_layer(self, layer: Any, attention: Attention, batch: int) -> bool:
        if isinstance(layer, TiledLayer):
            layer.untile()
        if type(layer) not in _TILED:
            return False
        length, keys, values = layer.get_seq_length(), layer.keys, layer.values
        window, oldest = getattr(layer, "sliding_window", None), length - keys.shape[2] if length else 0
        if length:
            for states in (keys, values):
                _check_shape((*states.shape[:2], *states.shape[3:]), attention, batch)
            needed = max(length - window + 1, 0) if window else 0
            if keys.requires_grad or keys.shape != values.shape or not 0 <= oldest <= needed:
                return False
        tiles = Tiles.empty(
            batch, attention.kv_heads, attention.head_size, range(oldest, length), self.dtype, self.device
        )
        if length:
            tiles.write(oldest, keys, values)
        del layer.keys, layer.values
        layer.__class__ = _TILED[type(layer)]
        vars(layer).update(tiles=tiles, cumulative_length=length, oldest=oldest, window=window, is_initialized=True)
        vars(layer).update(shown_dtype=self.shown_dtype, dtype=self.shown_dtype, device=self.device)
        return True


def _check_shape(found: tuple[int, ...], attention: Attention, batch: int) -> None:
    if found[1:] != (attention.kv_heads, attention.head_size):
        raise ValueError(
            f"the cache is another model's: its KV heads and their size are {found[1:]}, "
            f"and this model's are {(attention.kv_heads, attention.head_size)}"
        )
    if found[0] != batch:
        raise ValueError(f"the cache holds {found[0]} sequences, and the call has {batch}")
