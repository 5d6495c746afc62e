"""Attention over KV pages: RoPE, the cache write, and `npu_fused_infer_attention_score` for decoding rows.

That operator takes its lengths as a list on the host, which a graph would freeze. So each row claims its whole block
table, and a mask that is computed on the device hides the rest.
"""

import torch
from torch import Tensor

from qruntime._program import PAGE, TOKENS, AttentionOp, LinearOp, NormOp, ProgramOp, RopeOp, Value
from qruntime._program.device import Dataflow, Fusion, Step, Tensors, attend_with_torch, whole
from qruntime_ascend.program.pages import has_split_pages

_MAX_HEADS, _MAX_GROUP = 256, 64
# `npu_apply_rotary_pos_emb` holds all the heads of a token's q and k in a core's 192 KiB.
_PAIRED_DIMS, _MAX_PAIRED_HEADS = (64, 128), 72


def _rope_of(flow: Dataflow, value: Value | None, dim: int) -> RopeOp | None:
    rope = flow.producer(value, RopeOp)
    return rope if rope and rope.head_dim == rope.table.width == dim else None


def _turns_both_in_place(flow: Dataflow, op: AttentionOp, q: RopeOp | None, k: RopeOp | None) -> bool:
    if not (q and k and q.table is k.table and q.head_dim in _PAIRED_DIMS):
        return False
    is_ours = all(flow.producer(rope.x, NormOp) or flow.producer(rope.x, LinearOp) for rope in (q, k))
    return is_ours and op.heads + op.kv_heads <= _MAX_PAIRED_HEADS


def _cos_and_sin(step: Step, tensors: Tensors, rope: RopeOp, dtype: torch.dtype) -> tuple[Tensor, ...]:
    """Each is `[1, rows, 1, dim]`."""

    def compute() -> tuple[Tensor, ...]:
        halves = whole(tensors[rope.table], dtype)[None, :, None].chunk(2, 3)
        return tuple(torch.cat([half, half], 3) for half in halves)

    return step.once(rope.table, compute)


def _visible_pages(step: Step, window: int | None, capacity: int) -> tuple[Tensor, Tensor]:
    """For each decoding row, a block table from the first page that it sees, and a mask that is True for the hidden."""

    def compute() -> tuple[Tensor, Tensor]:
        lengths, table = step.tables.lengths.unsqueeze(1), step.tables.pages[window]
        width = min(table.shape[1], capacity, window // PAGE + 2 if window else capacity)
        positions = torch.arange(width * PAGE, dtype=torch.int32, device=step.device)
        if not window:
            return table[:, :width].contiguous(), (positions >= lengths)[:, None, None]
        first = (lengths - window).clamp(min=0)
        positions = positions + first // PAGE * PAGE
        columns = (positions[:, ::PAGE] // PAGE).clamp(max=table.shape[1] - 1)
        return table.gather(1, columns.long()), (positions >= lengths).logical_or(positions < first)[:, None, None]

    return step.once(("visible", window), compute)


def _decode(op: AttentionOp, step: Step, q: Tensor) -> Tensor:
    assert op.cache
    keys, values = step.memory(op.cache).tensor.flatten(3)
    table, mask = _visible_pages(step, op.window, len(keys))
    most = len(keys) // table.shape[1]  # The rows of one call may not claim more pages than there are.
    results = [
        torch.ops.npu.npu_fused_infer_attention_score(
            q[start : start + most].unsqueeze(1),
            keys,
            values,
            atten_mask=mask[start : start + most],
            actual_seq_lengths_kv=[mask.shape[3]] * min(most, len(q) - start),
            block_table=table[start : start + most],
            block_size=PAGE,
            num_heads=op.heads,
            num_key_value_heads=op.kv_heads,
            scale=op.scale,
            input_layout="BSH",
        )[0].squeeze(1)
        for start in range(0, len(q), most)
    ]
    return torch.cat(results) if len(results) > 1 else results[0]


def attention(flow: Dataflow, op: ProgramOp) -> Fusion | None:
    if not isinstance(op, AttentionOp) or not (cache := op.state) or not op.causal:
        return None
    dtype, dim = flow.state_dtypes[cache], cache.key_dim
    if op.bias is not None or op.sinks is not None or op.blocks or (op.ahead and flow.is_decode):
        return None
    fits = op.heads <= min(_MAX_HEADS, _MAX_GROUP * op.kv_heads)
    if not (fits and dtype == flow.program.dtype and has_split_pages(cache, dtype)):
        return None
    q_rope, k_rope = _rope_of(flow, op.q, dim), _rope_of(flow, op.k, dim)
    is_paired, takes_decoding = _turns_both_in_place(flow, op, q_rope, k_rope), op.q.rows == TOKENS and not op.ahead

    def heads(step: Step, tensors: Tensors, value: Value, rope: RopeOp | None) -> Tensor:
        """`[1, rows, heads, dim]`"""
        x = whole(tensors[rope.x if rope else value], dtype).contiguous().unflatten(1, (-1, dim)).unsqueeze(0)
        if rope and x.numel() and not is_paired:
            x = torch.ops.npu.npu_rotary_mul(x, *_cos_and_sin(step, tensors, rope, dtype))
        return x

    def run(step: Step, tensors: Tensors) -> Tensors:
        q = heads(step, tensors, op.q, q_rope)
        if op.k and op.v and step.batch.totals[TOKENS]:
            k, v = heads(step, tensors, op.k, k_rope), heads(step, tensors, op.v, None)
            if is_paired and q_rope:
                q, k = torch.ops.npu.npu_apply_rotary_pos_emb(q, k, *_cos_and_sin(step, tensors, q_rope, dtype))
            pages, places = step.memory(cache).tensor, step.tables.places[op.window]
            torch.ops.npu.npu_scatter_pa_kv_cache(k[0], v[0], pages[0], pages[1], places, cache_mode="Norm")
        q = q[0].flatten(1)
        if flow.is_decode:
            return {flow.result(op): _decode(op, step, q)}
        y = torch.empty_like(q)
        if takes_decoding and len(rows := step.tables.decoding):
            y.index_copy_(0, rows.long(), _decode(op, step, q.index_select(0, rows)))
        attend_with_torch(op, step, q, y, tensors[op.ahead] if op.ahead else None, takes_decoding)
        return {flow.result(op): y}

    return Fusion("paged_attention", flow.nodes(op, q_rope, k_rope), run)
