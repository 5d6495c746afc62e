"""The indexer of sparse attention."""

from dataclasses import dataclass

import torch
from torch import Tensor

from qruntime._program.batch import TOKENS, Batch
from qruntime._program.program import ProgramOp, Value
from qruntime._program.states import BlockKeys


@dataclass(frozen=True, eq=False)
class SelectBlocksOp(ProgramOp):
    """For each token, the `count` best of its sequence's complete blocks of positions, and then the incomplete one.

    The k of a block's last token becomes the block's key. Its score is the sum over q's heads of `relu(q @ key)`, and
    the earlier of two equal blocks wins. The indices ascend. A token with too few blocks to choose from gets them all,
    and the blocks that come next.
    """

    name = "select_blocks"
    q: Value
    k: Value
    memory: BlockKeys
    count: int
    rowwise_inputs = None

    @property
    def state(self) -> BlockKeys:
        return self.memory

    def results(self) -> tuple[Value, ...]:
        self.require_floats(self.q, self.k)
        self.require(self.q.rows == TOKENS and min(self.count, self.memory.block_size) > 0, "it has nothing to choose")
        self.require(self.k.width == self.memory.dim and self.q.width % self.k.width == 0, "its heads do not fit")
        return (Value(self.count + 1, TOKENS, torch.int64),)

    def reference(self, batch: Batch, q: Tensor, k: Tensor) -> Tensor:
        assert batch.store
        pages, size, results = batch.store.memories[self.memory], self.memory.block_size, []
        tables = batch.tables[batch.store.windows.index(None)]
        for table, past, rows in zip(tables, batch.past, batch.slices(TOKENS), strict=True):
            length = past + rows.stop - rows.start
            pages.write(table, past // size, k[rows][size - 1 - past % size :: size])
            chosen = torch.arange(self.count + 1, device=q.device).expand(length - past, -1)
            if length // size > self.count:
                complete = torch.arange(past + 1, length + 1, device=q.device).unsqueeze(1) // size
                best = self._best(q[rows], pages.read(table, length // size), complete)
                chosen = torch.where(complete > self.count, torch.cat([best, complete], 1), chosen)
            results.append(chosen)
        return torch.cat(results)

    def _best(self, q: Tensor, keys: Tensor, complete: Tensor) -> Tensor:
        scores = keys.new_zeros(len(q), len(keys))
        for head in q.float().split(self.memory.dim, 1):
            scores += (head @ keys.T).relu()
        scores.masked_fill_(torch.arange(len(keys), device=q.device) >= complete, -1)
        return scores.argsort(dim=1, descending=True, stable=True)[:, : self.count].sort().values
