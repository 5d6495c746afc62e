"""Attention, over a paged KV cache or within one step."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from qruntime._program.batch import KEPT, TOKENS, Batch
from qruntime._program.program import ProgramOp, Value
from qruntime._program.states import KVCache
from qruntime._program.store import first_seen

_MOST_SCORES = 1 << 27
"""Of one call with a mask. On a GPU, torch may hold them all, and a long prompt's would not fit."""


@dataclass(frozen=True, eq=False)
class AttentionOp(ProgramOp):
    """Each sequence's queries are at its last positions. A query that sees nothing gives zeros.

    With a cache, it writes k and v there, and reads them as the cache holds them. Without k and v, it reads what an
    earlier node wrote.
    """

    name = "attention"
    q: Value
    k: Value | None
    v: Value | None
    heads: int
    kv_heads: int
    scale: float
    cache: KVCache | None = None
    causal: bool = True
    window: int | None = None
    """A query sees the keys that are fewer than so many positions from it."""
    sinks: Tensor | None = None
    """`[heads]`: one more score in each softmax, which has no value."""
    ahead: Value | None = None
    """int64, for each causal query: how many later tokens of this step it sees too, as within an image."""
    key_mask: Value | None = None
    """bool, for each key, without a cache: False hides it."""
    bias: Tensor | None = None
    """`[buckets, heads]`, added to scores."""
    buckets: tuple[int, ...] = ()
    """`2n + 1` rows of the bias. Item `n + d` is for a key d after its query, and the end items serve beyond."""
    cross: bool = False
    """Whether the cache is that of each sequence's context, which it only reads, and sees whole."""
    blocks: Value | None = None
    """int64, for each causal query with a cache: the only blocks of `block_size` positions that it sees, ascending."""
    block_size: int = 1

    @property
    def state(self) -> KVCache | None:
        return None if self.cross else self.cache

    @property
    def context_state(self) -> KVCache | None:
        return self.cache if self.cross else None

    @property
    def writes_state(self) -> bool:
        return self.cache is not None and self.k is not None

    @property
    def rowwise_inputs(self) -> tuple[str, ...]:
        return tuple(name for name in ("q", "ahead", "blocks") if name in self.inputs)

    @property
    def dims(self) -> tuple[int, int]:
        """Of a key and of a value."""
        if self.cache:
            return self.cache.key_dim, self.cache.value_dim
        return self.q.width // self.heads, self.v.width // self.kv_heads if self.v else 0

    def results(self) -> tuple[Value, ...]:
        q, k, v, cache = self.q, self.k, self.v, self.cache
        self.require(0 < self.kv_heads <= self.heads and self.heads % self.kv_heads == 0, "its heads do not fit")
        self.require(self.window is None or self.window > 0, "its window is empty")
        self.require_floats(q)
        key_dim, value_dim = self.dims
        self.require(q.width == self.heads * key_dim and value_dim > 0, "its queries do not fit its heads")
        if k and v:
            self.require_floats(k, v)
            self.require((k.width, v.width) == (self.kv_heads * key_dim, self.kv_heads * value_dim), "bad k or v")
        else:
            self.require(cache and not k and not v, "it needs both k and v, or a cache")
        if cache:
            self.require((cache.heads, cache.window) == (self.kv_heads, self.window), "its cache does not fit it")
            self.require(q.rows in (TOKENS, KEPT) and (not k or k.rows == TOKENS), "a cache takes rows of tokens")
        if ahead := self.ahead:
            self.require((ahead.width, ahead.rows, ahead.dtype) == (1, q.rows, torch.int64), "a bad `ahead`")
        if blocks := self.blocks:
            self.require((blocks.rows, blocks.dtype) == (q.rows, torch.int64) and self.block_size > 0, "bad blocks")
            self.require(cache and self.causal and not self.window and self.bias is None, "it cannot take blocks")
        if mask := self.key_mask:
            fits = k and not cache and (mask.width, mask.rows, mask.dtype) == (1, k.rows, torch.bool)
            self.require(fits, "a key mask needs a bool for each key, and no cache")
        if self.bias is not None:
            self.require_tensor("bias", self.bias, len(self.bias), self.heads)
            self.require(len(self.buckets) % 2 and set(self.buckets) <= set(range(len(self.bias))), "bad buckets")
        sees_all = not (k or self.causal or self.window) and self.bias is None
        self.require(sees_all or not self.cross, "cross-attention takes no keys, and knows no positions")
        self.require_tensor("sinks", self.sinks, self.heads)
        return (Value(self.heads * value_dim, q.rows),)

    def reference(
        self,
        batch: Batch,
        q: Tensor,
        k: Tensor | None = None,
        v: Tensor | None = None,
        ahead: Tensor | None = None,
        key_mask: Tensor | None = None,
        blocks: Tensor | None = None,
    ) -> Tensor:
        results, pairs = (
            [],
            zip(batch.slices(self.q.rows), batch.slices(self.k.rows if self.k else TOKENS), strict=True),
        )
        for index, (rows, new) in enumerate(pairs):
            given = [x[new].unflatten(1, (self.kv_heads, -1)) for x in (k, v) if x is not None]
            keys, values = self._through_cache(batch, index, given) if self.cache else given
            masks = (None if x is None else x[own] for x, own in ((ahead, rows), (key_mask, new), (blocks, rows)))
            results.append(self.attend(q[rows].unflatten(1, (self.heads, -1)), keys, values, *masks))
        return torch.cat(results)

    def attend(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        ahead: Tensor | None,
        key_mask: Tensor | None = None,
        blocks: Tensor | None = None,
    ) -> Tensor:
        """For one sequence. q, k and v are `[positions, heads, dim]`."""
        if not (self.causal or self.window) and self.bias is None and self.sinks is None:
            # A video has too many pairs to spell out needlessly.
            return self._attend(q, k, v, None if key_mask is None else key_mask.T, None)
        size, results = max(_MOST_SCORES // (self.heads * max(len(k), 1)), 1), []
        for start in range(0, max(len(q), 1), size):
            rows = slice(start, start + size)
            seen, added = self._mask_and_bias(range(-len(q), 0)[rows], k, None if ahead is None else ahead[rows])
            if key_mask is not None:
                seen = seen & key_mask.T
            if blocks is not None:
                seen = seen & self._in_blocks(blocks[rows], len(k))
            results.append(self._attend(q[rows], k, v, seen, added))
        return torch.cat(results)

    def _mask_and_bias(self, queries: range, keys: Tensor, ahead: Tensor | None) -> tuple[Tensor, Tensor | None]:
        """`[queries, keys]` and `[heads, queries, keys]`. The queries' positions count from the end of the keys."""
        # How far each key is after each query.
        places = torch.arange(-len(keys), 0, device=keys.device)
        distances = places - torch.arange(queries.start, queries.stop, device=keys.device).unsqueeze(1)
        seen = distances <= ((0 if ahead is None else ahead) if self.causal else -queries.start)
        if self.window:
            seen &= (distances if self.causal else -distances.abs()) > -self.window
        if self.bias is None:
            return seen, None
        by_distance, reach = self.bias[list(self.buckets)].float(), len(self.buckets) // 2
        return seen, by_distance[distances.clamp(-reach, reach) + reach].movedim(2, 0)

    def _in_blocks(self, blocks: Tensor, keys: int) -> Tensor:
        """bool `[queries, keys]`"""
        beyond = -(-keys // self.block_size)
        chosen = blocks.new_zeros(len(blocks), beyond + 1, dtype=torch.bool).scatter(1, blocks.clamp(max=beyond), True)
        return chosen.repeat_interleave(self.block_size, 1)[:, :keys]

    def _through_cache(self, batch: Batch, index: int, new: list[Tensor]) -> tuple[Tensor, Tensor]:
        if self.cache and self.cross:
            context = batch.contexts[index]
            keys, values = context.store.memories[self.cache].read(context.table, range(context.length))
            return keys, values
        assert batch.store and self.cache
        pages, past = batch.store.memories[self.cache], batch.past[index]
        table = batch.tables[batch.store.windows.index(self.window)][index]
        if new:
            pages.write(table, past, *new)
        keys, values = pages.read(table, range(first_seen(self.window, past), past + batch.counts[TOKENS][index]))
        return keys, values

    def _attend(self, q: Tensor, k: Tensor, v: Tensor, seen: Tensor | None, bias: Tensor | None) -> Tensor:
        """q, k and v are `[positions, heads, dim]`."""
        q, k, v = (x.transpose(0, 1).to(q.dtype) for x in (q, k, v))
        mask = seen
        if seen is not None and (bias is not None or self.sinks is not None):
            mask = torch.where(seen, 0 if bias is None else bias, -torch.inf).to(q.dtype)
            if self.sinks is not None:  # A key and a value of zeros, whose score is all bias.
                sinks = self.sinks.view(-1, 1, 1).expand(-1, len(seen), 1).to(q.dtype)
                mask = torch.cat([mask.expand(self.heads, -1, -1), sinks], 2)
                k, v = F.pad(k, (0, 0, 0, 1)), F.pad(v, (0, 0, 0, 1))
        y = F.scaled_dot_product_attention(q[None], k[None], v[None], mask, scale=self.scale, enable_gqa=True)
        return y[0].transpose(0, 1).flatten(1)
