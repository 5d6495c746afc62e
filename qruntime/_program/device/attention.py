"""Attention for many queries, on torch's own fused kernels."""

import contextlib
import threading
from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from qruntime._ops.transfers import staged
from qruntime._program.attention import AttentionOp
from qruntime._program.batch import TOKENS
from qruntime._program.device.fusion import Dataflow, Fusion, Tensors, whole
from qruntime._program.device.step import LONGEST_DRAFT, Step
from qruntime._program.program import ProgramOp
from qruntime._program.states import PAGE
from qruntime._program.store import first_seen

_CHOOSING = threading.RLock()
"""torch's choice of attention kernels is the whole process's, so two threads would undo each other's."""


@contextlib.contextmanager
def without_cudnn() -> Iterator[None]:
    """Its attention builds a plan for each length of a cache, and has given wrong results on a B200."""
    with _CHOOSING:
        was_enabled = torch.backends.cuda.cudnn_sdp_enabled()
        try:
            torch.backends.cuda.enable_cudnn_sdp(False)
            yield
        finally:
            torch.backends.cuda.enable_cudnn_sdp(was_enabled)


def attend_with_torch(
    op: AttentionOp, step: Step, q: Tensor, y: Tensor, ahead: Tensor | None, skips_decoding: bool
) -> None:
    """Fills y's rows, from a cache that has this step's keys and values already."""
    batch = step.batch
    assert op.cache and batch.store
    pages, tables = step.memory(op.cache), batch.tables[batch.store.windows.index(op.window)]
    for index, (rows, count) in enumerate(zip(batch.slices(op.q.rows), batch.counts[TOKENS], strict=True)):
        if rows.start == rows.stop or (skips_decoding and count <= LONGEST_DRAFT):
            continue
        seen = range(first_seen(op.window, batch.past[index]), batch.past[index] + count)
        keys, values = pages.gather(_index(step, tables[index], seen))
        queries = q[rows].unflatten(1, (op.heads, -1))
        with without_cudnn():
            if ahead is None and op.sinks is None and len(seen) <= (op.window or len(seen)):
                y[rows].unflatten(1, (op.heads, -1)).copy_(_causal(queries, keys, values, op.scale))
            else:
                y[rows] = op.attend(queries, keys, values, None if ahead is None else ahead[rows])


def _index(step: Step, table: tuple[int, ...], positions: range) -> tuple[Tensor, Tensor]:
    def compute() -> tuple[Tensor, Tensor]:
        places = torch.arange(positions.start, positions.stop, device="cpu")
        both = torch.stack([torch.tensor(table, device="cpu")[places // PAGE], places % PAGE])
        pages, offsets = staged(both, step.device).to(step.device, non_blocking=True)
        return pages, offsets

    return step.once((table, positions), compute)


def _causal(q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
    """All are `[positions, heads, dim]`. With no mask to read, torch can use flash attention."""
    from torch.nn.attention.bias import causal_lower_right  # Deferred: it imports Dynamo.

    mask = None if len(q) == len(k) else causal_lower_right(len(q), len(k))
    # Only some of torch's kernels take fewer heads of keys than of queries.
    k, v = (x.to(q.dtype).repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    q, k, v = (x.transpose(0, 1).unsqueeze(0) for x in (q, k, v))
    return F.scaled_dot_product_attention(q, k, v, mask, is_causal=mask is None, scale=scale)[0].transpose(0, 1)


def padded_attention(flow: Dataflow, op: ProgramOp) -> Fusion | None:
    """An encoder's attention, for all sequences in one call. The reference would launch it for each."""
    if not isinstance(op, AttentionOp) or op.cache or op.causal or op.window or op.key_mask or not (op.k and op.v):
        return None
    if op.bias is not None or op.sinks is not None:
        return None
    key_rows, operands = op.k.rows, ((op.q, op.heads), (op.k, op.kv_heads), (op.v, op.kv_heads))

    def run(step: Step, tensors: Tensors) -> Tensors:
        counts, padded = step.batch.counts, list[Tensor]()
        if not (min(counts[key_rows]) and max(counts[op.q.rows])):
            return {
                flow.result(op): op.reference(step.batch, *(whole(tensors[x], flow.program.dtype) for x, _ in operands))
            }
        for value, heads in operands:
            x, padding = whole(tensors[value], flow.program.dtype), _padding(step, value.rows)
            x = x if padding is None else x.index_select(0, padding[0])
            x = x.unflatten(0, (len(counts[value.rows]), -1)).unflatten(2, (heads, -1)).transpose(1, 2)
            padded.append(x if heads == op.heads else x.repeat_interleave(op.heads // heads, 1))
        queries, keys = _padding(step, op.q.rows), _padding(step, key_rows)
        # Older torch-npu does not broadcast a mask's rows.
        mask = None if keys is None else keys[2].expand(-1, -1, padded[0].shape[2], -1)
        y = F.scaled_dot_product_attention(padded[0], padded[1], padded[2], mask, scale=op.scale)
        y = y.transpose(1, 2).flatten(2).flatten(0, 1)
        return {flow.result(op): y if queries is None else y.index_select(0, queries[1])}

    return Fusion("padded_attention", flow.nodes(op), run, is_capturable=False)


def _padding(step: Step, rows: str) -> tuple[Tensor, ...] | None:
    """The row for each place of a rectangle, the place of each row, and a mask. None if the rows are a rectangle."""

    def compute() -> tuple[Tensor, ...]:
        is_real = torch.arange(max(counts), device="cpu") < torch.tensor(counts, device="cpu").unsqueeze(1)
        found = (
            (is_real.flatten().cumsum(0) - 1).clamp(min=0),
            is_real.flatten().nonzero()[:, 0],
            is_real[:, None, None],
        )
        return tuple(staged(x, step.device).to(step.device, non_blocking=True) for x in found)

    counts = step.batch.counts[rows]
    return step.once(("padding", rows), compute) if len(set(counts)) > 1 else None
