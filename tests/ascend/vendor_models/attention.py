"""Writing to a paged KV cache, and attending to it with one query for each sequence."""

import torch

from tests.ascend.vendor_models.rules import BF16, F16, I32, I64, model, need, need_operand, unwritten


@model
def npu_scatter_pa_kv_cache(key, value, key_cache, value_cache, slots, *, cache_mode="PA_NZ"):
    need(cache_mode == "Norm", "the default mode takes only NZ caches")
    need(key.dim() == 3 and key_cache.dim() == 4 and key.numel(), "keys have 3 axes, and caches 4")
    need_operand("slot_mapping", slots, (I32, I64), (len(key),))
    need(len(slots.unique()) == len(slots), "the slots must be distinct")
    need(0 <= slots.min() <= slots.max() < key_cache.shape[0] * key_cache.shape[1], "a slot is outside the cache")
    for new, cache in ((key, key_cache), (value, value_cache)):
        need_operand("a cache", cache, (key.dtype,), tuple(key_cache.shape))
        need_operand("a key or a value", new, (key.dtype,), (len(slots), *cache.shape[2:]))
        cache.flatten(0, 1)[slots.long()] = new


@model
def npu_fused_infer_attention_score(
    query, key, value, *, atten_mask, actual_seq_lengths_kv, block_table, block_size,
    num_heads=1, num_key_value_heads=0, scale=1.0, input_layout="BSH",
):  # fmt: skip
    """A hidden key gets a weight of zero, and is still multiplied."""
    rows, dim, kv_heads = len(query), query.shape[-1] // num_heads, num_key_value_heads or num_heads
    need(input_layout == "BSH" and rows, "only BSH is modelled")
    need(num_heads <= 256 and num_heads % kv_heads == 0 and num_heads <= 64 * kv_heads, "the heads do not fit")
    need(dim <= 512 and block_size % 16 == 0 and 0 < block_size <= 512, "D or the block size is out of range")
    need_operand("query", query, (F16, BF16), (rows, 1, num_heads * dim))
    for cache in (key, value):
        need_operand("a cache", cache, (query.dtype,), (len(key), block_size, kv_heads * dim))
    need_operand("block_table", block_table, (I32,), (rows, block_table.shape[-1]))
    need(0 <= block_table.min() <= block_table.max() < len(key), "a block is outside the cache")
    keys, lengths = block_table.shape[1] * block_size, torch.tensor(actual_seq_lengths_kv)
    need_operand("atten_mask", atten_mask, (torch.bool,), (rows, 1, 1, keys))
    need(len(lengths) == rows and lengths.max() <= min(keys, 262144), "a length is missing or too large")
    need((-(-lengths // block_size)).sum() <= len(key), "the sequences have more blocks than the cache")
    k, v = (x[block_table.long()].view(rows, keys, kv_heads, dim).transpose(1, 2).float() for x in (key, value))
    scores = query.view(rows, kv_heads, -1, dim).float() @ k.mT * scale
    hidden = atten_mask | (torch.arange(keys) >= lengths.view(-1, 1, 1, 1))
    y = (scores - 1e30 * hidden).softmax(3).to(query.dtype).float() @ v
    return y.reshape(query.shape).to(query.dtype), unwritten((0,), torch.float32)
