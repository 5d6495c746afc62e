"""Attention over KV pages: one launch for the heads' norms, RoPE and the cache write, and two for decoding rows."""

from typing import NamedTuple

import torch
from torch import Tensor

from qruntime._program import PAGE, TOKENS, AttentionOp, NormOp, Pages, ProgramOp, RopeOp, Value
from qruntime._program.device import Dataflow, Fusion, Step, Tensors, attend_with_torch, whole
from qruntime_cuda.gpu import Gpu
from qruntime_cuda.launch import ceil_div, next_power_of_two
from qruntime_cuda.program.operands import OperandLauncher, head_norm, normalizing, picked_columns
from qruntime_cuda.specs import AttentionShape, HeadRecipe

_MOST_SPLITS = 32
_TILE_BYTES = 32 * 1024
"""Of the keys and values of one step of the loop. It takes at least 16 keys, up to `_LARGEST_TILE`."""
_LARGEST_TILE = 40 * 1024


class _Heads(NamedTuple):
    """How q, k or v comes from a matmul's result."""

    source: Value | None
    recipe: HeadRecipe
    norm: NormOp | None = None
    rope: RopeOp | None = None
    ops: tuple[ProgramOp | None, ...] = ()

    def table(self, tensors: Tensors) -> Tensor | None:
        return whole(tensors[self.rope.table], torch.float32).contiguous() if self.rope else None


def _heads(flow: Dataflow, value: Value | None, dim: int, may_turn: bool = True) -> _Heads:
    if value is None or not may_turn:
        return _Heads(value, HeadRecipe(dim, next_power_of_two(dim)))
    rope = flow.producer(value, RopeOp)
    rope = rope if rope and rope.head_dim == dim else None
    norm = head_norm(flow, value := rope.x if rope else value, dim)
    source, columns, take = picked_columns(flow, norm.x if norm else value)
    recipe = HeadRecipe(dim, next_power_of_two(dim), columns, normalizing(norm), rope.table.width // 2 if rope else 0)
    return _Heads(source, recipe, norm, rope, (rope, norm, take))


def _shape(op: AttentionOp, cache_dtype: torch.dtype, dtype: torch.dtype) -> AttentionShape | None:
    assert op.cache
    key_dim, value_dim = op.dims
    key_block, value_block = (max(next_power_of_two(dim), 16) for dim in op.dims)
    key_block = key_block if key_block <= 256 else 64
    key_bytes = (ceil_div(key_dim, key_block) * key_block + value_block) * dtype.itemsize
    if 16 * key_bytes > _LARGEST_TILE:
        return None
    keys = next(count for count in (PAGE, 32, 16) if count * key_bytes <= _TILE_BYTES or count == 16)
    sizes = (key_dim, value_dim, Pages.width(op.cache, cache_dtype), op.window or 0, PAGE, keys, key_block, value_block)
    return AttentionShape(op.heads, op.kv_heads, *sizes, float(op.scale))


def attention(gpu: Gpu, flow: Dataflow, op: ProgramOp) -> Fusion | None:
    if not isinstance(op, AttentionOp) or not (cache := op.state) or not op.causal or op.bias is not None or op.blocks:
        return None
    cache_dtype, model_dtype = flow.state_dtypes[cache], flow.program.dtype
    dtype = model_dtype if cache_dtype in (model_dtype, torch.int8) else torch.float32
    if (shape := _shape(op, cache_dtype, dtype)) is None or (op.ahead and flow.is_decode):
        return None
    q, k, v = (
        _heads(flow, op.q, shape.key_dim),
        _heads(flow, op.k, shape.key_dim),
        _heads(flow, op.v, shape.value_dim, False),
    )
    norm_weights = [each.norm.weight if each.norm else None for each in (q, k)]
    head_block = max(min(1024 // max(q.recipe.block, v.recipe.block), next_power_of_two(op.heads)), 1)
    blocks = ceil_div(op.heads, head_block) + ceil_div(op.kv_heads if op.k else 0, head_block)
    prepare = OperandLauncher("rope_and_cache", gpu, shape, q.recipe, k.recipe, v.recipe, head_block)
    warps = 4 if shape.value_block <= 256 and dtype != torch.float32 else 8
    attend = OperandLauncher("paged_attention", gpu, shape, num_warps=warps, num_stages=1 if gpu.is_amd else 2)
    merge = OperandLauncher("merge_splits", gpu, shape, _MOST_SPLITS, num_warps=warps)
    programs_in_a_row = op.kv_heads * ceil_div(op.heads // op.kv_heads, 16)
    takes_decoding = op.q.rows == TOKENS and op.ahead is None

    def decode(step: Step, queries: Tensor, pages: Tensor, scales: Tensor | None, y: Tensor) -> None:
        rows, lengths, tables = step.tables.decoding, step.tables.lengths, step.tables.pages[op.window]
        programs = len(rows) * programs_in_a_row
        splits = max(min(2 * gpu.multiprocessors // programs, _MOST_SPLITS), 1)
        partials, statistics = (
            y.new_empty(len(rows) * op.heads * splits, n, dtype=torch.float32) for n in (shape.value_dim, 2)
        )
        tensors = (partials, statistics, queries, pages, scales, rows, lengths, tables)
        attend((programs, splits), tensors, counts=(tables.shape[1],))
        merge((len(rows), op.heads), (y, partials, statistics, op.sinks, rows, lengths), counts=(splits,))

    def run(step: Step, tensors: Tensors) -> Tensors:
        pages, given = step.memory(cache).tensor, [tensors[x.source] if x.source else None for x in (q, k, v)]
        scales = pages.view(torch.float32) if cache_dtype == torch.int8 else None
        counts = tuple(0 if x is None else len(x) for x in given[:2])
        queries = pages.new_empty(counts[0], op.q.width, dtype=dtype)
        y = pages.new_empty(counts[0], op.heads * shape.value_dim, dtype=model_dtype)
        arguments = (
            pages,
            scales,
            step.tables.places[op.window],
            queries,
            *given,
            *norm_weights,
            q.table(tensors),
            k.table(tensors),
        )
        if any(counts):
            prepare((max(counts), blocks), arguments, slice(4, 7), counts)
        if takes_decoding and len(step.tables.decoding):
            decode(step, queries, pages, scales, y)
        if not flow.is_decode:
            attend_with_torch(op, step, queries, y, tensors[op.ahead] if op.ahead else None, takes_decoding)
        return {flow.result(op): y}

    return Fusion("triton_attention", flow.nodes(op, *q.ops, *k.ops), run)
